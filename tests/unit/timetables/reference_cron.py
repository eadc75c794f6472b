"""A slow, simple cron that checks the wall clock minute by minute. It shares no code with the real one."""

from datetime import datetime, timedelta
from functools import cache
from itertools import pairwise
from zoneinfo import ZoneInfo

MINUTE = timedelta(minutes=1)
PRESETS = {"@hourly": "0 * * * *", "@daily": "0 0 * * *"}


def ticks_between(cron: str, zone: str, first: datetime, last: datetime) -> list[datetime]:
    """Return every tick of a cron expression whose day of month and month are both `*`."""
    minute, hour, day, month, weekday = PRESETS.get(cron, cron).replace("SUN", "0").split()
    assert day == month == "*"
    minutes, hours, weekdays = _values(minute, 59), _values(hour, 23), _values(weekday, 6)

    def matches(wall: datetime) -> bool:
        return wall.minute in minutes and wall.hour in hours and wall.isoweekday() % 7 in weekdays

    clock = _wall_times(zone, first, last)
    final_pass = {wall: moment for moment, wall in clock}
    shown = {moment for moment, wall in clock if matches(wall) and (len(hours) == 24 or final_pass[wall] == moment)}
    moved = {
        jump + late
        for jump, late, wall in _skipped(clock)
        if matches(wall) and not any(jump <= tick <= jump + late for tick in shown)
    }
    return sorted(shown | moved)


def _values(field: str, highest: int) -> set[int]:
    values: set[int] = set()
    for item in field.split(","):
        span, _, step = item.replace("*", f"0-{highest}").partition("/")
        low, _, high = span.partition("-")
        values.update(range(int(low), int(high or low) + 1, int(step or 1)))
    return values


@cache
def _wall_times(zone: str, first: datetime, last: datetime) -> list[tuple[datetime, datetime]]:
    moments = (first + MINUTE * n for n in range((last - first) // MINUTE))
    return [(moment, moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None)) for moment in moments]


def _skipped(clock: list[tuple[datetime, datetime]]) -> list[tuple[datetime, timedelta, datetime]]:
    """Return each wall time that a clock change skips, as (time of the jump, offset into the gap, wall time)."""
    return [
        (jump, MINUTE * n, before + MINUTE * (n + 1))
        for (_, before), (jump, after) in pairwise(clock)
        if after - before > MINUTE
        for n in range((after - before) // MINUTE - 1)
    ]
