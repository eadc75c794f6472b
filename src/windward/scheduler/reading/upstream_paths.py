"""Finds the upstream tasks that a waiting task cannot start without, and the way to each."""

from collections import defaultdict, deque
from collections.abc import Iterable

from windward.engine.graph import Graph
from windward.model.records import UNMAPPED, TaskInstance, TaskKey
from windward.model.states import FINAL, TaskState, TriggerRule

#: With these, any one parent may be enough, so no single parent holds the task back.
_NEED_ONE_PARENT = (TriggerRule.ONE_SUCCESS, TriggerRule.ONE_FAILED, TriggerRule.ONE_DONE)


class UpstreamPaths:
    def __init__(self, graph: Graph, instances: Iterable[TaskInstance], start: TaskInstance) -> None:
        unfinished: dict[str, dict[int, TaskInstance]] = defaultdict(dict)
        for instance in instances:
            if instance.state not in FINAL and instance.task_id in graph.tasks:
                unfinished[instance.task_id][instance.map_index] = instance
        self._start = start
        #: For each task that is reached, the one after it on the shortest way back to `start`.
        self._child: dict[TaskKey, TaskInstance] = {}
        pending = deque([start])
        while pending:
            task = pending.popleft()
            spec = graph.tasks.get(task.task_id)
            if not spec or task.state is not TaskState.NONE or spec.trigger_rule in _NEED_ONE_PARENT:
                continue
            for name in spec.upstream:
                by_index = task.map_index != UNMAPPED and graph.in_step(task.task_id, name)
                indexes = (task.map_index, UNMAPPED) if by_index else tuple(unfinished[name])
                for index in indexes:
                    if parent := unfinished[name].pop(index, None):
                        self._child[parent.key] = task
                        pending.append(parent)

    def __contains__(self, task: TaskInstance) -> bool:
        return task.key in self._child

    def path_to(self, upstream: TaskInstance) -> list[TaskInstance]:
        """Return the tasks from the waiting one to `upstream`, both included."""
        path = [upstream]
        while path[-1].key != self._start.key:
            path.append(self._child[path[-1].key])
        return path[::-1]
