"""An attempt that waits without a process: suspended, then woken by news or by the clock."""

from windward.engine.state import ActiveInstance, Effects
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Wait
from windward.model.states import SUSPENDED_STATES, TaskState
from windward.model.waits import (
    ExternalTaskWait,
    InputWait,
    IntervalProgress,
    IntervalWait,
    TimeWait,
    TriggerWait,
    WaitCondition,
)
from windward.protocol.jobs import Stop
from windward.protocol.reports import Suspended


def suspend(turn: Effects, task: ActiveInstance, report: Suspended) -> None:
    record = task.record
    assert task.attempt
    task.drop_wait(turn)
    task.wait = Wait(
        id=turn.new_id(),
        run=record.run,
        task_id=record.task_id,
        map_index=record.map_index,
        awaited=report.awaited,
        created_at=turn.now,
        timeout_at=report.timeout_at,
        keeps_place=report.keeps_place,
        notes=report.notes,
    )
    turn.changes.add(task.wait)
    record.waiting_since = record.waiting_since or record.started_at
    record.suspensions += 1
    record.relaunches = 0
    task.move(turn, report.state, _reason(report.awaited, report.state))
    turn.changes.update(task.attempt, state=report.state)


def check(turn: Effects, task: ActiveInstance) -> None:
    """Wake the task if its time has come, and otherwise set the alarm for then."""
    wait = task.wait
    assert wait, "a suspended task has a wait"
    moment = wait.awaited.moment if isinstance(wait.awaited, TimeWait) else None
    if not (due := min(filter(None, (moment, wait.timeout_at)), default=None)):
        return
    if due > turn.now:
        turn.alarms.append((due, task))
        return
    if isinstance(wait.awaited, TriggerWait):
        turn.stops.append(Stop(wait.id, "it timed out", for_good=False))
    turn.changes.update(wait, timed_out=due != moment)
    task.move(turn, TaskState.SCHEDULED)


def wake(turn: Effects, task: ActiveInstance, news: bytes | None = None) -> None:
    if task.wait and task.state in SUSPENDED_STATES:  # A trigger can fire twice.
        turn.changes.update(task.wait, news=news)
        task.move(turn, TaskState.SCHEDULED)
        task.run.offer(turn, task)


def count(turn: Effects, task: ActiveInstance, wanted: IntervalWait, coverage: IntervalProgress) -> None:
    """Wake the task if there is nothing left to wait for, and otherwise say how far it is."""
    if coverage.is_complete or coverage.problem:
        wake(turn, task)
    elif coverage.date:
        task.explain(
            turn, Reason(ReasonCode.WAIT_FOR, coverage.subject, f"{coverage.done:,}", coverage.total, coverage.date)
        )
    else:
        task.explain(turn, _reason(wanted, task.state))


def _reason(awaited: WaitCondition, state: TaskState) -> Reason:
    match awaited:
        case TimeWait(moment):
            return Reason(
                ReasonCode.NEXT_POKE if state is TaskState.UP_FOR_RESCHEDULE else ReasonCode.UNTIL, until=moment
            )
        case ExternalTaskWait() | IntervalWait():
            return Reason(ReasonCode.EXTERNAL_TASK, awaited.dag_id, str(awaited))
        case TriggerWait(classpath, about):
            return Reason(ReasonCode.TRIGGER, classpath.rpartition(".")[2] + f"({about})" * bool(about))
        case InputWait():
            return Reason(ReasonCode.AWAITING_INPUT, detail=awaited.subject[:200])
