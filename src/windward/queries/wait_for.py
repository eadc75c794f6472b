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
from windward.timetables import Period
from windward.timetables.ticks import PeriodicSchedule

#: The most runs that one `WaitFor` may need. They are all counted again whenever one of them changes.
MAX_RUNS = 10_000


@dataclass(frozen=True)
class WaitProgress:
    """How many of the runs that a `WaitFor` needs are done, and the first one that is not."""

    counts: IntervalProgress
    #: The first required run that is not done, if it exists, and the first task in it that is not done.
    run: Run | None = None
    task_id: str | None = None


def active_backfill(tx: Transaction, dag_id: str) -> Backfill | None:
    """Return the backfill that may still create runs of a DAG, if there is one."""
    return blocking_backfill(backfills.list_backfills(tx, dag_id, active=True))


def describe_no_run(dag: Dag, reason: NoRunReason) -> Phrase:
    """Describe why a DAG will get no run for a date."""
    schedule = formatting.schedule(dag.spec.timing)
    return {
        NoRunReason.OFF_SCHEDULE: Phrase("that is off its schedule, {schedule}", schedule=schedule),
        NoRunReason.BEFORE_START: Phrase("that is before its start_date"),
        NoRunReason.AFTER_END: Phrase("that is after the end of its schedule"),
        NoRunReason.PASSED: Phrase("its schedule has skipped that date, or the run was deleted"),
        NoRunReason.UNSCHEDULED: Phrase("it has no schedule"),
    }[reason]


def command_to_create_run(dag: Dag, date: datetime) -> tuple[str, ...]:
    """Return the arguments of the `windward` command that creates a DAG's run for a date."""
    when = date.isoformat()
    if timetables.is_periodic(dag.spec.timing.schedule):
        return "backfill", "create", "--dag-id", dag.dag_id, "--from-date", when, "--to-date", when
    return "dags", "trigger", dag.dag_id, "--logical-date", when


def explain_missing_run(
    tx: Transaction, dag: Dag, date: datetime, waiter: Run
) -> tuple[Phrase, tuple[str, ...]] | None:
    """Return why a DAG will never have a run for a date, and a command that would help. None if it may yet."""
    timing, schedule = dag.spec.timing, dag.spec.timing.schedule
    reason, fix = None, None
    if isinstance(schedule, PeriodicSchedule):
        anchor = wait_for.anchor_tick(dag, date, runs.runs_around(tx, dag.dag_id, date, date))
        period = timetables.period_for_logical_date(schedule, date, anchor)
        if period and timetables.logical_date_for(schedule, period) == date:
            reason = wait_for.no_run_reason(dag, period, active_backfill(tx, dag.dag_id))
        else:
            waiting = dags.get_dag(tx, waiter.dag_id) if waiter.run_type in wait_for.PLANNED else None
            own = waiter.logical_date or waiter.run_after
            reason, fix = NoRunReason.OFF_SCHEDULE, _suggest_delta(schedule, date, anchor, own, waiting)
    elif isinstance(schedule, Once) and not (dag.next_interval and dag.next_interval.start == date):
        reason = NoRunReason.OFF_SCHEDULE
    elif isinstance(schedule, Never) and not timing.assets:
        reason = NoRunReason.UNSCHEDULED
    if not reason:
        return None
    if fix:
        return Phrase("it never runs for {date}; {fix}", date=date, fix=fix), ()
    if reason in (NoRunReason.OFF_SCHEDULE, NoRunReason.UNSCHEDULED) and _is_triggered_by_a_task(tx, dag):
        return None
    text = Phrase("it will get no run for {date}: {cause}", date=date, cause=describe_no_run(dag, reason))
    return text, command_to_create_run(dag, date)


def schedule_mismatch(waiting: Dag, other: Dag, delta: timedelta) -> str | None:
    """Return a fix if a sensor with this execution_delta never asks for a date on the other DAG's schedule."""
    own, theirs = waiting.spec.timing.schedule, other.spec.timing.schedule
    if not isinstance(own, PeriodicSchedule) or not isinstance(theirs, PeriodicSchedule):
        return None
    if not waiting.next_interval or not other.next_interval:
        return None
    first, other_first = waiting.next_interval.start, other.next_interval.start
    own_anchor, anchor = waiting.next_interval.due, other.next_interval.due
    # Check from both sides, since either schedule may be the rarer one.
    if any(_is_logical_date(theirs, date - delta, anchor) for date in _sample_dates(own, first, 60)):
        return None
    if any(_is_logical_date(own, date + delta, own_anchor) for date in _sample_dates(theirs, other_first, 60)):
        return None
    return str(_suggest_delta(theirs, first - delta, anchor, first, waiting) or "use WaitFor")


def wait_progress(tx: Transaction, wait: IntervalWait) -> WaitProgress:
    """Count the runs that a `WaitFor` needs, and find the first that is not done."""
    if (dag := dags.get_dag(tx, wait.dag_id)) is None:  # Its file may be about to be parsed.
        return WaitProgress(IntervalProgress(done=0, total=1))
    known = runs.runs_around(tx, dag.dag_id, *_search_range(dag, wait))
    all_required = wait_for.required_runs(dag, Period(wait.start, wait.end), known, active_backfill(tx, dag.dag_id))
    required = list(itertools.islice(all_required, MAX_RUNS + 1))
    if len(required) > MAX_RUNS:
        problem = f"Over {MAX_RUNS:,} runs of DAG {dag.dag_id!r} cover this one. Wait for a DAG that aggregates them."
        return WaitProgress(IntervalProgress(done=0, total=len(required), problem=problem))
    required = [item for item in required if not (item.no_run_reason and wait.missing_ok)]
    checker = _RunChecker(tx, dag, wait, [item.run for item in required if item.run])
    pending = [(item, checker.pending(item)) for item in required]
    pending = [(item, tasks) for item, tasks in pending if tasks]
    if not pending:
        return WaitProgress(IntervalProgress(done=len(required), total=len(required)))
    problems = (checker.problem(item, task_id) for item, tasks in pending for task_id in tasks)
    first, tasks = pending[0]
    counts = IntervalProgress(
        done=len(required) - len(pending),
        total=len(required),
        subject=".".join(filter(None, (dag.dag_id, tasks[0]))),
        date=first.date,
        problem=next(filter(None, problems), None),
    )
    return WaitProgress(counts, first.run, tasks[0])


def _is_triggered_by_a_task(tx: Transaction, dag: Dag) -> bool:
    all_dags = [*dags.list_dags(tx), *visibility.hidden_dags(tx).values()]
    references = [reference for other in all_dags if not other.removed_at for reference in other.spec.references]
    return any(reference.kind == "triggers" and reference.name == dag.dag_id for reference in references)


def _logical_date_at(schedule: PeriodicSchedule, moment: datetime, anchor: datetime) -> datetime | None:
    """Return a schedule's latest logical date at or before a moment."""
    period = timetables.period_for_logical_date(schedule, moment, anchor)
    return period and timetables.logical_date_for(schedule, period)


def _is_logical_date(schedule: PeriodicSchedule, moment: datetime, anchor: datetime) -> bool:
    return _logical_date_at(schedule, moment, anchor) == moment


def _suggest_delta(
    schedule: PeriodicSchedule, date: datetime, anchor: datetime, own: datetime, waiting: Dag | None
) -> Phrase | None:
    """Suggest the execution_delta that reaches the date on `schedule` which is nearest to `date`.

    `own` is the logical date of the waiting run. `waiting` is its DAG, if that DAG's schedule created the run.
    """
    before = _logical_date_at(schedule, date, anchor)
    after = timetables.next_logical_date(schedule, before or date)
    choices = [before] if before else []
    # A date after the sensor's own would make the sensor wait for a run that is not due yet.
    if after and (after <= own or not before):
        choices.append(after)
    if not choices:
        return None
    delta = own - min(choices, key=lambda choice: abs(choice - date))
    samples = _sample_dates(waiting.spec.timing.schedule, own) if waiting else []
    source = _timedelta_as_python(delta)
    if samples and all(_is_logical_date(schedule, sample - delta, anchor) for sample in samples):
        return Phrase("execution_delta={delta} would fit", delta=source)
    return Phrase("execution_delta={delta} would fit this run but not all, so use WaitFor", delta=source)


def _sample_dates(schedule: Schedule, own: datetime, count: int = 8) -> list[datetime]:
    """Return `count` logical dates from `own` on, plus some 3, 6 and 9 months later to cover daylight saving time."""
    found = [own]
    while len(found) < count and (date := timetables.next_logical_date(schedule, found[-1])):
        found.append(date)
    if not timetables.is_delta_schedule(schedule):
        # Sample each season, since only one of the two time zones may have daylight saving time.
        seasons = [timetables.next_logical_date(schedule, own + timedelta(days)) for days in (91, 182, 273)]
        found += filter(None, seasons)
    return found


def _timedelta_as_python(delta: timedelta) -> str:
    size, sign = abs(delta), "-" if delta < timedelta(0) else ""
    parts = {
        "days": size.days,
        "hours": size.seconds // 3600,
        "minutes": size.seconds // 60 % 60,
        "seconds": size.seconds % 60,
        "microseconds": size.microseconds,
    }
    arguments = ", ".join(f"{name}={value}" for name, value in parts.items() if value)
    return f"{sign}timedelta({arguments or 0})"


def _search_range(dag: Dag, wait: IntervalWait) -> tuple[datetime, datetime]:
    """Return the wait's range, widened by two ticks on each side.

    A scheduled run can lie up to one period outside the range, and a manual run for that period up to another.
    """
    schedule, start, end = dag.spec.timing.schedule, wait.start, wait.end
    for _ in range(2):
        start = timetables.previous_logical_date(schedule, start) or start
        end = timetables.next_due_time(schedule, end) or end
    return start, end


class _RunChecker:
    """Check the states of the runs that a `WaitFor` needs. A task id of None stands for the run itself."""

    def __init__(self, tx: Transaction, dag: Dag, wait: IntervalWait, existing: Sequence[Run]) -> None:
        self._tx, self._dag, self._wait = tx, dag, wait
        self._task_ids = {
            digest: self._awaited_task_ids(digest) for digest in {dag.graph, *(run.graph for run in existing)}
        }
        named = {task_id for task_ids in self._task_ids.values() for task_id in task_ids if task_id}
        self._states = runs.task_states_by_run(tx, [run.id for run in existing], named) if named else {}

    def pending(self, required: RequiredRun) -> list[str | None]:
        """Return the ids of the awaited tasks that have not reached an allowed state in a required run."""
        run = required.run
        if run is None:
            return self._task_ids[self._dag.graph]
        states = {task_id: self._states_of(run, task_id) for task_id in self._task_ids[run.graph]}
        return [task_id for task_id, found in states.items() if not found or not found.issubset(self._wait.allowed)]

    def problem(self, required: RequiredRun, task_id: str | None) -> str | None:
        """Return why a pending task of a required run will never reach an allowed state, or None if it may."""
        dag, run = self._dag, required.run
        if required.no_run_reason and required.date:
            date, cause = required.date.isoformat(), describe_no_run(dag, required.no_run_reason)
            command = " ".join(command_to_create_run(dag, required.date))
            fix = f"Create one with `windward {command}`, or pass missing_ok=True."
            return f"DAG {dag.dag_id!r} will get no run for {date}: {cause}. {fix}"
        if not run:
            return self._unknown_task_message(f"DAG {dag.dag_id!r}", dag.graph, task_id)
        place = f"Run {run.run_id} of DAG {dag.dag_id!r}"
        if not (states := self._states_of(run, task_id)):
            unknown = self._unknown_task_message(place, run.graph, task_id)
            return unknown or f"{place} was created without task {task_id!r}."
        unwanted = states.difference(self._wait.allowed)
        ended = sorted(state for state in unwanted if state in TERMINAL_STATES or run.ended_at)
        if not ended:
            return None
        what = f"has task {task_id!r} in the state {ended[0]}" if task_id else f"ended as {ended[0]}"
        return f"{place} {what}. Clear it and then this task, or add {str(ended[0])!r} to allowed_states."

    def _states_of(self, run: Run, task_id: str | None) -> set[str]:
        return self._states.get((run.id, task_id), set()) if task_id else {run.state}

    def _awaited_task_ids(self, digest: str) -> list[str | None]:
        if not (group := self._wait.group):
            return [*self._wait.task_ids] or [None]
        return [*lookups.get_graph(self._tx, digest).tasks_in(group)] or [group]

    def _unknown_task_message(self, place: str, digest: str, task_id: str | None) -> str | None:
        graph = lookups.get_graph(self._tx, digest)
        if task_id is None or task_id in graph.tasks:
            return None
        kind, known = ("task group", list(graph.groups)) if self._wait.group else ("task", list(graph.tasks))
        fix = suggestion(task_id, known, f"`windward tasks list {self._dag.dag_id}` shows its tasks.")
        return f"{place} has no {kind} {task_id!r}. {fix}"
