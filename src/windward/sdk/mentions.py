"""What a DAG names outside itself, as far as that shows without running a task."""

import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from windward.model.spec import DEFAULT_POOL, Mention
from windward.sdk import dates, templates
from windward.sdk.assets import AssetAlias
from windward.sdk.mapping import MappedOperator
from windward.sdk.operator import BaseOperator

#: `var.value.get(...)` is left out, since it can have a default.
_IN_A_TEMPLATE = re.compile(r"\{\{-?\s*(var\.value|var\.json|conn)\.(?!get\b)(\w+)")
_OTHER_DAGS: dict[str, Any] = {"external_dag_id": "watches", "trigger_dag_id": "triggers"}
_TARGETS = ("external_task_id", "external_task_ids", "external_task_group_id")


def mentions_in(tasks: list[BaseOperator]) -> tuple[Mention, ...]:
    """Each tie to another DAG, and the first task to name each connection, Variable, pool and alias."""
    found: dict[tuple[str, ...], Mention] = {}
    for task in tasks:
        for each in (each for each in _of(task) if "{{" not in each.name and each.name.isprintable()):
            key = each.kind, each.name, each.task_id * (each.kind in _OTHER_DAGS.values())
            found.setdefault(key, replace(each, path=task.defined_at.path, line=task.defined_at.line))
    return tuple(found.values())


def _of(task: BaseOperator) -> Iterator[Mention]:
    task_id = str(task.task_id)
    if task.pool != DEFAULT_POOL:
        yield Mention("pool", str(task.pool), task_id)
    yield from (Mention("alias", str(each.name), task_id) for each in task.outlets if isinstance(each, AssetAlias))
    for name, value in (task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)).items():
        # Hooks often work without their default connection.
        if name.endswith("conn_id") and isinstance(value, str) and not value.endswith("_default"):
            yield Mention("connection", str(value), task_id)
    yield from _ties(task) if task.task_type != "ExternalTaskMarker" else ()
    for field in templates.field_names(task.template_fields):
        for source, name in (each for text in _texts(getattr(task, field)) for each in _IN_A_TEMPLATE.findall(text)):
            yield Mention("connection" if source == "conn" else "Variable", name, task_id)


def _ties(task: BaseOperator) -> Iterator[Mention]:
    targets: dict[tuple[Any, str], list[str]] = {}
    for given in task.known_arguments() if isinstance(task, MappedOperator) else [_listed(vars(task))]:
        named = [str(each) for name in _TARGETS for value in given.get(name, ()) for each in _texts(value)]
        for name, kind in _OTHER_DAGS.items():
            for dag_id in (each for each in given.get(name, ()) if isinstance(each, str)):
                targets.setdefault((kind, str(dag_id)), []).extend(filter(str.isprintable, named))
    for (kind, dag_id), names in targets.items():
        yield Mention(kind, dag_id, str(task.task_id), tuple(sorted(set(names))), _delta(task))


def _delta(task: BaseOperator) -> timedelta | None:
    """A subclass may work its dates out in some other way."""
    if (
        task.task_type != "ExternalTaskSensor"
        or isinstance(task, MappedOperator)
        or vars(task).get("execution_date_fn")
    ):
        return None
    delta = vars(task).get("execution_delta") or timedelta()
    return dates.duration(delta) if isinstance(delta, timedelta) else None


def _listed(attributes: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: [attributes[name]] for name in (*_OTHER_DAGS, *_TARGETS) if name in attributes}


def _texts(value: Any) -> list[str]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else [value]
    return [each for each in items if isinstance(each, str)]
