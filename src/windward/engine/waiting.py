"""An attempt that waits without a process: suspended, then woken by news or by the clock."""

from windward.engine.task import Task
from windward.engine.turn import Turn
from windward.model.reasons import Reason, Why
from windward.model.records import Wait
from windward.model.states import SUSPENDED, TaskState
from windward.model.waits import Asking, Awaited, Coverage, Covering, Triggered, Until, Watching
from windward.protocol.jobs import Stop
from windward.protocol.reports import Suspended


def suspend(turn: Turn, task: Task, report: Suspended) -> None:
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


def check(turn: Turn, task: Task) -> None:
    """Wake the task if its time has come, and otherwise set the alarm for then."""
    wait = task.wait
    assert wait, "a suspended task has a wait"
    moment = wait.awaited.moment if isinstance(wait.awaited, Until) else None
    if not (due := min(filter(None, (moment, wait.timeout_at)), default=None)):
        return
    if due > turn.now:
        turn.alarms.append((due, task))
        return
    if isinstance(wait.awaited, Triggered):
        turn.stops.append(Stop(wait.id, "it timed out", for_good=False))
    turn.changes.update(wait, timed_out=due != moment)
    task.move(turn, TaskState.SCHEDULED)


def wake(turn: Turn, task: Task, news: bytes | None = None) -> None:
    if task.wait and task.state in SUSPENDED:  # A trigger can fire twice.
        turn.changes.update(task.wait, news=news)
        task.move(turn, TaskState.SCHEDULED)
        task.run.offer(turn, task)


def count(turn: Turn, task: Task, wanted: Covering, coverage: Coverage) -> None:
    """Wake the task if there is nothing left to wait for, and otherwise say how far it is."""
    if coverage.is_complete or coverage.problem:
        wake(turn, task)
    elif coverage.date:
        task.explain(turn, Reason(Why.COVERING, coverage.subject, f"{coverage.done:,}", coverage.total, coverage.date))
    else:
        task.explain(turn, _reason(wanted, task.state))


def _reason(awaited: Awaited, state: TaskState) -> Reason:
    match awaited:
        case Until(moment):
            return Reason(Why.NEXT_POKE if state is TaskState.UP_FOR_RESCHEDULE else Why.UNTIL, until=moment)
        case Watching() | Covering():
            return Reason(Why.WATCHING, awaited.dag_id, str(awaited))
        case Triggered(classpath, about):
            return Reason(Why.TRIGGER, classpath.rpartition(".")[2] + f"({about})" * bool(about))
        case Asking():
            return Reason(Why.PERSON, detail=awaited.subject[:200])
