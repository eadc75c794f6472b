"""A stored graph, indexed for the questions that scheduling asks of it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from windward.model.spec import GraphSpec
from windward.model.states import WeightRule


class Graph:
    def __init__(self, spec: GraphSpec) -> None:
        self.spec = spec
        self.tasks = {task.task_id: task for task in spec.tasks}
        self.position = {task_id: index for index, task_id in enumerate(self.tasks)}
        self.children: dict[str, list[str]] = {task_id: [] for task_id in self.tasks}
        for task in spec.tasks:
            for parent in task.upstream:
                self.children[parent].append(task.task_id)

    @cached_property
    def deciding(self) -> list[str]:
        """The tasks whose states decide the state of a run."""
        return [task_id for task_id, children in self.children.items() if not children]

    def priority(self, task_id: str) -> int:
        task = self.tasks[task_id]
        if task.weight_rule is WeightRule.ABSOLUTE:
            return task.priority_weight
        return (self._weight_below if task.weight_rule is WeightRule.DOWNSTREAM else self._weight_above)[task_id]

    @cached_property
    def _weight_below(self) -> dict[str, int]:
        return self._reachable_weight(reversed(self.tasks), self.children)

    @cached_property
    def _weight_above(self) -> dict[str, int]:
        return self._reachable_weight(self.tasks, {task.task_id: task.upstream for task in self.spec.tasks})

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
