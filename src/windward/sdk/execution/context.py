"""The task context: its names, `get_current_context()`, and the `AIRFLOW_CTX_*` variables."""

import contextlib
from collections.abc import Iterator
from typing import Any

from windward.model.dialects import Dialect
from windward.sdk import extensions
from windward.sdk.exceptions import AirflowException

#: Every name that a context can have. A `@task` function may have such a parameter without being passed a value.
CONTEXT_KEYS = frozenset(
    """
    conf conn dag dag_run data_interval_end data_interval_start ds ds_nodash exception execution_date expanded_ti_count
    inlet_events inlets logical_date macros map_index_template next_ds next_ds_nodash next_execution_date outlet_events
    outlets params partition_date partition_key prev_data_interval_end_success prev_data_interval_start_success prev_ds
    prev_ds_nodash prev_end_date_success prev_execution_date prev_execution_date_success prev_start_date_success reason
    run_id task task_instance task_instance_key_str task_reschedule_count templates_dict test_mode ti tomorrow_ds
    tomorrow_ds_nodash triggering_asset_events triggering_dataset_events try_number ts ts_nodash ts_nodash_with_tz var
    yesterday_ds yesterday_ds_nodash asset_state_store task_state_store
    """.split()  # noqa: SIM905
)

#: The prefixes of the names that only one dialect has.
_DIALECT_KEY_PREFIXES = {
    Dialect.TWO: "conf execution_date expanded_ti_count next_ prev_ds prev_execution test_mode tomorrow_ yesterday_",
    Dialect.THREE: "asset_state_store partition_ task_reschedule_count task_state_store",
}


class Context(dict[str, Any]):
    """The values that a task, its templates and its callbacks can read by name."""


_current: list[Context] = []


def context_keys_for(dialect: Dialect) -> frozenset[str]:
    """Return the names that a context can have in a dialect."""
    other = Dialect.THREE if dialect is Dialect.TWO else Dialect.TWO
    excluded = tuple(_DIALECT_KEY_PREFIXES[other].split())
    return frozenset(key for key in CONTEXT_KEYS if not key.startswith(excluded))


def get_current_context() -> Context:
    """Return the context of the running task."""
    if not _current:
        raise AirflowException("There is no context while no task runs. Call get_current_context() inside a task.")
    return _current[-1]


@contextlib.contextmanager
def set_current_context(context: Context) -> Iterator[Context]:
    """Make `context` the current one within a `with` block."""
    _current.append(context)
    try:
        yield context
    finally:
        _current.pop()


def context_to_airflow_vars(context: Context, in_env_var_format: bool = True) -> dict[str, str]:
    """Return the `AIRFLOW_CTX_*` variables, which tell a command which task started it."""
    ti, run = context.get("task_instance"), context.get("dag_run")
    date = run and run.logical_date and run.logical_date.isoformat()
    email = ti and ti.task.email
    found = {
        **{name.removeprefix("airflow.ctx."): value for name, value in extensions.context_variables(context).items()},
        "dag_email": email if isinstance(email, str) else ",".join(email or ()),
        "dag_owner": ti and ti.task.owner,
        "dag_id": ti and ti.dag_id,
        "task_id": ti and ti.task_id,
        "execution_date" if "execution_date" in context else "logical_date": date,
        "try_number": ti and ti.try_number,
        "dag_run_id": run and run.run_id,
    }
    return {
        f"AIRFLOW_CTX_{name.upper()}" if in_env_var_format else f"airflow.ctx.{name}": str(value)
        for name, value in found.items()
        if value
    }
