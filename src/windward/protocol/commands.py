"""Scheduler commands: the changes that users, the API and tasks can request.

A command from another process travels as a row in the `inbox` table. Its tag is stored there, and names its event in
the audit log.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from windward.model.connections import ConnectionSpec
from windward.model.plans import Plan, Selection
from windward.model.records import UNMAPPED, Reprocess
from windward.model.schedules import Interval
from windward.model.states import RunState, TaskState
from windward.protocol import task_api
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import ClaimScratch, Precondition, PushXCom, Reply, Request, SetState, SetVariable
from windward.protocol.wire import NO_SECRETS, Secrets

MAX_CONF_BYTES = 1 << 20


class TriggerDagRun(Request[RunInfo], frozen=True, kw_only=True, tag="Trigger"):
    """Create a DAG run."""

    dag_id: str
    run_id: str | None = None
    logical_date: datetime | None = None
    #: A JSON object.
    conf: bytes = b"{}"
    keep_microseconds: bool = False
    #: Create the run as if it had been triggered at its logical date.
    backdated: bool = False
    #: Infer the data interval from the logical date, as Airflow's API does. Airflow's CLI infers it from `run_after`.
    interval_from_logical_date: bool = field(default=False, name="covers_its_date")
    interval: Interval | None = None
    run_after: datetime | None = None
    partition_key: str | None = None
    note: str | None = None
    #: Start or continue the run of the sending task's SubDAG. It gets the id and the dates of that task's run.
    as_subdag: bool = False
    #: The launch that sent the command, if a task did.
    launch: str | None = None
    #: Secrets that the conf may contain, and that only the sender knows about.
    secrets: Secrets = NO_SECRETS


class ClearTaskInstances(Request[Plan], frozen=True, tag="Clear"):
    """Clear task instances so that they run again. Their earlier attempts and logs are kept."""

    selection: Selection
    #: The digest of the previewed plan. The command is rejected if its plan is now different.
    plan_digest: str | None = field(default=None, name="expected")
    launch: str | None = None
    #: A note to set on every cleared task instance.
    note: str | None = None


class MarkTaskInstances(Request[Plan], frozen=True, tag="Mark"):
    """Set task instances to a terminal state without running them. Tasks that a failure had blocked can then run."""

    selection: Selection
    state: TaskState
    plan_digest: str | None = field(default=None, name="expected")
    launch: str | None = None
    note: str | None = None


class MarkRuns(Request[Plan], frozen=True, tag="MarkRuns"):
    """Set runs to success, failed or queued. The task fields of the selection are ignored."""

    selection: Selection
    state: RunState
    plan_digest: str | None = field(default=None, name="expected")
    launch: str | None = None


class BackfillRequest(Struct, frozen=True, kw_only=True):
    """The dates and options of a backfill that is to be previewed or created."""

    dag_id: str
    start: datetime
    end: datetime
    #: The sender computes these, so that the scheduler is not blocked by a long range.
    intervals: list[Interval]
    #: If empty, all tasks are run.
    task_ids: list[str] = []
    reprocess: Reprocess = Reprocess.MISSING
    max_active_runs: int | None = None
    backwards: bool = False
    conf: bytes = b"{}"
    #: Whether existing runs also get `conf`. False if the sender gave no conf.
    replaces_conf: bool = False


class CreateBackfill(Request[int], frozen=True, tag="CreateBackfill"):
    """Create a backfill. The reply is its id."""

    request: BackfillRequest = field(name="order")
    plan_digest: str | None = field(default=None, name="expected")


class UpdateBackfill(Request[None], frozen=True, tag="SteerBackfill"):
    """Pause, unpause or cancel a backfill, or retry its failed dates."""

    id: int
    action: Literal["pause", "unpause", "cancel", "retry"]


class SetNote(Request[None], frozen=True, tag="SetNote"):
    """Set the note of a run, or of one of its task instances."""

    dag_id: str
    run_id: str
    note: str | None
    task_id: str | None = None
    map_index: int = UNMAPPED
    #: The ETag of the version being edited. The command is rejected if a different version is stored.
    etag: str | None = None
    #: The launch that sent it, if a task did.
    launch: str | None = None


class SetXCom(Request[None], frozen=True, kw_only=True, tag="SetXCom"):
    """Set or delete an XCom on behalf of a user. A task sends `PushXCom` instead."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = UNMAPPED
    key: str
    #: Encoded by `protocol.values`. None deletes the XCom.
    value: bytes | None
    expect: Precondition = None
    #: The secrets of the value being replaced, which the new value may still contain.
    secrets: Secrets = NO_SECRETS
    #: Set if the value is stored in a file. `value` then has only its first bytes.
    offloaded: task_api.OffloadedValue | None = None


class AnswerQuestion(Request[None], frozen=True, kw_only=True, tag="Respond"):
    """Answer the question of a task instance that is awaiting input."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = UNMAPPED
    #: If set, the answer is rejected when the task is now asking a different question.
    question_id: str | None = None
    options: list[str]
    #: A JSON object.
    params: bytes = b"{}"
    user: str


class EmitAssetEvent(Request[int], frozen=True, tag="EmitEvent"):
    """Record an asset event that does not come from a task. The reply is the event's id."""

    uri: str
    name: str
    extra: bytes = b"{}"
    partition_key: str | None = None


class AdvanceCursor(Request[bool], frozen=True, kw_only=True, tag="Observe"):
    """Move a watcher's cursor from `old` to `new`, and record the events found in between.

    If the cursor is not at `old`, nothing is stored and the reply is False. So an update becomes exactly one event,
    even if the watcher, the server or the database is interrupted.
    """

    key: str
    old: str | None
    new: str | None
    events: Sequence[EmitAssetEvent] = ()
    problem: str | None = None
    #: Secrets that only the watcher's process knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS


class DropAssetEvents(Request[int], frozen=True, tag="DropEvents"):
    """Drop queued asset events, which are waiting for a consumer's other assets. The reply is their number."""

    dag_id: str | None = None
    uri: str | None = None
    before: datetime | None = None


class SetPaused(Request[None], frozen=True, tag="SetPaused"):
    """Pause or unpause DAGs."""

    dag_ids: list[str]
    paused: bool
    #: When unpausing, which of the overdue runs to create.
    catch_up: Literal["as_specified", "latest", "none"] = "as_specified"
    #: The last run that is due. "latest" and "none" need this for a custom timetable, which the scheduler cannot call.
    latest_due: Interval | None = None


class DeleteRun(Request[None], frozen=True, tag="DeleteRun"):
    """Delete a DAG run."""

    dag_id: str
    run_id: str


class DeleteDag(Request[None], frozen=True, tag="DeleteDag"):
    """Delete a DAG and its history. If its file still exists, the DAG remains, paused and without runs."""

    dag_id: str


class PruneRuns(Request[int], frozen=True, tag="Prune"):
    """Delete the runs that ended before a date, but for each DAG's latest. The reply is their number."""

    before: datetime
    dag_ids: tuple[str, ...] = ()


class DropExpiredState(Request[int], frozen=True, tag="DropExpiredState"):
    """Delete the expired values in task state stores. The reply is their number."""


class SetPool(Request[None], frozen=True, tag="SetPool"):
    """Create, update or delete a pool."""

    name: str
    #: None deletes the pool.
    slots: int | None
    description: str = ""
    expect: Precondition = None
    include_deferred: bool = False
    #: The ETag of the version being edited, as in `SetNote`.
    etag: str | None = None


class SetConnection(Request[None], frozen=True, tag="SetConnection"):
    """Create, replace or delete a connection."""

    conn_id: str
    #: None deletes the connection.
    connection: ConnectionSpec | None
    expect: Precondition = None
    #: The ETag of the version being edited, as in `SetNote`.
    etag: str | None = None


class SetMany(Request[None], frozen=True, tag="SetMany"):
    """Set several Variables, connections and pools. If one is rejected, nothing changes."""

    changes: list[SetVariable | SetConnection | SetPool]


class RotateKey(Request[None], frozen=True, tag="RotateKey"):
    """Re-encrypt all stored secrets with a new key."""


class RepairRows(Request[int], frozen=True, tag="RepairRows"):
    """Quarantine stored values that cannot be read. The reply is their number."""

    #: The table, column and primary key of each value.
    places: list[tuple[str, str, tuple[int | str, ...]]]


#: The commands that can share a transaction with others.
BatchableCommand = (
    TriggerDagRun
    | ClearTaskInstances
    | MarkTaskInstances
    | MarkRuns
    | CreateBackfill
    | UpdateBackfill
    | SetNote
    | SetXCom
    | AnswerQuestion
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
    """Check commands, and then apply them in order. Each has its own reply and its own entry in the audit log."""

    commands: Sequence[BatchableCommand]


Command = BatchableCommand | Batch | DeleteDag | PruneRuns | DropExpiredState | RotateKey | RepairRows
#: The changes that a task may request from the scheduler.
TaskCommand = (
    SetVariable
    | PushXCom
    | ClaimScratch
    | SetState
    | TriggerDagRun
    | ClearTaskInstances
    | MarkTaskInstances
    | MarkRuns
    | SetNote
)
#: The changes that any user code may request, including an asset watcher.
WriteRequest = TaskCommand | AdvanceCursor | EmitAssetEvent
