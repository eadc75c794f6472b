"""The task context: its names, `get_current_context()`, the `AIRFLOW_CTX_*` variables and the `scratch` folder."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.protocol.task_api import ClaimScratch
from windward.sdk import policies, runtime
from windward.sdk.exceptions import AirflowException

if TYPE_CHECKING:
    from windward.sdk.storage import ObjectStoragePath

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
SCRATCH_KEY = "scratch"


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


def set_current_context(context: Context) -> contextlib.AbstractContextManager[Context]:
    """Make `context` the current one within a `with` block."""
    return runtime.pushed(_current, context)


def context_to_airflow_vars(context: Context, in_env_var_format: bool = False) -> dict[str, str]:
    """Return the variables that tell a command which task started it, as `airflow.ctx.*` or as `AIRFLOW_CTX_*`."""
    ti, run = context.get("task_instance"), context.get("dag_run")
    date = run and run.logical_date and run.logical_date.isoformat()
    email = ti and ti.task.email
    found = {
        **{name.removeprefix("airflow.ctx."): value for name, value in policies.context_variables(context).items()},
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


class Scratch(os.PathLike[str]):
    """A proxy for the folder's `pathlib.Path`, or its `ObjectStoragePath` if `[storage] scratch_path` is a URL."""

    def __init__(self, dag_id: str, run_id: str) -> None:
        self._claim = ClaimScratch(dag_id, run_id)

    @functools.cached_property
    def _folder(self) -> Path | ObjectStoragePath:
        location = runtime.ask(self._claim)
        try:
            folder = _to_path(location)
            if isinstance(folder, Path):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            elif not folder.fs.async_impl:  # Object stores have no folders, and would create a misspelt bucket.
                folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError, ImportError) as error:
            cause = str(error).rstrip(".")
            raise WindwardError(f"The scratch folder cannot be made: {cause}. Check [storage] scratch_path.") from None
        return folder

    def __truediv__(self, name: str | os.PathLike[str]) -> Path | ObjectStoragePath:
        return self._folder / name

    def __getattr__(self, name: str) -> Any:
        # Rendering and pickling probe every value for attributes, which must not make the folder.
        if name.startswith("_") or not (hasattr(Path, name) or hasattr(_object_storage_path(), name)):
            raise AttributeError(f"scratch is a path, and has no attribute {name!r}.")
        return getattr(self._folder, name)

    def __fspath__(self) -> str:
        return str(self._folder)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"<scratch of run {self._claim.run_id}>"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Scratch):
            return self._claim == other._claim
        return isinstance(other, os.PathLike) and self._folder == other

    def __hash__(self) -> int:
        return hash(self._folder)

    def __deepcopy__(self, memo: object) -> Scratch:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._folder.__reduce__()

    def serialize(self) -> str:
        return str(self)

    @staticmethod
    def deserialize(data: str, version: int) -> Path | ObjectStoragePath:
        return _to_path(data)


def _to_path(location: str) -> Path | ObjectStoragePath:
    return _object_storage_path()(location) if "://" in location else Path(location)


def _object_storage_path() -> type[ObjectStoragePath]:
    from windward.sdk.storage import ObjectStoragePath  # Slow to import.

    return ObjectStoragePath
