"""Queries on filling past dates: a backfill's request and status, and the catch-up that unpausing would start."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec.structs import replace

from windward import timetables
from windward.engine import backfills as rules, clear_and_mark, run_creation
from windward.engine.backfills import BackfillState
from windward.model.errors import ConflictError, NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.model.plans import Plan
from windward.model.reasons import NEEDS_ATTENTION, Reason, ReasonCode
from windward.model.records import Backfill, BackfillProgress, Dag, Run, TaskInstance
from windward.model.schedules import Backlog, Custom, Interval
from windward.model.states import ACTIVE_RUN_STATES, RunType
from windward.protocol.commands import BackfillRequest, SetPaused
from windward.protocol.jobs import CountDue, DueRuns
from windward.queries import formatting, lookups, plans
from windward.queries.runs import triggered_dates
from windward.store import backfills, runs
from windward.store.backfills import (
    by_id as by_id,
    dates_with_states as dates_with_states,
    list_backfills as list_backfills,
    progress as progress,
    retryable_dates as retryable_dates,
    run_keys as run_keys,
)
from windward.store.db.database import Transaction

#: How many waiting task instances are checked, in search of one that blocks a backfill.
_MAX_TASKS_CHECKED = 200

#: Which of its due runs a DAG gets when it is unpaused.
CatchUp = Literal["as_specified", "latest", "none"]
#: Asks a runner to count the due runs of a custom timetable.
CountDueRuns = Callable[[Dag, CountDue], DueRuns]

#: How many seconds a custom timetable may spend counting its due runs for a preview.
COUNT_SECONDS = 5.0


@dataclass(frozen=True)
class BackfillStatus:
    """A backfill's state and progress, and what blocks it."""

    state: BackfillState
    progress: BackfillProgress
    #: What blocks the backfill, if anything does.
    reason: str | None = None
    blocking_task: tuple[Run, TaskInstance] | None = None

    @property
    def name(self) -> str:
        """The state as users see it. A finished backfill is named for its result."""
        if self.state in (BackfillState.CANCELLING, BackfillState.CANCELLED):
            return "cancelled"
        if self.state in (BackfillState.PAUSED, BackfillState.DAG_PAUSED):
            return "paused"
        if self.state is BackfillState.RUNNING or self.progress.running:  # A run may have been cleared since its end.
            return "running"
        if self.progress.failed:
            return "failed"
        return "incomplete" if self.progress.left_alone else "success"

    @property
    def actions(self) -> list[str]:
        """Those of pause, unpause and cancel that are allowed and would change something."""
        allowed = rules.TRANSITIONS[self.state]
        offered = ("unpause" if self.name == "paused" else "pause", "cancel")
        return [action for action in offered if action in allowed]


@dataclass(frozen=True)
class UnpausePreview:
    """What unpausing a DAG would start, and the command that does it."""

    #: All the runs that are due, whichever of them are chosen.
    due: Backlog | None
    #: What would start, with the choice that was made.
    plan: Plan
    #: The first run that is not due yet.
    upcoming: Interval | None
    command: SetPaused


def get_backfill(tx: Transaction, key: int) -> Backfill:
    """Return a backfill by its id. Raise if there is none."""
    if not (found := by_id(tx, key)):
        raise NotFoundError(f"There is no backfill {key}. `windward backfill list` shows them.")
    return found


def backfill_status(tx: Transaction, backfill: Backfill) -> BackfillStatus:
    """Return a backfill's state and progress, and what blocks it."""
    dag = lookups.get_dag(tx, backfill.dag_id)
    state, progress = rules.state_of(backfill, dag), backfills.progress(tx, backfill)
    if state in rules.ENDED and not progress.running:
        return BackfillStatus(state, progress)
    # A run that is cleared after its backfill's end obeys the DAG's pause, like any other.
    if rules.is_blocked_by_dag_pause(backfill, dag) or (dag.paused and state in rules.ENDED):
        return BackfillStatus(state, progress, Reason(ReasonCode.PAUSED).phrase)
    if dag.problem:
        return BackfillStatus(state, progress, dag.problem)
    # Look for a task that awaits input, or waits for an earlier run outside the backfill.
    active = {run.id: run for run in runs.of_backfill(tx, backfill.id, ACTIVE_RUN_STATES)}
    own_run_ids = {run.run_id for run in active.values()}
    codes = [ReasonCode.PREVIOUS_RUN, *NEEDS_ATTENTION]
    for task in runs.waiting_with_reason(tx, list(active), codes, _MAX_TASKS_CHECKED):
        if task.reason and not (task.reason.code is ReasonCode.PREVIOUS_RUN and task.reason.subject in own_run_ids):
            text = Phrase("{task}: {cause}", task=formatting.task_name(task), cause=task.reason.phrase)
            return BackfillStatus(state, progress, text, (active[task.run], task))
    return BackfillStatus(state, progress)


def check_action(tx: Transaction, backfill: Backfill, dag: Dag, action: str) -> None:
    """Raise if the scheduler would reject an action on a backfill."""
    rules.next_state(backfill, dag, action)
    if action != "retry":
        return
    check_no_active_backfill(tx, backfill.dag_id, besides=backfill.id)
    if not retryable_dates(tx, backfill, limit=1):
        raise ConflictError(Phrase("Backfill {key} has no date that is still failed.", key=str(backfill.id)))


def check_no_active_backfill(tx: Transaction, dag_id: str, besides: int | None = None) -> None:
    """Raise if a DAG has an active backfill, other than the one with the id `besides`."""
    others = [backfill for backfill in list_backfills(tx, dag_id, active=True) if backfill.id != besides]
    if other := rules.blocking_backfill(others):
        message = Phrase("Backfill {key} of this DAG is still active. Wait for it, or cancel it.", key=str(other.id))
        raise ConflictError(message)


def build_request(
    tx: Transaction,
    dag: Dag,
    ask_timetable: plans.AskTimetable,
    *,
    start: datetime,
    end: datetime,
    task_ids: Collection[str],
    conf: dict[str, Any] | None,
    with_upstream: bool = True,
    **fields: Any,
) -> BackfillRequest:
    """Return the request for a backfill, with its dates. Finding those is slow, so the scheduler does not do it.

    With no `conf`, existing runs keep their own. `fields` are further fields of the request.
    """
    if not (intervals := plans.backfill_intervals(dag, start, end, datetime.now(UTC), ask_timetable)):
        message = Phrase(
            "DAG {dag_id!r} has no logical date in that range that is due yet. Widen the range.", dag_id=dag.dag_id
        )
        raise WindwardError(message)
    graph = lookups.get_graph(tx, dag.graph)
    run_creation.check_tasks_exist(dag, graph, task_ids)
    selected = set(task_ids)
    if with_upstream:
        selected |= graph.upstream_of(task_ids)
    return BackfillRequest(
        dag_id=dag.dag_id,
        start=start,
        end=end,
        intervals=intervals,
        task_ids=sorted(selected | clear_and_mark.setups_and_teardowns(selected, graph)),
        conf=json.dumps(conf or {}).encode(),
        replaces_conf=conf is not None,
        **fields,
    )


def preview_unpause(
    tx: Transaction, dag: Dag, count_due: CountDueRuns, catch_up: CatchUp, now: datetime, max_runs: int = plans.MAX_RUNS
) -> UnpausePreview:
    """Return what unpausing a DAG would start. The plan lists up to `max_runs` due runs."""
    if isinstance(dag.spec.timing.schedule, Custom):
        return _preview_custom(tx, dag, _count_custom(dag, count_due, catch_up, now), catch_up, now, max_runs)
    timing, last = dag.spec.timing, dag.last_interval
    last_due = timetables.last_skipped(timing, last, now, keep_latest=False)
    if catch_up != "as_specified":
        last = timetables.last_skipped(timing, last, now, keep_latest=catch_up == "latest")
    intervals = plans.upcoming_intervals(replace(dag, last_interval=last), now)
    plan = plans.plan_unpause(tx, dag.dag_id, now, max_runs, intervals)
    upcoming = next(plans.upcoming_intervals(replace(dag, last_interval=last_due), now), None)
    return UnpausePreview(runs_due(tx, dag, now), plan, upcoming, SetPaused([dag.dag_id], False, catch_up))


def runs_due(tx: Transaction, dag: Dag, now: datetime, counted: DueRuns | None = None) -> Backlog | None:
    """Return the runs that are due, without the dates that already have a complete run.

    For a custom timetable, they are those that a runner has just `counted`, or else those counted at the last parse.
    """
    return runs_due_by_dag(tx, [dag], now, counted).get(dag.dag_id)


def runs_due_by_dag(
    tx: Transaction, dags: Collection[Dag], now: datetime, counted: DueRuns | None = None
) -> dict[str, Backlog]:
    """Return `runs_due` for each of some DAGs that has any, by DAG id."""
    backlogs = []
    for dag in dags:
        if isinstance(dag.spec.timing.schedule, Custom):
            due = counted.backlog if counted else dag.backlog
        else:
            due = timetables.backlog(dag.spec.timing, dag.last_interval, now)
        if due and not dag.problem and run_creation.allows_run_type(dag, RunType.SCHEDULED):
            backlogs.append((dag, due))
    ranges = {dag.dag_id: (due.first.start, due.last.start) for dag, due in backlogs}
    triggered, complete, found = triggered_dates(tx, ranges), backfills.count_complete_runs(tx, ranges), {}
    for dag, due in backlogs:
        listed = {*ranges[dag.dag_id], *(interval.start for interval in (counted.listed if counted else ()))}
        existing = sum(date in listed or _is_on_schedule(dag, due, date) for date in triggered[dag.dag_id])
        existing += complete[dag.dag_id]
        if due.runs > existing or due.truncated:
            found[dag.dag_id] = due._replace(runs=max(due.runs - existing, 0))
    return found


def _is_on_schedule(dag: Dag, due: Backlog, date: datetime) -> bool:
    schedule = dag.spec.timing.schedule
    if delta := timetables.fixed_delta(schedule):
        return not (date - due.first.start) % delta
    return timetables.next_logical_date(schedule, date - timetables.MICROSECOND) == date


def _count_custom(dag: Dag, count_due: CountDueRuns, catch_up: CatchUp, now: datetime) -> DueRuns:
    """Return the due runs of a custom timetable. Raise if `catch_up` must skip runs and the latest is unknown."""
    counted = DueRuns()
    if not dag.problem and run_creation.allows_run_type(dag, RunType.SCHEDULED):
        counted = count_due(dag, CountDue(until=now, seconds=COUNT_SECONDS, listed=plans.MAX_RUNS + 1))
    if catch_up != "as_specified" and dag.problem:
        message = Phrase("Its timetable cannot say which runs to skip, since {problem}.", problem=dag.problem)
        raise WindwardError(message)
    if catch_up != "as_specified" and counted.backlog and not counted.latest:
        message = Phrase("Its timetable is too slow to reach the latest run. Move its start_date forward instead.")
        raise WindwardError(message)
    return counted


def _preview_custom(
    tx: Transaction, dag: Dag, counted: DueRuns, catch_up: CatchUp, now: datetime, max_runs: int
) -> UnpausePreview:
    chosen = {"as_specified": counted.listed, "latest": [counted.latest] if counted.latest else [], "none": []}
    plan = plans.plan_unpause(tx, dag.dag_id, now, max_runs, chosen[catch_up])
    due = runs_due(tx, dag, now, counted)
    if catch_up == "as_specified" and due and due.truncated:
        plan = replace(plan, truncated=True)
    return UnpausePreview(due, plan, counted.upcoming, SetPaused([dag.dag_id], False, catch_up, counted.latest))
