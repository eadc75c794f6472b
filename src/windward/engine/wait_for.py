"""Finds the runs of a DAG that cover a time window, for `WaitFor`: existing ones, future ones and missing ones."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from windward import timetables
from windward.engine.run_creation import allows_run_type
from windward.model.records import Backfill, Dag, Run
from windward.model.schedules import Custom, Never
from windward.model.states import RunType
from windward.timetables import MICROSECOND, Period
from windward.timetables.ticks import PeriodicSchedule, ticks_of

#: The types of the runs whose dates come from the DAG's schedule.
PLANNED = (RunType.SCHEDULED, RunType.BACKFILL)


class NoRunReason(Enum):
    """Why a DAG's schedule will create no run for a date."""

    OFF_SCHEDULE = auto()
    BEFORE_START = auto()
    AFTER_END = auto()
    PASSED = auto()
    UNSCHEDULED = auto()


@dataclass(frozen=True)
class RequiredRun:
    """One run that a window needs. If it has neither `run` nor `no_run_reason`, it is still to be created."""

    #: Its logical date, or else its due time. None if that is not known yet.
    date: datetime | None
    run: Run | None = None
    no_run_reason: NoRunReason | None = None


def required_runs(dag: Dag, window: Period, known: Sequence[Run], backfill: Backfill | None) -> Iterator[RequiredRun]:
    """Yield the runs that cover the window, earliest first.

    `known` are the DAG's existing runs in the window, and the nearest one on each side of it.
    """
    schedule = dag.spec.timing.schedule
    if isinstance(schedule, PeriodicSchedule):
        return _PeriodicRuns(dag, schedule, known, backfill).covering(window)
    return iter(_aperiodic_runs(dag, window, known))


def no_run_reason(dag: Dag, period: Period, backfill: Backfill | None) -> NoRunReason | None:
    """Return why a period of the schedule that has no run will not get one, or None if it will."""
    timing = dag.spec.timing
    if backfill and backfill.start <= timetables.logical_date_for(timing.schedule, period) <= backfill.end:
        return None
    moment = timetables.schedule_time_for(timing.schedule, period)
    if timing.start and moment < timing.start:
        return NoRunReason.BEFORE_START
    if timing.end and moment > timing.end:
        return NoRunReason.AFTER_END
    if not allows_run_type(dag, RunType.SCHEDULED):
        return NoRunReason.UNSCHEDULED
    is_ahead = dag.next_interval.due <= period.end if dag.next_interval else bool(dag.problem)
    return None if is_ahead else NoRunReason.PASSED


def anchor_tick(dag: Dag, moment: datetime, known: Sequence[Run]) -> datetime:
    """Return a time near `moment` at which a timedelta schedule starts a period, to count other periods from."""
    ticks = [_interval(run).end for run in known if run.run_type in PLANNED]
    if dag.next_interval:
        ticks.append(dag.next_interval.due)
    following = min((tick for tick in ticks if tick > moment), default=None)
    return following or max(ticks, default=dag.spec.timing.start or moment)


class _PeriodicRuns:
    """Covers a window with a DAG's existing runs, and fills the gaps from its schedule, which may have changed."""

    def __init__(self, dag: Dag, schedule: PeriodicSchedule, known: Sequence[Run], backfill: Backfill | None) -> None:
        self._dag, self._schedule, self._known, self._backfill = dag, schedule, known, backfill
        self._by_date = {run.logical_date: run for run in known}
        self._manual: dict[Period, Run] = {}
        self._scheduled: list[tuple[Period, Run | None]] = []
        for run in known:
            if run.run_type in PLANNED:
                self._scheduled.append((timetables.scheduled_period(schedule, *_interval(run)), run))
            else:
                self._manual[timetables.period_of(schedule, *_interval(run))] = run
        upcoming = dag.next_interval
        if upcoming and timetables.is_delta_schedule(schedule):
            self._scheduled.append((timetables.scheduled_period(schedule, upcoming.start, upcoming.end), None))
        self._scheduled.sort(key=lambda entry: entry[0].end)

    def covering(self, window: Period) -> Iterator[RequiredRun]:
        position, end = window
        if position == end:  # A single moment needs the last period that has ended by then.
            current, _ = self._period_at(end)
            end = current.start if current else ticks_of(self._schedule).at_or_before(end) or end
            position = end - MICROSECOND
        while position < end:
            period, run = self._period_at(position)
            if not period:
                yield RequiredRun(position, no_run_reason=NoRunReason.AFTER_END)
                return
            yield RequiredRun(_date(run), run) if run else self._without_scheduled_run(period)
            position = period.end

    def _period_at(self, moment: datetime) -> tuple[Period | None, Run | None]:
        index = bisect_right(self._scheduled, moment, key=lambda entry: entry[0].end)
        if index < len(self._scheduled) and (self._scheduled[index][0].start <= moment or self._has_short_gap(index)):
            return self._scheduled[index]
        anchor = anchor_tick(self._dag, moment, self._known) if timetables.is_delta_schedule(self._schedule) else moment
        return timetables.period_containing(self._schedule, moment, anchor), None

    def _has_short_gap(self, index: int) -> bool:
        """Return whether a timedelta schedule has no room for a missing run between run `index` and the one before."""
        if not index or not timetables.is_delta_schedule(self._schedule):
            return False
        missed = timetables.next_due_time(self._schedule, self._scheduled[index - 1][0].end)
        return missed is not None and missed > self._scheduled[index][0].start

    def _without_scheduled_run(self, period: Period) -> RequiredRun:
        date = timetables.logical_date_for(self._schedule, period)
        if date in self._by_date:  # A manual run has taken the scheduled run's date.
            return RequiredRun(date, self._by_date[date])
        reason = no_run_reason(self._dag, period, self._backfill)
        if reason and period in self._manual:
            return RequiredRun(date, self._manual[period])
        return RequiredRun(date, no_run_reason=reason)


def _aperiodic_runs(dag: Dag, window: Period, known: Sequence[Run]) -> list[RequiredRun]:
    """Return the required runs of a DAG whose dates cannot be computed here, such as one with a custom timetable."""
    schedule, upcoming = dag.spec.timing.schedule, dag.next_interval
    ordered = sorted(known, key=lambda run: (_interval(run).end, run.id))
    if window.start == window.end:
        inside = [run for run in ordered if _interval(run).end <= window.end][-1:]
    else:
        inside = [run for run in ordered if _overlaps(_interval(run), window)]
    found = [RequiredRun(_date(run), run) for run in inside]
    if upcoming and (upcoming.due <= window.end or _overlaps(Period(upcoming.start, upcoming.end), window)):
        return [*found, RequiredRun(upcoming.start)]
    # A custom timetable has no next run while a runner is evaluating it.
    has_passed = dag.last_interval and dag.last_interval.end >= window.end
    if isinstance(schedule, Custom) and not upcoming and not has_passed:
        return [*found, RequiredRun(None)]
    if found:
        return found
    # A run with a zero-length data interval covers the time since the previous run.
    for run in ordered:
        if window.end < _interval(run).start == _interval(run).end:
            return [RequiredRun(_date(run), run)]
    if upcoming and upcoming.start == upcoming.end:
        return [RequiredRun(upcoming.start)]
    if isinstance(schedule, Never):
        return [RequiredRun(None)]
    return [RequiredRun(window.start, no_run_reason=NoRunReason.OFF_SCHEDULE)]


def _overlaps(period: Period, window: Period) -> bool:
    if period.start == period.end:
        return window.start < period.end <= window.end
    return period.start < window.end and window.start < period.end and window.start < window.end


def _interval(run: Run) -> Period:
    return Period(run.interval_start or _date(run), run.interval_end or _date(run))


def _date(run: Run) -> datetime:
    return run.logical_date or run.run_after
