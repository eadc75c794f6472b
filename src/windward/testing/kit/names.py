"""How a test names a task: `load`, `load[2]` for one instance of a mapped task, and `other_dag:load`."""

import re
from collections.abc import Collection
from typing import NamedTuple

from windward.model.errors import NotFoundError, suggestion

_NAME = re.compile(r"(?:([^:]*):)?(.*?)(?:\[(\d+)\])?", re.DOTALL)


class Name(NamedTuple):
    dag_id: str
    task_id: str
    #: None stands for all its instances.
    map_index: int | None


def parse(text: str, dag_id: str) -> Name:
    if not isinstance(text, str) or not (found := _NAME.fullmatch(text)):
        raise TypeError(f"A task is named by text, such as 'load' or 'load[2]', not by {text!r}.")
    return Name(found[1] or dag_id, found[2], int(found[3]) if found[3] else None)


def check(name: Name, task_ids: Collection[str]) -> None:
    if name.task_id not in task_ids:
        meant = next((each for each in task_ids if each.endswith(f".{name.task_id}")), name.task_id)
        some = ", ".join(list(task_ids)[:10]) + " and others" * (len(task_ids) > 10)
        fix = suggestion(meant, task_ids, f"It has: {some or 'none'}.")
        raise NotFoundError(f"DAG {name.dag_id!r} has no task {name.task_id!r}. {fix}")
