"""A task of an active run, and the one way in which its state changes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from windward.engine.rules import Tally
from windward.engine.turn import Turn
from windward.model.reasons import Reason
from windward.model.records import Attempt, Launch, TaskInstance
from windward.model.spec import TaskSpec
from windward.model.states import FINAL
from windward.model.states import TaskState as S

if TYPE_CHECKING:
    from windward.engine.run import ActiveRun

_CUT_SHORT = {S.SKIPPED, S.FAILED}

LEGAL_MOVES: dict[S, set[S]] = {
    S.NONE: {S.SCHEDULED, S.SUCCESS, S.UPSTREAM_FAILED, *_CUT_SHORT},
    S.SCHEDULED: {S.QUEUED, S.SUCCESS, *_CUT_SHORT},
    S.QUEUED: {S.RUNNING, S.SCHEDULED, S.UP_FOR_RETRY, *_CUT_SHORT},
    S.RUNNING: {S.SUCCESS, S.SCHEDULED, S.UP_FOR_RETRY, *_CUT_SHORT},
    S.UP_FOR_RETRY: {S.SCHEDULED, *_CUT_SHORT},
}


class IllegalMoveError(RuntimeError):
    pass


@dataclass(eq=False, slots=True)
class Task:
    run: ActiveRun
    spec: TaskSpec
    record: TaskInstance
    upstream: Tally = field(default_factory=Tally)
    #: The latest one.
    attempt: Attempt | None = None
    #: Set for as long as a process may exist, which can be longer than the task runs.
    launch: Launch | None = None
    past_allows: bool = False
    #: Where to go on looking for an unfinished upstream task to name.
    upstream_cursor: int = 0

    @property
    def state(self) -> S:
        return self.record.state

    @property
    def in_flight(self) -> bool:
        """Whether its launch still owns it."""
        return self.record.state in (S.QUEUED, S.RUNNING)

    def move(self, turn: Turn, state: S, reason: Reason | None = None) -> None:
        record = self.record
        if state not in LEGAL_MOVES.get(record.state, ()):
            raise IllegalMoveError(f"{record.state} -> {state} is not allowed for {record!r}, after {self.attempt!r}")
        record.state, record.reason = state, reason
        if state in FINAL or state is S.UP_FOR_RETRY:
            record.ended_at = turn.now
        turn.changes.touch(record)

    def explain(self, turn: Turn, reason: Reason) -> None:
        turn.changes.update(self.record, reason=reason)
