"""Dates as DAG authors meet them: aware pendulum objects. Airflow calls this module `timezone`."""

import datetime as dt
from typing import Any, overload

import pendulum
from pendulum import DateTime

from windward.sdk import runtime

utc = pendulum.UTC
_EARLIEST, _LATEST = DateTime(2, 1, 1), DateTime(9998, 12, 31)


def default_zone() -> dt.tzinfo:
    return runtime.settings().zone


def parse_timezone(name: str | int) -> pendulum.Timezone | pendulum.FixedTimezone:
    return pendulum.timezone(name)


def utcnow() -> dt.datetime:
    return runtime.now().replace(tzinfo=utc)


def utc_epoch() -> dt.datetime:
    return dt.datetime(1970, 1, 1, tzinfo=utc)


def is_localized(value: dt.datetime) -> bool:
    return value.utcoffset() is not None


def is_naive(value: dt.datetime) -> bool:
    return value.utcoffset() is None


def datetime(*args: Any, **kwargs: Any) -> dt.datetime:
    """`datetime.datetime`, in the default time zone unless it is given one."""
    return dt.datetime(*args, **{"tzinfo": default_zone(), **kwargs})


def make_aware(value: dt.datetime, timezone: dt.tzinfo | None = None) -> dt.datetime:
    """A wall time that happens twice is taken on its second pass."""
    if is_localized(value):
        raise ValueError(f"make_aware needs a datetime without a time zone, and {value} has one.")
    return pendulum.instance(value.replace(fold=1), tz=timezone or default_zone())


def make_naive(value: dt.datetime, timezone: dt.tzinfo | None = None) -> dt.datetime:
    if is_naive(value):
        raise ValueError(f"make_naive needs a datetime with a time zone, and {value} has none.")
    local = value.astimezone(timezone or default_zone())
    return dt.datetime.combine(local.date(), local.time())


def parse(string: str, timezone: dt.tzinfo | str | None = None, *, strict: bool = False) -> DateTime:
    moment = pendulum.parse(string, tz=timezone or default_zone(), strict=strict)
    if not isinstance(moment, DateTime):
        raise ValueError(f"{string!r} is not a date. Write it as 2024-05-06 or 2024-05-06T07:08:09+00:00.")
    return moment


def from_timestamp(timestamp: float, tz: str | pendulum.Timezone = utc) -> DateTime:
    return pendulum.from_timestamp(timestamp, tz)


@overload
def coerce_datetime(v: None, tz: dt.tzinfo | None = None) -> None: ...
@overload
def coerce_datetime(v: dt.date | str, tz: dt.tzinfo | None = None) -> DateTime: ...
def coerce_datetime(v: dt.date | str | None, tz: dt.tzinfo | None = None) -> DateTime | None:
    """An aware pendulum datetime. One that has no time zone gets `tz`, or the default."""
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
    return None if value is None else coerce_datetime(value).in_timezone(utc)


@overload
def to_stdlib_utc(value: None) -> None: ...
@overload
def to_stdlib_utc(value: dt.date | str) -> dt.datetime: ...
def to_stdlib_utc(value: dt.date | str | None) -> dt.datetime | None:
    """A standard datetime in UTC, which is what messages and the timetables take."""
    if value is None:
        return None
    moment = coerce_datetime(value)
    # Files write datetime.min and datetime.max for "always", and a schedule has to look a little past each.
    moment = _EARLIEST if moment.year == 1 else _LATEST if moment.year == 9999 else moment.in_timezone(utc)
    return dt.datetime.combine(moment.date(), moment.time(), dt.UTC)


def to_timedelta(value: dt.timedelta | float, name: str = "A duration") -> dt.timedelta:
    """A standard timedelta, from one of any kind or from seconds."""
    if type(value) is dt.timedelta:
        return value
    if isinstance(value, dt.timedelta):
        return dt.timedelta(seconds=value.total_seconds())
    if isinstance(value, int | float):
        return dt.timedelta(seconds=value)
    raise TypeError(f"{name} is {value!r}. Use a timedelta, such as timedelta(minutes=5).")
