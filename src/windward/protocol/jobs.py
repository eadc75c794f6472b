"""What a runner can be asked to do. Each job gets a process of its own."""

from datetime import datetime, timedelta

from msgspec import Struct, field

from windward.model.assets import EventFilter, KeyedEvent, MappedEvent, RequiredKeys
from windward.model.connections import ConnectionSpec
from windward.model.dialects import Dialect, DialectEvidence
from windward.model.findings import Finding
from windward.model.reasons import Failure, Reason
from windward.model.records import UNMAPPED, DeliveryStatus
from windward.model.schedules import Backlog, Interval
from windward.model.spec import DagSpec, GraphSpec, WatcherSpec
from windward.model.states import CallbackEvent, RunState, RunType, TaskState

CALLBACK_TIMEOUT = timedelta(minutes=5)
#: A longer wait for the server's reply does not count against a process's time limit.
SLOW_REPLY_SECONDS = 1.0
#: A file that has lost DAGs or tasks may only be half written, until it has stayed as it is for this long.
FILE_STABLE_SECONDS = 2.0


class DagCode(Struct, frozen=True, kw_only=True):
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
    partition_key: str | None = None
    partition_date: datetime | None = None
    #: JSON, which unlike MessagePack has room for any integer.
    conf: bytes = b"{}"
    #: Those that the conf holds.
    secrets: list[str] = []
    note: str | None = None
    triggered_by: str | None = None
    queued_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None

    @property
    def is_externally_triggered(self) -> bool:
        return self.run_type in (RunType.MANUAL, RunType.OPERATOR_TRIGGERED)


class TaskInfo(Struct, frozen=True, kw_only=True):
    task_id: str
    map_index: int = UNMAPPED
    try_number: int
    max_tries: int
    state: TaskState = TaskState.RUNNING
    started_at: datetime | None = None
    ended_at: datetime | None = None
    waiting_since: datetime | None = None
    suspensions: int = 0


class Resume(Struct, frozen=True, kw_only=True):
    """How a suspended attempt goes on. Only runners read the two encoded values."""

    notes: bytes
    #: Those that the attempt had come by.
    secrets: list[str] = []
    news: bytes | None = None
    timed_out: bool = False


class DetectDialects(Struct, frozen=True, tag="Survey"):
    """Read the dialect marks of files without running them."""

    paths: list[str]


class DetectedDialects(Struct, frozen=True, tag="Surveyed"):
    marks: dict[str, DialectEvidence]


class CheckPolicies(Struct, frozen=True, tag="Vet"):
    """Load the cluster policies, to see that they can run."""


class PolicyCheckResult(Struct, frozen=True, tag="Vetted"):
    error: Failure | None = None


class ParseFile(Struct, frozen=True, tag="Load"):
    """Run a file and describe the DAGs that it makes."""

    path: str
    #: What the file's own code sees while it runs, unless it has marks.
    likely_dialect: Dialect


class SerializedDag(Struct, frozen=True):
    spec: DagSpec
    graph: GraphSpec


class ParsedDag(Struct, frozen=True, kw_only=True):
    dag_id: str
    borrowed: bool = False
    #: The DAG as each dialect that its file allows would read it. The server chooses.
    by_dialect: dict[Dialect, SerializedDag | list[Failure]] = field(name="readings")


class CodeSnapshot(Struct, frozen=True):
    """A file and its local imports."""

    version: str
    sources: dict[str, bytes]


class ParseResult(Struct, frozen=True, kw_only=True, tag="Loaded"):
    path: str
    marks: DialectEvidence = DialectEvidence()
    dags: list[ParsedDag] = []
    error: Failure | None = None
    snapshot: CodeSnapshot | None = None
    libraries: list[str] = []
    #: What else the result depends on, so that a change to any of it loads the file again.
    data_files: list[str] = []
    reads_secrets: bool = False
    findings: list[Finding] = []


class RunTask(Struct, frozen=True, kw_only=True, tag="RunTask"):
    id: str
    code: DagCode
    log: str
    run: RunInfo
    task: TaskInfo
    previous_success: RunInfo | None = None
    resume: Resume | None = None


class RunCallback(Struct, frozen=True, kw_only=True, tag="RunCallback"):
    """Run callbacks that no task process can: the DAG's own, or those of a task that died."""

    id: str
    code: DagCode
    log: str
    run: RunInfo
    task: TaskInfo
    previous_success: RunInfo | None = None
    event: CallbackEvent
    of_dag: bool
    failure: Failure | None = None
    reason: Reason | None = None
    late: list[str] = []


class RunTrigger(Struct, frozen=True, kw_only=True, tag="RunTrigger"):
    """Run a deferred task's trigger until its first event. It joins the others of its file in one process."""

    id: str
    code: DagCode
    log: str
    run: RunInfo
    task: TaskInfo
    notes: bytes
    secrets: list[str] = []


class RunWatcher(Struct, frozen=True, kw_only=True, tag="RunWatcher"):
    """Run the trigger of an asset's watcher until it is stopped or fails. It joins the others of its DAG."""

    id: str
    host: "StartTriggerer"
    log: str
    watcher: WatcherSpec


class StartTriggerer(Struct, frozen=True, tag="HostTriggers"):
    """Be that process. `RunTrigger`, `RunWatcher` and `Stop` follow on the same socket."""

    code: DagCode
    dialect: Dialect
    #: For watchers: the DAG that has them, and what they are, since a change to any needs the file run afresh.
    dag_id: str = ""
    watchers: tuple[WatcherSpec, ...] = ()


class CountDue(Struct, frozen=True, kw_only=True):
    """Ask a custom timetable for all the runs that are due."""

    until: datetime
    #: How long it may count, since a paused DAG can owe a million runs.
    seconds: float
    #: How many of them to list. With none, a count that is cut short does not look for the latest run either.
    listed: int = 0


class DueRuns(Struct, frozen=True, kw_only=True):
    backlog: Backlog | None = None
    #: The oldest ones.
    listed: list[Interval] = []
    #: The last that is due. None if none is, or if the timetable was too slow to get there.
    latest: Interval | None = None
    #: The first that is not due yet.
    upcoming: Interval | None = None


class EvaluateTimetable(Struct, frozen=True, kw_only=True, tag="Consult"):
    """Ask a timetable what only code can say: the run after `last`, the dates of manual runs, where events go."""

    code: DagCode
    dag_id: str
    dialect: Dialect
    last: Interval | None
    manual: list[datetime] = []
    #: Also this many runs after `last`.
    ahead: int = 0
    due: CountDue | None = None
    #: For a backfill: also every run with a logical date from the first to the second.
    span: tuple[datetime, datetime] | None = None
    #: The partition keys of manual runs, for their dates.
    keys: list[str] = []
    #: For the mappers of a consumer of partitions.
    events: list[KeyedEvent] = []
    #: `Timing.mappers` at the time of asking.
    mappers: str | None = None


class TimetableResult(Struct, frozen=True, kw_only=True, tag="Consulted"):
    question: EvaluateTimetable
    following: Interval | None = None
    manual: list[Interval] = []
    ahead: list[Interval] = []
    due: DueRuns | None = None
    span: list[Interval] = []
    #: For each of the keys.
    dates: list[datetime | Failure | None] = []
    placed: list[MappedEvent] = []
    needs: dict[str, dict[str, RequiredKeys]] = {}
    error: Failure | None = None


class FilterEvents(Struct, frozen=True, kw_only=True, tag="Examine"):
    """Put events of one asset through a consumer's `changed()` and `checked()`."""

    code: DagCode
    dag_id: str
    dialect: Dialect
    gate: EventFilter
    #: The fingerprint of what last passed.
    baseline: str | None
    #: The extra of each, as JSON, by its id.
    events: dict[int, bytes]
    #: For the events that a watch found: when it did.
    watched_at: dict[int, datetime] = {}
    #: For the events of tasks: when the task started.
    task_started_at: dict[int, datetime] = {}
    #: Those that the extras hold.
    secrets: list[str] = []


class EventDecision(Struct, frozen=True):
    event: int
    fate: DeliveryStatus
    detail: str | None = None


class FilterResult(Struct, frozen=True, kw_only=True, tag="Examined"):
    question: FilterEvents
    verdicts: list[EventDecision] = []
    #: As it stands after those.
    baseline: str | None = None
    #: What kept it from a verdict on the rest.
    error: Failure | None = None


class RenderTemplates(Struct, frozen=True, tag="Preview"):
    """Render the templates of a task that has not run."""

    #: What its first attempt would be given.
    launch: RunTask


class TryConnection(Struct, frozen=True, tag="TryConnection"):
    """Test a connection, which need not be stored."""

    connection: ConnectionSpec


LaunchJob = RunTask | RunCallback
TriggerJob = RunTrigger | RunWatcher
Job = (
    DetectDialects
    | CheckPolicies
    | ParseFile
    | EvaluateTimetable
    | FilterEvents
    | RenderTemplates
    | TryConnection
    | StartTriggerer
    | LaunchJob
)


class Stop(Struct, frozen=True, tag="Stop"):
    """End a launch or a trigger whose result is no longer wanted."""

    launch: str
    why: str
    #: The task itself is over, so a trigger should also stop the outside job that it watches.
    for_good: bool = True


class SetTimeout(Struct, frozen=True, tag="Deadline"):
    """Tells the supervisor when to end the process, should the process not end itself."""

    timeout: timedelta | None
