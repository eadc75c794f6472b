"""A DAG's task graph, with the indexes that scheduling needs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from windward.model.records import UNMAPPED
from windward.model.spec import GraphSpec, GroupSpec, MapLength, evaluate_length, length_sources
from windward.model.states import WeightRule

#: `[core] max_map_length` limits each input list, as in Airflow. This limits their product.
MAX_INSTANCES = 100_000


class Graph:
    """A `GraphSpec`, indexed by task id. Its tasks are in topological order."""

    def __init__(self, spec: GraphSpec) -> None:
        self.spec = spec
        self.tasks = {task.task_id: task for task in spec.tasks}
        self.groups = {group.group_id: group for group in spec.groups}
        self.position = {task_id: index for index, task_id in enumerate(self.tasks)}
        self.parents = {task.task_id: task.upstream for task in spec.tasks}
        self.children: dict[str, list[str]] = {task_id: [] for task_id in self.tasks}
        #: The map length of each task that is mapped, or is in a mapped group.
        self.lengths: dict[str, MapLength] = {}
        self._mapped_group: dict[str, str] = {}
        #: For each task in a loop, the id of that loop's gate.
        self.gates: dict[str, str] = {}
        #: The tasks of each loop, by the id of its gate.
        self.loops: dict[str, list[str]] = {}
        for task in spec.tasks:
            for parent in task.upstream:
                self.children[parent].append(task.task_id)
            if task.map_length is not None:
                self.lengths[task.task_id] = task.map_length
            for group in self.groups_of(task.task_id):
                if group.map_length is not None:
                    self.lengths[task.task_id] = group.map_length
                    self._mapped_group[task.task_id] = group.group_id
                if group.loop:
                    self.gates[task.task_id] = group.loop.gate
                    self.loops.setdefault(group.loop.gate, []).append(task.task_id)

    def groups_of(self, task_id: str) -> list[GroupSpec]:
        """Return the task groups that contain a task, innermost first."""
        groups, group_id = [], self.tasks[task_id].group
        while group_id:
            groups.append(self.groups[group_id])
            group_id = groups[-1].parent
        return groups

    def tasks_in(self, group_id: str) -> list[str]:
        """Return the ids of the tasks in a group, and in the groups inside it."""
        return [task_id for task_id in self.tasks if any(g.group_id == group_id for g in self.groups_of(task_id))]

    def same_mapped_group(self, one: str, other: str) -> bool:
        """Return whether two tasks are in one mapped group, where each map index depends only on the same index."""
        return one in self._mapped_group and self._mapped_group[one] == self._mapped_group.get(other)

    def loop_of(self, task_id: str) -> GroupSpec | None:
        """Return the loop that a task is in, if any."""
        return next(group for group in self.groups_of(task_id) if group.loop) if task_id in self.gates else None

    def same_loop(self, one: str, other: str) -> bool:
        """Return whether two tasks are in one loop, where each iteration depends only on the same iteration."""
        return one in self.gates and self.gates[one] == self.gates.get(other)

    def initial_map_indexes(self, task_id: str) -> Sequence[int]:
        """Return the map indexes that a task starts with. One that is mapped over literal values is expanded."""
        length = self.lengths.get(task_id)
        if length is None or any(length_sources(length)):
            return [UNMAPPED]
        count = evaluate_length(length, {})
        return range(count) if 0 < count <= MAX_INSTANCES else [UNMAPPED]

    def keeps_instances(self, former: "Graph", task_id: str) -> bool:
        """Return whether a task keeps its instances when its run moves from `former` to this graph.

        It does not if it has become mapped or unmapped, or if the tasks of its loop have changed.
        """
        if (task_id in self.lengths) != (task_id in former.lengths):
            return False
        return self._loop_layouts.get(task_id) == former._loop_layouts.get(task_id)

    @cached_property
    def _loop_layouts(self) -> dict[str, dict[str, bool]]:
        """For each task in a loop, whether each task of that loop is mapped."""
        layouts = {gate: {name: name in self.lengths for name in names} for gate, names in self.loops.items()}
        return {task_id: layouts[gate] for task_id, gate in self.gates.items()}

    def downstream_of(self, task_ids: Iterable[str]) -> set[str]:
        """Return all tasks downstream of these, direct or not."""
        return reachable(task_ids, self.children)

    def upstream_of(self, task_ids: Iterable[str]) -> set[str]:
        """Return all tasks upstream of these, direct or not."""
        return reachable(task_ids, self.parents)

    def unchosen_children(self, branch: str, chosen: Collection[object]) -> set[str]:
        """Return the direct downstream tasks that a branch skips. A task below a chosen one is not skipped."""
        known = [task_id for task_id in chosen if isinstance(task_id, str) and task_id in self.tasks]
        return set(self.children.get(branch, ())).difference(known, self.downstream_of(known))

    @cached_property
    def mapped_group_parents(self) -> dict[str, list[str]]:
        """For each task in a mapped group, its direct upstream tasks in that group."""
        return {
            task_id: [parent for parent in self.parents[task_id] if self.same_mapped_group(task_id, parent)]
            for task_id in self._mapped_group
        }

    @cached_property
    def setups(self) -> dict[str, list[str]]:
        """For each teardown, its direct upstream setups. For each other task, the indirect setups that it needs."""
        setups = defaultdict(list)
        for setup in self.spec.tasks:
            if not setup.is_setup:
                continue
            children = self.children[setup.task_id]
            teardowns = [child for child in children if self.tasks[child].is_teardown]
            scope = self.downstream_of([setup.task_id]).difference(children)
            if teardowns:
                scope &= self.upstream_of(teardowns)
            work = [task_id for task_id in scope if not self.tasks[task_id].is_teardown]
            for task_id in work + teardowns:
                setups[task_id].append(setup.task_id)
        return dict(setups)

    @cached_property
    def indirect_dependents(self) -> dict[str, list[str]]:
        """For each task, the tasks that use it as a setup or as map input. They need not be its children."""
        dependents = defaultdict(list)
        for task_id in self.tasks:
            for other in dict.fromkeys((*self.setups.get(task_id, ()), *length_sources(self.lengths.get(task_id)))):
                dependents[other].append(task_id)
        return dict(dependents)

    @cached_property
    def leaves(self) -> list[str]:
        """The last tasks, whose states decide a run's state. A teardown counts only with `on_failure_fail_dagrun`."""
        counted = {task.task_id for task in self.spec.tasks if not task.is_teardown or task.on_failure_fail_dagrun}
        last = [task_id for task_id in self.tasks if task_id in counted and counted.isdisjoint(self.children[task_id])]
        return last or [task_id for task_id, children in self.children.items() if not children]

    def priority(self, task_id: str, tries: int = 0) -> int:
        """Return a task's effective priority, by its `weight_rule`, after that many tries."""
        task = self.tasks[task_id]
        if task.weights:
            return task.weights[min(tries, len(task.weights) - 1)]
        if task.weight_rule is WeightRule.ABSOLUTE:
            return task.priority_weight
        if task.weight_rule is WeightRule.DOWNSTREAM:
            return self._downstream_weights[task_id]
        return self._upstream_weights[task_id]

    @cached_property
    def _downstream_weights(self) -> dict[str, int]:
        return self._sum_reachable_weights(reversed(self.tasks), self.children)

    @cached_property
    def _upstream_weights(self) -> dict[str, int]:
        return self._sum_reachable_weights(self.tasks, self.parents)

    def _sum_reachable_weights(self, order: Iterable[str], edges: Mapping[str, Sequence[str]]) -> dict[str, int]:
        # Sets of tasks are the bits of an integer: walking a long chain once for each task would take minutes.
        tasks_by_weight: dict[int, int] = defaultdict(int)
        for task in self.spec.tasks:
            tasks_by_weight[task.priority_weight] |= 1 << self.position[task.task_id]
        reached: dict[str, int] = {}
        totals = {}
        for task_id in order:
            bits = 1 << self.position[task_id]
            for neighbour in edges[task_id]:
                bits |= reached[neighbour]
            reached[task_id] = bits
            totals[task_id] = sum(weight * (bits & tasks).bit_count() for weight, tasks in tasks_by_weight.items())
        return totals


def reachable(start: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    """Return the nodes that can be reached from `start` over one or more edges."""
    found: set[str] = set()
    frontier = [neighbour for node in start for neighbour in edges[node]]
    while frontier:
        node = frontier.pop()
        if node not in found:
            found.add(node)
            frontier += edges[node]
    return found
