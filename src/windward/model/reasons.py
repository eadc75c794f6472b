"""Reasons, failures and lint findings: why something is waiting, why it failed, and what is wrong in a DAG file."""

from collections.abc import Callable
from datetime import datetime
from enum import StrEnum
from typing import Self

from msgspec import Struct, field
from msgspec.structs import replace

from windward.model.i18n import Phrase


class ReasonCode(StrEnum):
    """Why something is waiting or has ended. Each member has a stored value, and a template for its message."""

    template: str

    def __new__(cls, value: str, template: str) -> Self:
        member = str.__new__(cls, value)
        member._value_, member.template = value, template
        return member

    # Why a run or a task instance is waiting.
    RUN_QUEUED = "run_queued", "its run has not started"
    UPSTREAM = "upstream", "waits for upstream task {subject}"
    UPSTREAM_ABSENT = (
        "upstream_absent",
        "upstream task {subject} is not in this run: its start_date or end_date excludes the date",
    )
    PREVIOUS_RUN = "previous_run", "depends_on_past: waits for {detail} to succeed in run {subject}"
    RETRY = "retry", "retries at {until}"
    PREVIOUS_PROCESS_ALIVE = "last_process", "waits for the process of its previous attempt to exit"
    BACKLOG = "backlog", "waits for the scheduler, which is handling a lot of work that fell due at once"
    MUTATION_HOOK = "mutation_hook", "waits for the cluster policy task_instance_mutation_hook"
    STARTING = "starting", "its process is starting"
    OFFERED = "offered", "waits for a free slot on a worker of queue {subject}"
    NO_WORKER = "no_worker", "no worker serves queue {subject}"
    NO_BROKER = "no_broker", "the broker is unreachable: {detail}"
    POD = "pod", "waits for its pod {subject}: {detail}"
    POD_STUCK = "pod_stuck", "its pod {subject} cannot start: {detail}"
    NO_CLUSTER = "no_cluster", "the Kubernetes API cannot be used: {detail}"
    PAUSED = "paused", "the DAG is paused"
    UNFINISHED_IN_AIRFLOW = "in_airflow", "it was unfinished in Airflow at the last import, and waits for the cut-over"
    PARENT_TASK = "parent_task", "waits for task {subject} of DAG {detail} to start it"
    DAG_BROKEN = "no_code", "{detail}"
    STOPPING = "stopping", "the server is stopping or not running"
    BULK_COMMAND = "bulk_command", "waits for a bulk command that is changing the runs of this DAG"
    LOW_DISK = (
        "low_disk",
        "the disk of {subject} has under {limit} MiB free; make room, or lower [storage] min_free_mib",
    )
    PARALLELISM = "parallelism", "all {limit} slots of [core] parallelism are in use"
    POOL_FULL = "pool_full", "pool {subject} is full ({limit:slot})"
    POOL_RESERVED = "pool_reserved", "the free slots of pool {subject} are reserved for a task ahead of this backfill"
    POOL_MISSING = "pool_missing", "pool {subject} does not exist"
    POOL_TOO_SMALL = "pool_too_small", "needs {detail} slots, but pool {subject} has only {limit}"
    MAX_ACTIVE_TASKS = "max_active_tasks", "the DAG is at max_active_tasks={limit}"
    MAX_ACTIVE_TIS_PER_DAG = "max_active_tis_per_dag", "the task is at max_active_tis_per_dag={limit}"
    MAX_ACTIVE_TIS_PER_DAGRUN = "max_active_tis_per_dagrun", "the task is at max_active_tis_per_dagrun={limit}"
    MAX_ACTIVE_RUNS = "max_active_runs", "the DAG is at max_active_runs={limit}"
    BACKFILL_FULL = "backfill_full", "its backfill is at max_active_runs={limit}"
    RUN_TYPE_NOT_ALLOWED = "run_type_not_allowed", "the DAG's allowed_run_types does not include {subject}"
    NOT_DUE = "not_due", "not due until {until}"
    SCHEDULE_ENDED = "schedule_ended", "its schedule has no more runs"
    TIMETABLE = "timetable", "waits for its timetable to compute its data interval"
    PARTITION_DATE = "partition_date", "waits for its timetable to compute its partition date"
    BAD_PARTITION_KEY = "bad_partition_key", "its timetable rejected its partition key ({detail})"
    MAX_SLEEPING_SENSORS = "sleepers", "{limit} sensors are already poking, the limit of [core] max_sleeping_sensors"
    SENSOR_SLEEPING = "asleep", "its condition is not met yet; it pokes every {detail}"
    NEXT_POKE = "next_poke", "its condition is not met yet; it pokes again at {until}"
    UNTIL = "until", "waits until {until}"
    EXTERNAL_TASK = "watching", "waits for {detail}"
    WAIT_FOR = "covering", "{detail} of {limit}, waiting for {subject} of {until}"
    TRIGGER = "trigger", "waits for its trigger, {subject}"
    AWAITING_INPUT = "person", "waits for user input: {detail}"

    # Why it ended as it did.
    TRIGGER_RULE = "trigger_rule", "trigger rule {detail} cannot be met after upstream task {subject}"
    SKIPPED_BY = "skipped_by", "skipped by task {subject}"
    SKIPPED_ITSELF = "skipped_itself", "it skipped itself: {detail}"
    SETUP = "setup", "setup task {subject} did not succeed"
    NO_MAP_INPUT = "no_map_input", "task {subject}, which it is mapped over, returned no value"
    EMPTY_MAP = "empty_map", "it is mapped over an empty input"
    MAP_TOO_LONG = (
        "map_too_long",
        "it would expand to {detail} tasks, and the limit is {limit}; map over batches instead",
    )
    MAP_SHRANK = "map_shrank", "its map input no longer has this index"
    LOOP_CONTINUED = "loop_continued", "it started the next iteration{detail}"
    LOOP_ENDED = "loop_ended", "it ended the loop{detail}"
    ITERATION_REMOVED = (
        "iteration_removed",
        "an earlier iteration was cleared, and the loop has not reached this one again",
    )
    NOT_IN_DAG = "not_in_dag", "the task is no longer in the DAG"
    NOT_IN_BACKFILL = "not_in_backfill", "its backfill did not include it"
    MARKED = "marked", "its state was set manually"
    RUN_MARKED = "run_marked", "its run was marked failed before it could start"
    PARENT_ENDED = "parent_ended", "the run of DAG {detail} ended before its task {subject} started this SubDAG"
    BACKFILL_CANCELLED = "backfill_cancelled", "its backfill was cancelled"
    TASK_FAILED = "task_failed", "task {subject} failed"
    FAIL_FAST = "fail_fast", "task {subject} failed, and the DAG has fail_fast set"
    RUN_TIMEOUT = "run_timeout", "the run exceeded its dagrun_timeout of {detail}"
    DEADLOCK = "deadlock", "no task can ever start: {subject} waits for a task that is not in this run"
    NO_TASKS = "no_tasks", "no task will run, since no task's start_date and end_date cover the logical date"
    BEFORE_START_DATE = (
        "before_start_date",
        "no task will run, since the logical date is before the start_date of {until}",
    )
    AFTER_END_DATE = "after_end_date", "no task will run, since the logical date is after the end_date of {until}"
    BEING_DELETED = "being_deleted", "it is being deleted"
    UNREADABLE = "unreadable", "the stored run cannot be read: {detail}"


#: The reasons that waiting will not resolve: someone has to act.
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

#: The reasons of a task that has no result of its own because its whole run was stopped.
STOPPED_WITH_RUN = (ReasonCode.FAIL_FAST, ReasonCode.RUN_TIMEOUT, ReasonCode.RUN_MARKED)
#: The `pause_reason` of a DAG between an Airflow import and the cut-over.
AWAITS_CUT_OVER = "Airflow may be running it. It waits for `windward import-airflow --cut-over`"
#: The `pause_reason` of a DAG from the start of its deletion to the end.
BEING_DELETED = "it is being deleted"
#: The `Failure.kind` of an attempt that was cleared or marked while it was running.
STOPPED = "Stopped"


class Reason(Struct, frozen=True, omit_defaults=True):
    """A reason code and the values for its message. The scheduler records one whenever it makes a decision."""

    code: ReasonCode = field(name="why")
    subject: str = ""
    detail: str = ""
    limit: int | None = None
    until: datetime | None = None
    #: When a sleeping sensor last poked, or when a task was marked.
    since: datetime | None = None
    #: For a pool that has some free slots but too few for the task, their number.
    free: int = 0

    @property
    def phrase(self) -> Phrase:
        """The reason as a translatable message."""
        if self.free:
            return Phrase(
                "needs {wanted} slots, {free} of {limit} are free in pool {subject}",
                wanted=self.detail,
                free=self.free,
                limit=self.limit,
                subject=self.subject,
            )
        return Phrase(self.code.template, subject=self.subject, detail=self.detail, limit=self.limit, until=self.until)

    @property
    def needs_attention(self) -> bool:
        """Whether someone has to act before the wait can end."""
        return self.code in NEEDS_ATTENTION

    def __str__(self) -> str:
        fix = "; create it with `windward pools set`" if self.code is ReasonCode.POOL_MISSING else ""
        return self.phrase + fix


class StackFrame(Struct, frozen=True):
    """One frame of a traceback, with its line of source code."""

    path: str
    line: int
    function: str
    source: str


class Failure(Struct, frozen=True, omit_defaults=True):
    """The error that ended an attempt or the parsing of a DAG file."""

    #: The exception's class name, or a word such as `Killed` if there was no exception.
    kind: str
    message: str
    #: The frames in the user's own code, innermost first.
    frames: tuple[StackFrame, ...] = ()
    fix: str = ""
    #: If a lookup failed: "connection" or "Variable", and the name that was not found.
    missing: tuple[str, str] | None = None

    def __str__(self) -> str:
        text = f"{self.kind}: {self.message}" if self.message else self.kind
        return f"{text.rstrip('.')}. {self.fix}" if self.fix else text

    def masked(self, mask: Callable[[str], str]) -> "Failure":
        """Return a copy with `mask` applied to all the text that could contain a secret."""
        frames = tuple(replace(frame, source=mask(frame.source)) for frame in self.frames)
        return replace(self, message=mask(self.message), frames=frames, fix=mask(self.fix))

    @property
    def signature(self) -> tuple[str, ...]:
        """A key for grouping similar failures. It uses the source line, since messages often contain the run's date."""
        return self.kind, *(frame.source for frame in self.frames[:1])

    @property
    def with_location(self) -> str:
        """The failure as text, after its file and line if it has them."""
        return f"{self.location}: {self}" if self.frames else str(self)

    @property
    def location(self) -> str:
        """The file and line of the innermost frame, or an empty string if there are no frames."""
        return f"{self.frames[0].path}, line {self.frames[0].line}" if self.frames else ""


class LintRule(StrEnum):
    """The kinds of finding, by the names that `windward check` shows."""

    DOES_NOT_LOAD = "does-not-load"
    MISSING_IMPORT = "missing-import"
    SLOW_IMPORT = "slow-import"
    NEVER_CALLED = "never-called"
    NOT_TEMPLATED = "not-templated"
    BAD_TEMPLATE = "bad-template"
    MOVING_START_DATE = "moving-start-date"
    SKIPPED_JOIN = "skipped-join"
    OUTSIDE_SCOPE = "outside-scope"
    MISSING_POOL = "missing-pool"
    MISSING_CONNECTION = "missing-connection"
    MISSING_VARIABLE = "missing-variable"
    SENSOR_NEVER_MET = "sensor-never-met"
    UNKNOWN_DAG = "unknown-dag"
    NO_PRODUCER = "no-producer"
    UNCLEAR_DIALECT = "unclear-dialect"
    NO_EFFECT = "no-effect"


class Finding(Struct, frozen=True, order=True, rename={"rule": "mistake"}):
    """One problem that a lint rule has found at a line of a file."""

    path: str
    line: int
    rule: LintRule
    #: The cause, and then the fix.
    message: str
    #: True if it fails wherever the file runs. A warning may be intended, or be set up elsewhere.
    is_error: bool = False
