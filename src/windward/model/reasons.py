"""Why a run or a task instance is waiting, ended as it did, or failed."""

from collections.abc import Callable
from datetime import datetime
from enum import StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from windward.model.i18n import Phrase


class ReasonCode(StrEnum):
    RUN_QUEUED = "run_queued"
    UPSTREAM = "upstream"
    UPSTREAM_ABSENT = "upstream_absent"
    PREVIOUS_RUN = "previous_run"
    RETRY = "retry"
    PREVIOUS_PROCESS_ALIVE = "last_process"
    STARTING = "starting"
    OFFERED = "offered"
    NO_WORKER = "no_worker"
    NO_BROKER = "no_broker"
    POD = "pod"
    POD_STUCK = "pod_stuck"
    NO_CLUSTER = "no_cluster"
    PAUSED = "paused"
    UNFINISHED_IN_AIRFLOW = "in_airflow"
    DAG_BROKEN = "no_code"
    STOPPING = "stopping"
    LOW_DISK = "low_disk"
    PARALLELISM = "parallelism"
    POOL_FULL = "pool_full"
    POOL_RESERVED = "pool_reserved"
    POOL_MISSING = "pool_missing"
    POOL_TOO_SMALL = "pool_too_small"
    MAX_ACTIVE_TASKS = "max_active_tasks"
    MAX_ACTIVE_TIS_PER_DAG = "max_active_tis_per_dag"
    MAX_ACTIVE_TIS_PER_DAGRUN = "max_active_tis_per_dagrun"
    MAX_ACTIVE_RUNS = "max_active_runs"
    BACKFILL_FULL = "backfill_full"
    RUN_TYPE_NOT_ALLOWED = "run_type_not_allowed"
    NOT_DUE = "not_due"
    TIMETABLE = "timetable"
    PARTITION_DATE = "partition_date"
    BAD_PARTITION_KEY = "bad_partition_key"
    MAX_SLEEPING_SENSORS = "sleepers"
    SENSOR_SLEEPING = "asleep"
    NEXT_POKE = "next_poke"
    UNTIL = "until"
    EXTERNAL_TASK = "watching"
    WAIT_FOR = "covering"
    TRIGGER = "trigger"
    AWAITING_INPUT = "person"

    TRIGGER_RULE = "trigger_rule"
    SKIPPED_BY = "skipped_by"
    SKIPPED_ITSELF = "skipped_itself"
    SETUP = "setup"
    NO_MAP_INPUT = "no_map_input"
    EMPTY_MAP = "empty_map"
    MAP_TOO_LONG = "map_too_long"
    MAP_SHRANK = "map_shrank"
    NOT_IN_DAG = "not_in_dag"
    NOT_IN_BACKFILL = "not_in_backfill"
    MARKED = "marked"
    RUN_MARKED = "run_marked"
    BACKFILL_CANCELLED = "backfill_cancelled"
    TASK_FAILED = "task_failed"
    FAIL_FAST = "fail_fast"
    RUN_TIMEOUT = "run_timeout"
    DEADLOCK = "deadlock"
    NO_TASKS = "no_tasks"
    BEFORE_START_DATE = "before_start_date"
    AFTER_END_DATE = "after_end_date"
    UNREADABLE = "unreadable"


NEEDS_ATTENTION = (
    ReasonCode.POOL_MISSING,
    ReasonCode.POOL_TOO_SMALL,
    ReasonCode.DAG_BROKEN,
    ReasonCode.AWAITING_INPUT,
    ReasonCode.UPSTREAM_ABSENT,
    ReasonCode.NO_WORKER,
    ReasonCode.NO_BROKER,
    ReasonCode.POD_STUCK,
    ReasonCode.NO_CLUSTER,
    ReasonCode.LOW_DISK,
)

#: The reasons of a task that got no result of its own, because its whole run was stopped.
STOPPED_WITH_RUN = (ReasonCode.FAIL_FAST, ReasonCode.RUN_TIMEOUT, ReasonCode.RUN_MARKED)

REASON_TEMPLATES = {
    ReasonCode.RUN_QUEUED: "its run has not started",
    ReasonCode.UPSTREAM: "waits for upstream task {subject}",
    ReasonCode.UPSTREAM_ABSENT: (
        "upstream task {subject} is not in this run: its start_date or end_date excludes the date"
    ),
    ReasonCode.PREVIOUS_RUN: "depends_on_past: waits for {detail} to succeed in run {subject}",
    ReasonCode.RETRY: "retries at {until}",
    ReasonCode.PREVIOUS_PROCESS_ALIVE: "waits for the process of its last attempt to end",
    ReasonCode.STARTING: "its process is starting",
    ReasonCode.OFFERED: "waits for a worker of queue {subject} to have room",
    ReasonCode.NO_WORKER: "no worker serves queue {subject}",
    ReasonCode.NO_BROKER: "the broker cannot be reached: {detail}",
    ReasonCode.POD: "waits for its pod {subject}: {detail}",
    ReasonCode.POD_STUCK: "its pod {subject} cannot start: {detail}",
    ReasonCode.NO_CLUSTER: "the Kubernetes API cannot be used: {detail}",
    ReasonCode.PAUSED: "the DAG is paused",
    ReasonCode.UNFINISHED_IN_AIRFLOW: "Airflow had not finished it at the last import, and keeps it until the cut-over",
    ReasonCode.DAG_BROKEN: "{detail}",
    ReasonCode.STOPPING: "the server is not running",
    ReasonCode.LOW_DISK: "the disk of {subject} has under {limit} MiB free; make room, or lower [storage] min_free_mib",
    ReasonCode.PARALLELISM: "all {limit} slots of [core] parallelism are in use",
    ReasonCode.POOL_FULL: "pool {subject} is full ({limit} slots)",
    ReasonCode.POOL_RESERVED: "the free slots of pool {subject} are kept for a task that goes before this backfill",
    ReasonCode.POOL_MISSING: "pool {subject} does not exist",
    ReasonCode.POOL_TOO_SMALL: "needs {detail} slots, but pool {subject} has only {limit}",
    ReasonCode.MAX_ACTIVE_TASKS: "the DAG is at max_active_tasks={limit}",
    ReasonCode.MAX_ACTIVE_TIS_PER_DAG: "the task is at max_active_tis_per_dag={limit}",
    ReasonCode.MAX_ACTIVE_TIS_PER_DAGRUN: "the task is at max_active_tis_per_dagrun={limit}",
    ReasonCode.MAX_ACTIVE_RUNS: "the DAG is at max_active_runs={limit}",
    ReasonCode.BACKFILL_FULL: "its backfill is at max_active_runs={limit}",
    ReasonCode.RUN_TYPE_NOT_ALLOWED: "the DAG's allowed_run_types leave out {subject}",
    ReasonCode.NOT_DUE: "not due until {until}",
    ReasonCode.TIMETABLE: "its timetable is being asked for its data interval",
    ReasonCode.PARTITION_DATE: "its timetable is being asked for the date of its partition",
    ReasonCode.BAD_PARTITION_KEY: "its timetable refuses its partition key ({detail})",
    ReasonCode.MAX_SLEEPING_SENSORS: "{limit} sensors are poking already, which is [core] max_sleeping_sensors",
    ReasonCode.SENSOR_SLEEPING: "its condition is not met yet; it pokes every {detail}",
    ReasonCode.NEXT_POKE: "its condition is not met yet; it pokes again at {until}",
    ReasonCode.UNTIL: "waits until {until}",
    ReasonCode.EXTERNAL_TASK: "waits for {detail}",
    ReasonCode.WAIT_FOR: "{detail} of {limit}, waiting for {subject} of {until}",
    ReasonCode.TRIGGER: "waits for its trigger, {subject}",
    ReasonCode.AWAITING_INPUT: "waits for a person to answer: {detail}",
    ReasonCode.SETUP: "setup task {subject} did not succeed",
    ReasonCode.NO_MAP_INPUT: "task {subject}, which it is mapped over, left no result",
    ReasonCode.EMPTY_MAP: "it is mapped over nothing",
    ReasonCode.MAP_TOO_LONG: "it would expand to {detail} tasks, and the limit is {limit}; map over batches instead",
    ReasonCode.MAP_SHRANK: "what it is mapped over has become shorter",
    ReasonCode.TRIGGER_RULE: "trigger rule {detail} cannot be met after upstream task {subject}",
    ReasonCode.SKIPPED_BY: "skipped by task {subject}",
    ReasonCode.SKIPPED_ITSELF: "it skipped itself: {detail}",
    ReasonCode.NOT_IN_DAG: "the DAG no longer has it",
    ReasonCode.NOT_IN_BACKFILL: "its backfill left it out",
    ReasonCode.BACKFILL_CANCELLED: "its backfill was cancelled",
    ReasonCode.MARKED: "it was marked so by hand",
    ReasonCode.RUN_MARKED: "its run was marked failed before it could start",
    ReasonCode.TASK_FAILED: "task {subject} failed",
    ReasonCode.FAIL_FAST: "task {subject} failed, and the DAG fails fast",
    ReasonCode.RUN_TIMEOUT: "the run passed its dagrun_timeout of {detail}",
    ReasonCode.DEADLOCK: "no task can ever start: {subject} waits for a task that is not in this run",
    ReasonCode.NO_TASKS: "no task will run, since no task's start_date and end_date cover the logical date",
    ReasonCode.BEFORE_START_DATE: "no task will run, since the logical date is before the start_date of {until}",
    ReasonCode.AFTER_END_DATE: "no task will run, since the logical date is after the end_date of {until}",
    ReasonCode.UNREADABLE: "the stored run cannot be read: {detail}",
}


class Reason(Struct, frozen=True, omit_defaults=True):
    code: ReasonCode = field(name="why")
    subject: str = ""
    detail: str = ""
    limit: int | None = None
    until: datetime | None = None
    #: When a sleeping sensor last poked, or when a task was marked.
    since: datetime | None = None
    #: Of a pool that has too little room for the task: its free slots.
    free: int = 0

    @property
    def phrase(self) -> Phrase:
        if self.free:
            return Phrase(
                "needs {wanted} slots, {free} of {limit} are free in pool {subject}",
                wanted=self.detail,
                free=self.free,
                limit=self.limit,
                subject=self.subject,
            )
        return Phrase(
            REASON_TEMPLATES[self.code], subject=self.subject, detail=self.detail, limit=self.limit, until=self.until
        )

    @property
    def needs_attention(self) -> bool:
        """No amount of waiting will end it."""
        return self.code in NEEDS_ATTENTION

    def __str__(self) -> str:
        fix = "; create it with `windward pools set`" if self.code is ReasonCode.POOL_MISSING else ""
        return self.phrase + fix


#: The `pause_reason` of a DAG between an import and the cut-over.
AWAITS_CUT_OVER = "Airflow may be running it. It waits for `windward import-airflow --cut-over`"


#: The kind of failure of a try that was cleared or marked while it ran.
STOPPED = "Stopped"


class StackFrame(Struct, frozen=True):
    path: str
    line: int
    function: str
    source: str


class Failure(Struct, frozen=True, omit_defaults=True):
    """What went wrong in an attempt or an import."""

    #: The exception's class, or a word such as `Killed` where there was none.
    kind: str
    message: str
    #: The user's own frames, innermost first.
    frames: tuple[StackFrame, ...] = ()
    fix: str = ""
    #: The `connection` or the `Variable` that it asked for in vain, and its name.
    missing: tuple[str, str] | None = None

    def __str__(self) -> str:
        text = f"{self.kind}: {self.message}" if self.message else self.kind
        return f"{text.rstrip('.')}. {self.fix}" if self.fix else text

    def masked(self, mask: Callable[[str], str]) -> "Failure":
        frames = tuple(StackFrame(each.path, each.line, each.function, mask(each.source)) for each in self.frames)
        return replace(self, message=mask(self.message), frames=frames, fix=mask(self.fix))

    @property
    def signature(self) -> tuple[str, ...]:
        """The same for the same fault. Messages often hold the run's date, so it goes by the line instead."""
        return self.kind, *(frame.source for frame in self.frames[:1])

    @property
    def with_location(self) -> str:
        """The failure as text, after its file and line if it has them."""
        return f"{self.location}: {self}" if self.frames else str(self)

    @property
    def location(self) -> str:
        return f"{self.frames[0].path}, line {self.frames[0].line}" if self.frames else ""
