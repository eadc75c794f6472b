"""Stand-ins for `airflow.settings`, `airflow.version`, `State` and the helpers that older DAG files import."""

import os
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar

from windward.model.states import FAILED_STATES, SUCCESS_STATES, TERMINAL_STATES, RunState, TaskState
from windward.model.version import AIRFLOW_VERSION
from windward.sdk import dates, runtime

F = TypeVar("F")

#: The Airflow version that we report. Providers choose their code paths by it.
version = AIRFLOW_VERSION

StateChangeCallback = Callable[[Any], None]

TIMEZONE = dates.default_zone()
AIRFLOW_HOME = os.environ.get("AIRFLOW_HOME") or str(runtime.settings().home)
DAGS_FOLDER = str(runtime.settings().dags_folder)
PLUGINS_FOLDER = str(runtime.settings().plugins_folder)


def days_ago(n: float, hour: int = 0, minute: int = 0, second: int = 0, microsecond: int = 0) -> datetime:
    """Return the given time of day, in UTC, `n` days before today."""
    today = dates.utcnow().replace(hour=hour, minute=minute, second=second, microsecond=microsecond)
    return today - timedelta(days=n)


def apply_defaults(func: F) -> F:
    """Return the function unchanged: every operator's constructor already receives `default_args`."""
    return func


class State:
    """Airflow's `State`: the task states as constants, and sets of task and run states."""

    NONE = None
    SCHEDULED = TaskState.SCHEDULED
    QUEUED = TaskState.QUEUED
    RUNNING = TaskState.RUNNING
    RESTARTING = TaskState.RESTARTING
    UP_FOR_RETRY = TaskState.UP_FOR_RETRY
    UP_FOR_RESCHEDULE = TaskState.UP_FOR_RESCHEDULE
    DEFERRED = TaskState.DEFERRED
    AWAITING_INPUT = TaskState.AWAITING_INPUT
    SUCCESS = TaskState.SUCCESS
    FAILED = TaskState.FAILED
    UPSTREAM_FAILED = TaskState.UPSTREAM_FAILED
    SKIPPED = TaskState.SKIPPED
    REMOVED = TaskState.REMOVED

    task_states = (None, *(state for state in TaskState if state is not TaskState.NONE))
    dag_states = tuple(RunState)
    finished = TERMINAL_STATES
    unfinished = frozenset(task_states) - TERMINAL_STATES
    success_states = SUCCESS_STATES
    failed_states = FAILED_STATES
    finished_dr_states = frozenset({RunState.SUCCESS, RunState.FAILED})
    unfinished_dr_states = frozenset({RunState.QUEUED, RunState.RUNNING})


#: The version of `airflow.sdk` that came with that Airflow version.
SDK_VERSION = "1.3.0"


def get_base_airflow_version_tuple() -> tuple[int, ...]:
    """Return the reported Airflow version as a tuple of integers."""
    return tuple(map(int, version.split(".")))


AIRFLOW_V_3_0_PLUS, AIRFLOW_V_3_1_PLUS, AIRFLOW_V_3_2_PLUS, AIRFLOW_V_3_3_PLUS, AIRFLOW_V_3_4_PLUS = (
    get_base_airflow_version_tuple() >= (3, minor) for minor in range(5)
)
