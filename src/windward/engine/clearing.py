"""Changes that people make to a run: clearing tasks, so that they run again."""

from collections.abc import Iterable

from windward.engine.run import ActiveRun
from windward.engine.task import Task
from windward.engine.turn import Turn
from windward.model.reasons import Reason, Why
from windward.model.states import RunState, TaskState


def clear(turn: Turn, run: ActiveRun, tasks: Iterable[Task]) -> None:
    """Earlier attempts and their logs are kept. A run that was over goes back in line."""
    for task in tasks:
        task.abandon(turn, TaskState.RESTARTING, "it was cleared")
        task.move(turn, TaskState.NONE, Reason(Why.RUN_QUEUED))
        task.past_allows = False
        turn.changes.update(
            task.record,
            max_tries=task.record.try_number + task.spec.retries,
            relaunches=0,
            suspensions=0,
            ruled_out=[],
            **dict.fromkeys(("not_before", "waiting_since", "result_length", "started_at", "ended_at")),
        )
    run.recount()
    if run.record.state is RunState.RUNNING:
        run.carry_on(turn)
    else:
        turn.changes.update(
            run.record, state=RunState.QUEUED, reason=None, queued_at=turn.now, started_at=None, ended_at=None
        )
