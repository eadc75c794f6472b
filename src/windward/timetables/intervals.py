"""Schedules whose runs cover the time from one tick to the next."""

from datetime import UTC, datetime

from windward.model.schedules import CalendarDelta, CronIntervals, DeltaIntervals, Interval, Span, Timing
from windward.timetables.spans import minus, months_in, nominal_length, plus
from windward.timetables.ticks import DeltaTicks, ticks_of

Tiled = CronIntervals | DeltaIntervals

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def next_interval(schedule: Tiled, timing: Timing, last: Interval | None, now: datetime) -> Interval | None:
    ticks = ticks_of(schedule)
    bounds = [timing.start] if timing.start else []
    if last:
        if not (resumed := _resume(schedule, last)):
            return None
        bounds.append(resumed)
    if not timing.catchup:
        bounds.append(_skip_missed(schedule, timing.start or (last.end if last else None), now))
    start = ticks.at_or_after(max(bounds)) if bounds else None
    if start is None or (timing.end and start > timing.end):
        return None
    end = ticks.after(start)
    return Interval(start, end) if end else None


def latest_interval(schedule: Tiled, at: datetime) -> Interval | None:
    """The last interval that is over at `at`."""
    ticks = ticks_of(schedule)
    end = ticks.at_or_before(at)
    start = end and ticks.before(end)
    return Interval(start, end) if start and end else None


def _resume(schedule: Tiled, last: Interval) -> datetime | None:
    """Where the interval after `last` starts. That is where `last` ends, unless the schedule has changed since."""
    ticks = ticks_of(schedule)
    tick = ticks.at_or_before(last.end) or last.end
    rewinds = isinstance(schedule, CronIntervals) and schedule.rewinds
    # No two runs may share a logical date.
    if tick == last.start or (tick < last.start and not rewinds):
        return ticks.after(tick)
    return tick


def _skip_missed(schedule: Tiled, origin: datetime | None, now: datetime) -> datetime:
    """Where the one interval that is still worth running starts."""
    if isinstance(schedule, CronIntervals):
        latest = latest_interval(schedule, now)
        return latest.start if latest else ticks_of(schedule).at_or_before(now) or now
    if schedule.months_from_start and months_in(schedule.delta):
        end = _last_step(origin, schedule.delta, now) if origin else now
    else:
        length = nominal_length(schedule.delta)
        end = now - (now - _EPOCH) % length if length else now
    return minus(end, schedule.delta)


def _last_step(origin: datetime, delta: Span, now: datetime) -> datetime:
    """The furthest that steps of `delta` get from `origin` without passing `now`."""
    ticks, moment = DeltaTicks(delta), origin
    while (step := ticks.after(moment)) and step <= now:
        moment = _leap(step, delta, now)
    return moment


def _leap(moment: datetime, delta: Span, now: datetime) -> datetime:
    """Take many steps at once, if they are whole months and no short month can change the day on the way."""
    months = months_in(delta)
    if moment.day > 28 or delta != CalendarDelta(years=months // 12, months=months % 12):
        return moment
    whole_months_left = max(12 * (now.year - moment.year) + now.month - moment.month - 1, 0)
    return plus(moment, CalendarDelta(months=whole_months_left - whole_months_left % months))
