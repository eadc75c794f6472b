"""Everything that the scheduler can be told, and what it gives back."""

from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from windward.model.dialects import Dialect
from windward.model.reasons import Failure
from windward.model.records import Attempt, Backfill, BackfillProgress, Dag, DagFile, Lease, Run, TaskInstance
from windward.model.waits import InputWait
from windward.protocol import wire
from windward.protocol.commands import AdvanceCursor, Command
from windward.protocol.jobs import (
    EvaluateTimetable,
    FilterEvents,
    FilterResult,
    LaunchJob,
    ParseResult,
    Stop,
    TimetableResult,
    TriggerJob,
)
from windward.protocol.reports import OfferDelayed, OfferRevoked, Report
from windward.protocol.task_api import ClaimScratch, PushXCom, Reply, SetState
from windward.protocol.worker_api import Claim, Offer, TaskMessage

#: What another server passes on for a holder of leases.
WorkerMessage = Claim | TaskMessage


@dataclass(frozen=True)
class FileParsed:
    loaded: ParseResult
    #: The dialects that the folder's files are marked with.
    neighbours: frozenset[Dialect] = frozenset()
    #: When the file was seen to be new or changed.
    noticed_at: datetime | None = None


@dataclass(frozen=True)
class FileRemoved:
    path: str


@dataclass(frozen=True)
class InboxMessage:
    row: str
    #: A reply in place of the command refuses it.
    command: Command | WorkerMessage | Reply
    actor: str

    @classmethod
    def of(cls, row: str, body: bytes, actor: str) -> "InboxMessage":
        try:
            return cls(row, wire.decode(body, Command | WorkerMessage), actor)
        except msgspec.DecodeError as error:
            fix = "Restart it after an upgrade, and give both the same [core] fernet_key."
            return cls(row, Reply(error=f"The server cannot read this command ({error}). {fix}"), actor)


@dataclass(frozen=True)
class Stopping:
    """Start nothing more."""


#: A reply is its own answer, and so serves to wait for all that came before it.
Message = (
    Command
    | InboxMessage
    | Report
    | OfferDelayed
    | OfferRevoked
    | WorkerMessage
    | PushXCom
    | ClaimScratch
    | SetState
    | AdvanceCursor
    | TimetableResult
    | FilterResult
    | FileParsed
    | FileRemoved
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
class InputRequested:
    run: Run
    task: TaskInstance
    asking: InputWait
    question_id: str


@dataclass(frozen=True)
class BackfillEnded:
    backfill: Backfill
    progress: BackfillProgress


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
class AssetProblem:
    uri: str
    #: None when it is over.
    problem: str | None


@dataclass(frozen=True)
class DagChanged:
    dag: Dag
    how: str


@dataclass(frozen=True)
class ImportFailed:
    file: DagFile


Notice = (
    RunEnded
    | TaskEnded
    | InputRequested
    | BackfillEnded
    | CallbackFailed
    | WatcherFailed
    | AssetProblem
    | DagChanged
    | ImportFailed
)


@dataclass
class Actions:
    """What to do once a step has committed."""

    launches: list[LaunchJob] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    released: list[Lease] = field(default_factory=list)
    triggers: list[TriggerJob] = field(default_factory=list)
    consultations: list[EvaluateTimetable] = field(default_factory=list)
    examinations: list[FilterEvents] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    loads: set[str] = field(default_factory=set)
    secrets_changed: bool = False
    #: The scheduler sees to these two itself.
    stale_logs: list[str] = field(default_factory=list)
    retire_old_keys: bool = False
    notices: list[Notice] = field(default_factory=list)
