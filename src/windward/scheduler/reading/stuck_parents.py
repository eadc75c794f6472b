"""Finds, for each waiting task, the parent that leads to a task which will not go on by itself.

The engine records any unfinished parent as a task's reason, and that one may be running while another is stuck.
"""

from collections import defaultdict, deque
from collections.abc import Iterable

from windward.engine.graph import Graph
from windward.model.reasons import Why
from windward.model.records import UNMAPPED, TaskInstance, TaskKey
from windward.model.states import TriggerRule

#: With these, any one parent may be enough, so no single parent holds the task back.
_NEED_ONE_PARENT = (TriggerRule.ONE_SUCCESS, TriggerRule.ONE_FAILED, TriggerRule.ONE_DONE)


def waits_for_upstream(task: TaskInstance) -> bool:
    return task.reason is not None and task.reason.code is Why.UPSTREAM


def find(graph: Graph, instances: Iterable[TaskInstance], stuck: Iterable[TaskInstance]) -> dict[TaskKey, TaskInstance]:
    """Return, for each task that cannot start before one of `stuck`, its parent on the shortest way there."""
    waiting: dict[str, dict[int, TaskInstance]] = defaultdict(dict)
    for task in filter(waits_for_upstream, instances):
        waiting[task.task_id][task.map_index] = task
    parents: dict[TaskKey, TaskInstance] = {}
    pending = deque(stuck)
    while pending:
        parent = pending.popleft()
        for name in graph.children.get(parent.task_id, ()):
            if graph.tasks[name].trigger_rule in _NEED_ONE_PARENT:
                continue
            by_index = parent.map_index != UNMAPPED and graph.in_step(name, parent.task_id)
            for index in (parent.map_index, UNMAPPED) if by_index else list(waiting[name]):
                if child := waiting[name].pop(index, None):
                    parents[child.key] = parent
                    pending.append(child)
    return parents
