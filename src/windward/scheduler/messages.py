"""Everything that the scheduler can be told, and what it gives back."""

from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from windward.model.dialects import Dialect
from windward.model.failures import Failure
from windward.model.records import Attempt, Backfill, Dag, DagFile, Lease, Progress, Run, TaskInstance
from windward.model.waits import Asking
from windward.protocol import wire
from windward.protocol.commands import Command, Observe
from windward.protocol.jobs import Consult, Consulted, Examine, Examined, Hosted, Loaded, Stop, Work
from windward.protocol.reports import Delayed, Recalled, Report
from windward.protocol.requests import ClaimScratch, PushXCom, Reply, SetState
from windward.protocol.workers import Claim, Offer, Post

#: What another server passes on for a holder of leases.
Relayed = Claim | Post


@dataclass(frozen=True)
class FileLoaded:
    loaded: Loaded
    #: The dialects that the folder's files are marked with.
    neighbours: frozenset[Dialect] = frozenset()
    #: When the file was seen to be new or changed.
    noticed_at: datetime | None = None


@dataclass(frozen=True)
class FileGone:
    path: str


@dataclass(frozen=True)
class FromInbox:
    row: str
    #: A reply in place of the command refuses it.
    command: Command | Relayed | Reply
    actor: str

    @classmethod
    def of(cls, row: str, body: bytes, actor: str) -> "FromInbox":
        try:
            return cls(row, wire.decode(body, Command | Relayed), actor)
        except msgspec.DecodeError as error:
            fix = "Restart it after an upgrade, and give both the same [core] fernet_key."
            return cls(row, Reply(error=f"The server cannot read this command ({error}). {fix}"), actor)


@dataclass(frozen=True)
class Stopping:
    """Start nothing more."""


#: A reply is its own answer, and so serves to wait for all that came before it.
Message = (
    Command
    | FromInbox
    | Report
    | Delayed
    | Recalled
    | Relayed
    | PushXCom
    | ClaimScratch
    | SetState
    | Observe
    | Consulted
    | Examined
    | FileLoaded
    | FileGone
    | Stopping
    | Reply
)


@dataclass(frozen=True)
class RunEnded:
    run: Run


@dataclass(frozen=True)
class TaskEnded:
    """A task reached a final state, or one of its attempts ended and another will follow."""

    run: Run
    task: TaskInstance
    attempt: Attempt | None


@dataclass(frozen=True)
class InputWanted:
    run: Run
    task: TaskInstance
    asking: Asking
    question_id: str


@dataclass(frozen=True)
class BackfillEnded:
    backfill: Backfill
    progress: Progress


@dataclass(frozen=True)
class CallbackFailed:
    dag_id: str
    name: str
    failure: Failure


@dataclass(frozen=True)
class WatcherFailed:
    dag_id: str
    name: str
    error: str
    log: str


@dataclass(frozen=True)
class AssetTrouble:
    uri: str
    #: None when it is over.
    problem: str | None


@dataclass(frozen=True)
class DagChanged:
    dag: Dag
    how: str


@dataclass(frozen=True)
class FileBroke:
    file: DagFile


Notice = (
    RunEnded
    | TaskEnded
    | InputWanted
    | BackfillEnded
    | CallbackFailed
    | WatcherFailed
    | AssetTrouble
    | DagChanged
    | FileBroke
)


@dataclass
class Actions:
    """What to do once a step has committed."""

    launches: list[Work] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    released: list[Lease] = field(default_factory=list)
    triggers: list[Hosted] = field(default_factory=list)
    consultations: list[Consult] = field(default_factory=list)
    examinations: list[Examine] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    loads: set[str] = field(default_factory=set)
    secrets_changed: bool = False
    #: The scheduler sees to these two itself.
    stale_logs: list[str] = field(default_factory=list)
    retire_old_keys: bool = False
    notices: list[Notice] = field(default_factory=list)
