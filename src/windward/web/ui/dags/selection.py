"""A graph's tasks as lines: by group for the grid, or by dependency for the tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from windward.engine.graph import Graph
from windward.model.spec import TaskSpec
from windward.web.pages.forms import Form

#: The groups of a DAG with more tasks start out folded.
MOST_UNFOLDED = 60
_NO_TASK = dict.fromkeys(("task", "map", "instances", "try"))


@dataclass(frozen=True)
class Line:
    #: The id of a task or of a group.
    name: str
    title: str
    depth: int = 0
    spec: TaskSpec | None = None
    #: For a group, all the tasks inside it.
    members: list[str] = field(default_factory=list)
    folded: bool = False
    #: In a tree, the position of the line on which this task has its branches.
    first_at: int | None = None


class Folding:
    """Each group named in `flip` is the other way from the rest. The way to the selected task is always open."""

    def __init__(self, graph: Graph, form: Form, selected: str | None) -> None:
        self.graph, self.flipped = graph, form.every("flip")
        self._by_default = len(graph.tasks) > MOST_UNFOLDED
        self._open = {group.group_id for group in graph.groups_around(selected)} if selected in graph.tasks else set()

    def is_folded(self, group_id: str) -> bool:
        return group_id not in self._open and self._by_default != (group_id in self.flipped)

    def toggled(self, group_id: str) -> dict[str, object]:
        """The changes to the address that fold or unfold a group."""
        others = [each for each in self.flipped if each != group_id]
        flips = self.is_folded(group_id) == self._by_default
        return {"flip": others + [group_id] * flips} | (_NO_TASK if group_id in self._open else {})

    def hiding(self, task_id: str) -> str | None:
        """The outermost folded group around a task."""
        around = reversed(self.graph.groups_around(task_id))
        return next((group.group_id for group in around if self.is_folded(group.group_id)), None)

    @cached_property
    def members(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for task_id in self.graph.tasks:
            for group in self.graph.groups_around(task_id):
                found[group.group_id].append(task_id)
        return found


def title_of(spec: TaskSpec) -> str:
    """Without the prefix of its group, which is on show around it."""
    return spec.display_name or (spec.task_id.removeprefix(f"{spec.group}.") if spec.group else spec.task_id)


def flat(specs: Iterable[TaskSpec]) -> list[Line]:
    return [Line(spec.task_id, spec.display_name or spec.task_id, spec=spec) for spec in specs]


def by_group(folding: Folding) -> list[Line]:
    """A group stands where its first task would."""
    graph = folding.graph
    inside: dict[str | None, list[tuple[int, str, bool]]] = defaultdict(list)
    for spec in graph.spec.tasks:
        inside[spec.group].append((graph.position[spec.task_id], spec.task_id, False))
    for group_id, members in folding.members.items():
        inside[graph.groups[group_id].parent].append((graph.position[members[0]], group_id, True))

    def lines(parent: str | None, depth: int) -> Iterator[Line]:
        for _, name, is_group in sorted(inside[parent]):
            if not is_group:
                yield Line(name, title_of(graph.tasks[name]), depth, graph.tasks[name])
                continue
            folded = folding.is_folded(name)
            yield Line(name, graph.groups[name].label, depth, members=folding.members[name], folded=folded)
            yield from () if folded else lines(name, depth + 1)

    return list(lines(None, 0))


def by_dependency(graph: Graph, *, upwards: bool) -> list[Line]:
    """From the first tasks down, or from the last ones up. A task branches out only where it first appears."""
    back, onward = (graph.children, graph.parents) if upwards else (graph.parents, graph.children)
    found: list[Line] = []
    first: dict[str, int] = {}
    pending = [(task_id, 0) for task_id in reversed(graph.tasks) if not back[task_id]]
    while pending:
        task_id, depth = pending.pop()
        spec = graph.tasks[task_id]
        found.append(Line(task_id, spec.display_name or task_id, depth, spec, first_at=first.get(task_id)))
        if task_id not in first:
            first[task_id] = len(found) - 1
            pending += [
                (each, depth + 1) for each in sorted(onward[task_id], key=graph.position.__getitem__, reverse=True)
            ]
    return found
