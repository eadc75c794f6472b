"""The events of the event stream. Each is stored by the commit that makes the change, and holds no secret."""

from datetime import datetime
from enum import StrEnum
from typing import ClassVar

from msgspec import Struct

from windward.model.reasons import Failure, Reason
from windward.model.spec import AssetUse
from windward.model.states import RunState, TaskState


class EventKind(StrEnum):
    """What an event is about. An event is stored only if some consumer wants its kind."""

    RUN = "run"
    TASK = "task"
    NEW_ASSET = "new_asset"
    ASSET_EVENT = "asset_event"
    IMPORT_ERROR = "import_error"


#: The fields that `RunChanged` and `TaskEndedOutside` take from their records, which may change again.
RUN_FIELDS = ("state", "started_at", "ended_at", "clear_number")
TASK_FIELDS = ("task_id", "map_index", "try_number", "max_tries", "state", "started_at", "ended_at")


class RunChanged(Struct, frozen=True, kw_only=True, tag="RunChanged"):
    """A run has started or ended."""

    kind: ClassVar = EventKind.RUN
    run: int
    state: RunState
    reason: Reason | None
    started_at: datetime | None
    ended_at: datetime | None
    clear_number: int


class TaskEndedOutside(Struct, frozen=True, kw_only=True, tag="TaskEndedOutside"):
    """A task instance got a result that its own process did not see: it was marked, or the process died."""

    kind: ClassVar = EventKind.TASK
    run: int
    task_id: str
    map_index: int
    try_number: int
    max_tries: int
    state: TaskState
    started_at: datetime | None
    ended_at: datetime | None
    was_marked: bool
    failure: Failure | None


class AssetDeclared(Struct, frozen=True, tag="AssetDeclared"):
    """A DAG has declared an asset that no DAG had declared."""

    kind: ClassVar = EventKind.NEW_ASSET
    use: AssetUse


class AssetAliasDeclared(Struct, frozen=True, tag="AssetAliasDeclared"):
    """A DAG has declared an asset alias that no DAG had declared."""

    kind: ClassVar = EventKind.NEW_ASSET
    name: str


class AssetEventStored(Struct, frozen=True, tag="AssetEventStored"):
    """An asset event has been stored."""

    kind: ClassVar = EventKind.ASSET_EVENT
    asset_event: int
    #: How the producing DAG declares the asset, if it does.
    use: AssetUse | None


class ParseFailed(Struct, frozen=True, kw_only=True, tag="ParseFailed"):
    """A parse of a file has ended with an import error."""

    kind: ClassVar = EventKind.IMPORT_ERROR
    path: str
    failure: Failure
    #: False if the previous parse had an error too.
    is_new: bool


Change = RunChanged | TaskEndedOutside | AssetDeclared | AssetAliasDeclared | AssetEventStored | ParseFailed
