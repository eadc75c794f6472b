"""Date helpers that return aware pendulum datetimes. Airflow calls this module `timezone`."""

import datetime as dt
from typing import Any, overload

import pendulum
from pendulum import DateTime

from windward.sdk import runtime

utc = pendulum.UTC
_SAFE_LIMITS = {dt.MINYEAR: DateTime(2, 1, 1), dt.MAXYEAR: DateTime(9998, 12, 31)}


def default_zone() -> dt.tzinfo:
    """Return `[core] default_timezone`."""
    return runtime.settings().zone


def parse_timezone(name: str | int) -> pendulum.Timezone | pendulum.FixedTimezone:
    """Return the time zone with this IANA name, or this offset in seconds."""
    return pendulum.timezone(name)


def utcnow() -> dt.datetime:
    """Return the current time in UTC. The test kit can replace the clock."""
    return runtime.now().replace(tzinfo=utc)


def utc_epoch() -> dt.datetime:
    """Return 1970-01-01 in UTC."""
    return dt.datetime(1970, 1, 1, tzinfo=utc)


def is_localized(value: dt.datetime) -> bool:
    """Return whether a datetime has a time zone."""
    return value.utcoffset() is not None


def is_naive(value: dt.datetime) -> bool:
    """Return whether a datetime has no time zone."""
    return value.utcoffset() is None


def datetime(*args: Any, **kwargs: Any) -> dt.datetime:
    """Create a `datetime.datetime`, in the default time zone unless one is given."""
    return dt.datetime(*args, **{"tzinfo": default_zone(), **kwargs})


def make_aware(value: dt.datetime, timezone: dt.tzinfo | None = None) -> dt.datetime:
    """Add a time zone to a naive datetime. A wall time that occurs twice is taken as the second occurrence."""
    if is_localized(value):
        raise ValueError(f"make_aware needs a datetime without a time zone, and {value} has one.")
    return pendulum.instance(value.replace(fold=1), tz=timezone or default_zone())


def make_naive(value: dt.datetime, timezone: dt.tzinfo | None = None) -> dt.datetime:
    """Convert an aware datetime to a time zone, and remove the zone."""
    if is_naive(value):
        raise ValueError(f"make_naive needs a datetime with a time zone, and {value} has none.")
    local = value.astimezone(timezone or default_zone())
    return dt.datetime.combine(local.date(), local.time())


def parse(string: str, timezone: dt.tzinfo | str | None = None, *, strict: bool = False) -> DateTime:
    """Parse a date and time. Text without an offset is read in `timezone`, or else in the default zone."""
    moment = pendulum.parse(string, tz=timezone or default_zone(), strict=strict)
    if not isinstance(moment, DateTime):
        raise ValueError(f"{string!r} is not a date. Write it as 2024-05-06 or 2024-05-06T07:08:09+00:00.")
    return moment


def from_timestamp(timestamp: float, tz: str | pendulum.Timezone = utc) -> DateTime:
    """Return the datetime of a Unix timestamp."""
    return pendulum.from_timestamp(timestamp, tz)


@overload
def coerce_datetime(v: None, tz: dt.tzinfo | None = None) -> None: ...
@overload
def coerce_datetime(v: dt.date | str, tz: dt.tzinfo | None = None) -> DateTime: ...
def coerce_datetime(v: dt.date | str | None, tz: dt.tzinfo | None = None) -> DateTime | None:
    """Convert a date, datetime or string to an aware pendulum datetime. A naive one gets `tz` or the default zone."""
    match v:
        case None:
            return None
        case DateTime() if v.tzinfo:
            return v
        case dt.datetime():
            return pendulum.instance(v if v.tzinfo else make_aware(v, tz))
        case dt.date():
            return coerce_datetime(dt.datetime(v.year, v.month, v.day), tz)
        case str():
            return parse(v, tz)
    raise TypeError(f"{v!r} is not a date. Use a datetime, such as datetime(2024, 1, 1).")


@overload
def convert_to_utc(value: None) -> None: ...
@overload
def convert_to_utc(value: dt.datetime) -> DateTime: ...
def convert_to_utc(value: dt.datetime | None) -> DateTime | None:
    """Convert a datetime to a pendulum datetime in UTC."""
    return None if value is None else coerce_datetime(value).in_timezone(utc)


@overload
def to_stdlib_utc(value: None) -> None: ...
@overload
def to_stdlib_utc(value: dt.date | str) -> dt.datetime: ...
def to_stdlib_utc(value: dt.date | str | None) -> dt.datetime | None:
    """Convert a date to a standard `datetime` in UTC, which messages and the built-in timetables require."""
    if value is None:
        return None
    moment = coerce_datetime(value)
    # DAG files write datetime.min and datetime.max for "always", and a schedule has to look a little past each.
    moment = _SAFE_LIMITS.get(moment.year) or moment.in_timezone(utc)
    return dt.datetime.combine(moment.date(), moment.time(), dt.UTC)


def to_timedelta(value: dt.timedelta | float, name: str = "A duration") -> dt.timedelta:
    """Convert seconds or any subclass of timedelta to a standard `timedelta`. `name` is for the error message."""
    if type(value) is dt.timedelta:
        return value
    if isinstance(value, dt.timedelta):
        return dt.timedelta(seconds=value.total_seconds())
    if isinstance(value, int | float):
        return dt.timedelta(seconds=value)
    raise TypeError(f"{name} is {value!r}. Use a timedelta, such as timedelta(minutes=5).")
