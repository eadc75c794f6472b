"""What user code can ask of the server while it runs."""

from datetime import datetime, timedelta
from typing import Any, ClassVar, Generic, Literal, TypeVar

from msgspec import Raw, Struct, field, msgpack

from windward.model.assets import AssetSpec
from windward.model.connections import ConnectionSpec
from windward.model.errors import ConflictError, NotFoundError, StaleVersionError, WindwardError
from windward.model.i18n import Phrase
from windward.model.states import RunState, RunType
from windward.model.waits import ExternalState, ExternalTaskWait, IntervalProgress, IntervalWait
from windward.protocol.jobs import RunInfo, TaskInfo
from windward.protocol.wire import NO_SECRETS, Secrets

T = TypeVar("T")
#: What a change takes for granted about its target. With None, it creates or replaces.
Precondition = Literal["new", "existing"] | None

MAX_XCOM_BYTES = 256 << 20
#: A larger one goes to a file.
MAX_XCOM_IN_ROW = 64 << 10
#: One reply holds several XComs only up to this size in all. The asker fetches the rest in batches.
MAX_XCOM_BATCH_BYTES = 4 << 20
MAX_XCOM_KEY_LENGTH = 512
MAX_STATE_BYTES = 16 << 20
MAX_STATE_KEY_LENGTH = 512

_REFUSALS = (WindwardError, NotFoundError, ConflictError, StaleVersionError)


class Request(Struct, Generic[T], frozen=True):
    """A message whose reply is a `T`."""

    #: `T` again, for the decoder.
    reply_type: ClassVar[Any] = None


class Reply(Struct, frozen=True, tag="Reply"):
    value: Raw = Raw(b"\xc0")
    error: str | None = field(default=None, name="refusal")
    #: Which of `_REFUSALS` it is.
    kind: int = 0
    #: The template and the values of a refusal that is a `Phrase`, so that a page can translate it.
    phrase: tuple[str, dict[str, Any]] | None = None

    @classmethod
    def of(cls, value: object) -> "Reply":
        return cls(Raw(msgpack.encode(value)))

    @classmethod
    def from_error(cls, error: WindwardError) -> "Reply":
        kind = _REFUSALS.index(type(error)) if type(error) in _REFUSALS else 0
        message = error.args[0] if error.args else None
        phrase = message.to_parts() if isinstance(message, Phrase) else None
        return cls(error=str(error), kind=kind, phrase=phrase)

    def unwrap(self, kind: Any) -> Any:
        """The value, or the refusal as an error."""
        if self.phrase:
            raise _REFUSALS[self.kind](Phrase.from_parts(*self.phrase))
        if self.error is not None:
            raise _REFUSALS[self.kind](self.error)
        return msgpack.decode(self.value, type=kind)


class MaskSecrets(Request[None], frozen=True, tag="Mask"):
    """Hide these in logs from now on. The supervisor answers this itself."""

    secrets: list[str]
    #: In every task's log, rather than in the asker's alone.
    everywhere: bool = False


class MaskText(Request[str], frozen=True, tag="Redact"):
    """Mask text that is bound elsewhere than a log. The supervisor answers this too."""

    reply_type = str
    text: str


class VariableRow(Struct, frozen=True):
    text: str
    #: The secrets that it held when it was stored, for its reader to mask too.
    secrets: list[str] = []


class GetVariable(Request[VariableRow | None], frozen=True, tag="GetVariable"):
    reply_type = VariableRow | None
    key: str


class GetConnection(Request[ConnectionSpec | None], frozen=True, tag="GetConnection"):
    reply_type = ConnectionSpec | None
    conn_id: str


class ListNames(Request[list[str]], frozen=True, tag="ListNames"):
    """The names of all connections or Variables, to suggest one after a miss."""

    reply_type = list[str]
    of_connections: bool


class OmittedValue(Struct, frozen=True):
    """Where to ask for a value that was left out of a reply."""

    dag_id: str
    run_id: str
    key: str
    size: int


class XComRow(Struct, frozen=True):
    task_id: str
    map_index: int
    value: bytes
    #: The secrets that it holds, for its reader to mask too.
    secrets: list[str] = []
    #: Set if `value` is just the `item` that was asked for: the length of its list.
    list_length: int | None = field(default=None, name="one_of")
    #: Set if `value` is empty because the reply would have been too large. A reply with one row has its value.
    omitted: OmittedValue | None = None


class GetXComs(Request[list[XComRow]], frozen=True, kw_only=True, tag="GetXComs"):
    """Matching values, newest first."""

    reply_type = list[XComRow]
    dag_id: str
    run_id: str
    #: None matches any.
    task_ids: list[str] | None
    key: str | None
    #: Also search the runs whose logical date is not after this one.
    up_to: datetime | None = None
    #: Only the newest value of each task and index is wanted; with this, only the newest of all.
    newest_only: bool = field(default=False, name="only_one")
    #: With `up_to`, the older values too.
    all_runs: bool = field(default=False, name="every_run")
    map_indexes: list[int] | None = None
    #: Only the value at this place among a mapped task's values.
    position: int | None = None
    #: Of a list, this item is enough. The whole may come all the same.
    item: int | None = None


class CountXComs(Request[int], frozen=True, tag="CountXComs"):
    reply_type = int
    matching: GetXComs


class FindRuns(Request[list[RunInfo]], frozen=True, kw_only=True, tag="FindRuns"):
    """Oldest first. An empty list matches any."""

    reply_type = list[RunInfo]
    dag_ids: list[str] = []
    run_ids: list[str] = []
    logical_dates: list[datetime] = []
    states: list[RunState] = []
    run_types: list[RunType] = []
    start: datetime | None = None
    end: datetime | None = None
    before: datetime | None = None
    #: Only the newest so many.
    last: int | None = None


class ListedXCom(Struct, frozen=True):
    dag_id: str
    run_id: str
    logical_date: datetime | None
    key: str
    created_at: datetime
    row: XComRow


class ListXComs(Request[list[ListedXCom]], frozen=True, kw_only=True, tag="ListXComs"):
    """Every matching XCom of some runs, newest first. None matches any."""

    reply_type = list[ListedXCom]
    runs: FindRuns
    task_ids: list[str] | None
    key: str | None
    map_indexes: list[int] | None
    limit: int | None


class FindTasks(Request[list[tuple[RunInfo, list[TaskInfo]]]], frozen=True, tag="FindTasks"):
    reply_type = list[tuple[RunInfo, list[TaskInfo]]]
    runs: FindRuns
    task_ids: list[str] | None = None


class DagOutline(Struct, frozen=True):
    paused: bool
    task_ids: list[str]
    #: The tasks of each group, at any depth.
    groups: dict[str, list[str]]


class GetDagOutline(Request[DagOutline | None], frozen=True, tag="GetOutline"):
    reply_type = DagOutline | None
    dag_id: str


class GetExternalState(Request[ExternalState | None], frozen=True, tag="Look"):
    reply_type = ExternalState | None
    at: ExternalTaskWait


class GetIntervalProgress(Request[IntervalProgress], frozen=True, tag="CountCovering"):
    reply_type = IntervalProgress
    wanted: IntervalWait


class AssetEventInfo(Struct, frozen=True, kw_only=True):
    id: int
    uri: str
    name: str
    aliases: list[str]
    extra: bytes
    #: Those that the extra holds.
    secrets: list[str] = []
    created_at: datetime
    partition_key: str | None = None
    task_id: str | None
    map_index: int
    run: RunInfo | None


class GetTriggeringEvents(Request[list[AssetEventInfo]], frozen=True, tag="GetTriggeringEvents"):
    reply_type = list[AssetEventInfo]
    dag_id: str
    run_id: str


class GetAssetEvents(Request[list[AssetEventInfo]], frozen=True, tag="GetAssetEvents"):
    """An asset's events, oldest first."""

    reply_type = list[AssetEventInfo]
    key: str


class FindAssets(Request[list[AssetSpec]], frozen=True, tag="FindAssets"):
    """The assets that a name or an alias stands for."""

    reply_type = list[AssetSpec]
    key: str


class GetAssetCursor(Request[tuple[datetime, str | None] | None], frozen=True, tag="GetObservation"):
    """Since when a watcher has been wanted, and its position."""

    reply_type = tuple[datetime, str | None] | None
    key: str


class TaskScope(Struct, frozen=True, tag="OfTask"):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int


class AssetScope(Struct, frozen=True, tag="OfAsset"):
    uri: str


class StateValue(Struct, frozen=True):
    #: JSON.
    value: bytes
    #: The secrets that it holds, for its reader to mask too.
    secrets: list[str] = []


class GetState(Request[StateValue | None], frozen=True, tag="GetState"):
    reply_type = StateValue | None
    scope: TaskScope | AssetScope
    key: str


class SetState(Request[None], frozen=True, tag="SetState"):
    launch: str
    scope: TaskScope | AssetScope
    #: None, with no value, stands for every key.
    key: str | None
    #: JSON. None deletes it.
    value: bytes | None
    #: None is for ever.
    retention: timedelta | None = None
    #: The secrets that only its launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS


class SetVariable(Request[None], frozen=True, tag="SetVariable"):
    key: str
    #: None deletes it.
    value: str | None
    description: str | None = None
    #: The launch that asks, if one does.
    launch: str | None = None
    while_loading: bool = False
    expect: Precondition = None
    #: The secrets that only its launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS
    #: The version that it edits, from `store.etags`. It is refused if another is stored.
    etag: str | None = None


class OffloadedValue(Struct, frozen=True):
    """A value that has been written to a file."""

    blob: str
    size: int
    #: Those that it holds.
    secrets: Secrets


class PushXCom(Request[None], frozen=True, tag="PushXCom"):
    launch: str
    key: str
    value: bytes
    #: The secrets that only its launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS
    #: The server fills this in, and leaves only the start of `value`.
    offloaded: OffloadedValue | None = None


class ClaimScratch(Request[str], frozen=True, tag="ClaimScratch"):
    """The reply is the path or URL of the run's scratch folder, which the asker makes."""

    reply_type = str
    dag_id: str
    run_id: str


#: Answered from the store.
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
    | GetExternalState
    | GetIntervalProgress
)
