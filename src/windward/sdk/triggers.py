"""Waiting without a process: the triggers that a task can defer to, and the waits that the scheduler holds itself."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from windward.model.states import TaskState
from windward.model.waits import WaitCondition
from windward.sdk.logs import LoggingMixin


class TriggerEvent:
    def __init__(self, payload: Any) -> None:
        self.payload = payload

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TriggerEvent) and other.payload == self.payload

    def __repr__(self) -> str:
        return f"TriggerEvent<{self.payload!r}>"


class BaseTaskEndEvent(TriggerEvent):
    """Ends the task, rather than resuming it."""

    task_instance_state: TaskState

    def __init__(self, *, xcoms: Mapping[str, Any] | None = None) -> None:
        super().__init__(self.task_instance_state.value)
        self.xcoms = xcoms


class TaskSuccessEvent(BaseTaskEndEvent):
    task_instance_state = TaskState.SUCCESS


class TaskFailedEvent(BaseTaskEndEvent):
    task_instance_state = TaskState.FAILED


class TaskSkippedEvent(BaseTaskEndEvent):
    task_instance_state = TaskState.SKIPPED


class BaseTrigger(LoggingMixin):
    """It is rebuilt from `serialize()` in a trigger process, where `run` is followed until its first event."""

    task_instance: Any = None
    trigger_id: str | None = None

    def __init__(self, **_: Any) -> None:
        pass

    def serialize(self) -> tuple[str, dict[str, Any]]:
        """The path of its class, and the arguments for that."""
        raise NotImplementedError(f"{type(self).__name__} must define serialize(self).")

    def run(self) -> AsyncIterator[TriggerEvent]:
        raise NotImplementedError(f"{type(self).__name__} must define `async def run(self)`, which yields an event.")

    async def cleanup(self) -> None:
        """Called whenever it stops, for whatever reason."""

    async def on_kill(self) -> None:
        """Called when its task is cleared, marked or cut short: stop the outside job."""

    def as_scheduler_wait(self) -> tuple[WaitCondition, TriggerEvent] | None:
        """A wait that the scheduler can hold in its place, and the event to resume with."""
        return None


class BaseEventTrigger(BaseTrigger):
    pass


@dataclass
class StartTriggerArgs:
    trigger_cls: str
    next_method: str
    trigger_kwargs: dict[str, Any] | None = None
    next_kwargs: dict[str, Any] | None = None
    timeout: timedelta | None = None


@dataclass(eq=False)
class TaskSuspended(BaseException):
    """Ends the process until the wait is over. The attempt then goes on in `method`, or else begins again."""

    wait_condition: WaitCondition
    state: TaskState = TaskState.DEFERRED
    timeout_at: datetime | None = None
    #: It stands for a process that would have slept, so it keeps its named pool and its start-up hooks do not repeat.
    holds_slots: bool = False
    method: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
