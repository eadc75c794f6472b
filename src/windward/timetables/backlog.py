"""How many runs are due, without listing them: a paused DAG can owe a million."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache

from windward.model.schedules import Backlog, CronIntervals, CronTriggers, Interval, Timing
from windward.timetables.cron import parse
from windward.timetables.runs import fixed_delta, latest_due, next_run
from windward.timetables.spans import INSTANT
from windward.timetables.ticks import ticks_of
from windward.timetables.zones import tzinfo_of


def backlog(timing: Timing, last: Interval | None, now: datetime) -> Backlog | None:
    """Of the runs after `last`."""
    first = next_run(timing, last, now)
    if not first or first.due > now:
        return None
    final = latest_due(timing, last, now) or first
    return Backlog(_count(timing, first, final), first, final)


def last_skipped(timing: Timing, last: Interval | None, now: datetime, *, keep_latest: bool) -> Interval | None:
    """Return the run from which the schedule goes on if the due runs are skipped, or all but the latest."""
    latest = latest_due(timing, last, now)
    if latest and keep_latest:
        latest = latest_due(timing, last, latest.due - INSTANT)
    return latest or last


@lru_cache(maxsize=4096)
def _count(timing: Timing, first: Interval, final: Interval) -> int:
    if first.due >= final.due:
        return 1
    if delta := fixed_delta(timing.schedule):
        return (final.due - first.due) // delta + 1
    match schedule := timing.schedule:
        case CronIntervals(cron, zone) | CronTriggers([cron], zone):
            tz, count, tick = tzinfo_of(zone), 0, first.due
            while tick <= final.due:
                # By the wall for as long as the clocks keep their offset, and tick by tick where they change it.
                end = ticks_of(schedule).at_or_before(_steady_until(tick, final.due, zone)) or tick
                walls = (each.astimezone(tz).replace(tzinfo=None) for each in (tick, end))
                count += parse(cron).count(*walls) if end > tick else 1
                tick = ticks_of(schedule).after(end) or datetime.max.replace(tzinfo=UTC)
            return count
    count, run = 1, first
    while (following := next_run(timing, run, final.due)) and run.due < following.due <= final.due:
        count, run = count + 1, following
    return count


def _steady_until(start: datetime, end: datetime, zone: str | int) -> datetime:
    tz, hours = tzinfo_of(zone), timedelta(hours=3)
    offset = (start - hours).astimezone(tz).utcoffset()
    for step in (timedelta(days=7), hours):
        while start < end and (min(start + step, end) + hours).astimezone(tz).utcoffset() == offset:
            start = min(start + step, end)
    return start
