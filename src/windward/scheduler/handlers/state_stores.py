"""Changes to what tasks keep between their attempts, and what assets keep between runs."""

from datetime import datetime, timedelta

from windward.engine.task import Task
from windward.model.states import TaskState
from windward.protocol.commands import DropExpiredState
from windward.protocol.requests import Kept, SetState
from windward.scheduler.handlers import tasks
from windward.scheduler.step import Step
from windward.store import state_stores as stored


def set_value(step: Step, request: SetState) -> None:
    tasks.check_sender(step, request.launch)
    if not (holder := stored.holder_of(step.flushed(), request.scope)):
        return  # A callback can outlive its run, and then there is nobody left to read the value.
    if request.key is None or request.value is None:
        stored.delete(step.tx, holder, request.key)
    else:
        kept = Kept(request.value, step.secrets_in(request.value, request.secrets))
        stored.put(step.tx, holder, request.key, kept, step.now, _expiry(step.now, request.retention))


def settled(step: Step, task: Task) -> None:
    if step.settings.state_store.clear_on_success and task.state is TaskState.SUCCESS:
        stored.delete(step.tx, task.record.key, None)


def drop_expired(step: Step, _: DropExpiredState) -> int:
    return stored.delete_expired(step.tx, step.now)


def _expiry(now: datetime, retention: timedelta | None) -> datetime | None:
    try:
        return None if retention is None else now + retention
    except OverflowError:  # Beyond the calendar, one way or the other.
        return None if retention and retention > timedelta(0) else now
