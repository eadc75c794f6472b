"""Schedules whose runs happen at a tick, whatever came before it."""

from datetime import datetime, timedelta

from windward.model.schedules import CronTriggers, DeltaTriggers, Events, Interval, Span, Timing
from windward.timetables.partitions import partition_made_at
from windward.timetables.spans import minus
from windward.timetables.ticks import GRACE, Ticks, cron_ticks, ticks_by_the_wall, ticks_of

Triggered = CronTriggers | DeltaTriggers | Events


def next_trigger(schedule: Triggered, timing: Timing, last: Interval | None, now: datetime) -> Interval | None:
    tick = _next_tick(schedule, timing, last, now)
    if tick is None or (timing.end and tick > timing.end):
        return None
    if isinstance(schedule, CronTriggers) and schedule.key_format is not None:
        return partition_made_at(schedule, tick)
    return interval_at(schedule, tick)


def interval_at(schedule: Triggered, tick: datetime) -> Interval:
    return Interval(minus(tick, reach_of(schedule)), tick)


def reach_of(schedule: Triggered) -> Span:
    """How long before its tick a run's logical date lies."""
    return timedelta(0) if isinstance(schedule, Events) else schedule.interval


def _next_tick(schedule: Triggered, timing: Timing, last: Interval | None, now: datetime) -> datetime | None:
    ticks = ticks_of(schedule)
    if last:
        in_turn = ticks.after(last.end)
        if in_turn and timing.start and in_turn < timing.start:
            in_turn = ticks.at_or_after(timing.start)
    elif timing.start:
        in_turn = ticks.at_or_after(timing.start)
    else:
        return _first_tick(schedule, timing.catchup, now)
    if in_turn is None or in_turn >= now or timing.catchup:
        return in_turn
    tick = _skip_missed(schedule, in_turn, now)
    if isinstance(schedule, CronTriggers) and not last and tick and in_turn < tick < now - GRACE:
        # Only a DAG that has missed its first run: one that is on time, or has run before, never skips a tick.
        return max(tick, ticks_by_the_wall(schedule, now).at_or_before(now) or tick)
    return tick


def _skip_missed(schedule: Triggered, overdue: datetime, now: datetime) -> datetime | None:
    ticks = ticks_of(schedule)
    match schedule:
        case CronTriggers():
            return ticks.at_or_before(now)
        case DeltaTriggers():
            # Starting afresh from `now` each time would add the scheduler's delay to every period.
            just_late = now < min(overdue + GRACE, ticks.after(overdue) or now)
            return overdue if just_late else now
        case Events():
            return ticks.at_or_after(max(overdue, now - GRACE))


def _first_tick(schedule: Triggered, catchup: bool, now: datetime) -> datetime | None:
    """Where to begin with neither a start date nor an earlier run to count from."""
    match schedule:
        case CronTriggers(crons, zone):
            each = (_fresh_tick(cron_ticks(cron, zone), schedule.run_immediately, now) for cron in crons)
            recent = max(filter(None, each), default=None)
            return recent or ticks_of(schedule).after(now)
        case DeltaTriggers():
            return now
        case Events(dates):
            return next((date for date in dates if catchup or date >= now - GRACE), None)


def _fresh_tick(ticks: Ticks, run_immediately: bool | timedelta, now: datetime) -> datetime | None:
    """The latest tick, if it is recent enough to get a run."""
    latest = ticks.at_or_before(now)
    if latest is None or run_immediately is True:
        return latest
    if isinstance(run_immediately, timedelta):
        limit = max(run_immediately, GRACE)
    else:
        period = (ticks.after(latest) or latest) - latest
        limit = max(period / 10, timedelta(minutes=5))
    return latest if now - latest <= limit else None
