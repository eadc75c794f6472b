"""Time zones, date arithmetic and date parsing. Arithmetic is done in UTC, so a day is always 24 hours."""

import contextlib
import os
import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from msgspec.structs import asdict

from windward.model.errors import ScheduleError, WindwardError, suggestion
from windward.model.i18n import Phrase
from windward.model.schedules import CalendarDelta, Span, Zone

if TYPE_CHECKING:
    from dateutil.relativedelta import relativedelta


#: The smallest difference between two datetimes.
MICROSECOND = timedelta(microseconds=1)

_DAY = timedelta(days=1)
_KOREAN_DATE = re.compile(r"(\d{4})\s*[년.]\s*(\d{1,2})\s*[월.]\s*(\d{1,2})\s*[일.]?")
_DATE_FORMAT_HINT = Phrase("Write it as 2024-05-06 or 2024-05-06T07:08:09+00:00.")


def zone_of(tz: tzinfo) -> Zone:
    """Convert a time zone from pendulum, zoneinfo, pytz, dateutil or `datetime` to a name or offset to store."""
    if name := _iana_name(tz):
        return name
    # `utcoffset(None)` returns an offset only for a fixed-offset zone.
    offset = tz.utcoffset(None)
    if offset is None:
        raise ScheduleError(
            f"The time zone {tz!r} has no IANA name, so its clock changes cannot be stored. "
            "Use a named zone, such as pendulum.timezone('Europe/Paris')."
        )
    return int(offset.total_seconds()) or "UTC"


def tzinfo_of(zone: Zone) -> tzinfo:
    """Return the `tzinfo` for a stored zone, or raise ScheduleError if there is no such zone."""
    if isinstance(zone, int):
        try:
            return timezone(timedelta(seconds=zone))
        except ValueError:
            raise ScheduleError(f"The time zone offset {zone} is a day or more. Give seconds east of UTC.") from None
    if zone.upper() == "UTC":
        return UTC
    try:
        return ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        fix = suggestion(zone, available_timezones(), "Use an IANA name, such as 'Europe/Paris'.")
        raise ScheduleError(f"There is no time zone called {zone!r}. {fix}") from None


def offsets_near(tz: tzinfo, moment: datetime) -> tuple[timedelta, timedelta]:
    """Return the UTC offsets before and after a clock change near `moment`, or the same offset twice.

    A change is near if it is no further away than its own size, which is usually an hour.
    """
    change = abs(_offset(tz, moment + _DAY) - _offset(tz, moment - _DAY))
    return _offset(tz, moment - change), _offset(tz, moment + change)


def clock_change_near(tz: tzinfo, moment: datetime) -> timedelta:
    """Return how far the clocks go forward near `moment`: negative if they go back, and usually zero."""
    before, after = offsets_near(tz, moment)
    return after - before


def to_span(delta: "timedelta | relativedelta") -> Span:
    """Convert a `timedelta` or a `relativedelta` to a span that can be stored."""
    if isinstance(delta, timedelta):
        # A plain copy, since pendulum's subclass cannot be stored.
        return timedelta(seconds=delta.total_seconds())
    whole = delta.normalized()
    fields = {name: getattr(whole, name) for name in CalendarDelta.__struct_fields__}
    if whole.weekday is not None:
        fields["weekday"] = (whole.weekday.weekday, whole.weekday.n or 1)
    return CalendarDelta(**fields)


def plus(moment: datetime, span: Span) -> datetime:
    """Add a span to a time."""
    return moment + (span if isinstance(span, timedelta) else _relativedelta(span))


def minus(moment: datetime, span: Span) -> datetime:
    """Subtract a span from a time."""
    return moment - (span if isinstance(span, timedelta) else _relativedelta(span))


def months_in(span: Span) -> int:
    """Return the years and months of a span, as a number of months."""
    return 0 if isinstance(span, timedelta) else 12 * span.years + span.months


def nominal_length(span: Span) -> timedelta:
    """Return the length of a span, counting a month as 30 days and a year as 365."""
    if isinstance(span, timedelta):
        return span
    days = 365 * span.years + 30 * span.months + span.days
    return timedelta(days, span.seconds, span.microseconds, hours=span.hours, minutes=span.minutes)


def parse_datetime(text: str, zone: tzinfo) -> datetime:
    """Parse a date that a user typed, and return it in UTC. Without an offset it is read in `zone`."""
    text = text.strip()
    try:
        moment = _parse_text(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone, fold=1)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise WindwardError(Phrase("{text!r} is not a date. {fix}", text=text[:60], fix=_DATE_FORMAT_HINT)) from None


def _offset(tz: tzinfo, moment: datetime) -> timedelta:
    return moment.astimezone(tz).utcoffset() or timedelta(0)


def _iana_name(tz: tzinfo) -> str | None:
    # zoneinfo and pendulum have `key`, pytz has `zone`, and dateutil has only the path of the zone's file.
    name: str | None = getattr(tz, "key", None) or getattr(tz, "zone", None) or getattr(tz, "_filename", None)
    if type(tz).__name__ == "tzlocal":
        name = os.environ.get("TZ", "").removeprefix(":") or "/etc/localtime"
    if name and os.path.isabs(name):
        name = _zone_name_in_path(name) or _zone_name_in_path(os.path.realpath(name))
    return name if name and _zone_exists(name) else None


def _zone_name_in_path(path: str) -> str:
    return path.partition("/zoneinfo/")[2]


def _zone_exists(name: str) -> bool:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return False
    return True


@lru_cache(maxsize=256)
def _relativedelta(span: CalendarDelta) -> "relativedelta":
    from dateutil.relativedelta import relativedelta, weekday

    fields = asdict(span)
    if span.weekday is not None:
        fields["weekday"] = weekday(*span.weekday)
    return relativedelta(**fields)


def _parse_text(text: str) -> datetime:
    """Parse a date in ISO or any common format. Reject one that is incomplete, or whose day and month are ambiguous."""
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    from dateutil import parser  # Slow to import, and ISO dates do not need it.

    normalized = _KOREAN_DATE.sub(r"\1-\2-\3 ", text[:100])
    year_first = bool(re.match(r"\d{4}", normalized))
    # Parsing with two different defaults reveals any part of the date that is missing.
    one = parser.parse(normalized, default=datetime(2000, 1, 1), tzinfos=_reject_zone_names)
    other = parser.parse(normalized, default=datetime(2004, 3, 3), tzinfos=_reject_zone_names, dayfirst=not year_first)
    if not re.search(r"\d{4}", normalized) or {one.day, one.month} != {other.day, other.month}:
        raise ValueError(text)
    if one != other:
        readings = {"one": f"{one:%d %B}", "other": f"{other:%d %B}"}
        raise WindwardError(
            Phrase("{text!r} could be {one} or {other}. {fix}", text=text, fix=_DATE_FORMAT_HINT, **readings)
        )
    return one


def _reject_zone_names(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        problem = Phrase(
            "The time zone {name} means different things in different places. {fix}", name=name, fix=_DATE_FORMAT_HINT
        )
        raise WindwardError(problem)
    return offset
