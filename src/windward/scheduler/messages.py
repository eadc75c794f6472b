"""The messages that the scheduler receives, and the actions and notices that a step returns."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import msgspec

from windward.model.dialects import Dialect
from windward.model.plugins import PluginReport, PluginSource
from windward.model.reasons import Failure
from windward.model.records import Attempt, Backfill, BackfillProgress, Dag, DagFile, Lease, Run, TaskInstance
from windward.model.waits import QuestionWait
from windward.protocol import jobs, wire
from windward.protocol.commands import AdvanceCursor, Command
from windward.protocol.reports import OfferDelayed, OfferRevoked, Report, TriggerFired
from windward.protocol.sender import Sender, command_problem
from windward.protocol.task_api import ClaimScratch, IncompatibleSenderError, PushXCom, Reply, SetState
from windward.protocol.worker_api import Claim, Offer, TaskMessage, protocol_problem

#: What a worker sends about its launches and triggers. A server that is not the leader forwards these.
WorkerMessage = Claim | TaskMessage | TriggerFired
#: A job that evaluates user code for the scheduler. Its result comes back as a message.
RunnerCall = jobs.EvaluateTimetable | jobs.FilterEvents | jobs.MutateInstances


@dataclass(frozen=True)
class FileParsed:
    """The DAG processor has parsed a file, with or without an error."""

    result: jobs.ParseResult
    #: The dialects that other files in the DAG folder are clearly written for.
    folder_dialects: frozenset[Dialect] = frozenset()
    #: When the file was seen to be new or edited. None for a routine parse.
    noticed_at: datetime | None = None


@dataclass(frozen=True)
class FileRemoved:
    """A DAG file has been deleted, or is now ignored."""

    path: str


@dataclass(frozen=True)
class PluginsChanged:
    """All sources of plugins, each with its report if it has been inspected."""

    reports: dict[PluginSource, PluginReport | None]


@dataclass(frozen=True)
class InboxMessage:
    """A message from another process, read from a row of the inbox table. Its reply is stored in that row."""

    row: str
    #: A `Reply` here is the error to store for a command that cannot be applied.
    command: Command | WorkerMessage | Reply
    actor: str

    @classmethod
    def decode(cls, row: str, body: bytes, actor: str) -> "InboxMessage":
        """Return the message in a row, or the error for its sender. Only a forwarded message has no actor."""
        try:
            sender = wire.decode(body, Sender)
            problem = command_problem(sender) if actor else protocol_problem(sender.protocol, "standby")
            if problem:
                return cls(row, Reply.from_error(IncompatibleSenderError(problem)), actor)
            return cls(row, wire.decode(body, Command | WorkerMessage), actor)
        except msgspec.DecodeError as error:
            fix = "Restart it after an upgrade, and give both the same [core] fernet_key."
            return cls(row, Reply(error=f"The server cannot read this command ({error}). {fix}"), actor)


@dataclass(frozen=True)
class Stopping:
    """The server is shutting down, so the scheduler must start nothing more."""


@dataclass(frozen=True)
class RestartTriggers:
    """Start every trigger and watcher again, since some may not be running. The reply lists the triggers' ids."""


@dataclass(frozen=True)
class Barrier:
    """Changes nothing. Its reply shows that all earlier messages have been committed."""


#: A `Reply` takes the place of a message that was rejected, and is returned to its sender as it is.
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
    | jobs.TimetableResult
    | jobs.FilterResult
    | jobs.MutationResult
    | FileParsed
    | FileRemoved
    | PluginsChanged
    | Stopping
    | RestartTriggers
    | Barrier
    | Reply
)


class RunEnded(NamedTuple):
    run: Run


class TaskEnded(NamedTuple):
    """A task instance reached a terminal state, or one of its attempts ended and another will follow."""

    run: Run
    task: TaskInstance
    attempt: Attempt | None


class QuestionAsked(NamedTuple):
    """A task instance has asked a question, and waits for the answer."""

    run: Run
    task: TaskInstance
    question: QuestionWait
    question_id: str


class BackfillEnded(NamedTuple):
    backfill: Backfill
    progress: BackfillProgress


class CallbackFailed(NamedTuple):
    dag_id: str
    name: str
    failure: Failure


class WatcherFailed(NamedTuple):
    dag_id: str
    name: str
    error: str
    #: A phrase that tells the user where to find the log.
    log: str


class AssetProblem(NamedTuple):
    """A watcher or an event filter has started to fail on an asset or, if `problem` is None, has recovered."""

    uri: str
    problem: str | None


class DagChanged(NamedTuple):
    dag: Dag
    #: One of "found", "removed", "paused", "loads again" and "stuck".
    how: str


class ImportFailed(NamedTuple):
    """A DAG file has a new import error."""

    file: DagFile


#: Something that has been committed, for the console and the metrics.
Notice = (
    RunEnded
    | TaskEnded
    | QuestionAsked
    | BackfillEnded
    | CallbackFailed
    | WatcherFailed
    | AssetProblem
    | DagChanged
    | ImportFailed
)


@dataclass
class Actions:
    """What the scheduler's caller must do once a step has committed."""

    #: The node id of the worker that has the leases of `launches`. None if the caller runs them itself, as a test does.
    local_worker: str | None = None
    #: Tasks and callbacks to run on this machine.
    launches: list[jobs.LaunchJob] = field(default_factory=list)
    #: Launches to hand to an executor, and the leases that executors can forget.
    offers: list[Offer] = field(default_factory=list)
    released: list[Lease] = field(default_factory=list)
    triggers: list[jobs.TriggerJob] = field(default_factory=list)
    runner_calls: list[RunnerCall] = field(default_factory=list)
    stops: list[jobs.Stop] = field(default_factory=list)
    files_to_parse: set[str] = field(default_factory=set)
    #: The Variables and connections that have changed, by `secret_name`. The files that read them are parsed again.
    changed_secrets: set[str] = field(default_factory=set)
    #: The Variables that a file has set as it was parsed. If they caused a parse, that could repeat for ever.
    secrets_set_by_parse: set[str] = field(default_factory=set)
    #: The step has appended to the event stream.
    has_events: bool = False
    notices: list[Notice] = field(default_factory=list)
    #: The scheduler carries out this action itself.
    retire_old_keys: bool = False
