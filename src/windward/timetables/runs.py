"""The questions that the rest of Windward asks of a schedule."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from msgspec.structs import replace

from windward.model.schedules import (
    Continuous,
    CronIntervals,
    CronTriggers,
    Custom,
    DeltaIntervals,
    DeltaTriggers,
    Events,
    Interval,
    Never,
    Once,
    Schedule,
    Span,
    Timing,
)
from windward.timetables.intervals import interval_asked_for, next_interval
from windward.timetables.spans import INSTANT, minus, plus
from windward.timetables.ticks import Periodic, ticks_of
from windward.timetables.triggers import Triggered, interval_at, next_trigger, reach_of


def next_run(timing: Timing, last: Interval | None, now: datetime) -> Interval | None:
    """The scheduled run that follows `last`, which is the one that fell due latest. None if the schedule is over."""
    match schedule := timing.schedule:
        case Never() | Custom():
            return None
        case Once():
            at = timing.start or now
            return None if last else _unless_over(Interval(at, at), timing)
        case Continuous():
            return _unless_over(_until_now(timing, last, now), timing)
        case CronIntervals() | DeltaIntervals():
            return next_interval(schedule, timing, last, now)
        case CronTriggers() | DeltaTriggers() | Events():
            return next_trigger(schedule, timing, last, now)


def manual_interval(schedule: Schedule, at: datetime) -> Interval:
    """The data that a run covers when someone asks for it at `at`."""
    match schedule:
        case CronIntervals() | DeltaIntervals():
            return interval_asked_for(schedule, at) or Interval(at, at)
        case Events(dates, restrict_to_events=True) if dates:
            return interval_at(schedule, ticks_of(schedule).at_or_before(at) or dates[0])
        case CronTriggers() | DeltaTriggers():
            return interval_at(schedule, at)
        case _:
            return Interval(at, at)


def is_periodic(schedule: Schedule) -> bool:
    """Whether the schedule has dates of its own, so that one can ask for the next or the previous."""
    return isinstance(schedule, Periodic)


def following(schedule: Schedule, moment: datetime) -> datetime | None:
    """The schedule's first logical date after `moment`, whatever the DAG's start and end."""
    if not isinstance(schedule, Periodic):
        return None
    tick = ticks_of(schedule).after(plus(moment, _lead(schedule)))
    return tick and minus(tick, _lead(schedule))


def preceding(schedule: Schedule, moment: datetime) -> datetime | None:
    """The schedule's last logical date before `moment`, whatever the DAG's start and end."""
    if not isinstance(schedule, Periodic):
        return None
    tick = ticks_of(schedule).before(plus(moment, _lead(schedule)))
    return tick and minus(tick, _lead(schedule))


def between(schedule: Schedule, start: datetime, end: datetime) -> Iterator[Interval]:
    """Every run whose logical date is from `start` to `end`."""
    first = plus(start, _lead(schedule)) if isinstance(schedule, Periodic) else start
    timing, run = Timing(schedule=schedule, start=first, catchup=True), None
    while (run := next_run(timing, run, start)) and run.start <= end:
        yield run


def latest_due(timing: Timing, last: Interval | None, now: datetime) -> Interval | None:
    """The last of the runs after `last` that are due at `now`."""
    latest = None
    if isinstance(timing.schedule, CronIntervals | CronTriggers):  # Jump where that is possible, and else step.
        run = next_run(replace(timing, catchup=False), last, min(now, timing.end or now))
        latest = run if run and run.due <= now else None
    elif (delta := fixed_delta(timing.schedule)) and (run := next_run(timing, last, now)) and run.due <= now:
        jump = min(now - run.due, (timing.end or now) - run.start) // delta * delta
        latest = Interval(run.start + jump, run.end + jump)
    while (run := next_run(timing, latest or last, now)) and run.due <= now and run != latest:
        latest = run
        if not isinstance(timing.schedule, Periodic):
            break
    return latest


def fixed_delta(schedule: Schedule) -> timedelta | None:
    """The time between runs, if it is always the same."""
    delta = schedule.delta if isinstance(schedule, DeltaIntervals | DeltaTriggers) else None
    return delta if isinstance(delta, timedelta) else None


def due_after(schedule: Schedule, moment: datetime) -> datetime | None:
    """When the schedule next makes a run after `moment`, whatever the DAG's start and end."""
    return ticks_of(schedule).after(moment) if isinstance(schedule, Periodic) else None


def _lead(schedule: Periodic) -> Span:
    return reach_of(schedule) if isinstance(schedule, Triggered) else timedelta(0)


def _until_now(timing: Timing, last: Interval | None, now: datetime) -> Interval:
    # An interval of no length must not hand its logical date on to the next.
    resumed = max(last.end, last.start + INSTANT) if last else None
    start = max(filter(None, (timing.start, resumed)), default=now)
    return Interval(start, max(start, now))


def _unless_over(interval: Interval, timing: Timing) -> Interval | None:
    return None if timing.end and interval.end > timing.end else interval
