"""`with setup >> teardown:` puts the tasks that are made inside between the two."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from windward.sdk import authoring
from windward.sdk.exceptions import AirflowException
from windward.sdk.wiring import Wired

if TYPE_CHECKING:
    from windward.sdk.nodes import Node


class Scope:
    def __init__(self, ends: Iterable[Wired]) -> None:
        tasks = [task for end in ends for task in end.roots]
        if not all(task.is_setup or task.is_teardown for task in tasks):
            raise AirflowException(
                "Only a setup or a teardown task can follow `with`. Use as_setup() or as_teardown()."
            )
        near = [*tasks, *(other for task in tasks for other in task.get_direct_relatives(upstream=task.is_teardown))]
        self._setups = [task for task in near if task.is_setup]
        self._teardowns = [task for task in near if task.is_teardown]
        self._work: dict[Node, None] = {}

    def __enter__(self) -> Scope:
        for task in (*self._setups, *self._teardowns) if authoring.open_scopes else ():
            authoring.open_scopes[-1].add_task(task)
        authoring.open_scopes.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        authoring.open_scopes.pop()
        inside = {task.task_id for task in self._work}
        for task in self._work:
            if task.upstream_task_ids.isdisjoint(inside):
                task.set_upstream(self._setups)
            if task.downstream_task_ids.isdisjoint(inside):
                task.set_downstream(self._teardowns)

    def add_task(self, task: Wired) -> None:
        """For a task that was made before the block."""
        self._work.update(dict.fromkeys(task.roots))


class ContextWrapper(list[Any]):
    """A list of setups or teardowns that can follow `with`."""

    def __enter__(self) -> Scope:
        return Scope(self).__enter__()

    def __exit__(self, *_: object) -> None:
        authoring.open_scopes[-1].__exit__()
