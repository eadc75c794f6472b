"""Why something waits, or ended as it did. The engine records a reason as it decides."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct, field

from windward.model.phrases import Phrase


class Why(StrEnum):
    RUN_QUEUED = "run_queued"
    UPSTREAM = "upstream"
    UPSTREAM_ABSENT = "upstream_absent"
    PREVIOUS_RUN = "previous_run"
    RETRY = "retry"
    LAST_PROCESS = "last_process"
    STARTING = "starting"
    OFFERED = "offered"
    NO_WORKER = "no_worker"
    NO_BROKER = "no_broker"
    POD = "pod"
    POD_STUCK = "pod_stuck"
    NO_CLUSTER = "no_cluster"
    PAUSED = "paused"
    IN_AIRFLOW = "in_airflow"
    NO_CODE = "no_code"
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
    SLEEPERS = "sleepers"
    ASLEEP = "asleep"
    NEXT_POKE = "next_poke"
    UNTIL = "until"
    WATCHING = "watching"
    COVERING = "covering"
    TRIGGER = "trigger"
    PERSON = "person"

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


NEED_A_PERSON = (
    Why.POOL_MISSING,
    Why.POOL_TOO_SMALL,
    Why.NO_CODE,
    Why.PERSON,
    Why.UPSTREAM_ABSENT,
    Why.NO_WORKER,
    Why.NO_BROKER,
    Why.POD_STUCK,
    Why.NO_CLUSTER,
    Why.LOW_DISK,
)

#: The reasons of a task that got no result of its own, because its whole run was stopped.
STOPPED_WITH_RUN = (Why.FAIL_FAST, Why.RUN_TIMEOUT, Why.RUN_MARKED)

SENTENCES = {
    Why.RUN_QUEUED: "its run has not started",
    Why.UPSTREAM: "waits for upstream task {subject}",
    Why.UPSTREAM_ABSENT: "upstream task {subject} is not in this run: its start_date or end_date excludes the date",
    Why.PREVIOUS_RUN: "depends_on_past: waits for {detail} to succeed in run {subject}",
    Why.RETRY: "retries at {until}",
    Why.LAST_PROCESS: "waits for the process of its last attempt to end",
    Why.STARTING: "its process is starting",
    Why.OFFERED: "waits for a worker of queue {subject} to have room",
    Why.NO_WORKER: "no worker serves queue {subject}",
    Why.NO_BROKER: "the broker cannot be reached: {detail}",
    Why.POD: "waits for its pod {subject}: {detail}",
    Why.POD_STUCK: "its pod {subject} cannot start: {detail}",
    Why.NO_CLUSTER: "the Kubernetes API cannot be used: {detail}",
    Why.PAUSED: "the DAG is paused",
    Why.IN_AIRFLOW: "Airflow had not finished it at the last import, and keeps it until the cut-over",
    Why.NO_CODE: "{detail}",
    Why.STOPPING: "the server is not running",
    Why.LOW_DISK: "the disk of {subject} has under {limit} MiB free; make room, or lower [storage] min_free_mib",
    Why.PARALLELISM: "all {limit} slots of [core] parallelism are in use",
    Why.POOL_FULL: "pool {subject} is full ({limit} slots)",
    Why.POOL_RESERVED: "the free slots of pool {subject} are kept for a task that goes before this backfill",
    Why.POOL_MISSING: "pool {subject} does not exist",
    Why.POOL_TOO_SMALL: "needs {detail} slots, but pool {subject} has only {limit}",
    Why.MAX_ACTIVE_TASKS: "the DAG is at max_active_tasks={limit}",
    Why.MAX_ACTIVE_TIS_PER_DAG: "the task is at max_active_tis_per_dag={limit}",
    Why.MAX_ACTIVE_TIS_PER_DAGRUN: "the task is at max_active_tis_per_dagrun={limit}",
    Why.MAX_ACTIVE_RUNS: "the DAG is at max_active_runs={limit}",
    Why.BACKFILL_FULL: "its backfill is at max_active_runs={limit}",
    Why.RUN_TYPE_NOT_ALLOWED: "the DAG's allowed_run_types leave out {subject}",
    Why.NOT_DUE: "not due until {until}",
    Why.TIMETABLE: "its timetable is being asked for its data interval",
    Why.PARTITION_DATE: "its timetable is being asked for the date of its partition",
    Why.BAD_PARTITION_KEY: "its timetable refuses its partition key ({detail})",
    Why.SLEEPERS: "{limit} sensors are poking already, which is [core] max_sleeping_sensors",
    Why.ASLEEP: "its condition is not met yet; it pokes every {detail}",
    Why.NEXT_POKE: "its condition is not met yet; it pokes again at {until}",
    Why.UNTIL: "waits until {until}",
    Why.WATCHING: "waits for {detail}",
    Why.COVERING: "{detail} of {limit}, waiting for {subject} of {until}",
    Why.TRIGGER: "waits for its trigger, {subject}",
    Why.PERSON: "waits for a person to answer: {detail}",
    Why.SETUP: "setup task {subject} did not succeed",
    Why.NO_MAP_INPUT: "task {subject}, which it is mapped over, left no result",
    Why.EMPTY_MAP: "it is mapped over nothing",
    Why.MAP_TOO_LONG: "it would expand to {detail} tasks, and the limit is {limit}; map over batches instead",
    Why.MAP_SHRANK: "what it is mapped over has become shorter",
    Why.TRIGGER_RULE: "trigger rule {detail} cannot be met after upstream task {subject}",
    Why.SKIPPED_BY: "skipped by task {subject}",
    Why.SKIPPED_ITSELF: "it skipped itself: {detail}",
    Why.NOT_IN_DAG: "the DAG no longer has it",
    Why.NOT_IN_BACKFILL: "its backfill left it out",
    Why.BACKFILL_CANCELLED: "its backfill was cancelled",
    Why.MARKED: "it was marked so by hand",
    Why.RUN_MARKED: "its run was marked failed before it could start",
    Why.TASK_FAILED: "task {subject} failed",
    Why.FAIL_FAST: "task {subject} failed, and the DAG fails fast",
    Why.RUN_TIMEOUT: "the run passed its dagrun_timeout of {detail}",
    Why.DEADLOCK: "no task can ever start: {subject} waits for a task that is not in this run",
    Why.NO_TASKS: "no task will run, since no task's start_date and end_date cover the logical date",
    Why.BEFORE_START_DATE: "no task will run, since the logical date is before the start_date of {until}",
    Why.AFTER_END_DATE: "no task will run, since the logical date is after the end_date of {until}",
    Why.UNREADABLE: "the stored run cannot be read: {detail}",
}


class Reason(Struct, frozen=True, omit_defaults=True):
    code: Why = field(name="why")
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
            SENTENCES[self.code], subject=self.subject, detail=self.detail, limit=self.limit, until=self.until
        )

    @property
    def needs_a_person(self) -> bool:
        """No amount of waiting will end it."""
        return self.code in NEED_A_PERSON

    def __str__(self) -> str:
        fix = "; create it with `windward pools set`" if self.code is Why.POOL_MISSING else ""
        return self.phrase + fix


#: The `pause_reason` of a DAG between an import and the cut-over.
AWAITS_CUT_OVER = "Airflow may be running it. It waits for `windward import-airflow --cut-over`"
