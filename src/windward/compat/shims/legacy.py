"""Stand-ins for `airflow.settings`, `airflow.version`, `State` and the helpers that older DAG files import."""

import os
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, TypeVar

from windward.model.states import FAILED_STATES, SUCCESS_STATES, TERMINAL_STATES, RunState, TaskState
from windward.model.version import AIRFLOW_VERSION
from windward.sdk import dates, runtime

F = TypeVar("F")

#: Providers choose their code paths by this.
version = AIRFLOW_VERSION

StateChangeCallback = Callable[[Any], None]

TIMEZONE = dates.default_zone()
AIRFLOW_HOME = os.environ.get("AIRFLOW_HOME") or str(runtime.settings().home)
DAGS_FOLDER = str(runtime.settings().dags_folder)
PLUGINS_FOLDER = str(runtime.settings().plugins_folder)


def days_ago(n: float, hour: int = 0, minute: int = 0, second: int = 0, microsecond: int = 0) -> datetime:
    today = dates.utcnow().replace(hour=hour, minute=minute, second=second, microsecond=microsecond)
    return today - timedelta(days=n)


def apply_defaults(func: F) -> F:
    """Every operator's constructor gets `default_args` without it."""
    return func


class State:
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


#: That of the `airflow.sdk` which came with `version`.
SDK_VERSION = "1.3.0"


def get_base_airflow_version_tuple() -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


AIRFLOW_V_3_0_PLUS, AIRFLOW_V_3_1_PLUS, AIRFLOW_V_3_2_PLUS, AIRFLOW_V_3_3_PLUS, AIRFLOW_V_3_4_PLUS = (
    get_base_airflow_version_tuple() >= (3, minor) for minor in range(5)
)
