"""The states of runs and task instances, and other enumerations whose values match Airflow's."""

from enum import StrEnum


class TaskState(StrEnum):
    """The state of a task instance."""

    NONE = "none"
    SCHEDULED = "scheduled"
    QUEUED = "queued"
    RUNNING = "running"
    RESTARTING = "restarting"
    UP_FOR_RETRY = "up_for_retry"
    UP_FOR_RESCHEDULE = "up_for_reschedule"
    DEFERRED = "deferred"
    AWAITING_INPUT = "awaiting_input"
    SUCCESS = "success"
    FAILED = "failed"
    UPSTREAM_FAILED = "upstream_failed"
    SKIPPED = "skipped"
    REMOVED = "removed"


SUCCESS_STATES = frozenset({TaskState.SUCCESS, TaskState.SKIPPED})
FAILED_STATES = frozenset({TaskState.FAILED, TaskState.UPSTREAM_FAILED})
TERMINAL_STATES = SUCCESS_STATES | FAILED_STATES | {TaskState.REMOVED}
#: The states of an attempt that has started but has no process at the moment.
SUSPENDED_STATES = frozenset({TaskState.UP_FOR_RESCHEDULE, TaskState.DEFERRED, TaskState.AWAITING_INPUT})


class RunState(StrEnum):
    """The state of a DAG run."""

    QUEUED = "queued"
    RUNNING = "running"
    SUCCESS = "success"
    FAILED = "failed"


ACTIVE_RUN_STATES = frozenset({RunState.QUEUED, RunState.RUNNING})


class RunType(StrEnum):
    """What created a DAG run."""

    SCHEDULED = "scheduled"
    MANUAL = "manual"
    BACKFILL = "backfill"
    OPERATOR_TRIGGERED = "operator_triggered"
    ASSET_TRIGGERED = "asset_triggered"


class TriggerRule(StrEnum):
    """The states that a task's upstream tasks must be in for it to run."""

    ALL_SUCCESS = "all_success"
    ALL_FAILED = "all_failed"
    ALL_DONE = "all_done"
    ALL_DONE_MIN_ONE_SUCCESS = "all_done_min_one_success"
    ALL_DONE_SETUP_SUCCESS = "all_done_setup_success"
    ALL_SKIPPED = "all_skipped"
    ONE_SUCCESS = "one_success"
    ONE_FAILED = "one_failed"
    ONE_DONE = "one_done"
    NONE_FAILED = "none_failed"
    NONE_FAILED_MIN_ONE_SUCCESS = "none_failed_min_one_success"
    NONE_SKIPPED = "none_skipped"
    ALWAYS = "always"
    # Airflow 2's older names.
    DUMMY = "always"
    NONE_FAILED_OR_SKIPPED = "none_failed_min_one_success"

    @classmethod
    def _missing_(cls, value: object) -> "TriggerRule | None":
        return cls[value.upper()] if value in ("dummy", "none_failed_or_skipped") and isinstance(value, str) else None


class WeightRule(StrEnum):
    """How a task's effective priority is computed from `priority_weight`."""

    DOWNSTREAM = "downstream"
    UPSTREAM = "upstream"
    ABSOLUTE = "absolute"


class CallbackEvent(StrEnum):
    """What causes a callback. The first four correspond to the `on_<value>_callback` arguments."""

    SUCCESS = "success"
    FAILURE = "failure"
    RETRY = "retry"
    SKIPPED = "skipped"
    SLA_MISS = "sla_miss"
    DEADLINE = "deadline"


CALLBACK_FOR_STATE = {
    TaskState.SUCCESS: CallbackEvent.SUCCESS,
    TaskState.FAILED: CallbackEvent.FAILURE,
    TaskState.UP_FOR_RETRY: CallbackEvent.RETRY,
    TaskState.SKIPPED: CallbackEvent.SKIPPED,
}
