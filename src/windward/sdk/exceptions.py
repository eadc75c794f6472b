"""The exceptions that tasks raise and catch. Callbacks print their names, so they keep Airflow's."""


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
