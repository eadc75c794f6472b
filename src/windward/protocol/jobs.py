"""The jobs that a runner can be given, and their results. Each job gets its own process."""

from datetime import datetime, timedelta
from typing import Any

from msgspec import Struct, field

from windward.model.assets import EventFilter, KeyedEvent, MappedEvent, RequiredKeys
from windward.model.connections import ConnectionSpec
from windward.model.dialects import Dialect, DialectEvidence
from windward.model.reasons import Failure, Finding, Reason
from windward.model.records import UNMAPPED, DeliveryStatus
from windward.model.schedules import Backlog, Interval, ParseDelay
from windward.model.spec import DagSpec, GraphSpec, Mutation, Policy, WatcherSpec
from windward.model.states import CallbackEvent, RunState, RunType, TaskState
from windward.protocol.fork_server import ImportInputs

CALLBACK_TIMEOUT = timedelta(minutes=5)
#: A longer wait for the server's reply does not count against a process's time limit.
SLOW_REPLY_SECONDS = 1.0
#: A file that has lost DAGs or tasks may only be half written, until it has been unchanged for this long.
FILE_STABLE_SECONDS = 2.0


class DagCode(Struct, frozen=True, kw_only=True):
    """A DAG file and its local imports, as they were when last parsed."""

    path: str
    version: str | None = None
    sources: list[str] = []
    #: The libraries that a fork server may preload for it.
    libraries: list[str] = []
    #: The libraries that the job's task imports before it does anything else.
    task_libraries: list[str] = []
    #: The sources of plugins that its tasks load, and those that they must not load even to look for a macro.
    plugins: list[str] = []
    fatal_plugins: list[str] = []


class RunInfo(Struct, frozen=True, kw_only=True):
    """A DAG run, as a runner needs it for a task's context."""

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
    #: The secrets that the conf contains.
    secrets: list[str] = []
    note: str | None = None
    triggered_by: str | None = None
    clear_number: int = 0
    #: The key of the stored run.
    id: int = 0
    queued_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None

    @property
    def is_externally_triggered(self) -> bool:
        return self.run_type in (RunType.MANUAL, RunType.OPERATOR_TRIGGERED)


class TaskDetails(Struct, frozen=True, kw_only=True):
    """More about a task instance, from its task and its latest attempt. User code asks for it when it needs it."""

    operator: str = ""
    task_display_name: str = ""
    pool: str = ""
    pool_slots: int = 1
    queue: str = ""
    priority_weight: int = 1
    hostname: str = ""
    queued_at: datetime | None = None
    #: When it may be retried.
    not_before: datetime | None = None
    note: str | None = None
    #: The secrets that the note contains.
    secrets: list[str] = []


class TaskInfo(Struct, frozen=True, kw_only=True):
    """A task instance, as a runner needs it for a task's context."""

    task_id: str
    map_index: int = UNMAPPED
    try_number: int
    max_tries: int
    state: TaskState = TaskState.RUNNING
    started_at: datetime | None = None
    ended_at: datetime | None = None
    waiting_since: datetime | None = None
    suspensions: int = 0
    details: TaskDetails | None = None
    mutation: Mutation | None = None


class Resume(Struct, frozen=True, kw_only=True):
    """What a suspended attempt needs to resume. Only runners decode its two encoded values."""

    #: What the attempt stored when it began to wait.
    resume_state: bytes = field(name="notes")
    #: The secrets that the attempt had read before it began to wait.
    secrets: list[str] = []
    #: The event that ended the wait.
    event: bytes | None = field(default=None, name="news")
    timed_out: bool = False


class DetectDialects(Struct, frozen=True, tag="Survey"):
    """Read the signs of Airflow 2 or 3 in files, without executing them."""

    paths: list[str]


class DetectedDialects(Struct, frozen=True, tag="Surveyed"):
    """The result of `DetectDialects`, by path."""

    evidence: dict[str, DialectEvidence] = field(name="marks")


class CheckPolicies(Struct, frozen=True, tag="Vet"):
    """Import the cluster policies, to check that they load."""


class CheckXComBackend(Struct, frozen=True, tag="CheckXComBackend"):
    """Import `[core] xcom_backend`, to check that it loads."""


class CheckResult(Struct, frozen=True, tag="Vetted"):
    """The result of `CheckPolicies` or `CheckXComBackend`."""

    error: Failure | None = None


class InspectPlugins(Struct, frozen=True, tag="InspectPlugins"):
    """Load one source of plugins. The result is a `PluginReport`."""

    location: str


class RunListeners(Struct, frozen=True, tag="RunListeners"):
    """Load these sources of plugins, and call their listeners for each event until the server says to stop."""

    locations: list[str]


class ListenersStopped(Struct, frozen=True, tag="ListenersStopped"):
    """The result of `RunListeners`."""


class ParseFile(Struct, frozen=True, tag="Load"):
    """Execute a DAG file and serialize its DAGs."""

    path: str
    #: The dialect in which the file is executed, unless the file itself shows one.
    likely_dialect: Dialect
    #: The libraries from its last parse, if its code is unchanged. A fork server that has them makes it faster.
    libraries: list[str] = []
    #: Find all that the result depends on, or else answer with `VolatileFile`.
    is_observed: bool = False


class SerializedDag(Struct, frozen=True):
    """A DAG as data: its settings and its task graph."""

    spec: DagSpec
    graph: GraphSpec


class ParsedDag(Struct, frozen=True, kw_only=True):
    """One DAG of a parsed file."""

    dag_id: str
    #: The DAG was created while another module was being imported.
    imported_from_module: bool = field(default=False, name="borrowed")
    #: The DAG or its errors, in each dialect that its file allows. The server chooses one.
    by_dialect: dict[Dialect, SerializedDag | list[Failure]] = field(name="readings")
    #: By task id, the libraries that a task imports before it does anything else.
    task_libraries: dict[str, list[str]] = {}


class CodeSnapshot(Struct, frozen=True):
    """The source of a DAG file and its local imports, by path, with a hash of it as the version."""

    version: str
    sources: dict[str, bytes]


class ParseResult(Struct, frozen=True, kw_only=True, tag="Loaded"):
    """The result of `ParseFile`."""

    path: str
    evidence: DialectEvidence = field(default=DialectEvidence(), name="marks")
    dags: list[ParsedDag] = []
    error: Failure | None = None
    snapshot: CodeSnapshot | None = None
    libraries: list[str] = []
    #: Other files that the result depends on. A change to any of them has the file parsed again.
    data_files: list[str] = []
    #: The Variables and connections that it depends on, by their `secret_name`.
    secrets_read: list[str] = []
    #: After an observed parse: every file that it depends on.
    inputs: ImportInputs | None = None
    #: The file read a setting whose default depends on the dialect, so its DAGs are right only in the likely one.
    reads_dialect_default: bool = False
    #: The end of what the file printed and logged, with secrets masked, if it made no DAG.
    output: str = ""
    #: A notice for each package whose cluster policies were not applied.
    skipped_policies: dict[str, str] = {}
    findings: list[Finding] = []


class ClearedXCom(Struct, frozen=True):
    """An XCom of an earlier try, which may refer to data in an XCom backend."""

    key: str
    value: bytes
    secrets: list[str]


class _TaskJob(Struct, frozen=True, kw_only=True):
    id: str
    code: DagCode
    #: The path of its log, relative to the log folder.
    log: str
    run: RunInfo
    task: TaskInfo


class RunTask(_TaskJob, frozen=True, kw_only=True, tag="RunTask"):
    """Run an attempt of a task instance, or resume it."""

    previous_success: RunInfo | None = None
    resume: Resume | None = None
    #: With an XCom backend: the XComs that were deleted for this launch, for it to purge.
    cleared_xcoms: list[ClearedXCom] = []


class RunCallback(_TaskJob, frozen=True, kw_only=True, tag="RunCallback"):
    """Run callbacks that no task process can: the DAG's own, or those of a task that died."""

    previous_success: RunInfo | None = None
    event: CallbackEvent
    of_dag: bool
    failure: Failure | None = None
    reason: Reason | None = None
    #: The ids of the tasks that missed their SLA, or the names of the deadlines concerned.
    late: list[str] = []


class RunTrigger(_TaskJob, frozen=True, kw_only=True, tag="RunTrigger"):
    """Run a deferred task's trigger until its first event. The triggers of one file share a process."""

    #: What the attempt stored when it deferred, including the trigger's class and arguments.
    resume_state: bytes = field(name="notes")
    secrets: list[str] = []


class RunWatcher(Struct, frozen=True, kw_only=True, tag="RunWatcher"):
    """Run an asset's watcher until it is stopped or fails. The watchers of one DAG share a process."""

    id: str
    host: "StartTriggerer"
    log: str
    watcher: WatcherSpec


class StartTriggerer(Struct, frozen=True, tag="HostTriggers"):
    """Become a triggerer process. `RunTrigger`, `RunWatcher` and `Stop` follow on the same socket."""

    code: DagCode
    dialect: Dialect
    #: For watchers: their DAG and their specs, since a change to any of them needs a new process.
    dag_id: str = ""
    watchers: tuple[WatcherSpec, ...] = ()


class CountDue(Struct, frozen=True, kw_only=True):
    """Ask a custom timetable for all the runs that are due."""

    until: datetime
    #: The time limit for counting, since a paused DAG can have a million runs due.
    seconds: float
    #: How many due runs to list. If 0, a count that times out does not look for the latest run either.
    listed: int = 0


class DueRuns(Struct, frozen=True, kw_only=True):
    """The answer to `CountDue`."""

    backlog: Backlog | None = None
    #: The oldest due runs.
    listed: list[Interval] = []
    #: The latest due run. None if no run is due, or if the timetable was too slow to reach it.
    latest: Interval | None = None
    #: The first run that is not due yet.
    upcoming: Interval | None = None


class EvaluateTimetable(Struct, frozen=True, kw_only=True, tag="Consult"):
    """Evaluate a DAG's custom timetable or partition mappers. The result always has the run after `last`."""

    code: DagCode
    dag_id: str
    dialect: Dialect
    last: Interval | None
    #: If a run after `last` fell due in this period, it is the next one even without catch-up.
    parse_delay: ParseDelay | None = None
    #: The trigger times of manual runs, for their data intervals.
    manual: list[datetime] = []
    #: How many runs after `last` to list.
    ahead: int = 0
    due: CountDue | None = None
    #: For a backfill: also every run whose logical date is in this range.
    span: tuple[datetime, datetime] | None = None
    #: The partition keys of manual runs, for their dates.
    keys: list[str] = []
    #: Events to map to the DAG's partitions.
    events: list[KeyedEvent] = []
    #: `Timing.mappers` when the job was created.
    mappers: str | None = None


class TimetableResult(Struct, frozen=True, kw_only=True, tag="Consulted"):
    """The result of `EvaluateTimetable`."""

    job: EvaluateTimetable = field(name="question")
    next_run: Interval | None = field(default=None, name="following")
    manual: list[Interval] = []
    ahead: list[Interval] = []
    due: DueRuns | None = None
    span: list[Interval] = []
    #: The partition date of each of the job's keys.
    dates: list[datetime | Failure | None] = []
    mapped_events: list[MappedEvent] = field(default_factory=list, name="placed")
    #: The upstream keys that each rollup waits for, by partition and asset.
    required_keys: dict[str, dict[str, RequiredKeys]] = field(default_factory=dict, name="needs")
    error: Failure | None = None


class FilterEvents(Struct, frozen=True, kw_only=True, tag="Examine"):
    """Apply a consumer's `changed()` and `checked()` filters to events of one asset."""

    code: DagCode
    dag_id: str
    dialect: Dialect
    event_filter: EventFilter = field(name="gate")
    #: The fingerprint of the data when an event last passed.
    baseline: str | None
    #: Each event's extra as JSON, by the event's id.
    events: dict[int, bytes]
    #: For the events that a watcher found: when it found them.
    watched_at: dict[int, datetime] = {}
    #: For the events of tasks: when the task started.
    task_started_at: dict[int, datetime] = {}
    #: The secrets that the extras contain.
    secrets: list[str] = []


class EventDecision(Struct, frozen=True):
    """Whether one event has passed the filters, and why not."""

    event: int
    status: DeliveryStatus = field(name="fate")
    detail: str | None = None


class FilterResult(Struct, frozen=True, kw_only=True, tag="Examined"):
    """The result of `FilterEvents`."""

    job: FilterEvents = field(name="question")
    decisions: list[EventDecision] = field(default_factory=list, name="verdicts")
    #: The baseline after these decisions.
    baseline: str | None = None
    #: The error that left the remaining events undecided.
    error: Failure | None = None


class MutateInstances(Struct, frozen=True, kw_only=True, tag="MutateInstances"):
    """Call `task_instance_mutation_hook` on task instances of one run."""

    code: DagCode
    run: RunInfo
    #: The key of the stored run, and the digest of its graph.
    run_key: int
    graph: str
    #: Each has the values from its task as its `mutation`. Those that are ready to run come first.
    instances: list[TaskInfo]


class MutatedInstance(Struct, frozen=True):
    """What the hook has made of one task instance."""

    mutation: Mutation
    #: None if the hook has not changed it.
    max_tries: int | None = None


class MutationResult(Struct, frozen=True, kw_only=True, tag="MutationResult"):
    """The result of `MutateInstances`."""

    job: MutateInstances
    #: In the order of the job's instances. A slow hook leaves the later ones to another job.
    instances: list[MutatedInstance | None] = []
    #: Why each instance that is None has no result, by its position.
    failures: dict[int, Failure] = {}
    #: Why there is no result at all.
    error: Failure | None = None


class MutatePod(Struct, frozen=True, tag="MutatePod"):
    """Call `pod_mutation_hook` on the manifest of a task's pod."""

    manifest: dict[str, Any]


class PodResult(Struct, frozen=True, tag="PodResult"):
    """The result of `MutatePod`."""

    manifest: dict[str, Any] = {}
    error: Failure | None = None


class RenderTemplates(Struct, frozen=True, tag="Preview"):
    """Render the templates of a task that has not run."""

    #: The job that the task's first attempt would get.
    launch: RunTask


class TryConnection(Struct, frozen=True, tag="TryConnection"):
    """Test a connection, which need not be stored."""

    connection: ConnectionSpec


#: The job of a launch, which is one process start for an attempt or a callback.
LaunchJob = RunTask | RunCallback
TriggerJob = RunTrigger | RunWatcher
Job = (
    DetectDialects
    | CheckPolicies
    | CheckXComBackend
    | InspectPlugins
    | RunListeners
    | ParseFile
    | EvaluateTimetable
    | FilterEvents
    | MutateInstances
    | MutatePod
    | RenderTemplates
    | TryConnection
    | StartTriggerer
    | LaunchJob
)


class Stop(Struct, frozen=True, tag="Stop"):
    """End a launch or a trigger whose result is no longer wanted."""

    launch: str
    why: str
    #: The task itself has ended, so a trigger should also cancel the external job that it waits for.
    task_ended: bool = field(default=True, name="for_good")


class SetTimeout(Struct, frozen=True, tag="Deadline"):
    """Tells the supervisor to terminate the runner after this long. None removes the timeout."""

    timeout: timedelta | None
    #: The cluster policy that has set this limit, or that is about to run under it.
    policy: Policy | None = None
