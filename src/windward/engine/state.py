"""What the engine decides at one moment, for the caller to commit and then act on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any

from windward.engine.trigger_rules import StateCounts
from windward.model.reasons import STOPPED, Failure, Reason
from windward.model.records import UNMAPPED, Attempt, Callback, Launch, Record, Run, TaskInstance, Wait
from windward.model.spec import TaskSpec
from windward.model.states import SUSPENDED_STATES, TERMINAL_STATES, CallbackEvent
from windward.model.states import TaskState as S
from windward.model.waits import TriggerWait
from windward.protocol.jobs import Stop

if TYPE_CHECKING:
    from windward.engine.run import ActiveRun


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
class Effects:
    now: datetime
    new_id: Callable[[], str]
    changes: Changes = field(default_factory=Changes)

    #: Tasks that need only a slot.
    ready: list[ActiveInstance] = field(default_factory=list)
    #: Tasks and runs to wake at a time.
    alarms: list[tuple[datetime, ActiveInstance | ActiveRun]] = field(default_factory=list)
    #: Tasks that cannot go on without news of the previous run.
    need_past: list[ActiveInstance] = field(default_factory=list)
    settled: list[ActiveInstance] = field(default_factory=list)
    #: Tasks whose attempt was ended from outside.
    abandoned: list[ActiveInstance] = field(default_factory=list)
    dropped_waits: list[Wait] = field(default_factory=list)
    ended: list[ActiveRun] = field(default_factory=list)
    callbacks: list[Callback] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)

    def owe(
        self, event: CallbackEvent, run: ActiveRun, task: ActiveInstance | None, *, of_dag: bool = True, **more: Any
    ) -> None:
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


#: Any task can be cleared, marked or cut short.
_FROM_OUTSIDE = {S.NONE, S.SUCCESS, S.SKIPPED, S.FAILED}

LEGAL_MOVES: dict[S, set[S]] = {
    S.NONE: {S.SCHEDULED, S.UPSTREAM_FAILED, S.REMOVED},
    S.SCHEDULED: {S.QUEUED},
    S.QUEUED: {S.RUNNING, S.SCHEDULED, S.UP_FOR_RETRY},
    S.RUNNING: {S.SCHEDULED, S.UP_FOR_RETRY, *SUSPENDED_STATES},
    S.UP_FOR_RETRY: {S.SCHEDULED},
    **{state: {S.SCHEDULED} for state in SUSPENDED_STATES},
}


class IllegalMoveError(RuntimeError):
    pass


@dataclass(eq=False, slots=True)
class ActiveInstance:
    run: ActiveRun
    spec: TaskSpec
    record: TaskInstance
    #: The latest one.
    attempt: Attempt | None = None
    #: Set for as long as a process may exist, which can be longer than the task runs.
    launch: Launch | None = None
    wait: Wait | None = None
    past_allows: bool = False

    @property
    def state(self) -> S:
        return self.record.state

    @property
    def in_flight(self) -> bool:
        """Whether its launch still owns it."""
        return self.record.state in (S.QUEUED, S.RUNNING)

    def move(self, turn: Effects, state: S, reason: Reason | None = None) -> None:
        record = self.record
        if state not in _FROM_OUTSIDE and state not in LEGAL_MOVES.get(record.state, ()):
            raise IllegalMoveError(f"{record.state} -> {state} is not allowed for {record!r}, after {self.attempt!r}")
        record.state, record.reason = state, reason
        if state in TERMINAL_STATES or state is S.UP_FOR_RETRY:
            # A launch and a clear reset it, so a task that has already ended keeps its duration.
            record.ended_at = record.ended_at or turn.now
        turn.changes.touch(record)

    def explain(self, turn: Effects, reason: Reason | None) -> None:
        turn.changes.update(self.record, reason=reason)

    def abandon(self, turn: Effects, state: S, why: str) -> None:
        """Stop whatever it has under way, and end its attempt in `state`."""
        if self.launch and self.in_flight:
            turn.stops.append(Stop(self.launch.id, why))
        if self.wait and isinstance(self.wait.awaited, TriggerWait) and self.state in SUSPENDED_STATES:
            turn.stops.append(Stop(self.wait.id, why))
        if self.attempt and not self.attempt.ended_at:
            turn.changes.update(self.attempt, state=state, ended_at=turn.now, failure=Failure(STOPPED, why))
        self.drop_wait(turn)
        turn.abandoned.append(self)

    def drop_wait(self, turn: Effects) -> None:
        if self.wait:
            turn.changes.remove(self.wait)
            turn.dropped_waits.append(self.wait)
            self.wait = None


@dataclass(eq=False, slots=True)
class TaskInstances:
    """The instances of one task in a run. Until a mapped task is expanded, one with no index stands for them all."""

    spec: TaskSpec
    members: dict[int, ActiveInstance] = field(default_factory=dict)
    own: StateCounts = field(default_factory=StateCounts)
    #: The parents that all its members share. Those that are in step with it are counted index by index.
    upstream: StateCounts = field(default_factory=StateCounts)
    #: Whether the number of its members is known to be right.
    sized: bool = False
    #: Where to go on looking for an unfinished parent to name.
    cursor: int = 0

    @property
    def expanded(self) -> bool:
        return UNMAPPED not in self.members

    def at(self, map_index: int) -> list[ActiveInstance]:
        """The members that a task in step with it, at that index, has to do with."""
        if map_index == UNMAPPED or not self.expanded:
            return list(self.members.values())
        return [self.members[map_index]] if map_index in self.members else []
