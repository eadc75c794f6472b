"""Build the context that a task, its templates and its callbacks receive."""

import copy
from datetime import datetime, timedelta
from typing import Any

from windward import timetables
from windward.model.schedules import Custom
from windward.protocol.jobs import RunInfo
from windward.protocol.task_api import TaskScope
from windward.sdk import dates
from windward.sdk.configuration import conf
from windward.sdk.exceptions import AirflowException, AirflowNotFoundException
from windward.sdk.execution import macros
from windward.sdk.execution.asset_events import InletEvents, OutletEvents, TriggeringEvents
from windward.sdk.execution.context import SCRATCH_KEY, Context, Scratch
from windward.sdk.execution.loops import LOOP_KEY
from windward.sdk.execution.state_stores import AssetStateStores, TaskStateStore
from windward.sdk.execution.task_instance import TaskInstance
from windward.sdk.execution.templates import FILTERS
from windward.sdk.execution.variables_and_connections import Connection, Variable
from windward.sdk.logs import register_secrets, sensitive_names
from windward.sdk.parse_context import NOTSET
from windward.secrets.masking import secrets_of_value


def build_context(ti: TaskInstance, previous_success: RunInfo | None, *, test_mode: bool = False) -> Context:
    """Build a task instance's context."""
    task, run = ti.task, ti.dag_run.info
    ti.test_mode = test_mode
    ti.context = context = Context(
        dag=task.dag,
        dag_run=ti.dag_run,
        run_id=run.run_id,
        task=task,
        ti=ti,
        task_instance=ti,
        # Only the run's conf until `validated_params` replaces it, so that callbacks run for invalid params.
        params=ti.dag_run.conf,
        macros=macros,
        var={"value": _Variables(as_json=False), "json": _Variables(as_json=True)},
        conn=_Connections(),
        inlets=task.inlets,
        outlets=task.outlets,
        inlet_events=InletEvents(task.inlets),
        outlet_events=OutletEvents(task.outlets),
        map_index_template=task.map_index_template,
        prev_start_date_success=dates.convert_to_utc(previous_success.started_at) if previous_success else None,
        prev_end_date_success=dates.convert_to_utc(previous_success.ended_at) if previous_success else None,
    )
    context[f"triggering_{run.dialect.rules.asset_term}_events"] = TriggeringEvents(run)
    # Airflow has no `scratch`, so a DAG may have a macro of that name.
    if SCRATCH_KEY not in (task.dag.user_defined_macros or ()):
        context[SCRATCH_KEY] = Scratch(run.dag_id, run.run_id)
    if loop := ti.loop:
        context[LOOP_KEY] = loop
    if run.logical_date:
        context |= _date_values(ti, previous_success)
    if run.dialect.rules.legacy_context:
        context |= _airflow2_date_values(ti, previous_success)
        context |= {"conf": conf, "test_mode": test_mode, "expanded_ti_count": None}
    else:
        context |= {
            "task_reschedule_count": ti.suspensions if getattr(task, "reschedule", False) else 0,
            "partition_key": run.partition_key,
            "partition_date": dates.convert_to_utc(run.partition_date),
            "task_state_store": TaskStateStore(
                ti.launch, TaskScope(run.dag_id, run.run_id, ti.task_id, ti.stored_index)
            ),
        }
        if task.inlets or task.outlets:
            context["asset_state_store"] = AssetStateStores(ti.launch, task.inlets, task.outlets)
    return context


def context_for_reading(ti: TaskInstance) -> Context:
    """Build the context of a task instance that is not running here, on a copy of its task that can be rendered."""
    if ti.task is None:
        raise AirflowException(f"{ti!r} has no task. Get it from the running DAG, with dag_run.get_task_instance().")
    ti.task = ti.task.prepare_for_execution()
    previous = ti.dag_run.get_previous_dagrun("success")
    context = build_context(ti, previous.info if previous else None)
    context["params"] = validated_params(ti)
    return context


def validated_params(ti: TaskInstance) -> dict[str, Any]:
    """Return the DAG's params, overridden by the task's and then by the run's conf. Raises if one is invalid."""
    params = copy.copy(ti.task.params)
    defaults = {name: params.get_param(name).value for name in params}
    register_secrets(secrets_of_value(defaults, more_names=sensitive_names()))
    params.update(ti.dag_run.conf)
    validated: dict[str, Any] = params.validate()
    return validated


def _date_values(ti: TaskInstance, previous: RunInfo | None) -> dict[str, Any]:
    run = ti.dag_run
    stamps = {name: write(run.logical_date) for name, write in FILTERS.items()}
    return stamps | {
        "logical_date": dates.convert_to_utc(run.logical_date),
        "data_interval_start": dates.convert_to_utc(run.data_interval_start),
        "data_interval_end": dates.convert_to_utc(run.data_interval_end),
        "prev_data_interval_start_success": dates.convert_to_utc(previous.interval_start) if previous else None,
        "prev_data_interval_end_success": dates.convert_to_utc(previous.interval_end) if previous else None,
        "task_instance_key_str": f"{ti.dag_id}__{ti.task_id}__{stamps['ds_nodash']}",
    }


def _airflow2_date_values(ti: TaskInstance, previous: RunInfo | None) -> dict[str, Any]:
    run = ti.dag_run.info
    date = run.logical_date or run.run_after
    schedule = ti.task.dag.schedule_data
    # A manual run is outside the schedule, so its next and previous dates are its own date.
    manual = ti.dag_run.external_trigger
    following = run.interval_end if isinstance(schedule, Custom) else timetables.next_logical_date(schedule, date)
    around: dict[str, datetime | None] = {
        "next": date if manual else following,
        "prev": date if manual else timetables.previous_logical_date(schedule, date),
        "yesterday": date - timedelta(days=1),
        "tomorrow": date + timedelta(days=1),
    }
    return {
        "execution_date": dates.convert_to_utc(date),
        "next_execution_date": dates.convert_to_utc(around["next"]),
        "prev_execution_date": dates.convert_to_utc(around["prev"]),
        "prev_execution_date_success": dates.convert_to_utc(previous.logical_date) if previous else None,
        **{f"{word}_{form}": FILTERS[form](moment) for word, moment in around.items() for form in ("ds", "ds_nodash")},
    }


class _Variables:
    """The `var.value` and `var.json` of templates, which read a Variable by attribute."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json

    def __getattr__(self, key: str) -> Any:
        if key.startswith("__"):  # copy and pickle look for these; a template does not.
            raise AttributeError(key)
        return self.get(key)

    def get(self, key: str, default: Any = NOTSET) -> Any:
        return Variable.get(key, default, deserialize_json=self._as_json)


class _Connections:
    """The `conn` of templates, which reads a connection by attribute."""

    def __getattr__(self, conn_id: str) -> Connection:
        if conn_id.startswith("__"):
            raise AttributeError(conn_id)
        return Connection.get(conn_id)

    def get(self, conn_id: str, default_conn: Any = None) -> Any:
        try:
            return Connection.get(conn_id)
        except AirflowNotFoundException:
            return default_conn
