"""The DAG, run, task and try that an address selects. They carry from tab to tab."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from windward.engine.graph import Graph
from windward.model.records import UNMAPPED, Attempt, Dag, Run, TaskInstance
from windward.model.spec import TaskSpec
from windward.queries import runs
from windward.web.ui import links
from windward.web.ui.components.forms import Form
from windward.web.ui.view import View


@dataclass(frozen=True)
class PageSelection:
    dag: Dag
    #: The selected run, or else the latest.
    run: Run | None
    run_is_chosen: bool
    #: The graph of `run`, which the DAG may no longer have. With no run, the DAG's.
    graph: Graph
    task_id: str | None
    #: The mapped instance on show.
    map_index: int | None
    #: Whether the user selected a whole mapped task, and the page picked the instance to show.
    all_instances: bool
    try_number: int | None

    @classmethod
    def of(cls, view: View, dag_id: str, *, with_panel: bool = False) -> "PageSelection":
        """Read the selection from the address.

        A task's panel writes its run and its mapped instance into the address, so that a live update cannot
        replace what is being read.
        """
        ctx, form = view.ctx, view.form
        dag, task_id = ctx.dag(dag_id), form.text("task") or None
        run = _selected_run(view, dag, task_id)
        graph = ctx.graph(run or dag)
        map_index = form.number("map")
        task = runs.worst_instance(ctx.tx, run.id, task_id) if run and task_id and with_panel else None
        if run and task:
            if not form.text("run"):
                view.settle(run=run.run_id)
            if map_index is None and task.map_index != UNMAPPED:
                map_index = task.map_index
                view.settle(map=str(map_index), instances="all")
        return cls(
            dag=dag,
            run=run,
            run_is_chosen=bool(form.text("run")),
            graph=graph,
            task_id=task_id,
            map_index=map_index,
            all_instances=form.text("instances") == "all",
            try_number=form.number("try"),
        )

    @property
    def graph_is_outdated(self) -> bool:
        return self.run is not None and self.run.graph != self.dag.graph

    def shows(self, task: TaskInstance) -> bool:
        return task.task_id == self.task_id and self.map_index in (None, task.map_index)

    def attempt_among(self, attempts: Sequence[Attempt]) -> Attempt | None:
        """Return the selected try, or else the last."""
        selected = [attempt for attempt in attempts if attempt.try_number == self.try_number]
        return next(reversed(selected or attempts), None)

    def without_run(self, view: View) -> "PageSelection":
        """Return the same selection on the DAG's current graph, with no run's states."""
        return replace(self, run=None, run_is_chosen=False, graph=view.ctx.graph(self.dag))

    def link(self, tab: str, /, **changes: Any) -> str:
        """Return the address of a tab with this selection."""
        selection: dict[str, Any] = {"run": self.run.run_id if self.run and self.run_is_chosen else None}
        if "task" not in changes:
            instances = "all" if self.all_instances else None
            selection |= {"task": self.task_id, "map": self.map_index, "instances": instances, "try": self.try_number}
        return links.dag(self.dag.dag_id, tab, **selection | changes)


def _selected_run(view: View, dag: Dag, task_id: str | None) -> Run | None:
    """Return the run that the address names, or else the latest. For a removed task, the latest that had it."""
    ctx = view.ctx
    if run_id := view.form.text("run"):
        return ctx.run(dag.dag_id, run_id)
    if task_id and task_id not in ctx.graph(dag).tasks:
        last_with_task = runs.latest_run_with_task(ctx.tx, dag.dag_id, task_id)
        if last_with_task:
            return last_with_task
    return next(iter(runs.list_runs(ctx.tx, dag.dag_id, limit=1)), None)


def selection_link(view: View, **chosen: Any) -> str:
    """Return this page's address with another selection, and without what belonged to the last one."""
    forgotten = dict.fromkeys(("task", "map", "instances", "try", "line", "before", "after", "find", "keys"))
    return view.link(**forgotten | chosen)


#: The groups of a DAG with more tasks start out folded.
MOST_UNFOLDED = 60
_NO_TASK = dict.fromkeys(("task", "map", "instances", "try"))


@dataclass(frozen=True)
class TaskRow:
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


class GroupFolding:
    """Each group named in `flip` is the other way from the rest. The way to the selected task is always open."""

    def __init__(self, graph: Graph, form: Form, selected: str | None) -> None:
        self.graph, self.flipped = graph, form.every("flip")
        self._by_default = len(graph.tasks) > MOST_UNFOLDED
        self._open = {group.group_id for group in graph.groups_of(selected)} if selected in graph.tasks else set()

    def is_folded(self, group_id: str) -> bool:
        return group_id not in self._open and self._by_default != (group_id in self.flipped)

    def toggled(self, group_id: str) -> dict[str, object]:
        """The changes to the address that fold or unfold a group."""
        others = [each for each in self.flipped if each != group_id]
        flips = self.is_folded(group_id) == self._by_default
        return {"flip": others + [group_id] * flips} | (_NO_TASK if group_id in self._open else {})

    def hiding(self, task_id: str) -> str | None:
        """The outermost folded group around a task."""
        around = reversed(self.graph.groups_of(task_id))
        return next((group.group_id for group in around if self.is_folded(group.group_id)), None)

    @cached_property
    def members(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for task_id in self.graph.tasks:
            for group in self.graph.groups_of(task_id):
                found[group.group_id].append(task_id)
        return found


def task_title(spec: TaskSpec) -> str:
    """Without the prefix of its group, which is on show around it."""
    return spec.display_name or (spec.task_id.removeprefix(f"{spec.group}.") if spec.group else spec.task_id)


def flat_rows(specs: Iterable[TaskSpec]) -> list[TaskRow]:
    return [TaskRow(spec.task_id, spec.display_name or spec.task_id, spec=spec) for spec in specs]


def rows_by_group(folding: GroupFolding) -> list[TaskRow]:
    """A group stands where its first task would."""
    graph = folding.graph
    inside: dict[str | None, list[tuple[int, str, bool]]] = defaultdict(list)
    for spec in graph.spec.tasks:
        inside[spec.group].append((graph.position[spec.task_id], spec.task_id, False))
    for group_id, members in folding.members.items():
        inside[graph.groups[group_id].parent].append((graph.position[members[0]], group_id, True))

    def lines(parent: str | None, depth: int) -> Iterator[TaskRow]:
        for _, name, is_group in sorted(inside[parent]):
            if not is_group:
                yield TaskRow(name, task_title(graph.tasks[name]), depth, graph.tasks[name])
                continue
            folded = folding.is_folded(name)
            yield TaskRow(name, graph.groups[name].label, depth, members=folding.members[name], folded=folded)
            yield from () if folded else lines(name, depth + 1)

    return list(lines(None, 0))


def rows_by_dependency(graph: Graph, *, upwards: bool) -> list[TaskRow]:
    """From the first tasks down, or from the last ones up. A task branches out only where it first appears."""
    back, onward = (graph.children, graph.parents) if upwards else (graph.parents, graph.children)
    found: list[TaskRow] = []
    first: dict[str, int] = {}
    pending = [(task_id, 0) for task_id in reversed(graph.tasks) if not back[task_id]]
    while pending:
        task_id, depth = pending.pop()
        spec = graph.tasks[task_id]
        found.append(TaskRow(task_id, spec.display_name or task_id, depth, spec, first_at=first.get(task_id)))
        if task_id not in first:
            first[task_id] = len(found) - 1
            pending += [
                (each, depth + 1) for each in sorted(onward[task_id], key=graph.position.__getitem__, reverse=True)
            ]
    return found
