"""Airflow's exceptions, which tasks raise and catch. They keep its names, because callbacks print those."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum
from types import SimpleNamespace
from typing import Any


class AirflowException(Exception):
    """The base of Airflow's exceptions. It fails the attempt, like any other exception."""

    status_code = 500


class AirflowSkipException(AirflowException):
    """Ends the task as skipped."""


class AirflowFailException(AirflowException):
    """Fails the task without using its remaining retries."""


class AirflowSensorTimeout(AirflowException):
    """A sensor has waited for its whole `timeout`. It is not retried."""


# These two derive from BaseException, so that a task's own `except Exception` does not swallow them.
class AirflowTaskTimeout(BaseException):
    """Raised inside a task when its `execution_timeout` has passed."""


class AirflowTaskTerminated(BaseException):
    """Raised inside a task when its process is told to stop."""


class AirflowBadRequest(AirflowException):
    """A request was invalid."""

    status_code = 400


class AirflowNotFoundException(AirflowException):
    """A connection, DAG, task or other object does not exist."""

    status_code = 404


class AirflowConfigException(AirflowException):
    """A setting is missing or invalid."""


class ErrorType(Enum):
    """The kinds of `AirflowRuntimeError` in Airflow. Here the others have exceptions of their own."""

    VARIABLE_NOT_FOUND = "VARIABLE_NOT_FOUND"
    CONNECTION_NOT_FOUND = "CONNECTION_NOT_FOUND"
    XCOM_NOT_FOUND = "XCOM_NOT_FOUND"
    ASSET_NOT_FOUND = "ASSET_NOT_FOUND"
    TASK_STORE_NOT_FOUND = "TASK_STORE_NOT_FOUND"
    ASSET_STORE_NOT_FOUND = "ASSET_STORE_NOT_FOUND"
    DAGRUN_ALREADY_EXISTS = "DAGRUN_ALREADY_EXISTS"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    GENERIC_ERROR = "GENERIC_ERROR"
    API_SERVER_ERROR = "API_SERVER_ERROR"


class AirflowRuntimeError(KeyError):
    """A Variable does not exist. It is also a KeyError, which packages that were written for Airflow 2 catch."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.

    #: Callers read the kind as `error.error.error`.
    error = SimpleNamespace(error=ErrorType.VARIABLE_NOT_FOUND)


class AirflowOptionalProviderFeatureException(AirflowException):
    """A feature needs an optional package that is not installed."""


class AirflowDagCycleException(AirflowException):
    """The dependencies of a DAG's tasks form a cycle."""


class AirflowTimetableInvalid(AirflowException):
    """A timetable's arguments are invalid."""


class AirflowClusterPolicyViolation(AirflowException):
    """Raised by a cluster policy to reject a DAG with an import error."""


class AirflowClusterPolicySkipDag(AirflowException):
    """Raised by a cluster policy to leave a DAG out without an error."""


class DuplicateTaskIdFound(AirflowException):
    """Two tasks or groups of a DAG have the same id."""


class TaskAlreadyInTaskGroup(AirflowException):
    """A task was added to a second task group."""


class InvalidArgumentError(AirflowException, TypeError):
    """An argument is unknown, missing or out of range. Airflow 2 raises AirflowException, and 3 TypeError."""


class ParamValidationError(AirflowException, ValueError):
    """A param has no value, or its value does not match its schema."""


class TaskNotFound(AirflowNotFoundException):
    """A DAG has no task with the given id."""


class NodeNotFound(TaskNotFound, KeyError):
    """`dag[...]` or `group[...]` names neither a task nor a task group."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class NotMapped(Exception):
    """A task or group that is not mapped was asked for its number of instances."""


class NotFullyPopulated(RuntimeError):
    """The number of a task's instances depends on a result that does not exist yet."""


class DagNotFound(AirflowNotFoundException):
    """There is no DAG with the given id."""


class DagRunNotFound(AirflowNotFoundException):
    """A DAG has no such run."""


class DagRunAlreadyExists(AirflowBadRequest):
    """A DAG already has a run with that id or logical date."""


class XComNotFound(AirflowException):
    """A task did not push the XCom that another task needs."""


class AirflowProviderDeprecationWarning(DeprecationWarning):
    """A feature of a provider is deprecated."""


class RemovedInAirflow3Warning(DeprecationWarning):
    """A feature does not exist in Airflow 3."""


class RemovedInAirflow4Warning(DeprecationWarning):
    """A feature will not exist in Airflow 4."""


class AirflowDagDuplicatedIdException(AirflowException):
    """Two DAGs have the same id."""


class AirflowClusterPolicyError(AirflowException):
    """A cluster policy failed with an unexpected error."""


class TaskInstanceNotFound(AirflowNotFoundException):
    """A run has no such task instance."""


class PoolNotFound(AirflowNotFoundException):
    """There is no pool with the given name."""


class SerializationError(AirflowException):
    """A value cannot be serialized."""


class DeserializingResultError(ValueError):
    """The result of a function that ran in another interpreter cannot be read."""


class XComForMappingNotPushed(AirflowException, TypeError):
    """A task returned nothing, although another task is mapped over its result."""


class UnmappableXComTypePushed(AirflowException, TypeError):
    """A task returned neither a list nor a dict, although another task is mapped over its result."""


class UnmappableXComLengthPushed(AirflowException):
    """A task returned more items than another task may be mapped over."""


class AirflowRescheduleException(AirflowException):
    """Ends the task's process, and runs the same attempt again at `reschedule_date`."""

    def __init__(self, reschedule_date: datetime) -> None:
        super().__init__()
        self.reschedule_date = reschedule_date


@dataclass(kw_only=True, eq=False, repr=False)
class TaskDeferred(BaseException):
    """Ends the task's process. A new process calls `method_name` when the trigger fires."""

    trigger: Any
    method_name: str
    kwargs: dict[str, Any] | None = None
    timeout: timedelta | float | None = None


class TaskDeferralError(AirflowException):
    """A trigger failed, or ended without an event."""


class TaskDeferralTimeout(TaskDeferralError):
    """A trigger did not fire before the deferral's timeout."""


class DagVersionNotFound(AirflowNotFoundException):
    """A version of a DAG does not exist. Windward never raises it."""


class TaskGroupCycleDeprecationWarning(DeprecationWarning):
    """Task groups depend on each other in a cycle. Windward accepts that without a warning."""
