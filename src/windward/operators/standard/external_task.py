"""Waiting for another DAG."""

import inspect
from collections.abc import Callable, Collection, Iterable
from datetime import datetime, timedelta
from typing import Any

from windward.model.errors import suggestion
from windward.model.states import RunState, TaskState
from windward.model.waits import Awaited, Sighting, Watching
from windward.operators.empty import EmptyOperator
from windward.protocol.requests import GetOutline, Look
from windward.sdk import authoring, dates, runtime
from windward.sdk.arguments import is_deferrable, listed
from windward.sdk.calling import determine_kwargs
from windward.sdk.context import Context
from windward.sdk.exceptions import AirflowException, AirflowSkipException, InvalidArgumentError
from windward.sdk.sensors import BaseSensorOperator


class AirflowExternalTaskSensorException(AirflowException):
    pass


class DuplicateStateError(AirflowExternalTaskSensorException):
    pass


class ExternalDagNotFoundError(AirflowExternalTaskSensorException):
    pass


class ExternalTaskNotFoundError(AirflowExternalTaskSensorException):
    pass


class ExternalTaskGroupNotFoundError(AirflowExternalTaskSensorException):
    pass


class ExternalDagFailedError(AirflowExternalTaskSensorException):
    pass


class ExternalTaskFailedError(AirflowExternalTaskSensorException):
    pass


class ExternalTaskGroupFailedError(AirflowExternalTaskSensorException):
    pass


class ExternalTaskSensor(BaseSensorOperator):
    """Waits for some tasks, a group or a whole run of another DAG, at this run's logical date or one near it."""

    template_fields: Collection[str] = (
        "external_dag_id",
        "external_task_id",
        "external_task_ids",
        "external_task_group_id",
    )
    ui_color = "#4db7db"

    def __init__(
        self,
        *,
        external_dag_id: str,
        external_task_id: str | None = None,
        external_task_ids: Collection[str] | None = None,
        external_task_group_id: str | None = None,
        allowed_states: Iterable[str] | None = None,
        skipped_states: Iterable[str] | None = None,
        failed_states: Iterable[str] | None = None,
        execution_delta: timedelta | None = None,
        execution_date_fn: Callable[..., Any] | None = None,
        check_existence: bool = False,
        poll_interval: float | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """`poll_interval` is not needed: the scheduler wakes it as soon as a state changes."""
        super().__init__(**kwargs)
        if sum(map(bool, (external_task_id, external_task_ids, external_task_group_id))) > 1:
            raise self._bad(
                "has more than one of external_task_id, external_task_ids and external_task_group_id. Keep one"
            )
        if execution_delta is not None and execution_date_fn is not None:
            raise self._bad("has both execution_delta and execution_date_fn. Keep one")
        self.external_dag_id = external_dag_id
        self.external_task_id = external_task_id
        self.external_task_ids = [external_task_id] if external_task_id else external_task_ids or None
        self.external_task_group_id = external_task_group_id
        self.allowed_states = self._states(allowed_states or ["success"])
        self.skipped_states = self._states(skipped_states)
        self.failed_states = self._states(failed_states)
        states = [*self.allowed_states, *self.skipped_states, *self.failed_states]
        if len(set(states)) < len(states):
            raise self._bad("has a state in more than one of allowed_states, skipped_states and failed_states")
        self.execution_delta = execution_delta
        self.execution_date_fn = execution_date_fn
        self.check_existence = check_existence
        self.deferrable = is_deferrable(deferrable)
        self._watching: Watching | None = None

    def poke(self, context: Context) -> bool:
        self._watching = watching = self._to_watch(context)
        self.log.info(
            "Waiting for %s", watching or f"DAG {self.external_dag_id} to have group {self.external_task_group_id}"
        )
        sighting = watching and runtime.ask(Look(watching))
        what = self.external_task_group_id or ", ".join(self.external_task_ids or ()) or "the run"
        if sighting is Sighting.FAILED:
            message = f"In DAG {self.external_dag_id}, {what} is in one of failed_states."
            raise (AirflowSkipException if self.soft_fail else self._failure_kind())(message)
        if sighting is Sighting.SKIPPED:
            raise AirflowSkipException(f"In DAG {self.external_dag_id}, {what} is in one of skipped_states.")
        return sighting is Sighting.ALLOWED

    def awaited(self, context: Context) -> Awaited | None:
        # A function may give other dates at each poke, as one that looks for the latest run does.
        return None if self.execution_date_fn and not self.deferrable else self._watching

    def _to_watch(self, context: Context) -> Watching | None:
        if (task_ids := self._task_ids()) is None:
            return None
        return Watching(
            dag_id=str.__str__(self.external_dag_id),
            logical_dates=tuple(map(dates.plain, self._get_dttm_filter(context))),
            task_ids=tuple(map(str.__str__, task_ids)),
            allowed=tuple(self.allowed_states),
            failed=tuple(self.failed_states),
            skipped=tuple(self.skipped_states),
        )

    def _get_dttm_filter(self, context: Context) -> list[datetime]:
        date = context.get("logical_date") or context["dag_run"].run_after
        if function := self.execution_date_fn:
            first = next(iter(inspect.signature(function).parameters), None)
            offered = {key: context[key] for key in context.keys() - {"execution_date", "logical_date", first}}
            return listed(function(date, **determine_kwargs(function, [date], {"context": context, **offered})))
        return [date - self.execution_delta if self.execution_delta else date]

    def _task_ids(self) -> list[str] | None:
        """None while the group is not known."""
        dag_id, group, wanted = self.external_dag_id, self.external_task_group_id, listed(self.external_task_ids)
        outline = runtime.ask(GetOutline(str.__str__(dag_id))) if group or self.check_existence else None
        if self.check_existence:
            if not outline:
                raise ExternalDagNotFoundError(f"There is no DAG {dag_id!r}. `windward dags list` shows them all.")
            for name in sorted(set(wanted).difference(outline.task_ids)):
                raise ExternalTaskNotFoundError(
                    f"DAG {dag_id!r} has no task {name!r}. {suggestion(name, outline.task_ids)}"
                )
            if group and group not in outline.groups:
                fix = suggestion(group, outline.groups)
                raise ExternalTaskGroupNotFoundError(f"DAG {dag_id!r} has no task group {group!r}. {fix}")
        if not group:
            return wanted
        return (outline.groups.get(group) or None) if outline else None

    def _failure_kind(self) -> type[AirflowException]:
        if authoring.dialect().rules.legacy_context:
            return AirflowException
        if self.external_task_group_id:
            return ExternalTaskGroupFailedError
        return ExternalTaskFailedError if self.external_task_ids else ExternalDagFailedError

    def _states(self, given: Iterable[str | None] | None) -> list[str]:
        kind = TaskState if self.external_task_ids or self.external_task_group_id else RunState
        states = [str.__str__(state or "none") for state in listed(given)]
        for state in set(states).difference(kind):
            raise self._bad(f"waits for the state {state!r}, which is not one of: {', '.join(kind)}")
        return states

    def _bad(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"Sensor {self.task_id!r} {problem}.")


class ExternalTaskMarker(EmptyOperator):
    """Says that a task of another DAG depends on this one, so that clearing downstream clears that too."""

    template_fields: Collection[str] = ("external_dag_id", "external_task_id", "logical_date")

    def __init__(
        self,
        *,
        external_dag_id: str,
        external_task_id: str,
        logical_date: str | datetime | None = None,
        execution_date: str | datetime | None = None,
        recursion_depth: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.external_dag_id = external_dag_id
        self.external_task_id = external_task_id
        self.logical_date = self.execution_date = logical_date or execution_date
        self.recursion_depth = recursion_depth
        self.marks = str(external_dag_id), str(external_task_id)

    @property
    def does_nothing(self) -> bool:
        return False

    def execute(self, context: Context) -> None:
        """Leaves what its templates came to, for a later clear to follow."""
        date = self.logical_date and dates.plain(self.logical_date).isoformat()
        context["ti"].xcom_push("marks", [self.external_dag_id, self.external_task_id, date])
