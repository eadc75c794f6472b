"""What passes between servers and the nodes that hold leases."""

from typing import Any

from msgspec import Struct, field

from windward.model.nodes import ExecutorName, Node
from windward.model.records import DagFile
from windward.model.spec import DagSpec
from windward.protocol.commands import ClearTaskInstances, MarkRuns, MarkTaskInstances, TriggerDagRun
from windward.protocol.jobs import RunTask
from windward.protocol.reports import (
    CallbacksDone,
    Finished,
    Interrupted,
    NotStarted,
    Rendered,
    SensorSleeping,
    Started,
    Suspended,
)
from windward.protocol.task_api import ClaimScratch, PushXCom, Query, Request, SetState, SetVariable

#: Every request of a worker goes below this path, and says in this header which Windward it is.
PATH, VERSION_HEADER = "/workers", "Windward-Version"
#: Names the launch, so that a server can refuse a request before it reads a large body.
LAUNCH_HEADER = "Windward-Launch"
#: For the last report of a launch whose earlier serials are not known.
LAST_SERIAL = 2**62

#: All that a launch can change.
TaskWrite = (
    Finished
    | Suspended
    | NotStarted
    | Interrupted
    | CallbacksDone
    | SetVariable
    | PushXCom
    | ClaimScratch
    | SetState
    | TriggerDagRun
    | ClearTaskInstances
    | MarkTaskInstances
    | MarkRuns
)
Progress = Started | Rendered | SensorSleeping


class Offer(Struct, frozen=True, kw_only=True):
    """A launch as its executor knows it. Only `id` and `token` go to a worker."""

    id: str
    executor: ExecutorName
    #: Lets one node claim it, and opens nothing else.
    token: str
    #: Whether one has.
    taken: bool
    queue: str
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    config: dict[str, Any]


class WorkerHeartbeat(Struct, frozen=True):
    """What a Celery worker says of itself through the broker."""

    node: Node
    #: It has had room all the while, so a message for its queues would have reached it.
    idle: bool = False
    gone: bool = False


class ClaimRequest(Struct, frozen=True):
    launch: str
    token: str


class RequiredFiles(Struct, frozen=True):
    """What a DAG is known to use on the server's disk."""

    files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()

    @classmethod
    def of(cls, file: DagFile, spec: DagSpec) -> "RequiredFiles":
        return cls((file.path, *file.sources, *file.data_files), spec.template_folders)


class Claim(Request[tuple[RunTask, RequiredFiles] | None], frozen=True, tag="Claim"):
    """None if another node has the launch, or it is no longer wanted."""

    reply_type = tuple[RunTask, RequiredFiles] | None
    launch: str
    holder: str


class ClaimResponse(Struct, frozen=True, kw_only=True):
    job: RunTask
    lease_seconds: float
    #: The server's own paths, and a digest of all that it has there.
    dags_folder: str
    plugins_folder: str
    config_folder: str
    files: str
    environment: dict[str, str]
    #: As in a renewal, since this server may be gone before the first.
    servers: list[str]


class TaskMessage(Struct, frozen=True, kw_only=True, tag="Post"):
    """Everything that a launch has to say, and at most one thing that it waits for an answer to."""

    launch: str
    #: Rises from one post to the next. One that comes again has no second effect, and gets the same reply.
    serial: int
    log: bytes = b""
    progress: list[Progress] = field(default_factory=list, name="told")
    request: TaskWrite | Query | None = field(default=None, name="asked")
    #: The server fills this in.
    holder: str = ""


class HeartbeatResponse(Struct, frozen=True):
    #: The node's launches, each with why it is to be stopped, if it is.
    leases: dict[str, str | None]
    #: Where else it can turn.
    servers: list[str] = []


class SyncRequest(Struct, frozen=True):
    launch: str
    #: The digest of each file that the worker has, by the server's path.
    have: dict[str, str]


class SyncedFile(Struct, frozen=True):
    digest: str
    executable: bool
    #: None if the worker has it.
    content: bytes | None


class SyncResponse(Struct, frozen=True):
    digest: str
    files: dict[str, SyncedFile]
