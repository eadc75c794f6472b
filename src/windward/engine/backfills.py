"""Backfills: their states and transitions, which dates start next, and which tasks run in an existing run."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from windward.engine import clear_and_mark, run_creation
from windward.engine.graph import Graph
from windward.engine.state import ActiveInstance, ActiveRun, Effects
from windward.model.errors import ConflictError, WindwardError
from windward.model.i18n import Phrase
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Backfill, BackfillItem, Dag, Reprocess, Run, TaskInstance
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, TERMINAL_STATES, RunState, RunType, TaskState
from windward.protocol.commands import BackfillRequest

DEFAULT_MAX_ACTIVE_RUNS = 10


class BackfillState(StrEnum):
    RUNNING = "running"
    #: It starts no dates, except ones that were retried after the pause. Its active runs finish.
    PAUSED = "paused"
    #: Its DAG was paused after it began, so it starts neither dates nor tasks.
    DAG_PAUSED = "dag_paused"
    #: Its waiting dates are dropped. Its active runs, and any dates that were retried since, finish.
    CANCELLING = "cancelling"
    CANCELLED = "cancelled"
    FINISHED = "finished"


_S = BackfillState
_WHILE_ACTIVE = {"pause": _S.PAUSED, "unpause": _S.RUNNING, "cancel": _S.CANCELLING, "end": _S.FINISHED}

#: For each state, the state that each action leads to. Any other action is rejected. The scheduler takes the action
#: `end` when nothing is left to do. Pausing the DAG turns RUNNING into DAG_PAUSED, and unpausing it turns that back.
TRANSITIONS: dict[BackfillState, dict[str, BackfillState]] = {
    _S.RUNNING: {**_WHILE_ACTIVE, "retry": _S.RUNNING},
    _S.PAUSED: {**_WHILE_ACTIVE, "retry": _S.PAUSED},
    _S.DAG_PAUSED: {**_WHILE_ACTIVE, "retry": _S.DAG_PAUSED},
    _S.CANCELLING: {"cancel": _S.CANCELLING, "retry": _S.CANCELLING, "end": _S.CANCELLED},
    _S.CANCELLED: {"retry": _S.CANCELLING},
    _S.FINISHED: {"retry": _S.RUNNING},
}
ENDED = (_S.CANCELLED, _S.FINISHED)


def check_request(dag: Dag, graph: Graph, request: BackfillRequest) -> None:
    """Raise if the DAG cannot be backfilled as requested."""
    if not run_creation.allows_run_type(dag, RunType.BACKFILL):
        message = Phrase(
            "DAG {dag_id!r} cannot be backfilled: its allowed_run_types does not include 'backfill'.", dag_id=dag.dag_id
        )
        raise WindwardError(message)
    run_creation.check_tasks_exist(dag, graph, sorted(request.task_ids))
    for task in graph.spec.tasks:
        if request.backwards and task.depends_on_past:
            raise WindwardError(
                Phrase("It cannot run backwards, since task {task_id!r} has depends_on_past.", task_id=task.task_id)
            )
    limit = request.max_active_runs
    if limit is not None and not 0 < limit <= 10_000:
        raise WindwardError(
            Phrase("max_active_runs is {max_active_runs}. Give a number from 1 to 10,000.", max_active_runs=str(limit))
        )
    run_creation.parse_conf(dag, request.conf)


def new_backfill(backfill_id: int, dag: Dag, request: BackfillRequest, conf: dict[str, Any], now: datetime) -> Backfill:
    default_limit = max(min(DEFAULT_MAX_ACTIVE_RUNS, dag.spec.max_active_runs), 1)
    return Backfill(
        id=backfill_id,
        dag_id=dag.dag_id,
        start=request.start,
        end=request.end,
        task_ids=request.task_ids,
        reprocess=request.reprocess,
        max_active_runs=request.max_active_runs or default_limit,
        backwards=request.backwards,
        conf=conf,
        replaces_conf=request.replaces_conf,
        despite_pause=dag.paused,
        created_at=now,
    )


def state_of(backfill: Backfill, dag: Dag) -> BackfillState:
    """Return a backfill's state, which follows from its stored flags and its DAG's pause flag."""
    if backfill.cancelled:
        return _S.CANCELLED if backfill.ended_at else _S.CANCELLING
    if backfill.ended_at:
        return _S.FINISHED
    if backfill.paused:
        return _S.PAUSED
    return _S.DAG_PAUSED if is_blocked_by_dag_pause(backfill, dag) else _S.RUNNING


def is_blocked_by_dag_pause(backfill: Backfill, dag: Dag) -> bool:
    return dag.paused and not backfill.despite_pause


def next_state(backfill: Backfill, dag: Dag, action: str) -> BackfillState:
    """Return the backfill's state after the action, or raise if `TRANSITIONS` does not allow the action."""
    allowed = TRANSITIONS[state_of(backfill, dag)]
    if action not in allowed:
        outcome = Phrase("has been cancelled") if backfill.cancelled else Phrase("has finished")
        message = Phrase(
            "Backfill {key} {standing}, so there is nothing to {action}.",
            key=str(backfill.id),
            standing=outcome,
            action=action,
        )
        raise ConflictError(message)
    return allowed[action]


def transition(effects: Effects, backfill: Backfill, dag: Dag, action: str) -> None:
    """Apply an action to the backfill's stored flags."""
    before, after = state_of(backfill, dag), next_state(backfill, dag, action)
    # Resuming a backfill overrides its DAG's pause, as creating a backfill for a paused DAG does.
    is_resumed = before in ENDED or (after is _S.RUNNING and before is not _S.RUNNING)
    effects.changes.update(
        backfill,
        paused=after is _S.PAUSED,
        cancelled=after in (_S.CANCELLING, _S.CANCELLED),
        ended_at=effects.now if after in ENDED else None,
        despite_pause=dag.paused if is_resumed else backfill.despite_pause,
    )


def blocking_backfill(backfills: Iterable[Backfill]) -> Backfill | None:
    """Return the one of a DAG's backfills that keeps another from starting. A cancelled one never does."""
    return next((backfill for backfill in backfills if not backfill.ended_at and not backfill.cancelled), None)


def dates_to_start(backfill: Backfill, waiting: Sequence[BackfillItem], active: Sequence[Run]) -> list[BackfillItem]:
    """Return the waiting dates that get a run now, within the backfill's `max_active_runs`.

    A retried date may exceed that limit if runs of later dates have used it up, since they may depend on this date.
    Its run is queued, and preempts a run that only waits for other runs.
    """
    free = backfill.max_active_runs - len(active)
    if free > 0:
        return list(waiting[:free])
    if not waiting or waiting[0].result is None or backfill.backwards:
        return []
    earlier = [run for run in active if (run.logical_date or run.run_after) <= waiting[0].interval.start]
    return [waiting[0]] if len(earlier) < backfill.max_active_runs else []


class DatePlan(NamedTuple):
    """What a backfill does with a date that already has a run."""

    #: The task instances to run.
    tasks: Sequence[TaskInstance] = ()
    #: Set if it skips the date.
    skip_reason: str | None = None


def skip_reason_for(run: Run, reprocess: Reprocess) -> str | None:
    """Return why the run's own state keeps a backfill from running it again."""
    if run.state in ACTIVE_RUN_STATES:
        return "still running"
    if reprocess is Reprocess.ALL:
        return None
    if run.state is RunState.SUCCESS:
        return "already succeeded"
    return None if reprocess is Reprocess.FAILED else "already failed"


def plan_date(
    run: Run,
    stored: Sequence[TaskInstance],
    added: Sequence[TaskInstance],
    graph: Graph,
    subset: Collection[str],
    reprocess: Reprocess,
) -> DatePlan:
    """Choose the tasks to run in a run that has ended, or in an active one that a cancelled backfill has left.

    `added` are the tasks that the DAG has gained since the run. An empty `subset` means all tasks.
    """
    instances = [*stored, *added]
    wanted = [task for task in instances if not subset or task.task_id in subset]
    excluded = [task for task in wanted if is_excluded(run, task)]
    failed = [task for task in wanted if task.state in FAILED_STATES]
    # The run's state comes from the DAG's last tasks, which a subset may not include.
    has_failed = run.state is RunState.FAILED or bool(subset and failed)
    chosen = []
    if reprocess is Reprocess.ALL:
        chosen = wanted
    elif run.state in ACTIVE_RUN_STATES:
        chosen = [task for task in wanted if task.state not in TERMINAL_STATES] + excluded
        if reprocess is Reprocess.FAILED:
            chosen += failed
    elif reprocess is Reprocess.FAILED and has_failed:
        chosen = [task for task in wanted if task.state is not TaskState.SUCCESS]
        if not chosen:  # With no subset, the run was only marked failed, and its state is recomputed.
            return DatePlan(skip_reason="already succeeded" if subset else None)
    elif subset or excluded:
        chosen = excluded + [task for task in added if not subset or task.task_id in subset]
    if chosen:
        return DatePlan(clear_and_mark.with_setups_and_teardowns(chosen, graph, instances))
    if run.state in ACTIVE_RUN_STATES:
        return DatePlan(skip_reason="still running")
    return DatePlan(skip_reason="already failed" if has_failed else "already succeeded")


def tasks_to_clear(run: Run, plan: DatePlan, reprocess: Reprocess) -> Sequence[TaskInstance]:
    """Return the planned tasks that must be cleared. In an active run the unfinished ones just continue."""
    if run.state in ACTIVE_RUN_STATES and reprocess is not Reprocess.ALL:
        return [task for task in plan.tasks if task.state in TERMINAL_STATES]
    return plan.tasks


def rerun(effects: Effects, run: ActiveRun, tasks: Iterable[TaskInstance], backfill: Backfill | None) -> None:
    """Clear only `tasks` so that they run again, and assign the run to `backfill`, or to no backfill if None."""
    keys = {task.key for task in tasks}
    if run.record.state not in ACTIVE_RUN_STATES:
        others = [task for task in run if task.record.key not in keys]
        never_ran = [task for task in others if task.state is TaskState.NONE or is_excluded(run.record, task.record)]
        exclude(effects, run, never_ran)
    effects.changes.update(run.record, backfill=backfill.id if backfill else None)
    if backfill and backfill.replaces_conf:
        effects.changes.update(run.record, conf=backfill.conf)
    clear_and_mark.clear(effects, run, [task for task in run if task.record.key in keys])


def is_excluded(run: Run, task: TaskInstance) -> bool:
    """Return whether the task has not run because a backfill excluded it, or was cancelled before it."""
    if not task.reason:
        return False
    if run.reason and run.reason.code is ReasonCode.BACKFILL_CANCELLED and task.reason.code is ReasonCode.RUN_MARKED:
        return True
    return task.reason.code is ReasonCode.NOT_IN_BACKFILL


def exclude(effects: Effects, run: ActiveRun, tasks: Iterable[ActiveInstance]) -> None:
    """Exclude tasks from the run, until a later backfill or catch-up runs them."""
    for task in tasks:
        task.transition(effects, TaskState.REMOVED, Reason(ReasonCode.NOT_IN_BACKFILL), forced=True)
    run.recount()


def cancel_if_idle(effects: Effects, run: ActiveRun) -> bool:
    """Fail a run of a cancelled backfill, as Airflow does, unless the run has started tasks and can still progress.

    Return True if the run was failed and has no failed task. Its date then counts as not run.
    """
    if not _is_idle(run):
        return False
    clear_and_mark.mark_run(effects, run, RunState.FAILED)
    if any(task.state in FAILED_STATES for task in run):
        return False
    effects.changes.update(run.record, reason=Reason(ReasonCode.BACKFILL_CANCELLED))
    return True


def _is_idle(run: ActiveRun) -> bool:
    """Return whether no task has started since the run did, or all that are left wait for another run."""
    started_at = run.record.started_at
    if not started_at or all(task.state is TaskState.NONE for task in run.unfinished):
        return True
    return not any(task.launch or (task.record.started_at and task.record.started_at >= started_at) for task in run)
