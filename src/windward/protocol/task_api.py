"""The requests that user code can send to the server while it runs, and their replies."""

from datetime import datetime, timedelta
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args

from msgspec import Raw, Struct, field, msgpack

from windward.model.assets import AssetSpec
from windward.model.connections import ConnectionSpec
from windward.model.errors import ConflictError, NotFoundError, StaleVersionError, WindwardError
from windward.model.events import Change
from windward.model.i18n import Phrase
from windward.model.spec import DagSpec, GraphSpec
from windward.model.states import RunState, RunType
from windward.model.waits import ExternalState, ExternalTaskWait, IntervalProgress, IntervalWait
from windward.protocol.jobs import RunInfo, TaskInfo
from windward.protocol.wire import NO_SECRETS, Secrets

T = TypeVar("T")
#: Whether the target of a change must be new or must exist. With None, it is created or replaced.
Precondition = Literal["new", "existing"] | None

MAX_XCOM_BYTES = 256 << 20
#: A larger XCom is stored in a file.
MAX_XCOM_IN_ROW = 64 << 10
#: The limit on the total size of a reply with several XComs. The client fetches the rest in batches.
MAX_XCOM_BATCH_BYTES = 4 << 20
MAX_XCOM_KEY_LENGTH = 512
MAX_STATE_BYTES = 16 << 20
MAX_STATE_KEY_LENGTH = 512


class IncompatibleSenderError(WindwardError):
    """The leader does not accept a message from that version of Windward. Another leader may."""


#: A reply gives an index into this, so add to the end. An older worker cannot raise a class that it does not have.
_ERROR_TYPES = (WindwardError, NotFoundError, ConflictError, StaleVersionError, IncompatibleSenderError)


class Request(Struct, Generic[T], frozen=True):
    """The base class of messages that get a reply. The reply's value has type `T`."""

    #: `T` at run time, for decoding the reply.
    reply_type: ClassVar[Any] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        [cls.reply_type] = get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]


class Reply(Struct, frozen=True, tag="Reply"):
    """The reply to a request: an encoded value, or an error."""

    value: Raw = Raw(b"\xc0")
    error: str | None = field(default=None, name="refusal")
    #: The index of the error's class in `_ERROR_TYPES`.
    kind: int = 0
    #: The template and values of the error's message if it is a `Phrase`, so that the web UI can translate it.
    phrase: tuple[str, dict[str, Any]] | None = None

    @classmethod
    def of(cls, value: object) -> "Reply":
        """Return a successful reply with this value."""
        return cls(Raw(msgpack.encode(value)))

    @classmethod
    def from_error(cls, error: WindwardError) -> "Reply":
        """Return a reply that raises this error in the receiver."""
        kind = _ERROR_TYPES.index(type(error)) if type(error) in _ERROR_TYPES else 0
        message = error.args[0] if error.args else None
        phrase = message.to_parts() if isinstance(message, Phrase) else None
        return cls(error=str(error), kind=kind, phrase=phrase)

    def is_error(self, error_type: type[WindwardError]) -> bool:
        """Return whether this is an error of exactly that class."""
        return self.error is not None and self.kind == _ERROR_TYPES.index(error_type)

    def unwrap(self, kind: Any) -> Any:
        """Return the value, decoded as type `kind`, or raise the error."""
        if self.phrase:
            raise _ERROR_TYPES[self.kind](Phrase.from_parts(*self.phrase))
        if self.error is not None:
            raise _ERROR_TYPES[self.kind](self.error)
        return msgpack.decode(self.value, type=kind)


class MaskSecrets(Request[None], frozen=True, tag="Mask"):
    """Mask these values in logs from now on. The supervisor handles this request itself."""

    secrets: list[str]
    #: Mask them in the logs of all tasks, rather than only the sender's.
    everywhere: bool = False


class MaskText(Request[str], frozen=True, tag="Redact"):
    """Return the text with all known secrets masked. The supervisor handles this request itself."""

    text: str


class BeginPolicyImport(Request[str | None], frozen=True, tag="BeginPolicyImport"):
    """Return why a package's cluster policies must not be imported, or None. The supervisor handles this itself."""

    package: str


class EndPolicyImport(Struct, frozen=True, tag="EndPolicyImport"):
    """Tells the supervisor that the import of a package's cluster policies has ended, and with which error."""

    package: str
    error: str | None = None


class VariableRow(Struct, frozen=True):
    """The value of a Variable."""

    text: str
    #: The secrets that it contained when it was stored, which the reader must also mask.
    secrets: list[str] = []


class GetVariable(Request[VariableRow | None], frozen=True, tag="GetVariable"):
    """Get a Variable, or None if it does not exist."""

    key: str


class GetConnection(Request[ConnectionSpec | None], frozen=True, tag="GetConnection"):
    """Get a connection, or None if it does not exist."""

    conn_id: str


def secret_name(request: GetVariable | GetConnection) -> str:
    """Return a name for what the request reads, which is unique among Variables, connections and paths."""
    return f"Variable {request.key}" if isinstance(request, GetVariable) else f"connection {request.conn_id}"


class ListNames(Request[list[str]], frozen=True, tag="ListNames"):
    """List the names of all connections or all Variables, to suggest one when a lookup fails."""

    of_connections: bool


class OmittedValue(Struct, frozen=True):
    """The location and size of an XCom that was too large to include in a reply."""

    dag_id: str
    run_id: str
    key: str
    size: int


class XComRow(Struct, frozen=True):
    """One XCom value in a reply."""

    task_id: str
    map_index: int
    value: bytes
    #: The secrets that it contains, which the reader must also mask.
    secrets: list[str] = []
    #: The length of the whole list, if `value` is only the requested `item`.
    list_length: int | None = field(default=None, name="one_of")
    #: Set if `value` is empty because the reply would have been too large. Never set in a reply with one row.
    omitted: OmittedValue | None = None


class GetXComs(Request[list[XComRow]], frozen=True, kw_only=True, tag="GetXComs"):
    """Get the matching XComs, newest first. By default, only the newest for each task and map index."""

    dag_id: str
    run_id: str
    #: None matches any.
    task_ids: list[str] | None
    key: str | None
    #: Also search the runs whose logical date is at or before this one.
    up_to: datetime | None = None
    #: Return only the single newest value.
    newest_only: bool = field(default=False, name="only_one")
    #: With `up_to`, also return the older values of each task and map index.
    all_runs: bool = field(default=False, name="every_run")
    map_indexes: list[int] | None = None
    #: Return only the value at this position among a mapped task's values.
    position: int | None = None
    #: Only this item of a list is needed. The server may still return the whole list.
    item: int | None = None
    #: Only the XComs of this iteration of a loop. With 0, only those of tasks that are in no loop.
    iteration: int | None = None


class CountXComs(Request[int], frozen=True, tag="CountXComs"):
    """Count the XComs that a `GetXComs` request matches."""

    matching: GetXComs


class FindRuns(Request[list[RunInfo]], frozen=True, kw_only=True, tag="FindRuns"):
    """Find DAG runs, oldest first. An empty list matches any value."""

    dag_ids: list[str] = []
    run_ids: list[str] = []
    logical_dates: list[datetime] = []
    states: list[RunState] = []
    run_types: list[RunType] = []
    start: datetime | None = None
    end: datetime | None = None
    before: datetime | None = None
    #: Return only this many of the newest runs.
    last: int | None = None


class ListedXCom(Struct, frozen=True):
    """An XCom and the run that it belongs to."""

    dag_id: str
    run_id: str
    logical_date: datetime | None
    key: str
    created_at: datetime
    row: XComRow


class ListXComs(Request[list[ListedXCom]], frozen=True, kw_only=True, tag="ListXComs"):
    """List all matching XComs of some runs, newest first. None matches any value."""

    runs: FindRuns
    task_ids: list[str] | None
    key: str | None
    map_indexes: list[int] | None
    limit: int | None


class FindTasks(Request[list[tuple[RunInfo, list[TaskInfo]]]], frozen=True, tag="FindTasks"):
    """Find DAG runs, each with its task instances."""

    runs: FindRuns
    task_ids: list[str] | None = None
    with_details: bool = False


class DagOutline(Struct, frozen=True):
    """A DAG's pause flag, task ids and task groups."""

    paused: bool
    task_ids: list[str]
    #: The task ids in each group, including those of nested groups.
    groups: dict[str, list[str]]
    #: Whether it is hidden from a role that may see the asking DAG. That DAG's logs must then not describe it.
    hidden: bool = False


class GetDagOutline(Request[DagOutline | None], frozen=True, tag="GetOutline"):
    """Get the outline of a DAG, or None if it does not exist."""

    dag_id: str
    asking_dag_id: str | None = None


class GetExternalState(Request[ExternalState | None], frozen=True, tag="Look"):
    """Evaluate an `ExternalTaskWait` once. The reply is None if the wait is not over."""

    at: ExternalTaskWait


class GetGateHistory(Request[list[int]], frozen=True, tag="GetGateHistory"):
    """List the iteration of each successful attempt of a loop's gate, in the order in which they ended."""

    dag_id: str
    run_id: str
    task_id: str


class GetIntervalProgress(Request[IntervalProgress], frozen=True, tag="CountCovering"):
    """Count how many of the runs that an `IntervalWait` needs are done."""

    wanted: IntervalWait


class AssetEventInfo(Struct, frozen=True, kw_only=True):
    """An asset event, as user code receives it."""

    id: int
    uri: str
    name: str
    aliases: list[str]
    extra: bytes
    #: The secrets that `extra` contains.
    secrets: list[str] = []
    created_at: datetime
    partition_key: str | None = None
    task_id: str | None
    map_index: int
    run: RunInfo | None


class GetTriggeringEvents(Request[list[AssetEventInfo]], frozen=True, tag="GetTriggeringEvents"):
    """Get the asset events that triggered a run."""

    dag_id: str
    run_id: str


class GetAssetEvents(Request[list[AssetEventInfo]], frozen=True, tag="GetAssetEvents"):
    """Get an asset's events, oldest first."""

    key: str


class FindAssets(Request[list[AssetSpec]], frozen=True, tag="FindAssets"):
    """Find the assets that a name or an alias refers to."""

    key: str


class GetAssetCursor(Request[tuple[datetime, str | None] | None], frozen=True, tag="GetObservation"):
    """Get the creation time and the position of a watcher's cursor."""

    key: str


class TaskScope(Struct, frozen=True, tag="OfTask"):
    """Identifies the state store of a task instance."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int


class AssetScope(Struct, frozen=True, tag="OfAsset"):
    """Identifies the state store of an asset."""

    uri: str


class StateValue(Struct, frozen=True):
    """A value from a state store, as JSON."""

    value: bytes
    #: The secrets that it contains, which the reader must also mask.
    secrets: list[str] = []


class GetState(Request[StateValue | None], frozen=True, tag="GetState"):
    """Get a value from a state store, or None if it is not set."""

    scope: TaskScope | AssetScope
    key: str


class SetState(Request[None], frozen=True, tag="SetState"):
    """Set or delete a value in a state store."""

    launch: str
    scope: TaskScope | AssetScope
    #: If both this and `value` are None, every key is deleted.
    key: str | None
    #: JSON. None deletes the key.
    value: bytes | None
    #: How long to keep the value. None keeps it indefinitely.
    retention: timedelta | None = None
    #: Secrets that only this launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS


class SetVariable(Request[None], frozen=True, tag="SetVariable"):
    """Create, replace or delete a Variable."""

    key: str
    #: None deletes the Variable.
    value: str | None
    description: str | None = None
    #: The launch that sent the request, if a task did.
    launch: str | None = None
    #: True if a DAG file's top-level code sent the request.
    while_loading: bool = False
    expect: Precondition = None
    #: Secrets that only this launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS
    #: The ETag of the version being edited. The request is rejected if a different version is stored.
    etag: str | None = None


class OffloadedValue(Struct, frozen=True):
    """A reference to a large XCom that has been written to a file, and the secrets that it contains."""

    blob: str
    size: int
    secrets: Secrets


class PushXCom(Request[None], frozen=True, tag="PushXCom"):
    """Store an XCom for the task instance that the launch is running."""

    launch: str
    key: str
    value: bytes
    #: Secrets that only this launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS
    #: The server sets this when it moves a large value to a file, and keeps only the first bytes in `value`.
    offloaded: OffloadedValue | None = None


class ClaimScratch(Request[str], frozen=True, tag="ClaimScratch"):
    """Register a run's scratch folder. The reply is its path or URL, and the sender creates the folder."""

    dag_id: str
    run_id: str


class StoredDag(Struct, frozen=True):
    """A DAG as the server has stored it, with the graph of one run."""

    path: str
    spec: DagSpec
    graph: GraphSpec


class GetStoredDag(Request[StoredDag | None], frozen=True, tag="GetStoredDag"):
    """Get the DAG of a run, or None if the run has been deleted."""

    dag_id: str
    run_id: str


class EventInfo(Struct, frozen=True):
    """An event of the stream, with the run or the asset event that it refers to, unless that has been deleted."""

    id: int
    change: Change
    run: RunInfo | None = None
    asset_event: AssetEventInfo | None = None

    def __str__(self) -> str:
        about = f" of run {self.run.run_id} of {self.run.dag_id}" if self.run else ""
        return f"the event {type(self.change).__name__}{about}"


class NextEventReply(Struct, frozen=True):
    """The reply to `NextEvent`. If it is empty, there is no event yet."""

    event: EventInfo | None = None
    stop: bool = False


class NextEvent(Request[NextEventReply], frozen=True, tag="NextEvent"):
    """Get the next event of the stream. Only the listeners' process gets any."""

    #: The id of the last event that this process has handled.
    handled: int | None


#: The read-only requests, which are answered from the database without the scheduler.
Query = (
    GetVariable
    | GetConnection
    | ListNames
    | GetXComs
    | CountXComs
    | ListXComs
    | GetTriggeringEvents
    | GetAssetEvents
    | FindAssets
    | GetAssetCursor
    | GetState
    | FindRuns
    | FindTasks
    | GetDagOutline
    | GetStoredDag
    | NextEvent
    | GetExternalState
    | GetIntervalProgress
    | GetGateHistory
)
