"""The exceptions that tasks raise and catch. Callbacks print their names, so they keep Airflow's."""

from datetime import datetime, timedelta
from typing import Any


class AirflowException(Exception):
    """Fails the attempt, like any other exception."""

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
    status_code = 400


class AirflowNotFoundException(AirflowException):
    status_code = 404


class AirflowConfigException(AirflowException):
    pass


class AirflowRuntimeError(Exception):
    """What Airflow 3 raises for a missing Variable."""


class AirflowOptionalProviderFeatureException(AirflowException):
    pass


class AirflowDagCycleException(AirflowException):
    pass


class AirflowTimetableInvalid(AirflowException):
    pass


class AirflowClusterPolicyViolation(AirflowException):
    pass


class AirflowClusterPolicySkipDag(AirflowException):
    pass


class DuplicateTaskIdFound(AirflowException):
    pass


class TaskAlreadyInTaskGroup(AirflowException):
    pass


class InvalidArgumentError(AirflowException, TypeError):
    """An argument that is unknown, missing or out of range. Airflow 2 raises the first base, and 3 the second."""


class ParamValidationError(AirflowException, ValueError):
    pass


class TaskNotFound(AirflowNotFoundException):
    pass


class DagNotFound(AirflowNotFoundException):
    pass


class DagRunNotFound(AirflowNotFoundException):
    pass


class DagRunAlreadyExists(AirflowBadRequest):
    pass


class XComNotFound(AirflowException):
    pass


class AirflowProviderDeprecationWarning(DeprecationWarning):
    pass


class RemovedInAirflow3Warning(DeprecationWarning):
    pass


class RemovedInAirflow4Warning(DeprecationWarning):
    pass


class AirflowDagDuplicatedIdException(AirflowException):
    pass


class AirflowClusterPolicyError(AirflowException):
    pass


class TaskInstanceNotFound(AirflowNotFoundException):
    pass


class PoolNotFound(AirflowNotFoundException):
    pass


class SerializationError(AirflowException):
    pass


class DeserializingResultError(ValueError):
    pass


class XComForMappingNotPushed(AirflowException, TypeError):
    pass


class UnmappableXComTypePushed(AirflowException, TypeError):
    pass


class UnmappableXComLengthPushed(AirflowException):
    pass


class AirflowRescheduleException(AirflowException):
    """Ends the process, and runs the same attempt again at `reschedule_date`."""

    def __init__(self, reschedule_date: datetime) -> None:
        super().__init__()
        self.reschedule_date = reschedule_date


class TaskDeferred(BaseException):
    """Ends the process, and calls `method_name` in a new one when the trigger has an event."""

    def __init__(
        self,
        *,
        trigger: Any,
        method_name: str,
        kwargs: dict[str, Any] | None = None,
        timeout: timedelta | float | None = None,
    ) -> None:
        super().__init__()
        self.trigger = trigger
        self.method_name = method_name
        self.kwargs = kwargs
        self.timeout = timeout


class TaskDeferralError(AirflowException):
    """A trigger failed, or ended without an event."""


class TaskDeferralTimeout(TaskDeferralError):
    pass
