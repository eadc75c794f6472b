"""What the engine decides at one moment, for the caller to commit and then act on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from windward.model.records import UNMAPPED, Callback, Record, Run, Wait
from windward.model.states import CallbackEvent
from windward.protocol.jobs import Stop

if TYPE_CHECKING:
    from windward.engine.run import ActiveRun
    from windward.engine.task import Task


class Changes:
    """The records to write. Dicts serve as ordered sets."""

    def __init__(self) -> None:
        self.added: dict[Record, None] = {}
        self.changed: dict[Record, None] = {}
        self.removed: dict[Record, None] = {}
        #: The DAGs that have a run among these.
        self.runs_of: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.removed)

    def add(self, record: Record) -> None:
        self.added[record] = None
        self.touch(record)

    def touch(self, record: Record) -> None:
        if record not in self.added:
            self.changed[record] = None
        if isinstance(record, Run):
            self.runs_of.add(record.dag_id)

    def update(self, record: Record, **fields: object) -> None:
        """Set fields, and write the record only if that changed any."""
        for name, value in fields.items():
            if getattr(record, name) != value:
                setattr(record, name, value)
                self.touch(record)

    def remove(self, record: Record) -> None:
        self.changed.pop(record, None)
        if record in self.added:
            del self.added[record]
        else:
            self.removed[record] = None


@dataclass
class Turn:
    now: datetime
    new_id: Callable[[], str]
    changes: Changes = field(default_factory=Changes)

    #: Tasks that need only a slot.
    ready: list[Task] = field(default_factory=list)
    #: Tasks and runs to wake at a time.
    alarms: list[tuple[datetime, Task | ActiveRun]] = field(default_factory=list)
    #: Tasks that cannot go on without news of the previous run.
    need_past: list[Task] = field(default_factory=list)
    settled: list[Task] = field(default_factory=list)
    #: Tasks whose attempt was ended from outside.
    abandoned: list[Task] = field(default_factory=list)
    dropped_waits: list[Wait] = field(default_factory=list)
    ended: list[ActiveRun] = field(default_factory=list)
    callbacks: list[Callback] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)

    def owe(self, event: CallbackEvent, run: ActiveRun, task: Task | None, *, of_dag: bool = True, **more: Any) -> None:
        """Put a callback in the outbox. It gets the context of `task`, and writes to its log."""
        callback = Callback(
            id=self.new_id(),
            run=run.record.id,
            of_dag=of_dag,
            task_id=task.spec.task_id if task else "",
            map_index=task.record.map_index if task else UNMAPPED,
            try_number=task.record.try_number if task else 0,
            event=event,
            log=task.attempt.log if task and task.attempt else self.new_log(),
            **more,
        )
        self.changes.add(callback)
        self.callbacks.append(callback)

    def new_log(self) -> str:
        """A log's path is made of our own ids, never of the user's."""
        return f"{self.now:%Y-%m-%d}/{self.new_id()}.log"
