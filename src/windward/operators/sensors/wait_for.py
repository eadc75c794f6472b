"""Waiting for another DAG, whatever the two schedules."""

from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import Any

from windward.model.states import RunState, TaskState
from windward.model.waits import Covering
from windward.protocol.requests import CountCovering
from windward.sdk import dates, runtime
from windward.sdk.arguments import listed
from windward.sdk.context import Context
from windward.sdk.exceptions import AirflowException, AirflowSkipException, InvalidArgumentError
from windward.sdk.sensors import BaseSensorOperator
from windward.timetables.periods import period_of


class UpstreamError(AirflowException):
    """A run that is needed has failed, or will never exist."""


class WaitFor(BaseSensorOperator):
    """Waits, with no process, for the runs of another DAG that cover this run's interval."""

    template_fields: Collection[str] = (
        "external_dag_id",
        "external_task_id",
        "external_task_ids",
        "external_task_group_id",
    )
    ui_color = "#4db7db"
    deferrable = True

    def __init__(
        self,
        *,
        external_dag_id: str,
        external_task_id: str | None = None,
        external_task_ids: Collection[str] | None = None,
        external_task_group_id: str | None = None,
        allowed_states: Iterable[str] = ("success",),
        missing_ok: bool = False,
        execution_delta: timedelta = timedelta(0),
        **kwargs: Any,
    ) -> None:
        """With no task or group it waits for whole runs. `missing_ok` goes on without those that will never exist.

        `execution_delta` moves the time to be covered back.
        """
        super().__init__(**kwargs)
        given = sum(map(bool, (external_task_id, external_task_ids, external_task_group_id)))
        if given > 1:
            raise InvalidArgumentError(
                f"WaitFor {self.task_id!r} has more than one of external_task_id, external_task_ids and "
                "external_task_group_id. Keep one."
            )
        self.external_dag_id = external_dag_id
        self.external_task_id = external_task_id
        self.external_task_ids = external_task_ids
        self.external_task_group_id = external_task_group_id
        self.allowed_states = [str.__str__(state) for state in listed(allowed_states)]
        self.missing_ok = missing_ok
        if not isinstance(execution_delta, timedelta):
            raise InvalidArgumentError(
                f"WaitFor {self.task_id!r} has execution_delta={execution_delta!r}. Use a timedelta."
            )
        self.execution_delta = execution_delta
        kind = TaskState if given else RunState
        if not self.allowed_states or set(self.allowed_states).difference(kind):
            raise InvalidArgumentError(
                f"WaitFor {self.task_id!r} has allowed_states={self.allowed_states}. Use some of: {', '.join(kind)}."
            )

    def poke(self, context: Context) -> bool:
        wanted = self.awaited(context)
        coverage = runtime.ask(CountCovering(wanted))
        if coverage.problem:
            raise (AirflowSkipException if self.soft_fail else UpstreamError)(coverage.problem)
        self.log.info("%s of %s are done: %s", coverage.done, coverage.total, wanted)
        return coverage.is_complete

    def awaited(self, context: Context) -> Covering:
        run = context["dag_run"].info
        date = run.logical_date or run.run_after
        start, end = period_of(context["dag"].schedule_data, run.interval_start or date, run.interval_end or date)
        return Covering(
            dag_id=str.__str__(self.external_dag_id),
            start=dates.plain(start - self.execution_delta),
            end=dates.plain(end - self.execution_delta),
            task_ids=tuple(map(str.__str__, listed(self.external_task_id or self.external_task_ids))),
            group=self.external_task_group_id and str.__str__(self.external_task_group_id),
            allowed=tuple(self.allowed_states),
            missing_ok=self.missing_ok,
        )
