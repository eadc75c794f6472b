"""What the URL of a DAG's tab selects, and the rows of tasks and groups that the tab shows."""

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

#: In a DAG with more tasks than this, groups start collapsed.
MAX_TASKS_EXPANDED = 60
_NO_TASK = dict.fromkeys(("task", "map", "instances", "try"))


@dataclass(frozen=True)
class PageSelection:
    """The DAG, run, task instance and attempt that the URL selects. Links between tabs keep them."""

    dag: Dag
    #: The selected run, or else the latest.
    run: Run | None
    #: Whether the URL names the run.
    run_is_explicit: bool
    #: The run's graph, which may be older than the DAG's. Without a run, the DAG's graph.
    graph: Graph
    task_id: str | None
    map_index: int | None
    #: Whether the user selected a whole mapped task, and the page picked the instance to show.
    all_instances: bool
    try_number: int | None

    @classmethod
    def of(cls, view: View, dag_id: str, *, with_panel: bool = False) -> "PageSelection":
        """Read the selection from the URL.

        With a task's panel open, the run and map index are pinned in the URL, so that a live update cannot switch to
        another instance while the user reads.
        """
        ctx, form = view.ctx, view.form
        dag, task_id = ctx.dag(dag_id), form.text("task") or None
        run = _selected_run(view, dag, task_id)
        graph = ctx.graph(run or dag)
        map_index = form.number("map")
        task = runs.worst_instance(ctx.tx, run.id, task_id) if run and task_id and with_panel else None
        if run and task:
            if not form.text("run"):
                view.pin_query(run=run.run_id)
            if map_index is None and task.map_index != UNMAPPED:
                map_index = task.map_index
                view.pin_query(map=str(map_index), instances="all")
        return cls(
            dag=dag,
            run=run,
            run_is_explicit=bool(form.text("run")),
            graph=graph,
            task_id=task_id,
            map_index=map_index,
            all_instances=form.text("instances") == "all",
            try_number=form.number("try"),
        )

    @property
    def graph_is_outdated(self) -> bool:
        """Whether the DAG's tasks have changed since the selected run."""
        return self.run is not None and self.run.graph != self.dag.graph

    def shows(self, task: TaskInstance) -> bool:
        """Return whether a task instance is selected."""
        return task.task_id == self.task_id and self.map_index in (None, task.map_index)

    def attempt_among(self, attempts: Sequence[Attempt]) -> Attempt | None:
        """Return the selected attempt, or else the last one."""
        selected = [attempt for attempt in attempts if attempt.try_number == self.try_number]
        return next(reversed(selected or attempts), None)

    def without_run(self, view: View) -> "PageSelection":
        """Return the same selection on the DAG's current graph, with no run's states."""
        return replace(self, run=None, run_is_explicit=False, graph=view.ctx.graph(self.dag))

    def link(self, tab: str, /, **changes: Any) -> str:
        """Return the URL of a tab with this selection."""
        selection: dict[str, Any] = {"run": self.run.run_id if self.run and self.run_is_explicit else None}
        if "task" not in changes:
            instances = "all" if self.all_instances else None
            selection |= {"task": self.task_id, "map": self.map_index, "instances": instances, "try": self.try_number}
        return links.dag(self.dag.dag_id, tab, **selection | changes)


@dataclass(frozen=True)
class TaskRow:
    """A row of the grid or the tree, for a task or a group."""

    #: The id of a task or of a group.
    name: str
    title: str
    depth: int = 0
    spec: TaskSpec | None = None
    #: For a group, all the tasks inside it.
    members: list[str] = field(default_factory=list)
    collapsed: bool = False
    #: In the tree, if this row repeats a task: the index of its first row, which has its branches.
    first_index: int | None = None


class CollapsedGroups:
    """Tracks which task groups are collapsed. The query parameter `flip` inverts the default for a group."""

    def __init__(self, graph: Graph, form: Form, selected: str | None) -> None:
        self.graph, self.flipped = graph, form.get_all("flip")
        self._collapsed_by_default = len(graph.tasks) > MAX_TASKS_EXPANDED
        around_selected = graph.groups_of(selected) if selected in graph.tasks else []
        self._always_open = {group.group_id for group in around_selected}

    def is_collapsed(self, group_id: str) -> bool:
        return group_id not in self._always_open and self._collapsed_by_default != (group_id in self.flipped)

    def toggled(self, group_id: str) -> dict[str, object]:
        """Return the query changes that collapse or expand a group. Collapsing deselects a task inside it."""
        flipped = [other for other in self.flipped if other != group_id]
        if self.is_collapsed(group_id) == self._collapsed_by_default:
            flipped.append(group_id)
        return {"flip": flipped} | (_NO_TASK if group_id in self._always_open else {})

    def collapsed_ancestor(self, task_id: str) -> str | None:
        """Return the outermost collapsed group that contains a task, if any."""
        enclosing = reversed(self.graph.groups_of(task_id))
        return next((group.group_id for group in enclosing if self.is_collapsed(group.group_id)), None)

    @cached_property
    def members(self) -> dict[str, list[str]]:
        """The ids of the tasks in each group, including nested groups."""
        found = defaultdict(list)
        for task_id in self.graph.tasks:
            for group in self.graph.groups_of(task_id):
                found[group.group_id].append(task_id)
        return found


def selection_link(view: View, **changes: Any) -> str:
    """Return this page's URL with a new selection, dropping the parameters that belonged to the old one."""
    cleared = dict.fromkeys(("task", "map", "instances", "try", "line", "before", "after", "find", "keys"))
    return view.link(**cleared | changes)


def task_title(spec: TaskSpec) -> str:
    """Return a task's display name, or its id without its group's prefix."""
    return spec.display_name or (spec.task_id.removeprefix(f"{spec.group}.") if spec.group else spec.task_id)


def flat_rows(specs: Iterable[TaskSpec]) -> list[TaskRow]:
    """Return a row for each task, ignoring groups."""
    return [TaskRow(spec.task_id, spec.display_name or spec.task_id, spec=spec) for spec in specs]


def rows_by_group(collapsed_groups: CollapsedGroups) -> list[TaskRow]:
    """Return the rows of the grid, nested by group. A group takes the position of its first task."""
    graph = collapsed_groups.graph
    children: dict[str | None, list[tuple[int, str, bool]]] = defaultdict(list)
    for spec in graph.spec.tasks:
        children[spec.group].append((graph.position[spec.task_id], spec.task_id, False))
    for group_id, members in collapsed_groups.members.items():
        children[graph.groups[group_id].parent].append((graph.position[members[0]], group_id, True))

    def rows(parent: str | None, depth: int) -> Iterator[TaskRow]:
        for _, name, is_group in sorted(children[parent]):
            if not is_group:
                yield TaskRow(name, task_title(graph.tasks[name]), depth, graph.tasks[name])
                continue
            collapsed = collapsed_groups.is_collapsed(name)
            yield TaskRow(
                name, graph.groups[name].label, depth, members=collapsed_groups.members[name], collapsed=collapsed
            )
            if not collapsed:
                yield from rows(name, depth + 1)

    return list(rows(None, 0))


def rows_by_dependency(graph: Graph, *, upwards: bool) -> list[TaskRow]:
    """Return the rows of the tree, from the roots down or from the leaves up. A task branches only once."""
    incoming, outgoing = (graph.children, graph.parents) if upwards else (graph.parents, graph.children)
    found: list[TaskRow] = []
    first: dict[str, int] = {}
    pending = [(task_id, 0) for task_id in reversed(graph.tasks) if not incoming[task_id]]
    while pending:
        task_id, depth = pending.pop()
        spec = graph.tasks[task_id]
        found.append(TaskRow(task_id, spec.display_name or task_id, depth, spec, first_index=first.get(task_id)))
        if task_id not in first:
            first[task_id] = len(found) - 1
            branches = sorted(outgoing[task_id], key=graph.position.__getitem__, reverse=True)
            pending += [(branch, depth + 1) for branch in branches]
    return found


def _selected_run(view: View, dag: Dag, task_id: str | None) -> Run | None:
    """Return the run that the URL names, or else the latest. For a removed task, the latest run that had it."""
    ctx = view.ctx
    if run_id := view.form.text("run"):
        return ctx.run(dag.dag_id, run_id)
    if task_id and task_id not in ctx.graph(dag).tasks:
        last_with_task = runs.latest_run_with_task(ctx.tx, dag.dag_id, task_id)
        if last_with_task:
            return last_with_task
    return next(iter(runs.list_runs(ctx.tx, dag.dag_id, limit=1)), None)
