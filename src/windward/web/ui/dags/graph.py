"""The Graph tab: a run's tasks, with the assets and other DAGs that they are connected to."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from fastapi import Response

from windward.engine.graph import Graph
from windward.model.access import Permission
from windward.model.records import UNMAPPED, Dag, TaskInstance
from windward.model.spec import AssetUse, TaskSpec
from windward.model.states import TaskState, TriggerRule
from windward.queries import runs
from windward.queries.assets import DagDependency
from windward.web.ui import assets, links, navigation
from windward.web.ui.components.drawing import Box, Drawing, Frame, shorten
from windward.web.ui.components.status import sorted_counts, stacked_bar
from windward.web.ui.dags.page import CollapsedGroups, PageSelection, render_dag_tab, selection_link, task_title
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()


class _ExternalNodes:
    """Adds the assets and other DAGs around a DAG's tasks to a drawing."""

    def __init__(self, view: View, drawing: Drawing, graph: Graph, key_of: Callable[[str], str]) -> None:
        """`key_of` returns the key of the box that shows a task, which may be a collapsed group."""
        self._view, self._drawing, self._graph, self._key_of = view, drawing, graph, key_of
        self._roots = [name for name, parents in graph.parents.items() if not parents]
        parent_ids = {name for parents in graph.parents.values() for name in parents}
        self._leaves = [name for name in graph.tasks if name not in parent_ids]
        #: Another DAG's box is drawn only once it has an arrow, since an older run may lack the connecting task.
        self._pending_boxes: dict[str, Box] = {}

    def add(self, dag: Dag) -> None:
        self._add_assets(dag)
        for dependency in assets.visible_dependencies(self._view):
            task_id, triggers = dependency.task_id, dependency.triggers
            # A DAG's dependency on itself is drawn once, at the task that declares it.
            if dependency.upstream == dag.dag_id and (triggers or dependency.downstream != dag.dag_id):
                other = self._dag_key(dependency.downstream, "after", None if triggers else task_id)
                task_ids = [task_id] if triggers else self._awaited_tasks(dependency)
                arrows = [(key, other) for key in self._keys(task_ids)]
            elif dependency.downstream == dag.dag_id:
                other = self._dag_key(dependency.upstream, "before", task_id if triggers else None)
                arrows = [(other, key) for key in self._keys(self._roots if triggers else [task_id])]
            else:
                continue
            self._connect(arrows, assets.dependency_label(self._view, dependency))

    def _add_assets(self, dag: Dag) -> None:
        # Take the tasks' assets from the run's graph, which may be older than the DAG's.
        uses = [use for use in dag.spec.assets if not use.task_id]
        for spec in self._graph.spec.tasks:
            uses += [AssetUse(asset=asset, role="inlet", task_id=spec.task_id) for asset in spec.inlets]
            uses += [AssetUse(asset=asset, role="outlet", task_id=spec.task_id) for asset in spec.outlets]
        declared_by_uri = {declared.asset.uri: declared for declared in self._view.ctx.assets()} if uses else {}
        for use in uses:
            is_written, declared = use.role == "outlet", declared_by_uri.get(use.asset.uri)
            box = f"{is_written}:{use.asset.uri}"  # An asset that is both read and written has a box on each side.
            self._drawing.boxes[box] = assets.asset_box(self._view, use.asset)
            tasks = self._keys([use.task_id] if use.task_id else self._roots)
            self._connect((key, box) if is_written else (box, key) for key in tasks)
            if declared and is_written:
                readers = [dag_id for dag_id, _ in declared.tasks("inlet") if dag_id != dag.dag_id]
                self._connect((box, self._dag_key(dag_id, "after")) for dag_id in (*declared.consumers, *readers))
            elif declared:
                writers = [(dag_id, task_id) for dag_id, task_id in declared.tasks("outlet") if dag_id != dag.dag_id]
                self._connect((self._dag_key(dag_id, "before", task_id), box) for dag_id, task_id in writers)

    def _awaited_tasks(self, dependency: DagDependency) -> list[str]:
        """Return the tasks that a sensor waits for. For a group or a whole run, those are its last tasks."""
        graph, found = self._graph, [name for name in dependency.targets if name in self._graph.tasks]
        groups = [name for name in dependency.targets if name in graph.groups]
        for group_id in groups:
            inside = graph.tasks_in(group_id)
            parent_ids = {parent for name in inside for parent in graph.parents[name]}
            found += [name for name in inside if name not in parent_ids]
        return found or self._leaves

    def _keys(self, task_ids: Iterable[str]) -> list[str]:
        return [self._key_of(name) for name in task_ids if name in self._graph.tasks]

    def _dag_key(self, dag_id: str, side: str, task_id: str | None = None) -> str:
        ctx = self._view.ctx
        detail = "DAG" if ctx.find_dag(dag_id) else self._view.i18n.translate("No such DAG")
        key, link = f"{side}:{dag_id}", links.dag(dag_id, "graph", task=task_id)
        self._pending_boxes[key] = Box(dag_id, ctx.display_name(dag_id), ["dag"], link, detail)
        return key

    def _connect(self, pairs: Iterable[tuple[str, str]], label: str = "") -> None:
        """Add an arrow for each pair of box keys. Only the first gets the label."""
        for index, ends in enumerate(pairs):
            for key in ends:
                if key not in self._drawing.boxes:
                    self._drawing.boxes[key] = self._pending_boxes[key]
            self._drawing.connect(*ends, "" if index else label).styles = ["external"]


class _TaskGraph:
    def __init__(self, view: View, selection: PageSelection) -> None:
        self._view, self._selection, self._graph = view, selection, selection.graph
        self._collapsed_groups = CollapsedGroups(selection.graph, view.form, selection.task_id)
        self._tasks: dict[str, list[TaskInstance]] = defaultdict(list)
        if selection.run:
            for task in runs.task_instances(view.ctx.tx, selection.run.id):
                self._tasks[task.task_id].append(task)
        #: The selected task and everything upstream or downstream of it.
        self._related: set[str] = set()
        selected = selection.task_id
        if selected and selected in selection.graph.tasks:
            self._related = {selected, *self._graph.upstream_of([selected]), *self._graph.downstream_of([selected])}
        self.drawing = Drawing()
        self._add_tasks()
        self._add_arrows()
        _ExternalNodes(view, self.drawing, selection.graph, self._key).add(selection.dag)
        found = [key for key, box in self.drawing.boxes.items() if "found" in box.styles]
        self.drawing.trim(self._key(selected) if selected in self._graph.tasks else next(iter(found), None))
        for key, box in self.drawing.boxes.items():
            box.link = box.link or selection_link(view, task=key.removeprefix("task:"))

    def _key(self, task_id: str | None) -> str:
        """Return the key of the box that shows a task: its own, or that of a collapsed group around it."""
        group_id = self._collapsed_groups.collapsed_ancestor(task_id or "")
        return f"group:{group_id}" if group_id else f"task:{task_id}"

    def _add_tasks(self) -> None:
        graph, selected, wanted = self._graph, self._selection.task_id, self._view.form.text("q").casefold()
        for row in self._collapsed_groups.rows():
            members = [row.name] if row.spec else row.members
            if row.spec:
                key, box = f"task:{row.name}", self._task_box(row.spec)
            else:
                toggle = self._view.link(**self._collapsed_groups.toggled(row.name))
                parent = graph.groups[row.name].parent
                if not row.collapsed:
                    self.drawing.frames[row.name] = Frame(row.title, toggle, parent)
                    continue
                size = self._view.i18n.translate("{count:task}", count=len(members))
                key, box = f"group:{row.name}", Box(row.name, row.title, ["group"], toggle, size, frame=parent)
            self._add_state(box, [task for name in members for task in self._tasks.get(name, ())])
            if row.name == selected:
                box.styles.append("chosen")
            if self._related and self._related.isdisjoint(members):
                box.styles.append("dimmed")
            if wanted and any(wanted in name.casefold() for name in (*members, row.title)):
                box.styles.append("found")
            self.drawing.boxes[key] = box

    def _task_box(self, spec: TaskSpec) -> Box:
        tag: str = "" if spec.trigger_rule is TriggerRule.ALL_SUCCESS else spec.trigger_rule
        if spec.is_setup or spec.is_teardown:
            tag = "setup" if spec.is_setup else "teardown"
        elif (group := self._graph.loop_of(spec.task_id)) and group.loop and group.loop.gate == spec.task_id:
            tag = f"loop \N{LESS-THAN OR EQUAL TO} {group.loop.max_iterations:,}"
        title = f"{task_title(spec)} [ ]" if spec.task_id in self._graph.lengths else task_title(spec)
        return Box(spec.task_id, title, ["task"], "", shorten(spec.operator), tag=tag, frame=spec.group)

    def _add_state(self, box: Box, tasks: list[TaskInstance]) -> None:
        counts = Counter(task.state for task in tasks)
        box.state = sorted_counts(counts)[0][0] if tasks else TaskState.NONE
        if any(task.reason.needs_attention for task in tasks if task.reason and not task.ended_at):
            box.styles.append("stuck")
        if "group" in box.styles or any(task.map_index != UNMAPPED for task in tasks):
            box.state_bar = stacked_bar(counts) if tasks else None
            box.remark = f"\N{MULTIPLICATION SIGN}{len(tasks):,}" if "task" in box.styles else ""
        elif tasks and tasks[0].started_at:
            box.remark = self._view.i18n.duration((tasks[0].ended_at or self._view.ctx.now) - tasks[0].started_at)

    def _add_arrows(self) -> None:
        labels = {(edge.upstream, edge.downstream): edge.label for edge in self._graph.spec.labels}
        keys = {task_id: self._key(task_id) for task_id in self._graph.tasks}
        for child, parents in self._graph.parents.items():
            for parent in parents:
                if keys[parent] == keys[child]:
                    continue
                ends = [self.drawing.boxes[keys[name]] for name in (parent, child)]
                arrow = self.drawing.connect(keys[parent], keys[child], labels.get((parent, child), ""))
                arrow.styles = ["skipped"] if any(box.state is TaskState.SKIPPED for box in ends) else []
                if self._related:
                    arrow.styles.append("dimmed" if any("dimmed" in box.styles for box in ends) else "related")


@router.get("/dags/{dag_id}/graph", Permission.READ)
def graph(view: CurrentView, dag_id: str) -> Response:
    if redirect := navigation.redirect_airflow_2_tab(view, dag_id, "graph"):
        return redirect
    wants_current = view.form.text("graph") == "current"
    selection = PageSelection.of(view, dag_id, with_panel=not wants_current)
    # A new task that has not run yet is only in the DAG's current graph.
    is_new_task = selection.task_id and not selection.run_is_explicit and selection.task_id not in selection.graph.tasks
    without_run = selection.run is not None and bool(wants_current or is_new_task)
    if without_run:
        selection = selection.without_run(view)
    drawing = _TaskGraph(view, selection).drawing
    view.ctx.close()  # Do not hold a transaction open while Graphviz runs.
    with view.form.catch_errors():
        drawing.lay_out()
    nearby = selection.nearby_runs(view)
    return render_dag_tab(view, selection, "graph", drawing=drawing, nearby_runs=nearby, without_run=without_run)
