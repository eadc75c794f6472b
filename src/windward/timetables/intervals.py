"""Schedules whose runs cover the time from one tick to the next."""

from datetime import UTC, datetime, timedelta

from windward.model.schedules import CalendarDelta, CronIntervals, DeltaIntervals, Interval, Span, Timing
from windward.timetables.spans import minus, months_in, nominal_length, plus
from windward.timetables.ticks import GRACE, DeltaTicks, Ticks, ticks_by_the_wall, ticks_of
from windward.timetables.zones import clock_change_near, tzinfo_of

Tiled = CronIntervals | DeltaIntervals

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def next_interval(schedule: Tiled, timing: Timing, last: Interval | None, now: datetime) -> Interval | None:
    start = _next_start(schedule, timing, last, now)
    if start is None or (timing.end and start > timing.end):
        return None
    end = ticks_of(schedule).after(start)
    return Interval(start, end) if end else None


def interval_asked_for(schedule: Tiled, at: datetime) -> Interval | None:
    """The last interval that is over at `at`. Just after the clocks skip a tick it can be empty, as in Airflow."""
    if isinstance(schedule, CronIntervals) and clock_change_near(tzinfo_of(schedule.zone), at) > timedelta(0):
        return _latest_interval(ticks_by_the_wall(schedule, at), at)
    return _latest_interval(ticks_of(schedule), at)


def _latest_interval(ticks: Ticks, at: datetime) -> Interval | None:
    end = ticks.at_or_before(at)
    start = end and ticks.before(end)
    return Interval(start, end) if start and end else None


def _next_start(schedule: Tiled, timing: Timing, last: Interval | None, now: datetime) -> datetime | None:
    ticks = ticks_of(schedule)
    bounds = [timing.start] if timing.start else []
    if last:
        # The last interval ends on a tick, unless the schedule has changed since.
        bounds.append(ticks.at_or_before(last.end) or last.end)
    if not timing.catchup:
        bounds.append(_skip_missed(schedule, timing.start or (last.end if last else None), now))
        if isinstance(schedule, CronIntervals) and not last:
            bounds.append(_late_beginning(schedule, timing.start, bounds[-1], now))
    start = ticks.at_or_after(max(bounds)) if bounds else None
    return ticks.after(start) if start and last and not _may_follow(schedule, last, start) else start


def _may_follow(schedule: Tiled, last: Interval, start: datetime) -> bool:
    """Whether the run after `last` may have `start` as its logical date. Two runs never share one."""
    if isinstance(schedule, CronIntervals) and schedule.rewinds:
        return start != last.start
    return start > last.start


def _skip_missed(schedule: Tiled, origin: datetime | None, now: datetime) -> datetime:
    """Where the one interval that is still worth running starts."""
    if isinstance(schedule, CronIntervals):
        latest = _latest_interval(ticks_of(schedule), now)
        return latest.start if latest else ticks_of(schedule).at_or_before(now) or now
    delta = schedule.delta
    if schedule.months_from_start and months_in(delta):
        return _step_to_latest(origin, delta, now) if origin else minus(now, delta)
    length = nominal_length(delta)
    return minus(now - (now - _EPOCH) % length if length else now, delta)


def _late_beginning(schedule: CronIntervals, start: datetime | None, latest: datetime, now: datetime) -> datetime:
    """Where a DAG that has missed its first run begins. One that is on time, or has run before, never skips a tick."""
    ticks = ticks_of(schedule)
    first, due = start and ticks.at_or_after(start), ticks.after(latest)
    missed = first and due and first < latest and due < now - GRACE
    shown = interval_asked_for(schedule, now) if missed else None
    return shown.start if shown else latest


def _step_to_latest(origin: datetime, delta: Span, now: datetime) -> datetime:
    """Step from `origin` to the start of the last interval that is over."""
    ticks = DeltaTicks(delta)
    start = end = origin
    while (step := ticks.after(end)) and step <= now:
        start, end = end, _leap(step, delta, now)
    # Airflow steps back from the end. Near a short month that can land after `start`, which would leave a gap.
    return min(start, minus(end, delta))


def _leap(moment: datetime, delta: Span, now: datetime) -> datetime:
    """Take many steps at once, if they are whole months and no short month can change the day on the way."""
    months = months_in(delta)
    if moment.day > 28 or delta != CalendarDelta(years=months // 12, months=months % 12):
        return moment
    whole_months_left = 12 * (now.year - moment.year) + now.month - moment.month - 1
    # Stop a step short, so that the caller still sees one whole interval.
    return plus(moment, CalendarDelta(months=months * max(whole_months_left // months - 1, 0)))
