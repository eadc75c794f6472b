"""The base classes of triggers and their events, which let a task wait without a process."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from windward.model.states import TaskState
from windward.model.waits import WaitCondition
from windward.sdk.logs import LoggingMixin


class TriggerEvent:
    """What a trigger yields when it fires. The task resumes with `payload` as its `event` argument."""

    def __init__(self, payload: Any) -> None:
        self.payload = payload

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TriggerEvent) and other.payload == self.payload

    def __repr__(self) -> str:
        return f"TriggerEvent<{self.payload!r}>"


class BaseTaskEndEvent(TriggerEvent):
    """An event that ends the task instead of resuming it."""

    task_instance_state: TaskState

    def __init__(self, *, xcoms: Mapping[str, Any] | None = None) -> None:
        super().__init__(self.task_instance_state.value)
        self.xcoms = xcoms


class TaskSuccessEvent(BaseTaskEndEvent):
    """Ends the task as a success."""

    task_instance_state = TaskState.SUCCESS


class TaskFailedEvent(BaseTaskEndEvent):
    """Ends the task as failed."""

    task_instance_state = TaskState.FAILED


class TaskSkippedEvent(BaseTaskEndEvent):
    """Ends the task as skipped."""

    task_instance_state = TaskState.SKIPPED


class BaseTrigger(LoggingMixin):
    """The base of triggers. The triggerer rebuilds one from `serialize()`, and runs it until its first event."""

    task_instance: Any = None
    trigger_id: str | None = None
    #: Has no effect, since triggerers have no queues here.
    queue: str | None = None

    def __init__(self, *, queue: str | None = None, **_: Any) -> None:
        if queue is not None:
            self.queue = queue

    def serialize(self) -> tuple[str, dict[str, Any]]:
        """Return the trigger's classpath, and the keyword arguments that rebuild it."""
        raise NotImplementedError(f"{type(self).__name__} must define serialize(self).")

    def run(self) -> AsyncIterator[TriggerEvent]:
        raise NotImplementedError(f"{type(self).__name__} must define `async def run(self)`, which yields an event.")

    async def cleanup(self) -> None:
        """Release resources. Called whenever the trigger stops, for any reason."""

    async def on_kill(self) -> None:
        """Stop the external job. Called when the task is cleared, marked or stopped."""

    def as_scheduler_wait(self) -> tuple[WaitCondition, TriggerEvent] | None:
        """Return a condition that the scheduler can wait for instead of running this, and the event to resume with."""
        return None


class BaseEventTrigger(BaseTrigger):
    """The base of triggers that an AssetWatcher can use."""


@dataclass
class StartTriggerArgs:
    """The trigger that a task with `start_from_trigger` defers to instead of calling `execute`."""

    trigger_cls: str
    next_method: str
    trigger_kwargs: dict[str, Any] | None = None
    next_kwargs: dict[str, Any] | None = None
    timeout: timedelta | None = None


@dataclass(eq=False)
class TaskSuspended(BaseException):
    """Ends the task's process until a condition is met. The attempt then resumes in `method`, or starts again."""

    wait_condition: WaitCondition
    state: TaskState = TaskState.DEFERRED
    timeout_at: datetime | None = None
    #: The wait replaces a sleeping process, so the task keeps its named pool and its start-up hooks do not run again.
    holds_slots: bool = False
    method: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
