"""One transaction of the scheduler, while it is open."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto

from windward.engine.turn import Changes, Turn
from windward.scheduler.messages import Actions
from windward.scheduler.state import State
from windward.secrets.cipher import Cipher
from windward.settings import Settings
from windward.store import records
from windward.store.database import Transaction


class Role(Enum):
    SERVER = auto()
    #: Runs what is triggered, and nothing of its own accord.
    TEST = auto()
    #: Records a command while no server is up, and starts nothing.
    CLERK = auto()


@dataclass
class Step:
    tx: Transaction
    turn: Turn
    state: State
    role: Role
    settings: Settings
    cipher: Cipher
    #: When each file was last loaded by this process.
    loaded_at: dict[str, datetime]
    actions: Actions = field(default_factory=Actions)
    #: DAGs that may now be able to make or start a run. A dict keeps the order repeatable.
    to_tend: dict[str, None] = field(default_factory=dict)

    @property
    def now(self) -> datetime:
        return self.turn.now

    @property
    def changes(self) -> Changes:
        return self.turn.changes

    def tend(self, dag_id: str) -> None:
        self.to_tend[dag_id] = None

    def flushed(self) -> Transaction:
        """The transaction, with everything decided so far written, so that a query sees it."""
        if self.changes:
            records.save(self.tx, self.changes, self.state.counters.sequence)
            self.turn.changes = Changes()
        return self.tx
