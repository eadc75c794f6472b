"""Time zones, date arithmetic and the parsing of dates."""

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


_DAY = timedelta(days=1)


def zone_of(tz: tzinfo) -> Zone:
    """Identify a zone from pendulum, zoneinfo, pytz, dateutil or `datetime.timezone`."""
    if name := _name_of(tz):
        return name
    # Only a zone whose offset never changes can give it without a date.
    offset = tz.utcoffset(None)
    if offset is None:
        raise ScheduleError(
            f"The time zone {tz!r} has no IANA name, so its clock changes cannot be stored. "
            "Use a named zone, such as pendulum.timezone('Europe/Paris')."
        )
    return int(offset.total_seconds()) or "UTC"


def tzinfo_of(zone: Zone) -> tzinfo:
    if isinstance(zone, int):
        return _fixed(zone)
    if zone.upper() == "UTC":
        return UTC
    try:
        return ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        fix = suggestion(zone, available_timezones(), "Use an IANA name, such as 'Europe/Paris'.")
        raise ScheduleError(f"There is no time zone called {zone!r}. {fix}") from None


def offsets_near(tz: tzinfo, moment: datetime) -> tuple[timedelta, timedelta]:
    """The offsets before and after a clock change that lies within its own length of `moment`; else one, twice."""
    change = abs(_offset(tz, moment + _DAY) - _offset(tz, moment - _DAY))
    return _offset(tz, moment - change), _offset(tz, moment + change)


def clock_change_near(tz: tzinfo, moment: datetime) -> timedelta:
    """How far the clocks go forward next to `moment`: negative when they go back, and nearly always zero."""
    before, after = offsets_near(tz, moment)
    return after - before


def _offset(tz: tzinfo, moment: datetime) -> timedelta:
    return moment.astimezone(tz).utcoffset() or timedelta(0)


def _fixed(seconds: int) -> tzinfo:
    try:
        return timezone(timedelta(seconds=seconds))
    except ValueError:
        raise ScheduleError(f"The time zone offset {seconds} is a day or more. Give seconds east of UTC.") from None


def _name_of(tz: tzinfo) -> str | None:
    # zoneinfo and pendulum say `key`, pytz says `zone`, and dateutil remembers only the file that it read.
    name: str | None = getattr(tz, "key", None) or getattr(tz, "zone", None) or getattr(tz, "_filename", None)
    if type(tz).__name__ == "tzlocal":
        name = os.environ.get("TZ", "").removeprefix(":") or "/etc/localtime"
    if name and os.path.isabs(name):
        name = _name_in(name) or _name_in(os.path.realpath(name))
    return name if name and _exists(name) else None


def _name_in(path: str) -> str:
    return path.partition("/zoneinfo/")[2]


def _exists(name: str) -> bool:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return False
    return True


#: The least difference between two datetimes.
MICROSECOND = timedelta(microseconds=1)


def to_span(delta: "timedelta | relativedelta") -> Span:
    if isinstance(delta, timedelta):
        # A plain copy, since pendulum's subclass cannot be stored.
        return timedelta(seconds=delta.total_seconds())
    whole = delta.normalized()
    fields = {name: getattr(whole, name) for name in CalendarDelta.__struct_fields__}
    if whole.weekday is not None:
        fields["weekday"] = (whole.weekday.weekday, whole.weekday.n or 1)
    return CalendarDelta(**fields)


def plus(moment: datetime, span: Span) -> datetime:
    return moment + (span if isinstance(span, timedelta) else _relativedelta(span))


def minus(moment: datetime, span: Span) -> datetime:
    return moment - (span if isinstance(span, timedelta) else _relativedelta(span))


def months_in(span: Span) -> int:
    return 0 if isinstance(span, timedelta) else 12 * span.years + span.months


def nominal_length(span: Span) -> timedelta:
    """The length of `span`, if every month had 30 days and every year 365."""
    if isinstance(span, timedelta):
        return span
    days = 365 * span.years + 30 * span.months + span.days
    return timedelta(days, span.seconds, span.microseconds, hours=span.hours, minutes=span.minutes)


@lru_cache(maxsize=256)
def _relativedelta(span: CalendarDelta) -> "relativedelta":
    from dateutil.relativedelta import relativedelta, weekday

    fields = asdict(span)
    if span.weekday is not None:
        fields["weekday"] = weekday(*span.weekday)
    return relativedelta(**fields)


_KOREAN = re.compile(r"(\d{4})\s*[년.]\s*(\d{1,2})\s*[월.]\s*(\d{1,2})\s*[일.]?")
_HOW = Phrase("Write it as 2024-05-06 or 2024-05-06T07:08:09+00:00.")


def parse_datetime(text: str, zone: tzinfo) -> datetime:
    """In UTC. A date without an offset is taken in `zone`."""
    text = text.strip()
    try:
        moment = _read(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone, fold=1)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise WindwardError(Phrase("{text!r} is not a date. {fix}", text=text[:60], fix=_HOW)) from None


def _read(text: str) -> datetime:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    from dateutil import parser  # Slow to import, and ISO dates do not need it.

    spelled = _KOREAN.sub(r"\1-\2-\3 ", text[:100])
    year_first = bool(re.match(r"\d{4}", spelled))
    # Two different defaults show up any part of the date that the text leaves out.
    one = parser.parse(spelled, default=datetime(2000, 1, 1), tzinfos=_only_offsets)
    other = parser.parse(spelled, default=datetime(2004, 3, 3), tzinfos=_only_offsets, dayfirst=not year_first)
    if not re.search(r"\d{4}", spelled) or {one.day, one.month} != {other.day, other.month}:
        raise ValueError(text)
    if one != other:
        readings = {"one": f"{one:%d %B}", "other": f"{other:%d %B}"}
        raise WindwardError(Phrase("{text!r} could be {one} or {other}. {fix}", text=text, fix=_HOW, **readings))
    return one


def _only_offsets(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise WindwardError(
            Phrase("The time zone {name} means different things in different places. {fix}", name=name, fix=_HOW)
        )
    return offset
