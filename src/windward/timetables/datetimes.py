"""Time zones from any library, reduced to something that can be stored."""

import os
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from windward.model.errors import ScheduleError, suggestion
from windward.model.schedules import Zone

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
