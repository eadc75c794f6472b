"""The records that the scheduler stores. Each is one database row, and its field names are the column names."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct, field

from windward.model.assets import AssetSpec, RequiredKeys, alias_key
from windward.model.dialects import Dialect
from windward.model.events import Change
from windward.model.nodes import ExecutorName
from windward.model.plugins import PluginReport, PluginSource
from windward.model.reasons import BEING_DELETED, Failure, Finding, Reason, ReasonCode
from windward.model.schedules import Backlog, Interval, ParseDelay
from windward.model.spec import DagSpec, Mutation
from windward.model.states import CallbackEvent, RunState, RunType, TaskState
from windward.model.waits import WaitCondition

UNMAPPED = -1


class Record(Struct, kw_only=True, eq=False):
    """The base class of stored rows. Records are mutable, and compare by identity."""


class SecretDict(dict[str, Any]):
    """A user's JSON object that contains a secret, and is therefore stored encrypted."""

    #: The secrets that it contained when it was stored. They stay masked even if their source changes.
    secrets: Sequence[str] = ()
    #: The ciphertext, if its key is no longer available. It is written back unchanged.
    lost: str | None = None


class SecretText(str):
    """A note or description that contains a secret. It is stored in the same way as a `SecretDict`."""

    secrets: Sequence[str] = ()
    lost: str | None = None


def stored_secrets(value: object) -> list[str]:
    """Return the secrets that a value was known to contain when it was stored."""
    return list(value.secrets) if isinstance(value, SecretDict | SecretText) else []


#: Stands for the libraries of plugins, in the `libraries` of a file that cannot affect their import.
PLUGIN_LIBRARIES = "<plugins>"


class DagFile(Record, kw_only=True):
    """A file in the DAG folder, and the result of its last parse."""

    #: A hash of the path, since the path may be too long for a primary key.
    id: str
    path: str
    #: A hash of the file and its local imports (`sources`).
    version: str | None = None
    sources: list[str] = []
    #: Installed libraries that a fork server may preload for this file's tasks. The last may be `PLUGIN_LIBRARIES`.
    libraries: list[str] = []
    #: Other project files that it reads while it is parsed.
    data_files: list[str] = []
    #: Lint findings that do not belong to any one of its DAGs.
    findings: list[Finding] = []
    error: Failure | None = None

    def libraries_to_preload(self, of_plugins: Sequence[str] = ()) -> list[str]:
        """Return its own libraries, and then those of the plugins if the file allows that."""
        libraries = list(self.libraries or ())
        if PLUGIN_LIBRARIES in libraries:
            libraries.remove(PLUGIN_LIBRARIES)
            libraries += of_plugins
        return list(dict.fromkeys(libraries))


class Plugin(Record, kw_only=True):
    """A file or an entry point that may define plugins, and what a runner has found in it."""

    #: A hash of its location.
    id: str
    #: Sources are loaded in this order.
    position: int
    source: PluginSource
    #: None until it has been inspected.
    report: PluginReport | None = None


class Event(Record, kw_only=True):
    """An event of the event stream."""

    id: int
    created_at: datetime
    change: Change


class Dag(Record, kw_only=True):
    """A DAG: its latest spec, the digest of its latest graph, and its scheduling state."""

    dag_id: str
    path: str
    spec: DagSpec
    graph: str
    dialect_reason: str
    paused: bool
    #: Why Windward paused the DAG. None if a user paused it.
    pause_reason: str | None = None
    #: Why its code cannot run now. While this is set, it gets no new runs or attempts.
    problem: str | None = None
    #: When its file was deleted or stopped defining it. Its history is kept.
    removed_at: datetime | None = None
    #: True if its file only imports it from another module.
    imported_from_module: bool = field(default=False, name="borrowed")
    last_interval: Interval | None = None
    next_interval: Interval | None = None
    #: For a paused DAG with a custom timetable, the runs that were due when its file was last parsed.
    backlog: Backlog | None = None
    #: The runs that fell due in this period are created even without catch-up.
    parse_delay: ParseDelay | None = None

    @property
    def is_being_deleted(self) -> bool:
        """Whether some of its history may be gone already. Nothing but a deletion may change it then."""
        return self.pause_reason == BEING_DELETED


class Run(Record, kw_only=True):
    """A DAG run. Other records refer to it by `id`, and `graph` is the digest of its `GraphSpec`."""

    id: int
    dag_id: str
    run_id: str
    run_type: RunType
    dialect: Dialect
    graph: str
    logical_date: datetime | None
    interval_start: datetime | None
    interval_end: datetime | None
    run_after: datetime
    partition_key: str | None = None
    partition_date: datetime | None = None
    #: True if it was triggered with a partition key whose date the timetable has yet to compute.
    partition_date_pending: bool = field(default=False, name="key_unread")
    conf: dict[str, Any] = {}
    note: str | None = None
    #: Who triggered it, as the audit log names them.
    triggered_by: str | None = None
    #: How often it has been queued again after it had ended.
    clear_number: int = 0
    #: The backfill that created it, or that last re-ran it.
    backfill: int | None = None
    #: When each pending deadline or SLA is due, by name.
    alerts: dict[str, datetime] = {}
    state: RunState = RunState.QUEUED
    reason: Reason | None = None
    queued_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None

    @property
    def is_being_deleted(self) -> bool:
        """Whether some of its rows may be gone already. Nothing but a deletion may change it then."""
        return self.reason is not None and self.reason.code is ReasonCode.BEING_DELETED


class FormerGraph(Record, kw_only=True):
    """A graph that a run had before a re-run upgraded it. The run's earlier attempts used this graph."""

    run: int
    id: str
    graph: str
    replaced_at: datetime


class TaskKey(NamedTuple):
    """The primary key of a task instance."""

    run: int
    task_id: str
    map_index: int = UNMAPPED


class TaskInstance(Record, kw_only=True):
    """A task in a run, or one index of a mapped task."""

    run: int
    task_id: str
    map_index: int = UNMAPPED
    state: TaskState = TaskState.NONE
    reason: Reason | None = None
    #: How many attempts there have been.
    try_number: int = 0
    #: The highest try number that is still retried if it fails.
    max_tries: int = 0
    #: How many times it was interrupted and launched again since its last result.
    relaunches: int = 0
    not_before: datetime | None = None
    #: When it was first suspended (deferred, rescheduled or awaiting input), and how many times it has been.
    waiting_since: datetime | None = None
    suspensions: int = 0
    #: The length of its return value, for the tasks that are mapped over it. None if it has no return value.
    result_length: int | None = None
    #: The tasks that it skipped as a branch. They stay skipped if they are cleared and it is not.
    skipped_task_ids: list[str] = field(default_factory=list, name="ruled_out")
    #: Its rendered `map_index_template`.
    label: str | None = None
    note: str | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    #: Set if the installation has a `task_instance_mutation_hook`.
    mutation: Mutation | None = None

    @property
    def key(self) -> TaskKey:
        return TaskKey(self.run, self.task_id, self.map_index)


class Attempt(Record, kw_only=True):
    """One try of a task instance."""

    run: int
    task_id: str
    map_index: int
    try_number: int
    state: TaskState
    #: The path of its log, relative to the log folder.
    log: str
    queued_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    code_version: str | None = None
    hostname: str | None = None
    failure: Failure | None = None
    mutation: Mutation | None = None


class Launch(Record, kw_only=True):
    """One process start for an attempt. The row exists for as long as that process may be running."""

    id: str
    run: int
    task_id: str
    map_index: int
    try_number: int
    created_at: datetime


class Lease(Record, kw_only=True):
    """A node's exclusive right to run a launch that can outlive the scheduler. It has the same id as the launch."""

    id: str
    executor: ExecutorName
    log: str
    #: The node that claimed the launch. None until one has.
    holder: str | None = None
    #: If set, the reason that the holder must stop the launch.
    stop: str | None = None
    #: The number of the holder's last applied message and the encrypted reply, in case the message is sent again.
    serial: int = 0
    reply: bytes | None = None


class Wait(Record, kw_only=True):
    """What a suspended task instance waits for, and how it resumes. The row is kept until the attempt has a result."""

    id: str
    run: int
    task_id: str
    map_index: int
    awaited: WaitCondition
    created_at: datetime
    timeout_at: datetime | None = None
    #: True if it replaces a sleeping sensor's process, and so keeps its named pool and counts towards the DAG's limits.
    holds_slots: bool = field(default=False, name="keeps_place")
    #: The state that the runner needs to resume. It is encrypted, since it can contain a trigger's credentials.
    resume_state: bytes = field(name="notes")
    #: The event that ended the wait, also encrypted.
    event: bytes | None = field(default=None, name="news")
    timed_out: bool = False


class Callback(Record, kw_only=True):
    """A pending callback. It is committed with the result that caused it, and deleted once it has run."""

    id: str
    run: int
    #: True for a DAG-level callback. It still names a task, whose context it gets, unless the run has no tasks.
    of_dag: bool
    task_id: str
    map_index: int
    try_number: int
    event: CallbackEvent
    log: str
    failure: Failure | None = None
    #: The tasks that missed their SLA, or the name of the deadline that passed.
    late: list[str] = []
    #: The launch that is running it: the task's own, which has the real exception, or a separate one.
    launch: str | None = None


class AssetEvent(Record, kw_only=True):
    """An update of an asset."""

    id: int
    uri: str
    name: str
    aliases: list[str] = []
    extra: dict[str, Any] = {}
    created_at: datetime
    partition_key: str | None = None
    #: The partition date of the run that emitted it, if it has that run's partition key.
    partition_date: datetime | None = None
    run: int | None = None
    task_id: str | None = None
    map_index: int = UNMAPPED
    #: The key of the watcher that found it by polling. Only DAGs that declare that watcher receive it.
    watcher: str | None = None

    @property
    def keys(self) -> list[str]:
        return [*AssetSpec(self.uri, self.name).keys, *map(alias_key, self.aliases)]


class DeliveryStatus(StrEnum):
    """What happened to an asset event for one consumer DAG."""

    PENDING = "pending"
    TRIGGERED = "triggered"
    CONSUMER_PAUSED = "consumer_paused"
    CONSUMER_REMOVED = "consumer_removed"
    DROPPED = "dropped"
    NO_LONGER_WANTED = "no_longer_wanted"
    #: The event counts towards a partition that has no run yet.
    IN_PARTITION = "in_partition"
    KEY_REJECTED = "key_refused"
    #: The consumer accepts only events with a partition key (KEY_MISSING), or only those without (KEY_UNWANTED).
    KEY_MISSING = "key_missing"
    KEY_UNWANTED = "key_unwanted"
    #: These two wait for the producer's run to succeed. A failed run can still succeed if it is cleared.
    AWAITS_RUN = "awaits_run"
    RUN_FAILED = "run_failed"
    AWAITS_FILTER = "unexamined"
    UNCHANGED = "unchanged"
    #: A task and a file watcher both reported the same write, and the other event came first.
    SAME_WRITE = "same_write"
    CHECK_FAILED = "check_failed"
    NOT_WATCHED = "not_watched"


#: The statuses of a delivery that an event filter has not yet accepted or rejected.
HELD_BY_FILTER = (DeliveryStatus.AWAITS_RUN, DeliveryStatus.AWAITS_FILTER)


class Delivery(Record, kw_only=True):
    """One asset event for one consumer DAG. `run` is the run that it triggered."""

    event: int
    dag_id: str
    #: The keys in the consumer's asset expression that the event matches.
    keys: list[str]
    status: DeliveryStatus = field(name="fate")
    run: int | None = None
    #: An explanation from the partition mapper or the event filter.
    detail: str | None = None


class AssetCursor(Record, kw_only=True):
    """The last seen state of an asset, kept for a watcher or for one consumer's event filter."""

    id: str
    uri: str
    #: The consumer DAG, if the cursor belongs to an event filter.
    dag_id: str | None = None
    #: When the cursor was created. Earlier updates are ignored.
    since: datetime
    #: A fingerprint, or any other state that the runner needs to continue from here.
    position: str | None = None
    #: The error, while the asset cannot be read.
    problem: str | None = None
    problem_since: datetime | None = None


def backoff_delay(failing_for: timedelta) -> timedelta:
    """Return how long to wait before retrying something that has been failing for this long.

    The delay equals the time since the first failure, so it doubles with each try and needs no counter.
    """
    return min(max(failing_for, timedelta(seconds=2)), timedelta(minutes=2))


class Partition(Record, kw_only=True):
    """One partition key of a consumer DAG, which collects events until it gets a run.

    A later event for the same key starts a new partition.
    """

    id: int
    dag_id: str
    key: str
    #: The upstream keys that it waits for, by the key of each rolled-up asset.
    needs: dict[str, RequiredKeys] = {}
    complete: bool = False
    run: int | None = None


class PartitionEvent(Record, kw_only=True):
    """An event that counts towards a partition. `date` and `carried` come from its `PartitionTarget`."""

    partition: int
    event: int
    assets: list[str]
    #: The event's own partition key.
    key: str
    date: datetime | None
    carried: bool


class Pool(Record, kw_only=True):
    """A pool, which limits how many task instances use a resource at once."""

    name: str
    #: -1 means unlimited.
    slots: int
    description: str = ""
    #: Whether deferred tasks keep their slots.
    include_deferred: bool = False


class Reprocess(StrEnum):
    """Which dates a backfill runs: those without a run, also those that failed, or all."""

    MISSING = "missing"
    FAILED = "failed"
    ALL = "all"


class Backfill(Record, kw_only=True):
    """A request to run a DAG for a range of dates."""

    id: int
    dag_id: str
    start: datetime
    end: datetime
    #: If empty, all tasks are run.
    task_ids: list[str] = []
    reprocess: Reprocess
    max_active_runs: int
    backwards: bool = False
    conf: dict[str, Any] = {}
    #: Whether existing runs also get `conf`, even an empty one. Otherwise they keep their own.
    replaces_conf: bool = False
    paused: bool = False
    cancelled: bool = False
    #: True if it was created while its DAG was paused, in which case that pause does not stop it.
    despite_pause: bool = False
    created_at: datetime
    ended_at: datetime | None = None


class BackfillItem(Record, kw_only=True):
    """One date of a backfill. It is pending until it has a run or is skipped."""

    backfill: int
    position: int
    interval: Interval
    run: int | None = None
    skip_reason: str | None = field(default=None, name="left_alone")
    #: The date's result. It is kept while a retry is pending, and after a later backfill or catch-up takes the run.
    result: RunState | None = None
    #: True if it was retried after the backfill was last paused, in which case that pause does not stop it.
    despite_pause: bool = False


class ImportedRun(Record, kw_only=True):
    """A run as of its last import from Airflow. A later import uses it to tell which side has changed the run."""

    #: A digest of the DAG id and the run id.
    id: str
    dag_id: str
    run: int
    #: Digests of the run's state in Airflow (`theirs`) and in Windward (`ours`).
    theirs: str
    ours: str
    unfinished: bool
    #: The DAG's graph at that time, if the run must be imported again when the graph changes.
    graph: str | None = None
    #: A template for the paths of its logs in Airflow.
    logs: str
    #: The commit number of the last import that found the run in Airflow.
    seen: int


class ImportedEvent(Record, kw_only=True):
    """The link from an asset event in Airflow to its imported copy."""

    #: A digest of the fields that identify the event in Airflow.
    id: str
    event: int


class BackfillProgress(Struct, frozen=True):
    """The number of a backfill's dates in each state. `left_alone` counts the skipped ones."""

    waiting: int = 0
    running: int = 0
    success: int = 0
    failed: int = 0
    left_alone: int = 0

    @property
    def total(self) -> int:
        return self.waiting + self.running + self.success + self.failed + self.left_alone

    def __str__(self) -> str:
        """Return a summary such as `1 of 5 failed, 4 succeeded`. Failures come first, so that they are not missed."""
        counts = {"failed": self.failed, "succeeded": self.success, "running": self.running, "waiting": self.waiting}
        counts["not run"] = self.left_alone
        parts: list[str] = []
        for label, count in counts.items():
            if count:
                parts.append(f"{count:,} {label}" if parts else f"{count:,} of {self.total:,} {label}")
        return ", ".join(parts) or "nothing to run"
