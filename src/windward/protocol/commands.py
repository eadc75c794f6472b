"""What people ask the scheduler to change. From another process each travels as an inbox row."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from windward.model.connections import ConnectionSpec
from windward.model.plans import Plan, Selection
from windward.model.records import UNMAPPED, Reprocess
from windward.model.schedules import Interval
from windward.model.states import RunState, TaskState
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import (
    ClaimScratch,
    OffloadedValue,
    Precondition,
    PushXCom,
    Reply,
    Request,
    SetState,
    SetVariable,
)
from windward.protocol.wire import NO_SECRETS, Secrets

MAX_CONF_BYTES = 1 << 20


class TriggerDagRun(Request[RunInfo], frozen=True, kw_only=True, tag="Trigger"):
    reply_type = RunInfo
    dag_id: str
    run_id: str | None = None
    logical_date: datetime | None = None
    #: A JSON object.
    conf: bytes = b"{}"
    keep_microseconds: bool = False
    #: As if it had been asked for at its logical date.
    backdated: bool = False
    #: Work out its interval from its logical date, as Airflow's API does. Its command line goes by `run_after`.
    interval_from_logical_date: bool = field(default=False, name="covers_its_date")
    interval: Interval | None = None
    run_after: datetime | None = None
    partition_key: str | None = None
    note: str | None = None
    #: The launch that asks, if a task does.
    launch: str | None = None
    #: What the conf may hold that only the sender knows to be secret.
    secrets: Secrets = NO_SECRETS


class ClearTaskInstances(Request[Plan], frozen=True, tag="Clear"):
    """Run tasks again. Their earlier attempts and logs are kept."""

    reply_type = Plan
    selection: Selection
    #: The digest of a preview. The command is refused if it would now do something else.
    plan_digest: str | None = field(default=None, name="expected")
    launch: str | None = None
    #: For each task that it touches.
    note: str | None = None


class MarkTaskInstances(Request[Plan], frozen=True, tag="Mark"):
    """Give tasks a final state without running them. What a failure had blocked goes on."""

    reply_type = Plan
    selection: Selection
    state: TaskState
    plan_digest: str | None = field(default=None, name="expected")
    launch: str | None = None
    note: str | None = None


class MarkRuns(Request[Plan], frozen=True, tag="MarkRuns"):
    """End runs, or with `queued` put them back in line. Only the run fields of the selection count."""

    reply_type = Plan
    selection: Selection
    state: RunState
    plan_digest: str | None = field(default=None, name="expected")
    launch: str | None = None


class BackfillRequest(Struct, frozen=True, kw_only=True):
    dag_id: str
    start: datetime
    end: datetime
    #: From `scheduler.reading.plans.backfill_intervals`, so that the scheduler is not held up working them out.
    intervals: list[Interval]
    #: With none, all of them.
    task_ids: list[str] = []
    reprocess: Reprocess = Reprocess.MISSING
    max_active_runs: int | None = None
    backwards: bool = False
    conf: bytes = b"{}"
    #: Whether runs that exist already get `conf` too. It is False if the sender gave none.
    replaces_conf: bool = False


class CreateBackfill(Request[int], frozen=True, tag="CreateBackfill"):
    """The reply is its id."""

    reply_type = int
    request: BackfillRequest = field(name="order")
    plan_digest: str | None = field(default=None, name="expected")


class UpdateBackfill(Request[None], frozen=True, tag="SteerBackfill"):
    id: int
    action: Literal["pause", "unpause", "cancel", "retry"]


class SetNote(Request[None], frozen=True, tag="SetNote"):
    """On a run, or on one of its tasks."""

    dag_id: str
    run_id: str
    note: str | None
    task_id: str | None = None
    map_index: int = UNMAPPED
    #: The version that it edits, from `store.etags`. It is refused if another is stored.
    etag: str | None = None


class SetXCom(Request[None], frozen=True, kw_only=True, tag="SetXCom"):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int = UNMAPPED
    key: str
    #: As `protocol.values` encodes it. None deletes it.
    value: bytes | None
    expect: Precondition = None
    #: Those of the value that it replaces, which it may still hold.
    secrets: Secrets = NO_SECRETS
    #: With this, `value` is only the start.
    offloaded: OffloadedValue | None = None


class RespondToApproval(Request[None], frozen=True, kw_only=True, tag="Respond"):
    """Answer a task that waits for a person."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = UNMAPPED
    #: The answer is refused if the task now asks another question. None answers whichever it asks.
    question_id: str | None = None
    options: list[str]
    #: A JSON object.
    params: bytes = b"{}"
    user: str


class EmitAssetEvent(Request[int], frozen=True, tag="EmitEvent"):
    """Record that an asset was updated from outside. The reply is the event's id."""

    reply_type = int
    uri: str
    name: str
    extra: bytes = b"{}"
    partition_key: str | None = None


class AdvanceCursor(Request[bool], frozen=True, kw_only=True, tag="Observe"):
    """A watcher's new position, and the events on the way to it. False, with nothing stored, if it was not at `old`.

    So an update becomes an event once, whichever of the watcher, the server and the database is cut off.
    """

    reply_type = bool
    key: str
    old: str | None
    new: str | None
    events: Sequence[EmitAssetEvent] = ()
    problem: str | None = None
    #: The secrets that only its process knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS


class DropAssetEvents(Request[int], frozen=True, tag="DropEvents"):
    """Forget events that wait for a consumer's other assets. The reply is how many."""

    reply_type = int
    dag_id: str | None = None
    uri: str | None = None
    before: datetime | None = None


class SetPaused(Request[None], frozen=True, tag="SetPaused"):
    dag_ids: list[str]
    paused: bool
    #: On unpausing, which of the runs that are due to make.
    catch_up: Literal["as_specified", "latest", "none"] = "as_specified"
    #: For `latest` and `none` with a custom timetable, which the scheduler cannot ask: the last run that is due.
    latest_due: Interval | None = None


class DeleteRun(Request[None], frozen=True, tag="DeleteRun"):
    dag_id: str
    run_id: str


class DeleteDag(Request[None], frozen=True, tag="DeleteDag"):
    """With its history. If its file is still there, it stays, paused and with no runs."""

    dag_id: str


class PruneResult(Struct, frozen=True):
    runs: int
    #: Below the log folder, for the sender to delete.
    logs: list[str]


class PruneRuns(Request[PruneResult], frozen=True, tag="Prune"):
    """Delete one batch of the runs that ended before then. Each DAG keeps its latest."""

    reply_type = PruneResult
    before: datetime
    dag_ids: tuple[str, ...] = ()


class DropExpiredState(Request[int], frozen=True, tag="DropExpiredState"):
    """Delete the values of task state stores whose retention is over. The reply is how many."""

    reply_type = int


class SetPool(Request[None], frozen=True, tag="SetPool"):
    name: str
    #: None deletes it.
    slots: int | None
    description: str = ""
    expect: Precondition = None
    include_deferred: bool = False
    #: The version that it edits, from `store.etags`. It is refused if another is stored.
    etag: str | None = None


class SetConnection(Request[None], frozen=True, tag="SetConnection"):
    conn_id: str
    #: None deletes it.
    connection: ConnectionSpec | None
    expect: Precondition = None
    #: The version that it edits, from `store.etags`. It is refused if another is stored.
    etag: str | None = None


class SetMany(Request[None], frozen=True, tag="SetMany"):
    """All of them, or if any is refused, none."""

    changes: list[SetVariable | SetConnection | SetPool]


class RotateKey(Request[None], frozen=True, tag="RotateKey"):
    """Encrypt everything anew, under a new key."""


class RepairRows(Request[int], frozen=True, tag="RepairRows"):
    """Set aside stored values that cannot be read. Each place is a table, a column and a primary key."""

    reply_type = int

    places: list[tuple[str, str, tuple[int | str, ...]]]


#: What can share a transaction with other commands.
BatchableCommand = (
    TriggerDagRun
    | ClearTaskInstances
    | MarkTaskInstances
    | MarkRuns
    | CreateBackfill
    | UpdateBackfill
    | SetNote
    | SetXCom
    | RespondToApproval
    | EmitAssetEvent
    | DropAssetEvents
    | SetPaused
    | DeleteRun
    | SetPool
    | SetVariable
    | SetConnection
    | SetMany
)


class Batch(Request[list[Reply]], frozen=True, tag="Together"):
    """All of them in order, or if any is refused, none. Each has its own reply, and its own entry in the audit log."""

    reply_type = list[Reply]
    commands: Sequence[BatchableCommand]


Command = BatchableCommand | Batch | DeleteDag | PruneRuns | DropExpiredState | RotateKey | RepairRows
#: What a task may ask the scheduler to change.
WriteRequest = (
    SetVariable
    | PushXCom
    | ClaimScratch
    | SetState
    | AdvanceCursor
    | EmitAssetEvent
    | TriggerDagRun
    | ClearTaskInstances
    | MarkTaskInstances
    | MarkRuns
)
