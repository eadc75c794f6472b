"""Which runs of a DAG cover a stretch of time: those that it has, those that are to come, and those that never will."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from windward import timetables
from windward.engine import run_creation
from windward.model.records import Backfill, Dag, Run
from windward.model.schedules import Custom, Never
from windward.model.states import RunType
from windward.timetables import MICROSECOND, periods
from windward.timetables.periods import Period
from windward.timetables.ticks import PeriodicSchedule, ticks_of

PLANNED = (RunType.SCHEDULED, RunType.BACKFILL)


class NoRunReason(Enum):
    """Why a DAG's schedule will make no run for a date."""

    OFF_SCHEDULE = auto()
    BEFORE_START = auto()
    AFTER_END = auto()
    PASSED = auto()
    UNSCHEDULED = auto()


@dataclass(frozen=True)
class RequiredRun:
    """One run that is needed. With neither `run` nor `absence`, it is still to come."""

    #: Its logical date, or else its due time. None if nobody can know yet.
    date: datetime | None
    run: Run | None = None
    absence: NoRunReason | None = None


def required_runs(dag: Dag, window: Period, known: Sequence[Run], backfill: Backfill | None) -> Iterator[RequiredRun]:
    """Earliest first. `known` are the DAG's runs around the window, with the nearest on either side of it."""
    schedule = dag.spec.timing.schedule
    if isinstance(schedule, PeriodicSchedule):
        return _PeriodicRuns(dag, schedule, known, backfill).over(window)
    return iter(_as_they_come(dag, window, known))


def no_run_reason(dag: Dag, period: Period, backfill: Backfill | None) -> NoRunReason | None:
    """For one of the schedule's periods that has no run."""
    timing = dag.spec.timing
    if backfill and backfill.start <= periods.logical_date_for(timing.schedule, period) <= backfill.end:
        return None
    moment = periods.schedule_time_for(timing.schedule, period)
    if timing.start and moment < timing.start:
        return NoRunReason.BEFORE_START
    if timing.end and moment > timing.end:
        return NoRunReason.AFTER_END
    if not run_creation.allows_run_type(dag, RunType.SCHEDULED):
        return NoRunReason.UNSCHEDULED
    is_ahead = dag.next_interval.due <= period.end if dag.next_interval else bool(dag.problem)
    return None if is_ahead else NoRunReason.PASSED


def anchor_tick(dag: Dag, moment: datetime, known: Sequence[Run]) -> datetime:
    """A tick of the schedule near `moment`, for a delta to count from."""
    ticks = [_interval(run).end for run in known if run.run_type in PLANNED]
    ticks += [dag.next_interval.due] if dag.next_interval else []
    ahead = min((tick for tick in ticks if tick > moment), default=None)
    return ahead or max(ticks, default=dag.spec.timing.start or moment)


class _PeriodicRuns:
    """The runs that were made count as they are, since the schedule may have changed. The schedule fills the rest."""

    def __init__(self, dag: Dag, schedule: PeriodicSchedule, known: Sequence[Run], backfill: Backfill | None) -> None:
        self._dag, self._schedule, self._known, self._backfill = dag, schedule, known, backfill
        self._by_date = {run.logical_date: run for run in known}
        self._manual = {
            periods.period_of(schedule, *_interval(run)): run for run in known if run.run_type not in PLANNED
        }
        made: list[tuple[Period, Run | None]] = [
            (periods.scheduled_period(schedule, *_interval(run)), run) for run in known if run.run_type in PLANNED
        ]
        if periods.is_delta_schedule(schedule) and (coming := dag.next_interval):
            made.append((periods.scheduled_period(schedule, coming.start, coming.end), None))
        self._made = sorted(made, key=lambda each: each[0].end)

    def over(self, window: Period) -> Iterator[RequiredRun]:
        cursor, end = window
        if cursor == end:  # A moment is served by the last period that is over by then.
            current = self._at(end)[0]
            end = current.start if current else ticks_of(self._schedule).at_or_before(end) or end
            cursor = end - MICROSECOND
        while cursor < end:
            period, run = self._at(cursor)
            if not period:
                yield RequiredRun(cursor, absence=NoRunReason.AFTER_END)
                return
            yield RequiredRun(_date(run), run) if run else self._unmade(period)
            cursor = period.end

    def _at(self, moment: datetime) -> tuple[Period | None, Run | None]:
        index = bisect_right(self._made, moment, key=lambda each: each[0].end)
        if index < len(self._made) and (self._made[index][0].start <= moment or self._slipped(index)):
            return self._made[index]
        floats = periods.is_delta_schedule(self._schedule)
        anchor = anchor_tick(self._dag, moment, self._known) if floats else moment
        return periods.period_containing(self._schedule, moment, anchor), None

    def _slipped(self, index: int) -> bool:
        """A delta that fell behind goes on from then, which leaves a gap that is too short to have had a run."""
        if not index or not periods.is_delta_schedule(self._schedule):
            return False
        missed = timetables.next_due_time(self._schedule, self._made[index - 1][0].end)
        return missed is not None and missed > self._made[index][0].start

    def _unmade(self, period: Period) -> RequiredRun:
        date = periods.logical_date_for(self._schedule, period)
        if run := self._by_date.get(date):  # It has taken the scheduled run's place.
            return RequiredRun(date, run)
        why = no_run_reason(self._dag, period, self._backfill)
        stand_in = self._manual.get(period) if why else None
        return RequiredRun(date, stand_in) if stand_in else RequiredRun(date, absence=why)


def _as_they_come(dag: Dag, window: Period, known: Sequence[Run]) -> list[RequiredRun]:
    """For a DAG whose dates cannot be worked out here: it has no schedule, runs once, or has a timetable of its own."""
    schedule, coming = dag.spec.timing.schedule, dag.next_interval
    ordered = sorted(known, key=lambda run: (_interval(run).end, run.id))
    if window.start == window.end:
        inside = [run for run in ordered if _interval(run).end <= window.end][-1:]
    else:
        inside = [run for run in ordered if _overlaps(_interval(run), window)]
    found = [RequiredRun(_date(run), run) for run in inside]
    if coming and (coming.due <= window.end or _overlaps(Period(coming.start, coming.end), window)):
        return [*found, RequiredRun(coming.start)]
    # A user's timetable has no next run while it is being asked for one.
    if isinstance(schedule, Custom) and not coming and not (dag.last_interval and dag.last_interval.end >= window.end):
        return [*found, RequiredRun(None)]
    if found:
        return found
    # A run whose interval has no length stands for the time since the one before it.
    for run in ordered:
        if window.end < _interval(run).start == _interval(run).end:
            return [RequiredRun(_date(run), run)]
    if coming and coming.start == coming.end:
        return [RequiredRun(coming.start)]
    return [
        RequiredRun(None)
        if isinstance(schedule, Never)
        else RequiredRun(window.start, absence=NoRunReason.OFF_SCHEDULE)
    ]


def _overlaps(period: Period, window: Period) -> bool:
    if period.start == period.end:
        return window.start < period.end <= window.end
    return period.start < window.end and window.start < period.end and window.start < window.end


def _interval(run: Run) -> Period:
    return Period(run.interval_start or _date(run), run.interval_end or _date(run))


def _date(run: Run) -> datetime:
    return run.logical_date or run.run_after
