"""A stored graph, indexed for the questions that scheduling asks of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from windward.model.spec import GraphSpec, GroupSpec, MapLength, length_sources
from windward.model.states import WeightRule


class Graph:
    def __init__(self, spec: GraphSpec) -> None:
        self.spec = spec
        self.tasks = {task.task_id: task for task in spec.tasks}
        self.groups = {group.group_id: group for group in spec.groups}
        self.position = {task_id: index for index, task_id in enumerate(self.tasks)}
        self.parents = {task.task_id: task.upstream for task in spec.tasks}
        self.children: dict[str, list[str]] = {task_id: [] for task_id in self.tasks}
        #: The length of each mapped task, be it its own or its group's.
        self.lengths: dict[str, MapLength] = {}
        self._mapped_group: dict[str, str] = {}
        for task in spec.tasks:
            for parent in task.upstream:
                self.children[parent].append(task.task_id)
            if task.map_length is not None:
                self.lengths[task.task_id] = task.map_length
            for group in self.groups_of(task.task_id):
                if group.map_length is not None:
                    self.lengths[task.task_id], self._mapped_group[task.task_id] = group.map_length, group.group_id

    def groups_of(self, task_id: str) -> list[GroupSpec]:
        found, group_id = [], self.tasks[task_id].group
        while group_id:
            found.append(self.groups[group_id])
            group_id = found[-1].parent
        return found

    def tasks_in(self, group_id: str) -> list[str]:
        return [name for name in self.tasks if any(group.group_id == group_id for group in self.groups_of(name))]

    def same_mapped_group(self, one: str, other: str) -> bool:
        """Whether two tasks are in one mapped group, where each index follows only its own."""
        return one in self._mapped_group and self._mapped_group[one] == self._mapped_group.get(other)

    @cached_property
    def mapped_group_parents(self) -> dict[str, list[str]]:
        return {
            name: [each for each in self.parents[name] if self.same_mapped_group(name, each)]
            for name in self._mapped_group
        }

    def downstream_of(self, task_ids: Iterable[str]) -> set[str]:
        return _reach(task_ids, self.children)

    def upstream_of(self, task_ids: Iterable[str]) -> set[str]:
        return _reach(task_ids, self.parents)

    @cached_property
    def setups(self) -> dict[str, list[str]]:
        """A teardown's own setups; for any other task, the setups further up whose resource it works in."""
        found = defaultdict(list)
        for setup in (task.task_id for task in self.spec.tasks if task.is_setup):
            teardowns = [child for child in self.children[setup] if self.tasks[child].is_teardown]
            scope = self.downstream_of([setup]).difference(self.children[setup])
            for task_id in scope & self.upstream_of(teardowns) if teardowns else scope:
                if not self.tasks[task_id].is_teardown:
                    found[task_id].append(setup)
            for teardown in teardowns:
                found[teardown].append(setup)
        return dict(found)

    @cached_property
    def indirect_dependents(self) -> dict[str, list[str]]:
        """The tasks that depend on each one without having to be its children: by a setup, or by a map."""
        found = defaultdict(list)
        for task_id in self.tasks:
            for other in dict.fromkeys((*self.setups.get(task_id, ()), *length_sources(self.lengths.get(task_id)))):
                found[other].append(task_id)
        return dict(found)

    @cached_property
    def deciding(self) -> list[str]:
        """The tasks whose states decide the state of a run: the last ones, teardowns aside."""
        counts = {task.task_id: not task.is_teardown or task.on_failure_fail_dagrun for task in self.spec.tasks}
        last = [name for name in self.tasks if counts[name] and not any(counts[each] for each in self.children[name])]
        return last or [name for name, children in self.children.items() if not children]

    def priority(self, task_id: str, tries: int = 0) -> int:
        task = self.tasks[task_id]
        if task.weights:
            return task.weights[min(tries, len(task.weights) - 1)]
        if task.weight_rule is WeightRule.ABSOLUTE:
            return task.priority_weight
        return (self._weight_below if task.weight_rule is WeightRule.DOWNSTREAM else self._weight_above)[task_id]

    @cached_property
    def _weight_below(self) -> dict[str, int]:
        return self._reachable_weight(reversed(self.tasks), self.children)

    @cached_property
    def _weight_above(self) -> dict[str, int]:
        return self._reachable_weight(self.tasks, self.parents)

    def _reachable_weight(self, order: Iterable[str], next_to: Mapping[str, Sequence[str]]) -> dict[str, int]:
        # Sets of tasks are bits of an integer: walking a long chain once per task would take minutes.
        with_weight: dict[int, int] = defaultdict(int)
        for task in self.spec.tasks:
            with_weight[task.priority_weight] |= 1 << self.position[task.task_id]
        reach: dict[str, int] = {}
        totals = {}
        for task_id in order:
            bits = 1 << self.position[task_id]
            for neighbour in next_to[task_id]:
                bits |= reach[neighbour]
            reach[task_id] = bits
            totals[task_id] = sum(weight * (bits & tasks).bit_count() for weight, tasks in with_weight.items())
        return totals


def _reach(start: Iterable[str], next_to: Mapping[str, Sequence[str]]) -> set[str]:
    found: set[str] = set()
    frontier = [each for task_id in start for each in next_to[task_id]]
    while frontier:
        if (task_id := frontier.pop()) not in found:
            found.add(task_id)
            frontier += next_to[task_id]
    return found
