"""What a DAG names outside itself, as far as that shows without running a task."""

import re
from collections.abc import Iterator
from typing import Any

from windward.model.spec import DEFAULT_POOL, Mention
from windward.sdk import templates
from windward.sdk.operator import BaseOperator

#: `var.value.get(...)` is left out, since it can have a default.
_IN_A_TEMPLATE = re.compile(r"\{\{-?\s*(var\.value|var\.json|conn)\.(?!get\b)(\w+)")
_OTHER_DAGS: dict[str, Any] = {"external_dag_id": "watches", "trigger_dag_id": "triggers"}


def mentions_in(tasks: list[BaseOperator]) -> tuple[Mention, ...]:
    """Each tie to another DAG, and the first task to name each connection, Variable and pool."""
    found: dict[tuple[str, ...], Mention] = {}
    for each in (each for task in tasks for each in _of(task) if "{{" not in each.name and each.name.isprintable()):
        found.setdefault((each.kind, each.name, each.task_id * (each.kind in _OTHER_DAGS.values())), each)
    return tuple(found.values())


def _of(task: BaseOperator) -> Iterator[Mention]:
    task_id = str(task.task_id)
    if task.pool != DEFAULT_POOL:
        yield Mention("pool", str(task.pool), task_id)
    for name, value in vars(task).items():
        # Hooks often work without their default connection.
        if name.endswith("conn_id") and isinstance(value, str) and not value.endswith("_default"):
            yield Mention("connection", str(value), task_id)
        elif name in _OTHER_DAGS and isinstance(value, str) and task.task_type != "ExternalTaskMarker":
            yield Mention(_OTHER_DAGS[name], str(value), task_id)
    for field in templates.field_names(task.template_fields):
        for source, name in (each for text in _texts(getattr(task, field)) for each in _IN_A_TEMPLATE.findall(text)):
            yield Mention("connection" if source == "conn" else "Variable", name, task_id)


def _texts(value: Any) -> list[str]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return [each for each in items if isinstance(each, str)]
