"""Count the runs of another DAG that a sensor waits for, and explain those that will never be created."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from windward import timetables
from windward.engine import wait_for
from windward.engine.backfills import blocking_backfill
from windward.engine.wait_for import NoRunReason, RequiredRun
from windward.model.errors import suggestion
from windward.model.i18n import Phrase
from windward.model.records import Backfill, Dag, Run
from windward.model.schedules import Never, Once, Schedule
from windward.model.states import TERMINAL_STATES
from windward.model.waits import IntervalProgress, IntervalWait
from windward.queries import formatting, lookups, visibility
from windward.store import backfills, dags, runs
from windward.store.db.database import Transaction
from windward.timetables import periods
from windward.timetables.periods import Period
from windward.timetables.ticks import PeriodicSchedule


def active_backfill(tx: Transaction, dag_id: str) -> Backfill | None:
    """The one that may still make runs."""
    return blocking_backfill(backfills.list_backfills(tx, dag_id, under_way=True))


def describe_no_run(dag: Dag, absence: NoRunReason) -> Phrase:
    return {
        NoRunReason.OFF_SCHEDULE: Phrase(
            "that is off its schedule, {schedule}", schedule=formatting.schedule(dag.spec.timing)
        ),
        NoRunReason.BEFORE_START: Phrase("that is before its start_date"),
        NoRunReason.AFTER_END: Phrase("that is after the end of its schedule"),
        NoRunReason.PASSED: Phrase("its schedule has passed that date by, or the run was deleted"),
        NoRunReason.UNSCHEDULED: Phrase("it has no schedule"),
    }[absence]


def command_to_create_run(dag: Dag, date: datetime) -> tuple[str, ...]:
    """The words of a command that makes the run."""
    when = date.isoformat()
    if timetables.is_periodic(dag.spec.timing.schedule):
        return "backfill", "create", "--dag-id", dag.dag_id, "--from-date", when, "--to-date", when
    return "dags", "trigger", dag.dag_id, "--logical-date", when


def explain_missing_run(
    tx: Transaction, dag: Dag, date: datetime, waiter: Run
) -> tuple[Phrase, tuple[str, ...]] | None:
    """With a command that would help. None if the run, which is missing, may yet come."""
    timing, schedule = dag.spec.timing, dag.spec.timing.schedule
    absence, fix = None, None
    if isinstance(schedule, PeriodicSchedule):
        anchor = wait_for.anchor_tick(dag, date, runs.runs_around(tx, dag.dag_id, date, date))
        period = periods.period_for_logical_date(schedule, date, anchor)
        if period and periods.logical_date_for(schedule, period) == date:
            absence = wait_for.no_run_reason(dag, period, active_backfill(tx, dag.dag_id))
        else:
            waiting = dags.get_dag(tx, waiter.dag_id) if waiter.run_type in wait_for.PLANNED else None
            own = waiter.logical_date or waiter.run_after
            absence, fix = NoRunReason.OFF_SCHEDULE, _fitting_delta(schedule, date, anchor, own, waiting)
    elif isinstance(schedule, Once) and not (dag.next_interval and dag.next_interval.start == date):
        absence = NoRunReason.OFF_SCHEDULE
    elif isinstance(schedule, Never) and not timing.assets:
        absence = NoRunReason.UNSCHEDULED
    if not absence or (
        absence in (NoRunReason.OFF_SCHEDULE, NoRunReason.UNSCHEDULED) and _is_triggered(tx, dag) and not fix
    ):
        return None
    if fix:
        return Phrase("it never runs for {date}; {fix}", date=date, fix=fix), ()
    text = Phrase("it will get no run for {date}: {cause}", date=date, cause=describe_no_run(dag, absence))
    return text, command_to_create_run(dag, date)


def _is_triggered(tx: Transaction, dag: Dag) -> bool:
    every = [*dags.list_dags(tx), *visibility.hidden_dags(tx).values()]
    mentions = (each for other in every if not other.removed_at for each in other.spec.references)
    return any((each.kind, each.name) == ("triggers", dag.dag_id) for each in mentions)


def schedule_mismatch(waiting: Dag, other: Dag, delta: timedelta) -> str | None:
    """If none of the dates that a sensor will ask for is on the other DAG's schedule: what would fit."""
    own, theirs = waiting.spec.timing.schedule, other.spec.timing.schedule
    if not (
        isinstance(own, PeriodicSchedule)
        and isinstance(theirs, PeriodicSchedule)
        and waiting.next_interval
        and other.next_interval
    ):
        return None
    first, other_first = waiting.next_interval.start, other.next_interval.start
    own_anchor, anchor = waiting.next_interval.due, other.next_interval.due
    # From both sides, since either schedule may be the rarer one.
    if any(_dated(theirs, each - delta, anchor) == each - delta for each in _some_dates(own, first, 60)) or any(
        _dated(own, each + delta, own_anchor) == each + delta for each in _some_dates(theirs, other_first, 60)
    ):
        return None
    return str(_fitting_delta(theirs, first - delta, anchor, first, waiting) or "use WaitFor")


def _dated(schedule: PeriodicSchedule, moment: datetime, anchor: datetime) -> datetime | None:
    period = periods.period_for_logical_date(schedule, moment, anchor)
    return period and periods.logical_date_for(schedule, period)


def _fitting_delta(
    schedule: PeriodicSchedule, date: datetime, anchor: datetime, own: datetime, waiting: Dag | None
) -> Phrase | None:
    """`own` is the date of the run that waits. `waiting` is its DAG, if its schedule made it."""
    before = _dated(schedule, date, anchor)
    after = timetables.next_logical_date(schedule, before or date)
    # A later date than its own would have the sensor wait for a run that is not due yet.
    choices = [each for each in (before, after if after and (after <= own or not before) else None) if each]
    if not choices:
        return None
    delta = own - min(choices, key=lambda each: abs(each - date))
    others = _some_dates(waiting.spec.timing.schedule, own) if waiting else None
    if others is not None and all(_dated(schedule, each - delta, anchor) == each - delta for each in others):
        return Phrase("execution_delta={delta} would fit", delta=_written(delta))
    return Phrase("execution_delta={delta} would fit this run but not all, so use WaitFor", delta=_written(delta))


def _some_dates(schedule: Schedule, own: datetime, count: int = 8) -> list[datetime]:
    """The next few, and one in each season, since only one of two zones may change its clocks."""
    found = [own]
    while len(found) < count and (date := timetables.next_logical_date(schedule, found[-1])):
        found.append(date)
    seasons = () if periods.is_delta_schedule(schedule) else (own + timedelta(days) for days in (91, 182, 273))
    return [*found, *filter(None, (timetables.next_logical_date(schedule, each) for each in seasons))]


def _written(delta: timedelta) -> str:
    size, sign = abs(delta), "-" * (delta < timedelta(0))
    parts = {
        "days": size.days,
        "hours": size.seconds // 3600,
        "minutes": size.seconds // 60 % 60,
        "seconds": size.seconds % 60,
        "microseconds": size.microseconds,
    }
    return f"{sign}timedelta({', '.join(f'{name}={value}' for name, value in parts.items() if value) or 0})"


#: They are counted anew whenever one of them changes.
MAX_RUNS = 10_000


@dataclass(frozen=True)
class WaitProgress:
    coverage: IntervalProgress
    #: The first run that is not done, if it exists, and the task that it is waiting for.
    run: Run | None = None
    task_id: str | None = None


def wait_progress(tx: Transaction, wanted: IntervalWait) -> WaitProgress:
    if not (dag := dags.get_dag(tx, wanted.dag_id)):  # Its file may be about to load.
        return WaitProgress(IntervalProgress(done=0, total=1))
    known = runs.runs_around(tx, dag.dag_id, *_widened(dag, wanted))
    every = wait_for.required_runs(dag, Period(wanted.start, wanted.end), known, active_backfill(tx, dag.dag_id))
    slots = list(itertools.islice(every, MAX_RUNS + 1))
    if len(slots) > MAX_RUNS:
        problem = f"Over {MAX_RUNS:,} runs of DAG {dag.dag_id!r} cover this one. Wait for a DAG that sums them up."
        return WaitProgress(IntervalProgress(done=0, total=len(slots), problem=problem))
    slots = [slot for slot in slots if not (slot.no_run_reason and wanted.missing_ok)]
    judge = _Judge(tx, dag, wanted, [slot.run for slot in slots if slot.run])
    lagging = [(slot, tasks) for slot in slots if (tasks := judge.lagging(slot))]
    if not lagging:
        return WaitProgress(IntervalProgress(done=len(slots), total=len(slots)))
    problems = (judge.problem(slot, task_id) for slot, tasks in lagging for task_id in tasks)
    first, tasks = lagging[0]
    coverage = IntervalProgress(
        done=len(slots) - len(lagging),
        total=len(slots),
        subject=".".join(filter(None, (dag.dag_id, tasks[0]))),
        date=first.date,
        problem=next(filter(None, problems), None),
    )
    return WaitProgress(coverage, first.run, tasks[0])


def _widened(dag: Dag, wanted: IntervalWait) -> tuple[datetime, datetime]:
    """By two ticks: a run lies up to a period outside the window, and a manual run for it up to another."""
    schedule, start, end = dag.spec.timing.schedule, wanted.start, wanted.end
    for _ in range(2):
        start, end = (
            timetables.previous_logical_date(schedule, start) or start,
            timetables.next_due_time(schedule, end) or end,
        )
    return start, end


class _Judge:
    """In place of a task's id, None stands for the run itself."""

    def __init__(self, tx: Transaction, dag: Dag, wanted: IntervalWait, found: Sequence[Run]) -> None:
        self._tx, self._dag, self._wanted = tx, dag, wanted
        self._task_ids = {name: self._tasks_in(name) for name in {dag.graph, *(run.graph for run in found)}}
        named = {task_id for each in self._task_ids.values() for task_id in each if task_id}
        self._states = runs.task_states_by_run(tx, [run.id for run in found], named) if named else {}

    def lagging(self, slot: RequiredRun) -> list[str | None]:
        if not (run := slot.run):
            return self._task_ids[self._dag.graph]
        return [
            task_id
            for task_id in self._task_ids[run.graph]
            if not (states := self._states_of(run, task_id)) or not states.issubset(self._wanted.allowed)
        ]

    def problem(self, slot: RequiredRun, task_id: str | None) -> str | None:
        """Why waiting is of no use."""
        dag, run = self._dag, slot.run
        if slot.no_run_reason and slot.date:
            date = slot.date.isoformat()
            return (
                f"DAG {dag.dag_id!r} will get no run for {date}: {describe_no_run(dag, slot.no_run_reason)}. "
                f"Make one with `windward {' '.join(command_to_create_run(dag, slot.date))}`, or pass missing_ok=True."
            )
        if not run:
            return self._unknown(f"DAG {dag.dag_id!r}", dag.graph, task_id)
        place = f"Run {run.run_id} of DAG {dag.dag_id!r}"
        if not (states := self._states_of(run, task_id)):
            return self._unknown(place, run.graph, task_id) or f"{place} was made without task {task_id!r}."
        ended = sorted(
            each for each in states.difference(self._wanted.allowed) if each in TERMINAL_STATES or run.ended_at
        )
        if not ended:
            return None
        what = f"has task {task_id!r} in the state {ended[0]}" if task_id else f"ended as {ended[0]}"
        return f"{place} {what}. Clear it and then this task, or add {str(ended[0])!r} to allowed_states."

    def _states_of(self, run: Run, task_id: str | None) -> set[str]:
        return self._states.get((run.id, task_id), set()) if task_id else {run.state}

    def _tasks_in(self, name: str) -> list[str | None]:
        if not (group := self._wanted.group):
            return [*self._wanted.task_ids] or [None]
        return [*lookups.get_graph(self._tx, name).tasks_in(group)] or [group]

    def _unknown(self, place: str, name: str, task_id: str | None) -> str | None:
        graph = lookups.get_graph(self._tx, name)
        if task_id is None or task_id in graph.tasks:
            return None
        kind, known = ("task group", list(graph.groups)) if self._wanted.group else ("task", list(graph.tasks))
        fix = suggestion(task_id, known, f"`windward tasks list {self._dag.dag_id}` shows its tasks.")
        return f"{place} has no {kind} {task_id!r}. {fix}"
