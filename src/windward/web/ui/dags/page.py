"""What all tabs of a DAG share: the URL's selection, the rows of tasks, the header and the side panel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from fastapi import Response

from windward.engine.graph import Graph
from windward.model.errors import NotFoundError, suggestion
from windward.model.i18n import Phrase
from windward.model.loops import MAX_ITERATIONS, Position
from windward.model.records import UNMAPPED, Attempt, Dag, Run, TaskInstance, TaskKey, Wait
from windward.model.spec import TaskSpec, mutated
from windward.model.states import SUSPENDED_STATES, TERMINAL_STATES, RunState, TaskState
from windward.protocol.reports import Rendering
from windward.queries import assets, backfills, dag_code, lookups, runs
from windward.queries.dag_code import RunGraphs
from windward.queries.why import Cause, is_blocked
from windward.web.ui import links
from windward.web.ui.components import status
from windward.web.ui.components.forms import Form
from windward.web.ui.components.status import WORST_FIRST, sorted_counts
from windward.web.ui.dags import task_details
from windward.web.ui.view import View

#: In a DAG with more tasks than this, groups start collapsed.
MAX_TASKS_EXPANDED = 60
_NO_TASK = dict.fromkeys(("task", "map", "instances", "try"))
TABS = {"logs": Phrase("Logs"), "rendered": Phrase("Rendered"), "xcom": Phrase("XCom"), "details": Phrase("Details")}
MAX_INSTANCES = 120
_TABS_WITH_TASK_PANEL = ("grid", "graph", "tree", "gantt")
_TABS_WITH_RUN_PANEL = ("grid", "tree")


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
        iteration = form.number("iteration")
        if iteration and not Position.of(map_index or 0).iteration:
            position = Position(min(abs(iteration), MAX_ITERATIONS), UNMAPPED if map_index is None else map_index)
            map_index = position.stored_index if position.is_valid else UNMAPPED
            view.pin_query(map=str(map_index))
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

    def nearby_runs(self, view: View) -> list[Run]:
        """Return the runs around the selected one, newest first, for the run picker."""
        if not self.run:
            return []
        before = runs.runs_before(view.ctx.tx, self.dag.dag_id, self.run, 15)
        return [*before, *runs.runs_after(view.ctx.tx, self.run, 10)][::-1]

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

    def rows(self) -> list[TaskRow]:
        """Return a row for each visible task and group, nested by group. A group is where its first task is."""
        graph = self.graph
        children: dict[str | None, list[tuple[int, str, bool]]] = defaultdict(list)
        for spec in graph.spec.tasks:
            children[spec.group].append((graph.position[spec.task_id], spec.task_id, False))
        for group_id, members in self.members.items():
            children[graph.groups[group_id].parent].append((graph.position[members[0]], group_id, True))

        def rows_in(parent: str | None, depth: int) -> Iterator[TaskRow]:
            for _, name, is_group in sorted(children[parent]):
                if not is_group:
                    yield TaskRow(name, task_title(graph.tasks[name]), depth, graph.tasks[name])
                    continue
                collapsed = self.is_collapsed(name)
                yield TaskRow(name, graph.groups[name].label, depth, members=self.members[name], collapsed=collapsed)
                if not collapsed:
                    yield from rows_in(name, depth + 1)

        return list(rows_in(None, 0))


def selection_link(view: View, **changes: Any) -> str:
    """Return this page's URL with a new selection, dropping the parameters that belonged to the old one."""
    cleared = dict.fromkeys(("task", "map", "instances", "try", "line", "before", "after", "find", "keys"))
    return view.link(**cleared | changes)


def task_title(spec: TaskSpec) -> str:
    """Return a task's display name, or its id without its group's prefix."""
    return spec.display_name or (spec.task_id.removeprefix(f"{spec.group}.") if spec.group else spec.task_id)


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


@dataclass
class TaskPanel:
    """The side panel for a task, or for one of its instances in a run."""

    template = "panel/task.html"
    tabs = TABS
    #: The task and its graph, as they were when the shown attempt ran.
    spec: TaskSpec
    graph: Graph
    run: Run | None
    task: TaskInstance | None = None
    tab: str = "details"
    #: For a mapped task: the instances to show, and the counts of all instances.
    instances: list[TaskInstance] = field(default_factory=list)
    counts: list[tuple[TaskState, int]] = field(default_factory=list)
    #: The instances that succeeded after a failed attempt.
    retried: set[TaskKey] = field(default_factory=set)
    attempts: list[Attempt] = field(default_factory=list)
    #: The attempt that is shown, and the number of the code version that it ran.
    attempt: Attempt | None = None
    version: int | None = None
    causes: list[Cause] = field(default_factory=list)
    blocked: bool = False
    waiting_since: datetime | None = None
    wait: Wait | None = None
    failure: task_details.FailureDetails | None = None
    rendering: Rendering | None = None
    #: For a SubDagOperator, the run that it has started.
    subdag_run: Run | None = None
    #: The data for the panel's current tab.
    content: Any = None


@dataclass
class RunPanel:
    """The side panel for a run."""

    template = "panel/run.html"
    run: Run
    causes: list[Cause]
    blocked: bool
    counts: list[tuple[TaskState, int]]
    has_failures: bool
    events: list[assets.EventWithRun]
    versions: list[int]
    #: For a SubDAG, the run of its parent.
    parent_run: Run | None


def render_dag_tab(view: View, selection: PageSelection, tab: str, **context: Any) -> Response:
    """Render one of a DAG's tabs, with its header and any side panel."""
    dag = selection.dag
    panel: TaskPanel | RunPanel | None = None
    if selection.task_id and tab in _TABS_WITH_TASK_PANEL:
        panel = _task_panel(view, selection, selection.task_id)
    elif selection.run and selection.run_is_explicit and tab in _TABS_WITH_RUN_PANEL:
        panel = _run_panel(view, selection.run)
    return view.render(
        f"dag/{tab}.html",
        dag=dag,
        selection=selection,
        current_tab=tab,
        panel=panel,
        pause_status=status.describe_pause(dag, backfills.runs_due(view.ctx.tx, dag, view.ctx.now))
        if dag.paused
        else None,
        asset_condition=status.describe_asset_condition(view.ctx, dag),
        no_run_causes=[] if selection.run else view.ctx.explain_dag(dag.dag_id),
        selection_link=partial(selection_link, view),
        **context,
    )


def _run_panel(view: View, run: Run) -> RunPanel:
    ctx, tx = view.ctx, view.ctx.tx
    parent = ctx.dag(run.dag_id).spec.parent
    needs_explaining = run.state is not RunState.SUCCESS or run.reason
    causes = status.localize_causes(ctx, ctx.explain_run(run)) if needs_explaining else []
    return RunPanel(
        run,
        causes,
        is_blocked(causes),
        sorted_counts(runs.task_counts(tx, [run.id])[run.id]),
        run.state is RunState.FAILED or bool(runs.first_failures(tx, [run.id])),
        assets.triggering_events(tx, run.id),
        [version.number for version in dag_code.versions_of_run(ctx, run)],
        runs.on_same_date(tx, parent.dag_id, run) if parent else None,
    )


def _task_panel(view: View, selection: PageSelection, task_id: str) -> TaskPanel:
    ctx, tx, run = view.ctx, view.ctx.tx, selection.run
    instances = runs.task_instances(tx, run.id, task_id) if run else []
    graph = selection.graph if task_id in selection.graph.tasks else ctx.graph(selection.dag)
    spec = graph.tasks.get(task_id)
    if not (spec or instances or runs.latest_run_with_task(tx, selection.dag.dag_id, task_id)):
        fix = suggestion(task_id, selection.graph.tasks)
        raise NotFoundError(f"DAG {selection.dag.dag_id!r} has no task {task_id[:250]!r}. {fix}".strip())
    panel = TaskPanel(spec or TaskSpec(task_id=task_id, operator=""), graph, run)
    if not run or not instances:
        return panel
    attempts = runs.attempts(tx, run.id, task_id)
    instances += lookups.replaced_instances(instances, attempts)
    task = next((instance for instance in instances if instance.map_index == selection.map_index), instances[0])
    panel.task = task
    if task.map_index != UNMAPPED or len(instances) > 1:
        panel.retried = runs.retried_instances(tx, [run.id], [task_id])
        ranked = sorted(instances, key=lambda other: (WORST_FIRST.index(other.state), other.key not in panel.retried))
        shown = {instance.map_index: instance for instance in (task, *ranked[:MAX_INSTANCES])}
        panel.instances = [shown[index] for index in sorted(shown)]
        panel.counts = sorted_counts(runs.Counts(instance.state for instance in instances))
    panel.attempts = attempts.get(task.key, [])
    attempt = panel.attempt = selection.attempt_among(panel.attempts)
    is_selected = attempt is not None and attempt.try_number == selection.try_number
    panel.graph = RunGraphs(ctx, run).of_task(task_id, attempt if is_selected or task.started_at else None)
    mutation = attempt.mutation if attempt and is_selected else task.mutation
    panel.spec = mutated(panel.graph.tasks.get(task_id, panel.spec), mutation)
    version = dag_code.version_of_attempt(ctx, run, attempt)
    panel.version = version.number if version else None
    panel.subdag_run = runs.on_same_date(tx, panel.spec.subdag, run) if panel.spec.subdag else None
    panel.rendering = runs.get_rendering(tx, task.key)
    if attempt and attempt.failure and (is_selected or task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY)):
        panel.failure = task_details.failure_details(ctx, selection.dag, run, attempt, attempt.failure)
    if task.reason:
        panel.causes = status.localize_causes(ctx, ctx.explain_task(run, task_id, task.map_index))
        panel.blocked = is_blocked(panel.causes)
    if task.state not in TERMINAL_STATES:
        panel.waiting_since = _waiting_since(view, run, task, panel.spec)
        panel.wait = status.find_wait(ctx, task)
    panel.tab = view.form.choice("tab", TABS)
    panel.content = _tab_content(view, panel, run, task)
    return panel


def _tab_content(view: View, panel: TaskPanel, run: Run, task: TaskInstance) -> Any:
    match panel.tab:
        case "logs":
            return task_details.log_excerpt(view, panel.attempt) if panel.attempt else None
        case "rendered":
            return task_details.rendered_templates(view, run, task, panel.spec, panel.rendering)
        case "xcom":
            return task_details.xcom_page(view, task)
    return None


def _waiting_since(view: View, run: Run, task: TaskInstance, spec: TaskSpec) -> datetime | None:
    """Return when an unfinished task instance began its current wait."""
    if task.state in SUSPENDED_STATES or task.state is TaskState.RUNNING:
        return min(filter(None, (task.waiting_since, task.started_at)), default=None)
    if task.state is TaskState.UP_FOR_RETRY:
        return task.ended_at
    parents = runs.instances(view.ctx.tx, run.id, spec.upstream) if task.state is TaskState.SCHEDULED else []
    return max(filter(None, (run.queued_at, run.started_at, *(parent.ended_at for parent in parents))))
