"""Compute the runs of a schedule: the next one, those in a range, those that are due, and the period of each.

Nothing in this package reads the clock, and all datetimes are in UTC.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from windward.model import schedules
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.timetables import datetimes
from windward.timetables.datetimes import MICROSECOND as MICROSECOND, minus, months_in, plus, tzinfo_of as tzinfo_of
from windward.timetables.descriptions import cron_of as cron_of, describe as describe, summary as summary
from windward.timetables.ticks import GRACE, PeriodicSchedule, Ticks, cron_ticks, parse_cron, ticks_of, wall_clock_ticks

TriggerSchedule = schedules.CronTriggerSchedule | schedules.DeltaTriggerSchedule | schedules.Events
DeltaSchedule = schedules.DeltaIntervalSchedule | schedules.DeltaTriggerSchedule
IntervalSchedule = schedules.CronIntervalSchedule | schedules.DeltaIntervalSchedule

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
#: The start of the period that ends at a schedule's first tick.
_EARLIEST = datetime(1, 1, 2, tzinfo=UTC)
#: The same periods are needed whenever an awaited run changes, and computing them from a cron is slow.
_PERIOD_CACHE_SIZE = 16_384


def partitions_between(
    schedule: schedules.CronTriggerSchedule, start: datetime, end: datetime, now: datetime
) -> Iterator[schedules.Interval]:
    """Return the partitioned runs in a range that are due by `now`. The range is in wall-clock time, as keys are."""
    ticks, zone = ticks_of(schedule), tzinfo_of(schedule.zone)
    date = ticks.at_or_after(start.replace(tzinfo=zone).astimezone(UTC))
    while date and date.astimezone(zone).replace(tzinfo=UTC) <= end:
        if (_shift_ticks(schedule, date, -schedule.partition_offset) or date) > now:
            return
        yield _partition_run(schedule, min(date, now), date)
        date = ticks.after(date)


def partition_date(schedule: schedules.CronTriggerSchedule, key: str) -> datetime:
    """Return the date of a partition key, or raise if the key is not in the schedule's `key_format`."""
    try:
        date = datetime.strptime(key, schedule.key_format or "")
        return date.replace(tzinfo=date.tzinfo or tzinfo_of(schedule.zone), fold=1).astimezone(UTC)
    except (ValueError, OverflowError):
        raise WindwardError(
            Phrase(
                "The partition key {key!r} is not a date in the timetable's key_format. Write it as {key_format}.",
                key=key,
                key_format=schedule.key_format,
            )
        ) from None


def interval_ending_at(schedule: TriggerSchedule, tick: datetime) -> schedules.Interval:
    """Return the data interval of the run at a tick."""
    return schedules.Interval(minus(tick, interval_length(schedule)), tick)


def interval_length(schedule: TriggerSchedule) -> schedules.Span:
    """Return the length of a run's data interval, which is how far its logical date is before its tick."""
    return timedelta(0) if isinstance(schedule, schedules.Events) else schedule.interval


def next_run(timing: schedules.Timing, last: schedules.Interval | None, now: datetime) -> schedules.Interval | None:
    """Return the scheduled run after `last`, the latest one so far, or None if the schedule has no more."""
    match schedule := timing.schedule:
        case schedules.Never() | schedules.Custom():
            return None
        case schedules.Once():
            at = timing.start or now
            return None if last else _unless_past_end(schedules.Interval(at, at), timing)
        case schedules.Continuous():
            return _unless_past_end(_continuous_interval(timing, last, now), timing)
        case schedules.CronIntervalSchedule() | schedules.DeltaIntervalSchedule():
            return _next_interval_run(schedule, timing, last, now)
        case schedules.CronTriggerSchedule() | schedules.DeltaTriggerSchedule() | schedules.Events():
            return _next_trigger_run(schedule, timing, last, now)


def manual_interval(schedule: schedules.Schedule, at: datetime) -> schedules.Interval:
    """Return the data interval of a run that is triggered manually at `at`."""
    match schedule:
        case schedules.CronIntervalSchedule() | schedules.DeltaIntervalSchedule():
            return _interval_before(schedule, at) or schedules.Interval(at, at)
        case schedules.Events(dates, restrict_to_events=True) if dates:
            return interval_ending_at(schedule, ticks_of(schedule).at_or_before(at) or dates[0])
        case schedules.CronTriggerSchedule() | schedules.DeltaTriggerSchedule():
            return interval_ending_at(schedule, at)
        case _:
            return schedules.Interval(at, at)


def is_periodic(schedule: schedules.Schedule) -> bool:
    """Return whether the schedule has ticks, and so a next and a previous date."""
    return isinstance(schedule, PeriodicSchedule)


def next_logical_date(schedule: schedules.Schedule, moment: datetime) -> datetime | None:
    """Return the schedule's first logical date after `moment`, ignoring the DAG's start and end dates."""
    if not isinstance(schedule, PeriodicSchedule):
        return None
    tick = ticks_of(schedule).after(plus(moment, _logical_date_offset(schedule)))
    return tick and minus(tick, _logical_date_offset(schedule))


def previous_logical_date(schedule: schedules.Schedule, moment: datetime) -> datetime | None:
    """Return the schedule's last logical date before `moment`, ignoring the DAG's start and end dates."""
    if not isinstance(schedule, PeriodicSchedule):
        return None
    tick = ticks_of(schedule).before(plus(moment, _logical_date_offset(schedule)))
    return tick and minus(tick, _logical_date_offset(schedule))


def runs_between(schedule: schedules.Schedule, start: datetime, end: datetime) -> Iterator[schedules.Interval]:
    """Yield every run whose logical date is from `start` to `end`."""
    first = plus(start, _logical_date_offset(schedule)) if isinstance(schedule, PeriodicSchedule) else start
    timing, run = schedules.Timing(schedule=schedule, start=first, catchup=True), None
    while (run := next_run(timing, run, start)) and run.start <= end:
        yield run


def latest_due(timing: schedules.Timing, last: schedules.Interval | None, now: datetime) -> schedules.Interval | None:
    """Return the latest run after `last` that is due at `now`, if any."""
    latest = None
    # Jump close to it where possible, then step.
    if isinstance(timing.schedule, schedules.CronIntervalSchedule | schedules.CronTriggerSchedule):
        run = next_run(replace(timing, catchup=False), last, min(now, timing.end or now))
        latest = run if run and run.due <= now else None
    elif (delta := fixed_delta(timing.schedule)) and (run := next_run(timing, last, now)) and run.due <= now:
        jump = min(now - run.due, (timing.end or now) - run.start) // delta * delta
        latest = schedules.Interval(run.start + jump, run.end + jump)
    while (run := next_run(timing, latest or last, now)) and run.due <= now and run != latest:
        latest = run
        if not isinstance(timing.schedule, PeriodicSchedule):
            break
    return latest


def fixed_delta(schedule: schedules.Schedule) -> timedelta | None:
    """Return the time between runs if it is constant, or else None."""
    if not isinstance(schedule, schedules.DeltaIntervalSchedule | schedules.DeltaTriggerSchedule):
        return None
    return schedule.delta if isinstance(schedule.delta, timedelta) else None


def next_due_time(schedule: schedules.Schedule, moment: datetime) -> datetime | None:
    """Return when the schedule next makes a run after `moment`, ignoring the DAG's start and end dates."""
    return ticks_of(schedule).after(moment) if isinstance(schedule, PeriodicSchedule) else None


def backlog(timing: schedules.Timing, last: schedules.Interval | None, now: datetime) -> schedules.Backlog | None:
    """Return the count, first and last of the due runs after `last`. It does not list them: there can be millions."""
    first = next_run(timing, last, now)
    if not first or first.due > now:
        return None
    final = latest_due(timing, last, now) or first
    return schedules.Backlog(_count_runs(timing, first, final), first, final)


def last_skipped(
    timing: schedules.Timing, last: schedules.Interval | None, now: datetime, *, keep_latest: bool
) -> schedules.Interval | None:
    """Return the run to continue the schedule from, in order to skip all due runs or all but the latest."""
    latest = latest_due(timing, last, now)
    if latest and keep_latest:
        latest = latest_due(timing, last, latest.due - MICROSECOND)
    return latest or last


def _partition_run(schedule: schedules.CronTriggerSchedule, due: datetime, date: datetime) -> schedules.Interval:
    key = date.astimezone(tzinfo_of(schedule.zone)).strftime(schedule.key_format or "")
    return schedules.Interval(due, due, partition_key=key, partition_date=date, dated=False)


def _shift_ticks(schedule: schedules.CronTriggerSchedule, tick: datetime, count: int) -> datetime | None:
    """Move `count` ticks forward, or back if it is negative. Return None if the ticks run out."""
    ticks = ticks_of(schedule)
    step = ticks.after if count > 0 else ticks.before
    moved: datetime | None = tick
    for _ in range(abs(count)):
        moved = moved and step(moved)
    return moved


def _next_trigger_run(
    schedule: TriggerSchedule, timing: schedules.Timing, last: schedules.Interval | None, now: datetime
) -> schedules.Interval | None:
    """Return the next run of a schedule whose runs happen at a tick."""
    tick = _next_tick(schedule, timing, last, now)
    if tick is None or (timing.end and tick > timing.end):
        return None
    if isinstance(schedule, schedules.CronTriggerSchedule) and schedule.key_format is not None:
        date = _shift_ticks(schedule, tick, schedule.partition_offset)  # None if it is outside the cron's range.
        return _partition_run(schedule, tick, date) if date else None
    return interval_ending_at(schedule, tick)


def _next_tick(
    schedule: TriggerSchedule, timing: schedules.Timing, last: schedules.Interval | None, now: datetime
) -> datetime | None:
    ticks = ticks_of(schedule)
    if last:
        expected = ticks.after(last.end)
        if expected and timing.start and expected < timing.start:
            expected = ticks.at_or_after(timing.start)
    elif timing.start:
        expected = ticks.at_or_after(timing.start)
    else:
        return _first_tick(schedule, timing.catchup, now)
    if expected is None or expected >= now or timing.catchup:
        return expected
    tick = _skip_missed_ticks(schedule, expected, now)
    if isinstance(schedule, schedules.CronTriggerSchedule) and not last and tick and expected < tick < now - GRACE:
        # Follow Airflow near a clock change only if the DAG missed its first run. Otherwise no tick may be skipped.
        return max(tick, wall_clock_ticks(schedule, now).at_or_before(now) or tick)
    return tick


def _skip_missed_ticks(schedule: TriggerSchedule, overdue: datetime, now: datetime) -> datetime | None:
    """Return the tick to run next without catch-up, when the `overdue` tick has passed."""
    ticks = ticks_of(schedule)
    match schedule:
        case schedules.CronTriggerSchedule():
            return ticks.at_or_before(now)
        case schedules.DeltaTriggerSchedule():
            # Counting from `now` each time would add the scheduler's delay to every period.
            just_late = now < min(overdue + GRACE, ticks.after(overdue) or now)
            return overdue if just_late else now
        case schedules.Events():
            return ticks.at_or_after(max(overdue, now - GRACE))


def _first_tick(schedule: TriggerSchedule, catchup: bool, now: datetime) -> datetime | None:
    """Return the first tick of a DAG that has neither a start date nor an earlier run."""
    match schedule:
        case schedules.CronTriggerSchedule(crons, zone):
            ticks = (_recent_tick(cron_ticks(cron, zone), schedule.run_immediately, now) for cron in crons)
            recent = max(filter(None, ticks), default=None)
            return recent or ticks_of(schedule).after(now)
        case schedules.DeltaTriggerSchedule():
            return now
        case schedules.Events(dates):
            return next((date for date in dates if catchup or date >= now - GRACE), None)


def _recent_tick(ticks: Ticks, run_immediately: bool | timedelta, now: datetime) -> datetime | None:
    """Return the latest tick if it is recent enough to get a run, or else None."""
    latest = ticks.at_or_before(now)
    if latest is None or run_immediately is True:
        return latest
    if isinstance(run_immediately, timedelta):
        limit = max(run_immediately, GRACE)
    else:
        period = (ticks.after(latest) or latest) - latest
        limit = max(period / 10, timedelta(minutes=5))
    return latest if now - latest <= limit else None


def _next_interval_run(
    schedule: IntervalSchedule, timing: schedules.Timing, last: schedules.Interval | None, now: datetime
) -> schedules.Interval | None:
    """Return the next run of a schedule whose runs cover the time from one tick to the next."""
    start = _next_start(schedule, timing, last, now)
    if start is None or (timing.end and start > timing.end):
        return None
    end = ticks_of(schedule).after(start)
    return schedules.Interval(start, end) if end else None


def _interval_before(schedule: IntervalSchedule, at: datetime) -> schedules.Interval | None:
    """Return the last interval that has ended at `at`. As in Airflow, it can be empty after a skipped hour."""
    if isinstance(schedule, schedules.CronIntervalSchedule):
        change = datetimes.clock_change_near(tzinfo_of(schedule.zone), at)
        if change > timedelta(0):
            return _latest_interval(wall_clock_ticks(schedule, at), at)
    return _latest_interval(ticks_of(schedule), at)


def _latest_interval(ticks: Ticks, at: datetime) -> schedules.Interval | None:
    end = ticks.at_or_before(at)
    start = end and ticks.before(end)
    return schedules.Interval(start, end) if start and end else None


def _next_start(
    schedule: IntervalSchedule, timing: schedules.Timing, last: schedules.Interval | None, now: datetime
) -> datetime | None:
    ticks = ticks_of(schedule)
    bounds = [timing.start] if timing.start else []
    if last:
        # The last interval ends on a tick, unless the schedule has changed since.
        bounds.append(ticks.at_or_before(last.end) or last.end)
    if not timing.catchup:
        bounds.append(_skip_missed_intervals(schedule, timing.start or (last.end if last else None), now))
        if isinstance(schedule, schedules.CronIntervalSchedule) and not last:
            bounds.append(_first_start_after_miss(schedule, timing.start, bounds[-1], now))
    start = ticks.at_or_after(max(bounds)) if bounds else None
    return ticks.after(start) if start and last and not _may_follow(schedule, last, start) else start


def _may_follow(schedule: IntervalSchedule, last: schedules.Interval, start: datetime) -> bool:
    """Return whether the run after `last` may have `start` as its logical date. Two runs never share one."""
    if isinstance(schedule, schedules.CronIntervalSchedule) and schedule.rewinds:
        return start != last.start
    return start > last.start


def _skip_missed_intervals(schedule: IntervalSchedule, origin: datetime | None, now: datetime) -> datetime:
    """Return the start of the latest complete interval, which is the only one to run without catch-up."""
    if isinstance(schedule, schedules.CronIntervalSchedule):
        latest = _latest_interval(ticks_of(schedule), now)
        return latest.start if latest else ticks_of(schedule).at_or_before(now) or now
    delta = schedule.delta
    if schedule.months_from_start and months_in(delta):
        return _step_to_latest(schedule, origin, now) if origin else minus(now, delta)
    length = datetimes.nominal_length(delta)
    return minus(now - (now - _EPOCH) % length if length else now, delta)


def _first_start_after_miss(
    schedule: schedules.CronIntervalSchedule, start: datetime | None, latest: datetime, now: datetime
) -> datetime:
    """Return the first interval's start. If the DAG missed its first run, follow Airflow near a clock change."""
    ticks = ticks_of(schedule)
    first, due = start and ticks.at_or_after(start), ticks.after(latest)
    missed = first and due and first < latest and due < now - GRACE
    wall_clock_interval = _interval_before(schedule, now) if missed else None
    return wall_clock_interval.start if wall_clock_interval else latest


def _step_to_latest(schedule: schedules.DeltaIntervalSchedule, origin: datetime, now: datetime) -> datetime:
    """Step from `origin` by the schedule's delta, and return the start of the last complete interval."""
    ticks, delta = ticks_of(schedule), schedule.delta
    start = end = origin
    while (step := ticks.after(end)) and step <= now:
        start, end = end, _skip_months(step, delta, now)
    # Airflow steps back from the end. Near a short month that can land after `start`, which would leave a gap.
    return min(start, minus(end, delta))


def _skip_months(moment: datetime, delta: schedules.Span, now: datetime) -> datetime:
    """Advance many steps at once, if they are whole months and no short month can change the day."""
    months = months_in(delta)
    if moment.day > 28 or delta != schedules.CalendarDelta(years=months // 12, months=months % 12):
        return moment
    whole_months_left = 12 * (now.year - moment.year) + now.month - moment.month - 1
    # Stop a step short, so that the caller still sees one whole interval.
    return plus(moment, schedules.CalendarDelta(months=months * max(whole_months_left // months - 1, 0)))


def _logical_date_offset(schedule: PeriodicSchedule) -> schedules.Span:
    """Return how far a run's logical date is before its tick."""
    return interval_length(schedule) if isinstance(schedule, TriggerSchedule) else timedelta(0)


def _continuous_interval(
    timing: schedules.Timing, last: schedules.Interval | None, now: datetime
) -> schedules.Interval:
    # After an empty interval, the next run still needs a new logical date.
    resumed = max(last.end, last.start + MICROSECOND) if last else None
    start = max(filter(None, (timing.start, resumed)), default=now)
    return schedules.Interval(start, max(start, now))


def _unless_past_end(interval: schedules.Interval, timing: schedules.Timing) -> schedules.Interval | None:
    return None if timing.end and interval.end > timing.end else interval


@lru_cache(maxsize=4096)
def _count_runs(timing: schedules.Timing, first: schedules.Interval, final: schedules.Interval) -> int:
    if first.due >= final.due:
        return 1
    if delta := fixed_delta(timing.schedule):
        return (final.due - first.due) // delta + 1
    match schedule := timing.schedule:
        case schedules.CronIntervalSchedule(cron, zone) | schedules.CronTriggerSchedule([cron], zone):
            tz, count, tick = tzinfo_of(zone), 0, first.due
            while tick <= final.due:
                # Count by the wall clock while the UTC offset is constant, and tick by tick across a clock change.
                end = ticks_of(schedule).at_or_before(_last_time_before_clock_change(tick, final.due, zone)) or tick
                walls = (moment.astimezone(tz).replace(tzinfo=None) for moment in (tick, end))
                count += parse_cron(cron).count(*walls) if end > tick else 1
                tick = ticks_of(schedule).after(end) or datetime.max.replace(tzinfo=UTC)
            return count
    count, run = 1, first
    while (following := next_run(timing, run, final.due)) and run.due < following.due <= final.due:
        count, run = count + 1, following
    return count


def _last_time_before_clock_change(start: datetime, end: datetime, zone: str | int) -> datetime:
    """Return a time a few hours before the zone's next clock change, or `end` if that comes first."""
    tz, hours = tzinfo_of(zone), timedelta(hours=3)
    offset = (start - hours).astimezone(tz).utcoffset()
    for step in (timedelta(days=7), hours):
        while start < end and (min(start + step, end) + hours).astimezone(tz).utcoffset() == offset:
            start = min(start + step, end)
    return start


class Period(NamedTuple):
    """The stretch of time that a run stands for, used to match the runs of different schedules.

    A schedule's periods have no gaps or overlaps. A run with an empty interval stands for the time since the last tick.
    """

    start: datetime
    end: datetime


def period_of(schedule: schedules.Schedule, start: datetime, end: datetime) -> Period:
    """Return the period of a run with this data interval. For an empty one, that is the last complete period."""
    if start < end or not isinstance(schedule, PeriodicSchedule):
        return Period(start, end)
    ticks = ticks_of(schedule)
    last = ticks.at_or_before(end)
    first = last and ticks.before(last)
    return Period(first, last) if first and last else Period(end, end)


@lru_cache(maxsize=_PERIOD_CACHE_SIZE)
def scheduled_period(schedule: schedules.Schedule, start: datetime, end: datetime) -> Period:
    """Return a scheduled run's period between two ticks, however far back its data interval reaches."""
    if not isinstance(schedule, PeriodicSchedule) or (start < end and not isinstance(schedule, TriggerSchedule)):
        return Period(start, end)
    return Period(ticks_of(schedule).before(end) or _EARLIEST, end)


@lru_cache(maxsize=_PERIOD_CACHE_SIZE)
def period_containing(schedule: PeriodicSchedule, moment: datetime, anchor: datetime) -> Period | None:
    """Return the period containing `moment`, or None after the last tick. A delta is counted from `anchor`."""
    ticks = ticks_of(schedule)
    start = anchor
    if not is_delta_schedule(schedule):
        start = ticks.at_or_before(moment) or _EARLIEST
    elif delta := fixed_delta(schedule):
        start += (moment - anchor) // delta * delta
    else:
        while start > moment and (earlier := ticks.before(start)) and earlier < start:
            start = earlier
        while (later := ticks.after(start)) and later <= moment:
            start = later
    end = ticks.after(start if is_delta_schedule(schedule) else moment)
    return Period(start, end) if end else None


def logical_date_for(schedule: schedules.Schedule, period: Period) -> datetime:
    """Return the logical date of the run that the schedule makes for a period."""
    return interval_ending_at(schedule, period.end).start if isinstance(schedule, TriggerSchedule) else period.start


def schedule_time_for(schedule: schedules.Schedule, period: Period) -> datetime:
    """Return the time that must be between the DAG's start and end dates for a period to get a run."""
    return period.end if isinstance(schedule, TriggerSchedule) else period.start


def period_for_logical_date(schedule: PeriodicSchedule, date: datetime, anchor: datetime) -> Period | None:
    """Return the period of the run with the latest logical date that is not after `date`."""
    if not isinstance(schedule, TriggerSchedule):
        return period_containing(schedule, date, anchor)
    due = plus(date, interval_length(schedule))
    following = period_containing(schedule, due, anchor)
    tick = following.start if following else ticks_of(schedule).at_or_before(due)
    return scheduled_period(schedule, tick, tick) if tick and tick != _EARLIEST else None


def is_delta_schedule(schedule: schedules.Schedule) -> bool:
    """Return whether the schedule is a delta, whose dates depend on when it started."""
    return isinstance(schedule, DeltaSchedule)
