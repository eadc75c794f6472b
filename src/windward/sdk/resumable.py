"""For operators whose work runs elsewhere, and goes on there when their own process dies."""

import logging
from abc import ABC, abstractmethod
from typing import Any

from windward.sdk.context import Context

log = logging.getLogger("airflow.task")


class ResumableJobMixin(ABC):
    """Put it before the operator among the bases, and return `execute_resumable(context)` from `execute`."""

    #: Where the job's id is kept in the task's state store.
    external_id_key = "remote_job_id"
    durable = True

    def __init__(self, *, durable: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.durable = durable

    def execute_resumable(self, context: Context) -> Any:
        """Take up the job of an earlier attempt, unless there is none or it failed."""
        store = context.get("task_state_store") if self.durable else None
        if store is not None and (earlier := store.get(self.external_id_key)):
            status = self.get_job_status(earlier, context)
            log.info("The job of an earlier attempt, %s, has the status %s", earlier, status)
            if self.is_job_active(status):
                return self.poll_until_complete(earlier, context)  # Not get_job_result, in Airflow either.
            if self.is_job_succeeded(status):
                return self.get_job_result(earlier, context)
        job = self.submit_job(context)
        if store is not None and job is not None:
            store.set(self.external_id_key, job)
        self.poll_until_complete(job, context)
        return self.get_job_result(job, context)

    @abstractmethod
    def submit_job(self, context: Context) -> Any:
        """Returns the job's id, which must be JSON."""

    @abstractmethod
    def get_job_status(self, external_id: Any, context: Context) -> str: ...

    @abstractmethod
    def is_job_active(self, status: str) -> bool: ...

    @abstractmethod
    def is_job_succeeded(self, status: str) -> bool: ...

    @abstractmethod
    def poll_until_complete(self, external_id: Any, context: Context) -> Any:
        """Raises if the job fails."""

    @abstractmethod
    def get_job_result(self, external_id: Any, context: Context) -> Any: ...
