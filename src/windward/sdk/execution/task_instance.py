"""`TaskInstance`: the `ti` that user code gets."""

from __future__ import annotations

import asyncio
import getpass
import os
import pkgutil
import socket
import uuid
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlencode

from msgspec.structs import replace

from windward.model.loops import Position
from windward.model.plans import Selection
from windward.model.records import UNMAPPED
from windward.model.states import RunState, TaskState
from windward.protocol.commands import ClearTaskInstances, MarkTaskInstances, SetNote
from windward.protocol.jobs import TaskDetails, TaskInfo
from windward.protocol.task_api import FindTasks, GetDagOutline, GetGateHistory
from windward.sdk import dates, runtime
from windward.sdk.execution import history, xcoms
from windward.sdk.execution.base_model import Model
from windward.sdk.execution.context import Context
from windward.sdk.execution.loops import LoopContext, LoopDecision, is_outside_loop_of
from windward.sdk.logs import redact, register_secrets
from windward.sdk.parse_context import NOTSET

if TYPE_CHECKING:
    from windward.sdk.execution.dag_run import DagRun

#: The attributes that a task instance takes from its task.
_TASK_ATTRIBUTES = (
    *("pool", "pool_slots", "queue", "priority_weight", "executor", "executor_config", "task_display_name"),
    *("run_as_user", "custom_operator_name"),
)


class TaskInstanceKey(NamedTuple):
    """The values that identify one attempt of a task instance."""

    dag_id: str
    task_id: str
    run_id: str
    try_number: int = 1
    map_index: int = UNMAPPED


class DagState(NamedTuple):
    """What `ti.get_dag` says about a DAG."""

    dag_id: str
    is_paused: bool


class RuntimeTaskInstance(Model):
    """A task in a run, as user code sees it. Only a listener in the task's process gets this class itself."""

    _dumped_fields = (
        *("id", "task_id", "dag_id", "run_id", "try_number", "map_index", "hostname", "queue", "max_tries"),
        *("start_date", "end_date", "state", "is_mapped", "rendered_map_index"),
    )
    #: Whether `tasks test` runs it.
    test_mode = False
    #: For an attempt that resumes after a deferral: the method that it calls, and its arguments.
    next_method: str | None = None
    next_kwargs: dict[str, Any] | None = None
    #: Airflow's ids for its job, executor, trigger and trace records, which do not exist here. Alerts often print them.
    job_id = external_executor_id = queued_by_job_id = trigger_id = context_carrier = None

    def __init__(self, info: Any = None, dag_run: Any = None, task: Any = None, launch: str = "", **other: Any) -> None:
        if other or not isinstance(info, TaskInfo):
            raise TypeError(
                "A TaskInstance cannot be made by hand. To run a task in a test, use dag.test(), or call its "
                "execute(); to read another task's state, use dag_run.get_task_instance()."
            )
        #: The operator. None for a task of another DAG.
        self.task = task
        self.dag_run: DagRun = dag_run
        self.dag_id = dag_run.dag_id
        self.run_id = dag_run.run_id
        self.task_id = info.task_id
        #: `iteration` is 0 outside a loop. The server knows the instance by `stored_index`, which has both numbers.
        self.iteration, self.map_index = Position.of(info.map_index)
        self.stored_index = info.map_index
        #: Set once the gate of a loop has decided.
        self.loop_decision: LoopDecision | None = None
        self.try_number = info.try_number
        self.max_tries = info.max_tries
        self.state: TaskState | None = None if info.state is TaskState.NONE else info.state
        self.start_date = info.started_at
        self.end_date = info.ended_at
        self.logical_date = dag_run.logical_date
        if dag_run.info.dialect.rules.legacy_context:
            self.execution_date = dates.convert_to_utc(dag_run.logical_date)
        self.context: Context | None = None
        #: The downstream tasks that this one has chosen to skip. They are skipped when its result is stored.
        self.skipped_task_ids: set[str] = set()
        self.rendered_map_index: str | None = None
        self.waiting_since, self.suspensions = info.waiting_since, info.suspensions
        #: Whether this attempt began in an earlier process.
        self.resumed = False
        #: A sensor calls it with its interval before it sleeps, and with None when it is done.
        self.on_sensor_sleep: Callable[[timedelta | None], None] = lambda _: None
        #: Replaces the rendered fields that are stored for the running attempt.
        self.store_rendered_fields: Callable[[Any], None] = lambda _: None
        self.launch = launch
        if info.mutation:
            for name in ("queue", "pool", "pool_slots", "priority_weight", "executor"):
                setattr(self, name, getattr(info.mutation, name))

    def __getattr__(self, name: str) -> Any:
        if name in ("pool", "pool_slots", "queue", "priority_weight", "task_display_name") and not self.task:
            return getattr(self._details, name)
        if name in _TASK_ATTRIBUTES:
            return getattr(self.task, "priority_weight_total" if name == "priority_weight" else name, None)
        raise AttributeError(f"A task instance has no attribute {name!r}.", name=name, obj=self)

    def __repr__(self) -> str:
        index = f" map_index={self.map_index}" if self.map_index != UNMAPPED else ""
        return f"<TaskInstance: {self.dag_id}.{self.task_id} {self.run_id}{index} [{self.state}]>"

    @property
    def key(self) -> TaskInstanceKey:
        return TaskInstanceKey(self.dag_id, self.task_id, self.run_id, self.try_number, self.map_index)

    @property
    def loop(self) -> LoopContext | None:
        """The iteration that the task instance belongs to, or None outside a loop."""
        loop = self.task.enclosing_loop if self.task and self.iteration else None
        if not loop:
            return None
        gate = GetGateHistory(str(self.dag_id), self.run_id, str(loop.gate_task_id))
        return LoopContext(self.iteration, loop.max_iterations, self._loop_result, gate)

    @property
    def expanded_ti_count(self) -> int | None:
        """How many instances the mapped task has, in this iteration of its loop. None if it is not mapped."""
        if self.map_index == UNMAPPED:
            return None
        siblings = self.dag_run._find_instances(task_ids=self.task_id)
        return sum(ti.iteration == self.iteration and ti.state is not TaskState.REMOVED for ti in siblings)

    def update_dagrun_note(self, note: str | None) -> None:
        """Set the note of the run. An empty one removes it, and None leaves it as it is."""
        if note is not None:
            self.dag_run.note = redact(str(note)) or None
            runtime.ask(SetNote(self.dag_id, self.run_id, self.dag_run.note))

    def _loop_result(self, iteration: int) -> Any:
        last = self.task.dag.task_dict[self.task.enclosing_loop.terminal_task_id]
        found = xcoms.XComPull(self.dag_run.info, reader=self, iteration=iteration).all_values(last.task_id)
        return found if last.is_mapped else next(iter(found), None)

    @property
    def operator(self) -> str:
        return str(self.task.task_type) if self.task else self._details.operator

    @property
    def operator_name(self) -> str:
        return str(self.task.operator_name) if self.task else self._details.operator

    @cached_property
    def _details(self) -> TaskDetails:
        """What the server knows beyond a task instance's state. It is fetched on first use."""
        query = FindTasks(history.runs_query(self.dag_id, self.run_id), [self.task_id], with_details=True)
        found = (
            info.details for _, infos in runtime.ask(query) for info in infos if info.map_index == self.stored_index
        )
        details = next(found, None) or TaskDetails()
        register_secrets(details.secrets)
        return details

    @cached_property
    def id(self) -> uuid.UUID:
        """The id of this attempt. A run that is deleted and created again gives other ids."""
        parts = (self.dag_id, self.run_id, self.dag_run.id, self.task_id, self.stored_index, self.try_number)
        return uuid.uuid5(uuid.NAMESPACE_OID, repr(parts))

    @cached_property
    def hostname(self) -> str:
        return socket.gethostname() if self.launch else self._details.hostname

    @cached_property
    def pid(self) -> int | None:
        """The id of the task's process. Only the task itself knows it."""
        return os.getpid() if self.launch else None

    @cached_property
    def unixname(self) -> str:
        return getpass.getuser()

    @cached_property
    def queued_dttm(self) -> datetime | None:
        return self._details.queued_at

    @cached_property
    def note(self) -> str | None:
        return self._details.note

    @property
    def is_mapped(self) -> bool:
        return self.map_index != UNMAPPED

    @property
    def next_try_number(self) -> int:
        return self.try_number + 1

    @property
    def prev_attempted_tries(self) -> int:
        return self.try_number

    @property
    def stats_tags(self) -> dict[str, str]:
        return {"dag_id": self.dag_id, "task_id": self.task_id}

    @property
    def duration(self) -> float | None:
        return (self.end_date - self.start_date).total_seconds() if self.start_date and self.end_date else None

    @property
    def log_url(self) -> str:
        return task_instance_url(self, tab="logs")

    #: The page with the log also has the button to mark the task.
    mark_success_url = log_url

    def get_dagrun(self, session: Any = None) -> DagRun:
        return self.dag_run

    def current_state(self, session: Any = None) -> TaskState | None:
        stored = self.dag_run._find_instances(task_ids=self.task_id, map_index=self.map_index)
        return next((ti.state for ti in stored if ti.iteration == self.iteration), None)

    def refresh_from_db(self, session: Any = None, lock_for_update: bool = False) -> None:
        self.state = self.current_state()
        for name in ("_details", "note", "queued_dttm"):
            vars(self).pop(name, None)

    def error(self, session: Any = None) -> None:
        """Mark the task instance failed."""
        self.set_state(TaskState.FAILED)

    def set_duration(self) -> None:
        """Do nothing, since `duration` is always up to date."""

    def set_state(self, state: str | None, session: Any = None) -> None:
        """Mark the task instance with a state, or clear it if `state` is None."""
        selection = Selection(dag_id=self.dag_id, run_ids=[self.run_id], tasks=[(self.task_id, self.stored_index)])
        selection = replace(selection, exclude_subdags=True, exclude_parentdag=True)
        runtime.ask(MarkTaskInstances(selection, TaskState(state)) if state else ClearTaskInstances(selection))
        self.state = TaskState(state) if state else None

    def get_previous_dagrun(self, state: str | None = None, session: Any = None) -> DagRun | None:
        return self.dag_run.get_previous_dagrun(state)

    def get_previous_ti(
        self,
        state: str | None = None,
        session: Any = None,
        *,
        logical_date: datetime | None = None,
        map_index: int | None = None,
    ) -> TaskInstance | None:
        """Return this task's instance in the previous run, or in the latest earlier run that has `state`."""
        run = self.dag_run._find_previous(logical_date or self.logical_date, states=state)
        index = self.map_index if map_index is None else map_index
        return run.get_task_instance(self.task_id, map_index=index) if run else None

    previous_ti = property(get_previous_ti)

    @property
    def previous_ti_success(self) -> TaskInstance | None:
        return self.get_previous_ti(RunState.SUCCESS)

    @property
    def previous_start_date_success(self) -> datetime | None:
        return self.get_previous_start_date(RunState.SUCCESS)

    def get_previous_start_date(self, state: str | None = None, session: Any = None) -> datetime | None:
        previous = self.get_previous_ti(state)
        return dates.convert_to_utc(previous.start_date) if previous else None

    def get_previous_execution_date(self, state: str | None = None, session: Any = None) -> datetime | None:
        previous = self.get_previous_ti(state)
        return dates.convert_to_utc(previous.logical_date) if previous else None

    def get_template_context(self, session: Any = None, ignore_param_exceptions: bool = True) -> Context:
        if self.context is None:  # It is not the running task. That module imports this one, so it is named here.
            self.context = pkgutil.resolve_name("windward.sdk.execution.context_builder:context_for_reading")(self)
        return self.context

    def render_templates(self, context: Context | None = None, jinja_env: Any = None) -> Any:
        """Render the templated fields of `task`, and return the task as it was before a mapped one was unmapped."""
        context = context or self.get_template_context()
        original = self.task
        if original.expansion:
            unmapped, from_upstream = original.unmap_for(context)
            unmapped.skip_render_ids = from_upstream
            self.task = context["task"] = unmapped
        self.task.render_template_fields(context, jinja_env)
        return original

    def get_rendered_template_fields(self, session: Any = None) -> None:
        """Give `task` its rendered fields. The running task has them already."""
        if self.context is None:
            self.render_templates()

    def get_first_reschedule_date(self, context: Context | None = None) -> datetime | None:
        return self.waiting_since if self.suspensions else None

    def get_relevant_upstream_map_indexes(
        self, upstream: Any, ti_count: int | None = None, session: Any = None
    ) -> int | None:
        """Return the map index of `upstream` that this instance depends on, or None if it depends on all."""
        group = upstream.mapped_group
        return self.map_index if group and group is self.task.mapped_group and self.is_mapped else None

    def are_dependents_done(self, session: Any = None) -> bool:
        """Return whether every task directly downstream has succeeded or been skipped."""
        downstream = self.dag_run._find_instances(task_ids=self.task.downstream_task_ids)
        return all(ti.state in (TaskState.SUCCESS, TaskState.SKIPPED) for ti in downstream)

    def get_num_running_task_instances(self, session: Any = None, same_dagrun: bool = False) -> int:
        runs = history.runs_query(self.dag_id, self.run_id if same_dagrun else None, states=RunState.RUNNING)
        return len(history.find_tasks(runs, self.task_id, states=TaskState.RUNNING))

    def next_retry_datetime(self) -> datetime:
        """Return when the task is retried. Before its failure has been stored, this leaves out any backoff."""
        vars(self).pop("_details", None)
        return self._details.not_before or (self.end_date or dates.utcnow()) + dates.to_timedelta(self.task.retry_delay)

    def ready_for_retry(self) -> bool:
        return self.state is TaskState.UP_FOR_RETRY and self.next_retry_datetime() < dates.utcnow()

    @property
    def is_premature(self) -> bool:
        """Whether it waits for its retry delay."""
        return self.state is TaskState.UP_FOR_RETRY and not self.ready_for_retry()

    @staticmethod
    def get_task_instance(
        dag_id: str, run_id: str, task_id: str, map_index: int, lock_for_update: bool = False, session: Any = None
    ) -> TaskInstance | None:
        from windward.sdk.execution.dag_run import DagRun  # That module imports this one.

        return DagRun.fetch_task_instance(dag_id, run_id, task_id, map_index=map_index)

    @staticmethod
    def get_dag(dag_id: str) -> DagState:
        if outline := runtime.ask(GetDagOutline(dag_id)):
            return DagState(dag_id, outline.paused)
        raise LookupError(f"There is no DAG {dag_id!r}. `windward dags list` shows them all.")

    def is_eligible_to_retry(self) -> bool:
        return self.try_number <= self.max_tries

    @staticmethod
    def get_dr_count(dag_id: str, logical_dates: Any = None, run_ids: Any = None, states: Any = None) -> int:
        return len(history.find_runs(dag_id, run_ids, logical_dates, states))

    @staticmethod
    def get_dagrun_state(dag_id: str, run_id: str) -> str:
        if runs := history.find_runs(dag_id, run_id):
            return runs[0].state.value
        raise LookupError(f"DAG {dag_id!r} has no run {run_id!r}.")

    @staticmethod
    def get_ti_count(
        dag_id: str,
        map_index: int | None = None,
        task_ids: Any = None,
        task_group_id: str | None = None,
        logical_dates: Any = None,
        run_ids: Any = None,
        states: Any = None,
    ) -> int:
        runs = history.runs_query(dag_id, run_ids, logical_dates)
        return len(history.find_tasks(runs, task_ids, task_group_id, map_index, states))

    @staticmethod
    def get_task_states(
        dag_id: str,
        map_index: int | None = None,
        task_ids: Any = None,
        task_group_id: str | None = None,
        logical_dates: Any = None,
        run_ids: Any = None,
    ) -> dict[str, dict[str, str | None]]:
        """Return states by run id and then by task id. The id of a mapped instance ends in `_` and its map index."""
        found: dict[str, dict[str, str | None]] = {}
        runs = history.runs_query(dag_id, run_ids, logical_dates)
        matches = history.find_tasks(runs, task_ids, task_group_id, map_index)
        for run, task in sorted(matches, key=lambda match: Position.of(match[1].map_index).iteration):
            iteration, index = Position.of(task.map_index)
            if iteration > 1 and task.state is TaskState.REMOVED:
                continue  # In a loop, the latest iteration that still counts gives the state.
            name = task.task_id if index == UNMAPPED else f"{task.task_id}_{index}"
            found.setdefault(run.run_id, {})[name] = None if task.state == "none" else task.state.value
        return found

    def xcom_push(self, key: str, value: Any, execution_date: datetime | None = None, session: Any = None) -> None:
        """Store a value as an XCom of this task instance."""
        xcoms.push(self.launch, key, xcoms.encode_xcom(self, key, value))

    def xcom_pull(
        self,
        task_ids: str | Iterable[str] | None = None,
        dag_id: str | None = None,
        key: str | None = xcoms.RETURN_KEY,
        include_prior_dates: bool = False,
        session: Any = None,
        *,
        map_indexes: int | Iterable[int] | None = NOTSET,
        default: Any = None,
        run_id: str | None = None,
    ) -> Any:
        """Return one task's XCom value, or a list of values for several tasks."""
        pull = xcoms.XComPull(self.dag_run.info, dag_id, run_id, key, include_prior_dates, default, reader=self)
        reads_all_of_own_dag = map_indexes is NOTSET and dag_id in (None, self.dag_id)
        if reads_all_of_own_dag and isinstance(task_ids, str) and is_outside_loop_of(self, task_ids):
            return pull.all_values(task_ids)
        if self.dag_run.info.dialect.rules.xcom_pull_searches_run:
            return pull.search(task_ids, None if map_indexes is NOTSET else map_indexes)
        return pull.exact(self.task_id if task_ids is None else task_ids, map_indexes)

    async def axcom_push(self, key: str, value: Any) -> None:
        await asyncio.to_thread(self.xcom_push, key, value)

    async def axcom_pull(self, *args: Any, **kwargs: Any) -> Any:
        return await asyncio.to_thread(self.xcom_pull, *args, **kwargs)

    def resolve_xcom_arg(self, task: Any, key: str) -> Any:
        """Return the value of a task's XComArg, or NOTSET if there is none.

        A mapped task gives a list, except to a task of the same mapped group, which gets the value for its own index.
        A task in a loop gives a list to the tasks outside that loop.
        """
        run = self.dag_run.info
        pull = xcoms.XComPull(run, key=key, default=NOTSET, reader=self)
        if is_outside_loop_of(self, task.task_id):
            return pull.all_values(task.task_id)
        if task.mapped_group and task.mapped_group is self.task.mapped_group:
            return pull.search(task.task_id, self.map_index)
        found = pull.search(task.task_id, None if task.is_mapped else UNMAPPED)
        return [] if found is NOTSET and task.is_mapped and not run.dialect.rules.xcom_pull_searches_run else found


class TaskInstance(RuntimeTaskInstance):
    """The `ti` of the context, or a task instance that has been read from the store."""


def task_instance_url(ti: RuntimeTaskInstance, base_url: str | None = None, **query: Any) -> str:
    """Return the URL of the DAG's grid page, with this task instance selected."""
    where: dict[str, Any] = {"run": ti.run_id, "task": ti.task_id}
    if ti.stored_index != UNMAPPED:
        where["map"] = ti.stored_index
    base = (base_url or runtime.settings().base_url).rstrip("/")
    return f"{base}/dags/{quote(ti.dag_id)}/grid?{urlencode(where | query, doseq=True)}"
