"""A backfill's states and transitions, and which tasks it runs for a date that has a run already."""

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from windward.engine import clear_and_mark
from windward.engine.graph import Graph
from windward.engine.run import ActiveRun
from windward.engine.state import ActiveInstance, Effects
from windward.model.errors import ConflictError
from windward.model.i18n import Phrase
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Backfill, Dag, Reprocess, Run, TaskInstance
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, TERMINAL_STATES, RunState, TaskState


class BackfillState(StrEnum):
    RUNNING = "running"
    #: It starts no dates but those that were retried since. Its active runs finish.
    PAUSED = "paused"
    #: Its DAG was paused after it began, so it starts neither dates nor tasks.
    DAG_PAUSED = "dag_paused"
    #: Its waiting dates are dropped. Its active runs, and any dates that were retried since, finish.
    CANCELLING = "cancelling"
    CANCELLED = "cancelled"
    FINISHED = "finished"


_S = BackfillState

#: For each state, the state that each action leads to. Any other action is refused. `end` is the scheduler's own,
#: for when nothing is left to do. Pausing the DAG turns RUNNING into DAG_PAUSED, and unpausing it turns that back.
TRANSITIONS: dict[BackfillState, dict[str, BackfillState]] = {
    _S.RUNNING: {
        "pause": _S.PAUSED,
        "unpause": _S.RUNNING,
        "cancel": _S.CANCELLING,
        "retry": _S.RUNNING,
        "end": _S.FINISHED,
    },
    _S.PAUSED: {
        "pause": _S.PAUSED,
        "unpause": _S.RUNNING,
        "cancel": _S.CANCELLING,
        "retry": _S.PAUSED,
        "end": _S.FINISHED,
    },
    _S.DAG_PAUSED: {
        "pause": _S.PAUSED,
        "unpause": _S.RUNNING,
        "cancel": _S.CANCELLING,
        "retry": _S.DAG_PAUSED,
        "end": _S.FINISHED,
    },
    _S.CANCELLING: {"cancel": _S.CANCELLING, "retry": _S.CANCELLING, "end": _S.CANCELLED},
    _S.CANCELLED: {"retry": _S.CANCELLING},
    _S.FINISHED: {"retry": _S.RUNNING},
}
ENDED = (_S.CANCELLED, _S.FINISHED)


def state_of(backfill: Backfill, dag: Dag) -> BackfillState:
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
    """Return the state that the action leads to, or raise if the table does not allow it."""
    allowed = TRANSITIONS[state_of(backfill, dag)]
    if action not in allowed:
        standing = Phrase("has been cancelled") if backfill.cancelled else Phrase("has finished")
        raise ConflictError(
            Phrase(
                "Backfill {key} {standing}, so there is nothing to {action}.",
                key=str(backfill.id),
                standing=standing,
                action=action,
            )
        )
    return allowed[action]


def transition(backfill: Backfill, dag: Dag, action: str, now: datetime) -> dict[str, object]:
    """Return the backfill's stored fields after the action."""
    before, after = state_of(backfill, dag), next_state(backfill, dag, action)
    # Whoever starts it again while its DAG is paused means it to run, as whoever creates one does.
    is_resumed = before in ENDED or (after is _S.RUNNING and before is not _S.RUNNING)
    return {
        "paused": after is _S.PAUSED,
        "cancelled": after in (_S.CANCELLING, _S.CANCELLED),
        "ended_at": now if after in ENDED else None,
        "despite_pause": dag.paused if is_resumed else backfill.despite_pause,
    }


def blocking_backfill(backfills: Iterable[Backfill]) -> Backfill | None:
    """Return the one of a DAG's backfills that keeps another from starting. A cancelled one never does."""
    return next((backfill for backfill in backfills if not backfill.ended_at and not backfill.cancelled), None)


class DatePlan(NamedTuple):
    """What a backfill does with a date that has a run."""

    tasks: Sequence[TaskInstance] = ()
    #: Why it does nothing, if so.
    left_alone: str | None = None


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
    """Choose the tasks to run in a run that is over, or in an active one that a cancelled backfill has left.

    `added` are the tasks that the DAG has gained since the run. An empty `subset` stands for all tasks.
    """
    instances = [*stored, *added]
    wanted = [task for task in instances if not subset or task.task_id in subset]
    left_out = [task for task in wanted if is_excluded(run, task)]
    # The run's state comes from the DAG's last tasks, which a subset may not include.
    has_failed = run.state is RunState.FAILED or (bool(subset) and any(task.state in FAILED_STATES for task in wanted))
    if reprocess is Reprocess.ALL:
        chosen = wanted
    elif run.state in ACTIVE_RUN_STATES:
        retried = [task for task in wanted if task.state in FAILED_STATES and reprocess is Reprocess.FAILED]
        chosen = [task for task in wanted if task.state not in TERMINAL_STATES] + left_out + retried
    elif reprocess is Reprocess.FAILED and has_failed:
        chosen = [task for task in wanted if task.state is not TaskState.SUCCESS]
        if not chosen:  # With no subset the run was only marked failed, and gets its true state back.
            return DatePlan(left_alone="already succeeded" if subset else None)
    elif subset or left_out:
        chosen = left_out + [task for task in added if not subset or task.task_id in subset]
    else:
        chosen = []
    if chosen:
        return DatePlan(clear_and_mark.with_setups_and_teardowns(chosen, graph, instances))
    if run.state in ACTIVE_RUN_STATES:
        return DatePlan(left_alone="still running")
    return DatePlan(left_alone="already failed" if has_failed else "already succeeded")


def is_excluded(run: Run, task: TaskInstance) -> bool:
    """Return whether the task has not run because a backfill excluded it, or was cancelled before it."""
    if not task.reason:
        return False
    was_cancelled = run.reason is not None and run.reason.code is ReasonCode.BACKFILL_CANCELLED
    return task.reason.code is ReasonCode.NOT_IN_BACKFILL or (
        was_cancelled and task.reason.code is ReasonCode.RUN_MARKED
    )


def leave_out(turn: Effects, run: ActiveRun, tasks: Iterable[ActiveInstance]) -> None:
    """Exclude tasks from the run, until a later backfill or catch-up runs them."""
    for task in tasks:
        if task.state is not TaskState.NONE:
            task.move(turn, TaskState.NONE)
        task.move(turn, TaskState.REMOVED, Reason(ReasonCode.NOT_IN_BACKFILL))
    run.recount()


def is_dropped_by_cancel(run: ActiveRun) -> bool:
    """Return whether no task has started since the run did, or all that are left wait for another run."""
    started_at = run.record.started_at
    if not started_at or all(task.state is TaskState.NONE for task in run.unfinished):
        return True
    return not any(task.launch or (task.record.started_at and task.record.started_at >= started_at) for task in run)
