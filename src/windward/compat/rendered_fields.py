"""`RenderedTaskInstanceFields`, with which an Airflow 2 operator replaces the rendered fields that the web UI shows.

A task can delete and add its own record. It cannot read or change any other record.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from windward.model.errors import WindwardError
from windward.sdk.execution.context import get_current_context
from windward.sdk.execution.task_instance import TaskInstance
from windward.sdk.execution.templates import field_names

_OWN_RECORD_ONLY = (
    "A task can only delete and add its own record of RenderedTaskInstanceFields, selected by dag_id, task_id and "
    "run_id. To prune old records, use `windward db clean`."
)


class _Equals(NamedTuple):
    """The condition that a column has a value."""

    column: str
    value: object


class _Column:
    """A column of the table, which can only be compared for equality."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __eq__(self, value: object) -> _Equals:  # type: ignore[override]
        return _Equals(self._name, value)

    def __getattr__(self, name: str) -> NoReturn:
        _reject_attribute(name)


class _NoOtherColumns(type):
    def __getattr__(cls, name: str) -> NoReturn:
        _reject_attribute(name)


class RenderedTaskInstanceFields(metaclass=_NoOtherColumns):
    """The values of the running task's templated fields, which `write()` or `session.add()` stores."""

    dag_id: Any = _Column()
    task_id: Any = _Column()
    run_id: Any = _Column()
    map_index: Any = _Column()

    def __init__(
        self, ti: TaskInstance, render_templates: bool = True, rendered_fields: Mapping[str, Any] | None = None
    ) -> None:
        if ti.context is None:
            raise WindwardError(_OWN_RECORD_ONLY)
        self.ti, self.task = ti, ti.task
        self.dag_id, self.task_id, self.run_id, self.map_index = ti.dag_id, ti.task_id, ti.run_id, ti.map_index
        if render_templates:
            ti.task.render_template_fields(ti.context)
        current = {name: getattr(ti.task, name, None) for name in field_names(ti.task.template_fields)}
        self.rendered_fields = rendered_fields or current

    def write(self, session: Any = None) -> None:
        self.ti.store_rendered_fields(self.rendered_fields)


class RenderedFieldsQuery:
    """What `session.query(RenderedTaskInstanceFields)` returns."""

    def __init__(self, *conditions: object) -> None:
        self._conditions = conditions

    def filter(self, *conditions: object) -> RenderedFieldsQuery:
        return RenderedFieldsQuery(*self._conditions, *conditions)

    def filter_by(self, **values: object) -> RenderedFieldsQuery:
        return self.filter(*(_Equals(column, value) for column, value in values.items()))

    def delete(self, synchronize_session: Any = None) -> None:
        """Delete the running task's record. Raises if the conditions select anything else."""
        ti = get_current_context()["ti"]
        own = [_Equals(column, getattr(ti, column)) for column in ("dag_id", "task_id", "run_id")]
        given = [condition for condition in self._conditions if condition != _Equals("map_index", ti.map_index)]
        if any(condition not in given for condition in own) or any(condition not in own for condition in given):
            raise WindwardError(_OWN_RECORD_ONLY)
        ti.store_rendered_fields({})

    def __getattr__(self, name: str) -> NoReturn:
        _reject_attribute(name)


def _reject_attribute(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise WindwardError(f"{name} is not supported. {_OWN_RECORD_ONLY}")
