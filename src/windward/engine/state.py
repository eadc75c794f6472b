"""A task of an active run, and the one way in which its state changes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from windward.engine.rules import Tally
from windward.engine.turn import Turn
from windward.model.failures import STOPPED, Failure
from windward.model.reasons import Reason
from windward.model.records import UNMAPPED, Attempt, Launch, TaskInstance, Wait
from windward.model.spec import TaskSpec
from windward.model.states import FINAL, SUSPENDED
from windward.model.states import TaskState as S
from windward.model.waits import Triggered
from windward.protocol.jobs import Stop

if TYPE_CHECKING:
    from windward.engine.run import ActiveRun

#: Any task can be cleared, marked or cut short.
_FROM_OUTSIDE = {S.NONE, S.SUCCESS, S.SKIPPED, S.FAILED}

LEGAL_MOVES: dict[S, set[S]] = {
    S.NONE: {S.SCHEDULED, S.UPSTREAM_FAILED, S.REMOVED},
    S.SCHEDULED: {S.QUEUED},
    S.QUEUED: {S.RUNNING, S.SCHEDULED, S.UP_FOR_RETRY},
    S.RUNNING: {S.SCHEDULED, S.UP_FOR_RETRY, *SUSPENDED},
    S.UP_FOR_RETRY: {S.SCHEDULED},
    **{state: {S.SCHEDULED} for state in SUSPENDED},
}


class IllegalMoveError(RuntimeError):
    pass


@dataclass(eq=False, slots=True)
class Task:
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

    def move(self, turn: Turn, state: S, reason: Reason | None = None) -> None:
        record = self.record
        if state not in _FROM_OUTSIDE and state not in LEGAL_MOVES.get(record.state, ()):
            raise IllegalMoveError(f"{record.state} -> {state} is not allowed for {record!r}, after {self.attempt!r}")
        record.state, record.reason = state, reason
        if state in FINAL or state is S.UP_FOR_RETRY:
            # A launch and a clear reset it, so a task that has already ended keeps its duration.
            record.ended_at = record.ended_at or turn.now
        turn.changes.touch(record)

    def explain(self, turn: Turn, reason: Reason | None) -> None:
        turn.changes.update(self.record, reason=reason)

    def abandon(self, turn: Turn, state: S, why: str) -> None:
        """Stop whatever it has under way, and end its attempt in `state`."""
        if self.launch and self.in_flight:
            turn.stops.append(Stop(self.launch.id, why))
        if self.wait and isinstance(self.wait.awaited, Triggered) and self.state in SUSPENDED:
            turn.stops.append(Stop(self.wait.id, why))
        if self.attempt and not self.attempt.ended_at:
            turn.changes.update(self.attempt, state=state, ended_at=turn.now, failure=Failure(STOPPED, why))
        self.drop_wait(turn)
        turn.abandoned.append(self)

    def drop_wait(self, turn: Turn) -> None:
        if self.wait:
            turn.changes.remove(self.wait)
            turn.dropped_waits.append(self.wait)
            self.wait = None


@dataclass(eq=False, slots=True)
class Family:
    """The instances of one task in a run. Until a mapped task is expanded, one with no index stands for them all."""

    spec: TaskSpec
    members: dict[int, Task] = field(default_factory=dict)
    own: Tally = field(default_factory=Tally)
    #: The parents that all its members share. Those that are in step with it are counted index by index.
    upstream: Tally = field(default_factory=Tally)
    #: Whether the number of its members is known to be right.
    sized: bool = False
    #: Where to go on looking for an unfinished parent to name.
    cursor: int = 0

    @property
    def expanded(self) -> bool:
        return UNMAPPED not in self.members

    def at(self, map_index: int) -> list[Task]:
        """The members that a task in step with it, at that index, has to do with."""
        if map_index == UNMAPPED or not self.expanded:
            return list(self.members.values())
        return [self.members[map_index]] if map_index in self.members else []
