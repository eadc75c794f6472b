"""The state that the scheduler owns. Each record is one stored row, with the same field names."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct

from windward.model.assets import AssetSpec, RequiredKeys, alias_key
from windward.model.dialects import Dialect
from windward.model.findings import Finding
from windward.model.nodes import ExecutorName
from windward.model.reasons import Failure, Reason
from windward.model.schedules import Backlog, Interval
from windward.model.spec import DagSpec
from windward.model.states import CallbackEvent, RunState, RunType, TaskState
from windward.model.waits import WaitCondition

UNMAPPED = -1


class Record(Struct, kw_only=True, eq=False):
    pass


class SecretDict(dict[str, Any]):
    """A user's JSON that holds a secret, and so is stored encrypted."""

    #: Those that it held when it was stored. They stay secret in it after their source has changed.
    secrets: Sequence[str] = ()
    #: If the key for it is gone: the ciphertext, which is kept as it is.
    lost: str | None = None


class SecretText(str):
    """A note or a description that holds a secret, and so is stored encrypted. Its attributes are as in `Sealed`."""

    secrets: Sequence[str] = ()
    lost: str | None = None


def stored_secrets(value: object) -> list[str]:
    return list(value.secrets) if isinstance(value, SecretDict | SecretText) else []


class DagFile(Record, kw_only=True):
    #: A hash of the path, which may be too long for a key.
    id: str
    path: str
    #: A hash of the file and its local imports, as last loaded.
    version: str | None = None
    sources: list[str] = []
    #: Installed libraries that a warm parent may import for this file's tasks.
    libraries: list[str] = []
    #: What else of its project it reads as it loads.
    data_files: list[str] = []
    #: Those that are about none of its DAGs in particular.
    findings: list[Finding] = []
    error: Failure | None = None


class Dag(Record, kw_only=True):
    dag_id: str
    path: str
    spec: DagSpec
    graph: str
    dialect_reason: str
    paused: bool
    #: Set when Windward paused the DAG, rather than a person.
    pause_reason: str | None = None
    #: Why its code cannot run now. It gets no new runs or attempts until this clears.
    problem: str | None = None
    #: When its file went, or stopped defining it. The history stays.
    removed_at: datetime | None = None
    #: Its file only imports it from another module.
    borrowed: bool = False
    last_interval: Interval | None = None
    next_interval: Interval | None = None
    #: Of a paused DAG with a custom timetable: what a runner counted when the file was last loaded.
    backlog: Backlog | None = None


class Run(Record, kw_only=True):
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
    #: Its key came with a trigger, and its timetable has yet to say what date that is.
    key_unread: bool = False
    conf: dict[str, Any] = {}
    note: str | None = None
    #: Who triggered it, as the audit log names them.
    triggered_by: str | None = None
    #: The backfill that made it, or last ran it again.
    backfill: int | None = None
    #: When each alert that has not gone off yet will.
    alerts: dict[str, datetime] = {}
    state: RunState = RunState.QUEUED
    reason: Reason | None = None
    queued_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None


class FormerGraph(Record, kw_only=True):
    """A graph that a run had until a re-run gave it the DAG's latest. Its earlier attempts ran on this one."""

    run: int
    id: str
    graph: str
    replaced_at: datetime


class TaskKey(NamedTuple):
    run: int
    task_id: str
    map_index: int = UNMAPPED


class TaskInstance(Record, kw_only=True):
    run: int
    task_id: str
    map_index: int = UNMAPPED
    state: TaskState = TaskState.NONE
    reason: Reason | None = None
    #: How many attempts there have been.
    try_number: int = 0
    #: The last try that is followed by a retry if it fails.
    max_tries: int = 0
    #: How often it was started again through no fault of its own, since its last result.
    relaunches: int = 0
    not_before: datetime | None = None
    #: When it first waited without a process, and how often it has.
    waiting_since: datetime | None = None
    suspensions: int = 0
    #: How many items its result has, for tasks that are mapped over it. None if it has no result.
    result_length: int | None = None
    #: The tasks that it skipped, which stay skipped if they alone are cleared.
    ruled_out: list[str] = []
    #: Its `map_index_template`, rendered.
    label: str | None = None
    note: str | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None

    @property
    def key(self) -> TaskKey:
        return TaskKey(self.run, self.task_id, self.map_index)


class Attempt(Record, kw_only=True):
    run: int
    task_id: str
    map_index: int
    try_number: int
    state: TaskState
    #: Where its log is, below the log folder.
    log: str
    queued_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    code_version: str | None = None
    hostname: str | None = None
    failure: Failure | None = None


class Launch(Record, kw_only=True):
    """A process that may be running a task. The row lives exactly as long as that may be true."""

    id: str
    run: int
    task_id: str
    map_index: int
    try_number: int
    created_at: datetime


class Lease(Record, kw_only=True):
    """The right to run a launch, for one that can outlive its scheduler. Its id is the launch's."""

    id: str
    executor: ExecutorName
    log: str
    #: The node that has it. None while it is on offer.
    holder: str | None = None
    #: Set when its holder is to stop it.
    stop: str | None = None
    #: The last of its holder's messages to be applied, and the encrypted reply, for when that comes again.
    serial: int = 0
    reply: bytes | None = None


class Wait(Record, kw_only=True):
    """What a suspended task waits for, and how it goes on. The row stays until the attempt has a result."""

    id: str
    run: int
    task_id: str
    map_index: int
    awaited: WaitCondition
    created_at: datetime
    timeout_at: datetime | None = None
    #: It stands for a sleeping process, and so keeps its named pool and its place under the DAG's limits.
    keeps_place: bool = False
    #: The runner's own notes, encrypted: they can hold a trigger's credentials.
    notes: bytes
    #: What ended the wait, encrypted likewise.
    news: bytes | None = None
    timed_out: bool = False


class Callback(Record, kw_only=True):
    """A callback that is owed. It commits with the result that caused it, and goes when it has run."""

    id: str
    run: int
    #: The DAG's own callback also names a task, whose context it gets, unless the run has none.
    of_dag: bool
    task_id: str
    map_index: int
    try_number: int
    event: CallbackEvent
    log: str
    failure: Failure | None = None
    #: The tasks that missed their SLA, or the name of the deadline that passed.
    late: list[str] = []
    #: Who is running it: the task's own launch, which has the real exception, or one of its own.
    launch: str | None = None


class AssetEvent(Record, kw_only=True):
    id: int
    uri: str
    name: str
    aliases: list[str] = []
    extra: dict[str, Any] = {}
    created_at: datetime
    partition_key: str | None = None
    #: That of the run which emitted it, if the key is that run's too.
    partition_date: datetime | None = None
    run: int | None = None
    task_id: str | None = None
    map_index: int = UNMAPPED
    #: The key of the watcher that found it in a `Source`. Only the DAGs that have that watcher take it.
    watcher: str | None = None

    @property
    def keys(self) -> list[str]:
        return [*AssetSpec(self.uri, self.name).keys, *map(alias_key, self.aliases)]


class DeliveryStatus(StrEnum):
    PENDING = "pending"
    TRIGGERED = "triggered"
    CONSUMER_PAUSED = "consumer_paused"
    CONSUMER_REMOVED = "consumer_removed"
    DROPPED = "dropped"
    NO_LONGER_WANTED = "no_longer_wanted"
    #: It counts for a partition that has no run yet.
    IN_PARTITION = "in_partition"
    KEY_REJECTED = "key_refused"
    #: The consumer takes only events with a partition key, or only those without.
    KEY_MISSING = "key_missing"
    KEY_UNWANTED = "key_unwanted"
    #: These two wait for the run that emitted it to succeed, which one that failed may yet.
    AWAITS_RUN = "awaits_run"
    RUN_FAILED = "run_failed"
    AWAITS_FILTER = "unexamined"
    UNCHANGED = "unchanged"
    #: A task's event and a watch's event told of one write, and the other one came first.
    SAME_WRITE = "same_write"
    CHECK_FAILED = "check_failed"
    NOT_WATCHED = "not_watched"


#: At a gate, with its fate still open.
HELD_BY_FILTER = (DeliveryStatus.AWAITS_RUN, DeliveryStatus.AWAITS_FILTER)


class Delivery(Record, kw_only=True):
    """What became of one event for one consumer."""

    event: int
    dag_id: str
    #: The keys in the consumer's condition that the event satisfies.
    keys: list[str]
    fate: DeliveryStatus
    run: int | None = None
    #: What a mapper or a gate had to say of it.
    detail: str | None = None


class AssetCursor(Record, kw_only=True):
    """What was last seen of an asset by a watcher, or by one consumer's gate."""

    id: str
    uri: str
    #: Set for a gate.
    dag_id: str | None = None
    #: When it was first wanted. What happened before then is no news.
    since: datetime
    #: A fingerprint, or whatever else its runner needs to go on from there.
    position: str | None = None
    #: Why it cannot look now.
    problem: str | None = None
    problem_since: datetime | None = None


def backoff_delay(failing_for: timedelta) -> timedelta:
    """How long to wait before the next try. Waiting as long again doubles it, with no count to keep."""
    return min(max(failing_for, timedelta(seconds=2)), timedelta(minutes=2))


class Partition(Record, kw_only=True):
    """One key of a consumer. It gathers events until it has a run; a later event for the key opens another."""

    id: int
    dag_id: str
    key: str
    #: By the key of each asset that is rolled up.
    needs: dict[str, RequiredKeys] = {}
    complete: bool = False
    run: int | None = None


class PartitionEvent(Record, kw_only=True):
    """An event's part in a partition. `date` and `carried` are those of its `Place`."""

    partition: int
    event: int
    assets: list[str]
    #: The event's own.
    key: str
    date: datetime | None
    carried: bool


class Pool(Record, kw_only=True):
    name: str
    #: -1 is unlimited.
    slots: int
    description: str = ""
    #: A deferred task keeps its slots.
    include_deferred: bool = False


class Reprocess(StrEnum):
    """Which dates of its range a backfill runs."""

    MISSING = "missing"
    FAILED = "failed"
    ALL = "all"


class Backfill(Record, kw_only=True):
    id: int
    dag_id: str
    start: datetime
    end: datetime
    #: With none, all of them.
    task_ids: list[str] = []
    reprocess: Reprocess
    max_active_runs: int
    backwards: bool = False
    conf: dict[str, Any] = {}
    #: Whether runs that exist already get `conf` too, even an empty one. Otherwise they keep their own.
    replaces_conf: bool = False
    paused: bool = False
    cancelled: bool = False
    #: It was asked for while its DAG was paused, so that pause does not hold it.
    despite_pause: bool = False
    created_at: datetime
    ended_at: datetime | None = None


class BackfillItem(Record, kw_only=True):
    """One date of a backfill. It waits until it has a run, or a reason for having none."""

    backfill: int
    position: int
    interval: Interval
    run: int | None = None
    left_alone: str | None = None
    #: The date's result, kept while it waits for a retry, and after a later backfill or catch-up has taken its run.
    result: RunState | None = None
    #: Its retry was asked for since the backfill was last paused, so that pause does not hold it.
    despite_pause: bool = False


class ImportedRun(Record, kw_only=True):
    """What a run was when it was last taken from Airflow, by which a top-up tells which side has changed it."""

    #: A digest of its DAG's id and its own.
    id: str
    dag_id: str
    run: int
    theirs: str
    ours: str
    unfinished: bool
    #: Its DAG's graph then, if the run is to be read again when that changes.
    graph: str | None = None
    #: Where Airflow keeps its logs, as a template.
    logs: str
    #: The commit of the last import that found it in Airflow.
    seen: int


class ImportedEvent(Record, kw_only=True):
    #: A digest of what names it in Airflow.
    id: str
    event: int


class BackfillProgress(Struct, frozen=True):
    """A backfill's dates, counted."""

    waiting: int = 0
    running: int = 0
    success: int = 0
    failed: int = 0
    left_alone: int = 0

    @property
    def total(self) -> int:
        return self.waiting + self.running + self.success + self.failed + self.left_alone

    def __str__(self) -> str:
        """What went wrong comes first: a backfill whose runs all failed has not "completed"."""
        counts = {"failed": self.failed, "succeeded": self.success, "running": self.running, "waiting": self.waiting}
        parts = [(count, word) for word, count in (counts | {"not run": self.left_alone}).items() if count]
        words = (f"{count:,}{f' of {self.total:,}' * (not at)} {word}" for at, (count, word) in enumerate(parts))
        return ", ".join(words) or "nothing to run"
