"""What a runner can be asked to do. Each job gets a process of its own."""

from datetime import datetime, timedelta

from msgspec import Struct

from windward.model.dialects import Dialect, Marks
from windward.model.reasons import Failure, Reason
from windward.model.records import UNMAPPED
from windward.model.spec import DagSpec, GraphSpec
from windward.model.states import CallbackEvent, RunState, RunType, TaskState

CALLBACK_TIMEOUT = timedelta(minutes=5)


class Code(Struct, frozen=True, kw_only=True):
    """A DAG file, as it was when last loaded."""

    path: str
    version: str | None = None
    sources: list[str] = []
    libraries: list[str] = []


class RunInfo(Struct, frozen=True, kw_only=True):
    dag_id: str
    run_id: str
    run_type: RunType
    dialect: Dialect
    state: RunState
    logical_date: datetime | None
    interval_start: datetime | None
    interval_end: datetime | None
    run_after: datetime
    #: JSON, which unlike MessagePack has room for any integer.
    conf: bytes = b"{}"
    queued_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None


class TaskInfo(Struct, frozen=True, kw_only=True):
    task_id: str
    map_index: int = UNMAPPED
    try_number: int
    max_tries: int
    state: TaskState = TaskState.RUNNING
    started_at: datetime | None = None
    ended_at: datetime | None = None


class Survey(Struct, frozen=True, tag=True):
    """Read the dialect marks of files without running them."""

    paths: list[str]


class Surveyed(Struct, frozen=True, tag=True):
    marks: dict[str, Marks]


class Load(Struct, frozen=True, tag=True):
    """Run a file and describe the DAGs that it makes."""

    path: str
    #: What the file's own code sees while it runs, unless it has marks.
    likely_dialect: Dialect


class Described(Struct, frozen=True):
    spec: DagSpec
    graph: GraphSpec


class LoadedDag(Struct, frozen=True, kw_only=True):
    dag_id: str
    borrowed: bool = False
    #: The DAG as each dialect that its file allows would read it. The server chooses.
    readings: dict[Dialect, Described | list[Failure]]


class Snapshot(Struct, frozen=True):
    """A file and its local imports."""

    version: str
    sources: dict[str, bytes]


class Loaded(Struct, frozen=True, kw_only=True, tag=True):
    path: str
    marks: Marks = Marks()
    dags: list[LoadedDag] = []
    error: Failure | None = None
    snapshot: Snapshot | None = None
    libraries: list[str] = []
    #: What else the result depends on, so that a change to any of it loads the file again.
    data_files: list[str] = []
    reads_secrets: bool = False


class RunTask(Struct, frozen=True, kw_only=True, tag=True):
    id: str
    code: Code
    log: str
    run: RunInfo
    task: TaskInfo
    previous_success: RunInfo | None = None
    queue: str = "default"


class RunCallback(Struct, frozen=True, kw_only=True, tag=True):
    """Run callbacks that no task process can: the DAG's own, or those of a task that died."""

    id: str
    code: Code
    log: str
    run: RunInfo
    task: TaskInfo
    previous_success: RunInfo | None = None
    event: CallbackEvent
    of_dag: bool
    failure: Failure | None = None
    reason: Reason | None = None


Work = RunTask | RunCallback
Job = Survey | Load | Work


class Stop(Struct, frozen=True):
    """End a launch whose result is no longer wanted."""

    launch: str
    why: str


class Deadline(Struct, frozen=True, tag=True):
    """Tells the supervisor when to end the process, should the process not end itself."""

    timeout: timedelta | None
