"""Wait for another DAG: ExternalTaskSensor, ExternalTaskMarker, WaitFor and their triggers."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from windward.model.errors import suggestion
from windward.model.spec import MARKER_KEY
from windward.model.states import RunState, TaskState
from windward.model.waits import ExternalState, ExternalTaskWait, IntervalWait, WaitCondition
from windward.operators.standard.control_flow import EmptyOperator
from windward.protocol.task_api import GetDagOutline, GetExternalState, GetIntervalProgress
from windward.sdk import dates, parse_context, runtime
from windward.sdk.arguments import is_deferrable, iterable_to_list
from windward.sdk.definitions.operator import BaseOperator, is_overridden
from windward.sdk.definitions.sensors import BaseSensorOperator
from windward.sdk.exceptions import AirflowException, AirflowSkipException, InvalidArgumentError
from windward.sdk.execution.callables import determine_kwargs
from windward.sdk.execution.context import Context
from windward.sdk.execution.history import NO_DETAILS, find_outline, find_runs, find_tasks, runs_query
from windward.sdk.triggers import BaseTrigger, TriggerEvent
from windward.timetables import period_of

_TRIGGER_MODULE = "airflow.providers.standard.triggers.external_task"


class AirflowExternalTaskSensorException(AirflowException):
    """The base of ExternalTaskSensor's errors."""


class DuplicateStateError(AirflowExternalTaskSensorException):
    """A state is in more than one of a sensor's lists of states."""


class ExternalDagNotFoundError(AirflowExternalTaskSensorException):
    """The external DAG does not exist."""


class ExternalTaskNotFoundError(AirflowExternalTaskSensorException):
    """The external task does not exist."""


class ExternalTaskGroupNotFoundError(AirflowExternalTaskSensorException):
    """The external task group does not exist."""


class ExternalDagFailedError(AirflowExternalTaskSensorException):
    """The external run is in one of `failed_states`."""


class ExternalTaskFailedError(AirflowExternalTaskSensorException):
    """An external task is in one of `failed_states`."""


class ExternalTaskGroupFailedError(AirflowExternalTaskSensorException):
    """A task of the external group is in one of `failed_states`."""


class _ExternalSensor(BaseSensorOperator):
    template_fields: Collection[str] = (
        *("external_dag_id", "external_task_id"),
        *("external_task_ids", "external_task_group_id"),
    )
    ui_color = "#4db7db"
    _name_in_errors = "Sensor"

    def __init__(
        self,
        *,
        external_dag_id: str,
        external_task_id: str | None = None,
        external_task_ids: Collection[str] | None = None,
        external_task_group_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        target_count = sum(map(bool, (external_task_id, external_task_ids, external_task_group_id)))
        if target_count > 1:
            raise self._invalid(
                "has more than one of external_task_id, external_task_ids and external_task_group_id. Keep one"
            )
        self.external_dag_id = external_dag_id
        self.external_task_id = external_task_id
        self.external_task_ids = external_task_ids
        self.external_task_group_id = external_task_group_id
        self._state_type = TaskState if target_count else RunState

    def _invalid(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._name_in_errors} {self.task_id!r} {problem}.")


class ExternalTaskSensor(_ExternalSensor):
    """Waits for tasks, a task group or a whole run of another DAG, at this run's logical date or an offset from it.

    The scheduler wakes it as soon as a state changes. A subclass pokes instead, since it may check more.
    """

    def __init__(
        self,
        *,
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
        super().__init__(**kwargs)
        if execution_delta is not None and execution_date_fn is not None:
            raise self._invalid("has both execution_delta and execution_date_fn. Keep one")
        self.external_task_ids = [self.external_task_id] if self.external_task_id else self.external_task_ids or None
        self.allowed_states = self._check_states(allowed_states or ["success"])
        self.skipped_states = self._check_states(skipped_states)
        self.failed_states = self._check_states(failed_states)
        states = [*self.allowed_states, *self.skipped_states, *self.failed_states]
        if len(set(states)) < len(states):
            raise self._invalid("has a state in more than one of allowed_states, skipped_states and failed_states")
        self.execution_delta = execution_delta
        self.execution_date_fn = execution_date_fn
        self.check_existence = check_existence
        self.deferrable = is_deferrable(deferrable)
        self.poll_interval = self.poke_interval if poll_interval is None else poll_interval
        #: The dates of the last poke, as text.
        self.external_dates_filter: str | None = None
        self._has_checked_existence = False
        self._external_wait: ExternalTaskWait | None = None

    def execute(self, context: Context) -> Any:
        if not self.deferrable or not is_overridden(self, "execute_complete"):
            return super().execute(context)
        trigger = WorkflowTrigger(
            external_dag_id=self.external_dag_id,
            logical_dates=self._get_dttm_filter(context),
            external_task_ids=self.external_task_ids,
            external_task_group_id=self.external_task_group_id,
            allowed_states=self.allowed_states,
            failed_states=self.failed_states,
            skipped_states=self.skipped_states,
            poke_interval=self.poll_interval,
            soft_fail=self.soft_fail,
        )
        return self.defer(trigger=trigger, method_name="execute_complete", timeout=self.timeout)

    def execute_complete(self, context: Context, event: Mapping[str, Any] | None = None) -> None:
        """End the task as the event of a WorkflowTrigger says."""
        status = event and event.get("status")
        self._handle_failed_states(status == "failed")
        self._handle_skipped_states(status == "skipped")
        if status != "success":
            message = f"The wait for DAG {self.external_dag_id} ended with the event {event!r}, which is no success."
            raise (AirflowSkipException if self.soft_fail else AirflowException)(message)

    def poke(self, context: Context, session: Any = None) -> bool:
        logical_dates = self._get_dttm_filter(context)
        self.external_dates_filter = self._serialize_dttm_filter(logical_dates)
        if self.check_existence and not self._has_checked_existence:
            self._check_for_existence(session=session)
        if is_overridden(self, "get_count") or is_overridden(self, "get_external_task_group_task_ids"):
            return self._poke_by_count(logical_dates, session)
        return self._poke_af3(context, logical_dates)

    def wait_condition(self, context: Context) -> WaitCondition | None:
        # A function may return other dates at each poke, as one that looks for the latest run does.
        return None if self.execution_date_fn and not self.deferrable else self._external_wait

    # Subclasses override and call the methods from here to `_check_for_existence`, so they have Airflow's names.
    def get_count(self, dttm_filter: Sequence[datetime], session: Any, states: Iterable[str | None]) -> float:
        """Return how many of the runs with these dates are in one of `states`, or have their awaited tasks in one.

        A run in which only some of the tasks are counts as that fraction.
        """
        wanted = _to_strings(list(states))
        if not dttm_filter or not wanted:
            return 0
        if not self.external_task_ids and not self.external_task_group_id:
            return len(find_runs(self.external_dag_id, logical_dates=dttm_filter, states=wanted))
        runs = runs_query(self.external_dag_id, logical_dates=dttm_filter)
        if self.external_task_group_id:
            keys = set(self.get_external_task_group_task_ids(session, dttm_filter))
            found = find_tasks(runs, [task_id for task_id, _ in keys], states=wanted)
            return sum((task.task_id, task.map_index) in keys for _, task in found) / max(len(keys), 1)
        # A mapped task counts as one task, however many instances it has.
        task_ids, matches = set(iterable_to_list(self.external_task_ids)), defaultdict(list)
        for run, task in find_tasks(runs, task_ids):
            matches[run.run_id, task.task_id].append(task.state in wanted)
        return sum(sum(flags) / len(flags) for flags in matches.values()) / len(task_ids)

    def get_external_task_group_task_ids(self, session: Any, dttm_filter: Sequence[datetime]) -> list[tuple[str, int]]:
        """Return the task id and the map index of each instance that the awaited group has in those runs."""
        runs = runs_query(self.external_dag_id, logical_dates=dttm_filter)
        found = find_tasks(runs, group_id=self.external_task_group_id)
        return list(dict.fromkeys((task.task_id, task.map_index) for _, task in found))

    def _get_dttm_filter(self, context: Context) -> list[datetime]:
        """Return the logical dates to wait for."""
        if self.execution_date_fn:
            return iterable_to_list(self._handle_execution_date_fn(context=context))
        date = self._get_logical_date(context)
        return [date - self.execution_delta if self.execution_delta else date]

    def _get_logical_date(self, context: Context) -> datetime:
        date: datetime = context.get("logical_date") or context.get("execution_date") or context["dag_run"].run_after
        return date

    def _handle_execution_date_fn(self, context: Context) -> Any:
        date, function = self._get_logical_date(context), self.execution_date_fn
        assert function
        first = next(iter(inspect.signature(function).parameters), None)
        available = {key: context[key] for key in context.keys() - {"execution_date", "logical_date", first}}
        return function(date, **determine_kwargs(function, [date], {"context": context, **available}))

    @staticmethod
    def _serialize_dttm_filter(dttm_filter: Sequence[datetime]) -> str:
        return ",".join(dates.to_stdlib_utc(date).isoformat() for date in dttm_filter)

    def _poke_af3(self, context: Context, dttm_filter: Sequence[datetime]) -> bool:
        """Ask the server once whether the wait is over."""
        self._external_wait = wait = self._build_wait(dttm_filter)
        group = self.external_task_group_id
        if group and (not wait or _is_hidden(self, wait.dag_id)):
            self.log.info("Waiting for DAG %s to have group %s in allowed_states", self.external_dag_id, group)
        else:
            self.log.info("Waiting for %s", wait)
        state = wait and runtime.ask(GetExternalState(wait))
        if self.failed_states:
            self._handle_failed_states(int(state is ExternalState.FAILED))
        if self.skipped_states:
            self._handle_skipped_states(int(state is ExternalState.SKIPPED))
        return state is ExternalState.ALLOWED

    def _handle_failed_states(self, count_failed: float) -> None:
        if count_failed > 0:
            message = f"In DAG {self.external_dag_id}, {self._awaited} is in one of failed_states."
            raise (AirflowSkipException if self.soft_fail else self._failure_class())(message)

    def _handle_skipped_states(self, count_skipped: float) -> None:
        if count_skipped > 0:
            raise AirflowSkipException(f"In DAG {self.external_dag_id}, {self._awaited} is in one of skipped_states.")

    def _check_for_existence(self, session: Any = None) -> None:
        dag_id, group = self.external_dag_id, self.external_task_group_id
        outline = find_outline(dag_id, self.dag_id)
        if not outline:
            raise ExternalDagNotFoundError(f"There is no DAG {dag_id!r}. `windward dags list` shows them all.")
        if missing := sorted(set(iterable_to_list(self.external_task_ids)).difference(outline.task_ids)):
            fix = "" if outline.hidden else suggestion(missing[0], outline.task_ids)
            raise ExternalTaskNotFoundError(f"DAG {dag_id!r} has no task {missing[0]!r}. {fix}")
        if group and group not in outline.groups:
            fix = "" if outline.hidden else suggestion(group, outline.groups)
            raise ExternalTaskGroupNotFoundError(f"DAG {dag_id!r} has no task group {group!r}. {fix}")
        self._has_checked_existence = True

    def _poke_by_count(self, logical_dates: Sequence[datetime], session: Any) -> bool:
        """Decide from `get_count`, for a subclass that counts in its own way."""
        self.log.info("Waiting for %s of DAG %s (%s)", self._awaited, self.external_dag_id, self.external_dates_filter)
        if self.failed_states:
            self._handle_failed_states(self.get_count(logical_dates, session, self.failed_states))
        if self.skipped_states:
            self._handle_skipped_states(self.get_count(logical_dates, session, self.skipped_states))
        return self.get_count(logical_dates, session, self.allowed_states) == len(logical_dates)

    @property
    def _awaited(self) -> str:
        return self.external_task_group_id or ", ".join(self.external_task_ids or ()) or "the run"

    def _build_wait(self, logical_dates: Sequence[datetime]) -> ExternalTaskWait | None:
        """Return what the server should check, or None while the awaited group is unknown."""
        task_ids = iterable_to_list(self.external_task_ids)
        if group := self.external_task_group_id:
            outline = find_outline(self.external_dag_id, self.dag_id)
            if not outline or not (task_ids := outline.groups.get(group, [])):
                return None
        # `str.__str__` gives a plain string, also for a member of a string enum.
        return ExternalTaskWait(
            dag_id=str.__str__(self.external_dag_id),
            logical_dates=tuple(map(dates.to_stdlib_utc, logical_dates)),
            task_ids=tuple(map(str.__str__, task_ids)),
            allowed=tuple(_to_strings(self.allowed_states)),
            failed=tuple(_to_strings(self.failed_states)),
            skipped=tuple(_to_strings(self.skipped_states)),
        )

    def _failure_class(self) -> type[AirflowException]:
        if parse_context.dialect().rules.legacy_context:
            return AirflowException
        if self.external_task_group_id:
            return ExternalTaskGroupFailedError
        return ExternalTaskFailedError if self.external_task_ids else ExternalDagFailedError

    def _check_states(self, given: Iterable[str | None] | None) -> list[str]:
        kind, states = self._state_type, _to_strings(given)
        if unknown := set(states).difference(kind):
            raise self._invalid(f"waits for the state {min(unknown)!r}, which is not one of: {', '.join(kind)}")
        return states


class ExternalTaskMarker(EmptyOperator):
    """Declares that a task of another DAG depends on this one, so that clearing downstream clears that too."""

    template_fields: Collection[str] = ("external_dag_id", "external_task_id", "logical_date")
    ui_color = "#4db7db"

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
        self.external_marker = str(external_dag_id), str(external_task_id)

    @property
    def is_noop(self) -> bool:
        return False

    def execute(self, context: Context) -> None:
        """Push the rendered target as an XCom, which a later clear follows."""
        date = self.logical_date and dates.to_stdlib_utc(self.logical_date).isoformat()
        context["ti"].xcom_push(MARKER_KEY, [self.external_dag_id, self.external_task_id, date])


class UpstreamError(AirflowException):
    """A run that `WaitFor` needs has failed, or will never exist."""


class WaitFor(_ExternalSensor):
    """Waits, without a process, for the runs of another DAG that cover this run's data interval.

    With no task or group, it waits for whole runs. `missing_ok` ignores runs that will never exist.
    `execution_delta` moves the interval back in time.
    """

    deferrable = True
    _name_in_errors = "WaitFor"

    def __init__(
        self,
        *,
        allowed_states: Iterable[str] = ("success",),
        missing_ok: bool = False,
        execution_delta: timedelta = timedelta(0),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.allowed_states = [str.__str__(state) for state in iterable_to_list(allowed_states)]
        self.missing_ok = missing_ok
        if not isinstance(execution_delta, timedelta):
            raise self._invalid(f"has execution_delta={execution_delta!r}. Use a timedelta")
        self.execution_delta = execution_delta
        kind = self._state_type
        if not self.allowed_states or set(self.allowed_states).difference(kind):
            raise self._invalid(f"has allowed_states={self.allowed_states}. Use some of: {', '.join(kind)}")

    def poke(self, context: Context) -> bool:
        wait = self.wait_condition(context)
        progress, is_hidden = runtime.ask(GetIntervalProgress(wait)), _is_hidden(self, wait.dag_id)
        if progress.problem:
            problem = f"The wait for {wait} cannot succeed. {NO_DETAILS}" if is_hidden else progress.problem
            raise (AirflowSkipException if self.soft_fail else UpstreamError)(problem)
        if is_hidden:
            self.log.info("Waiting for %s", wait)
        else:
            self.log.info("%s of %s are done: %s", progress.done, progress.total, wait)
        return progress.is_complete

    def wait_condition(self, context: Context) -> IntervalWait:
        run = context["dag_run"].info
        date = run.logical_date or run.run_after
        start, end = period_of(context["dag"].schedule_data, run.interval_start or date, run.interval_end or date)
        return IntervalWait(
            dag_id=str.__str__(self.external_dag_id),
            start=dates.to_stdlib_utc(start - self.execution_delta),
            end=dates.to_stdlib_utc(end - self.execution_delta),
            task_ids=tuple(map(str.__str__, iterable_to_list(self.external_task_id or self.external_task_ids))),
            group=self.external_task_group_id and str.__str__(self.external_task_group_id),
            allowed=tuple(self.allowed_states),
            missing_ok=self.missing_ok,
        )


class WorkflowTrigger(BaseTrigger):
    """Waits for tasks of another DAG, and fires with a `status` of success, failed or skipped.

    It is for users' own operators, which must act on the status and on `soft_fail`.
    """

    def __init__(
        self,
        external_dag_id: str,
        run_ids: Collection[Any] | None = None,
        execution_dates: Collection[datetime] | None = None,
        logical_dates: Collection[datetime] | None = None,
        external_task_ids: Collection[str] | None = None,
        external_task_group_id: str | None = None,
        failed_states: Iterable[str] | None = None,
        skipped_states: Iterable[str] | None = None,
        allowed_states: Iterable[str] | None = None,
        poke_interval: float = 2.0,
        soft_fail: bool = False,
    ) -> None:
        self.external_dag_id = external_dag_id
        self.run_ids, self.logical_dates = _run_ids_or_dates(self, run_ids, logical_dates or execution_dates)
        self.execution_dates = self.logical_dates
        self.external_task_ids = _to_strings(external_task_ids)
        self.external_task_group_id = external_task_group_id
        self.failed_states, self.skipped_states = _to_strings(failed_states), _to_strings(skipped_states)
        self.allowed_states = _to_strings(allowed_states or ["success"])
        self.poke_interval, self.soft_fail = poke_interval, soft_fail

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = (
            *("external_dag_id", "external_task_ids", "external_task_group_id", "run_ids", "logical_dates"),
            *("allowed_states", "failed_states", "skipped_states", "poke_interval", "soft_fail"),
        )
        return f"{_TRIGGER_MODULE}.WorkflowTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not (state := self._external_state()):
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent({"status": "success" if state is ExternalState.ALLOWED else state.value})

    def _external_state(self) -> ExternalState | None:
        dag_id, task_ids = str.__str__(self.external_dag_id), self.external_task_ids
        if group := self.external_task_group_id:
            outline = runtime.ask(GetDagOutline(dag_id))
            task_ids = outline.groups.get(group, []) if outline else []
            if not task_ids:
                return None
        wait = ExternalTaskWait(
            dag_id=dag_id,
            run_ids=tuple(self.run_ids or ()),
            logical_dates=tuple(map(dates.to_stdlib_utc, self.logical_dates or ())),
            task_ids=tuple(task_ids),
            allowed=tuple(self.allowed_states),
            failed=tuple(self.failed_states),
            skipped=tuple(self.skipped_states),
        )
        return runtime.ask(GetExternalState(wait))


class DagStateTrigger(BaseTrigger):
    """Fires once all the given runs of a DAG are in one of `states`."""

    def __init__(
        self,
        dag_id: str,
        states: Iterable[str],
        run_ids: Collection[Any] | None = None,
        execution_dates: Collection[datetime] | None = None,
        poll_interval: float = 5.0,
    ) -> None:
        self.dag_id, self.states, self.poll_interval = dag_id, _to_strings(states), poll_interval
        self.run_ids, self.execution_dates = _run_ids_or_dates(self, run_ids, execution_dates)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ["dag_id", "run_ids", "execution_dates", "states", "poll_interval"]
        if not self.run_ids:
            names.remove("run_ids")
        return f"{_TRIGGER_MODULE}.DagStateTrigger", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        wanted = len({*(self.run_ids or self.execution_dates or ())})
        while len(found := find_runs(self.dag_id, self.run_ids, self.execution_dates, self.states)) < wanted:
            await asyncio.sleep(self.poll_interval)
        classpath, arguments = self.serialize()
        if self.run_ids:  # Only Airflow 3 accepts run ids, and its event also has each run's state.
            yield TriggerEvent([classpath, arguments | {run.run_id: run.state.value for run in found}])
        else:
            yield TriggerEvent((classpath, arguments))


def _is_hidden(task: BaseOperator, dag_id: str) -> bool:
    """Return whether a DAG is hidden from some of the users who may read a task's log."""
    outline = find_outline(dag_id, task.dag_id)
    return bool(outline and outline.hidden)


def _to_strings(given: Any) -> list[str]:
    return [str.__str__(item or "none") for item in iterable_to_list(given)]


def _run_ids_or_dates(
    trigger: BaseTrigger, run_ids: Any, logical_dates: Any
) -> tuple[list[str] | None, list[datetime] | None]:
    """Return a trigger's run ids or its dates. Airflow 2 takes dates in the position where Airflow 3 takes run ids."""
    given = iterable_to_list(run_ids) or iterable_to_list(logical_dates)
    if not given:
        raise ValueError(f"{type(trigger).__name__} has no run to wait for. Give it run ids or dates.")
    return (None, given) if isinstance(given[0], datetime) else (_to_strings(given), None)
