"""What stands around a DAG's graph: its datasets, and the DAGs that it is tied to in either direction."""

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
from windward.web.core.security import requires
from windward.web.ui import assets, links, redirects
from windward.web.ui.components.drawing import Box, Drawing, Frame, shorten
from windward.web.ui.components.status import sorted_counts, stacked_bar
from windward.web.ui.dags import page
from windward.web.ui.dags.selection import GroupFolding, PageSelection, rows_by_group, selection_link, task_title
from windward.web.ui.view import CurrentView, View, ui_router


class _Neighbours:
    def __init__(self, view: View, drawing: Drawing, graph: Graph, key_of: Callable[[str], str]) -> None:
        """`key_of` gives the box that shows a task, which may be that of a folded group."""
        self._view, self._drawing, self._graph, self._key_of = view, drawing, graph, key_of
        self._first = [name for name, parents in graph.parents.items() if not parents]
        followed = {name for parents in graph.parents.values() for name in parents}
        self._last = [name for name in graph.tasks if name not in followed]
        #: Other DAGs get their box only with an arrow: an older run may lack the task that ties them.
        self._unplaced: dict[str, Box] = {}

    def add(self, dag: Dag) -> None:
        self._add_datasets(dag)
        for tie in assets.visible_dependencies(self._view):
            # One that ties a DAG to itself is drawn once, at the task that makes it.
            if tie.upstream == dag.dag_id and (tie.triggers or tie.downstream != dag.dag_id):
                other = self._dag(tie.downstream, "after", None if tie.triggers else tie.task_id)
                tasks = [tie.task_id] if tie.triggers else self._awaited(tie)
                self._join(((key, other) for key in self._keys(tasks)), assets.dependency_label(self._view, tie))
            elif tie.downstream == dag.dag_id:
                other = self._dag(tie.upstream, "before", tie.task_id if tie.triggers else None)
                tasks = self._first if tie.triggers else [tie.task_id]
                self._join(((other, key) for key in self._keys(tasks)), assets.dependency_label(self._view, tie))

    def _add_datasets(self, dag: Dag) -> None:
        # The tasks' datasets come from the graph, since a run's may be older than the DAG's.
        uses = [use for use in dag.spec.assets if not use.task_id]
        for spec in self._graph.spec.tasks:
            uses += [AssetUse(asset=asset, role="inlet", task_id=spec.task_id) for asset in spec.inlets]
            uses += [AssetUse(asset=asset, role="outlet", task_id=spec.task_id) for asset in spec.outlets]
        declared = {each.asset.uri: each for each in self._view.ctx.assets()} if uses else {}
        for use in uses:
            uri, is_written, sides = use.asset.uri, use.role == "outlet", declared.get(use.asset.uri)
            # One that is both read and written has a box on either side.
            self._drawing.boxes[box := f"{is_written}:{uri}"] = Box(
                uri, use.asset.title, ["dataset"], links.dataset(uri), self._view.words.say("Dataset")
            )
            tasks = self._keys([use.task_id] if use.task_id else self._first)
            self._join((key, box) if is_written else (box, key) for key in tasks)
            if sides and is_written:
                readers = [dag_id for dag_id, _ in sides.tasks("inlet") if dag_id != dag.dag_id]
                self._join((box, self._dag(dag_id, "after")) for dag_id in (*sides.consumers, *readers))
            elif sides:
                writers = [each for each in sides.tasks("outlet") if each[0] != dag.dag_id]
                self._join((self._dag(dag_id, "before", task_id), box) for dag_id, task_id in writers)

    def _awaited(self, tie: DagDependency) -> list[str]:
        """A group or a whole run is over when its last tasks are."""
        graph, found = self._graph, [name for name in tie.targets if name in self._graph.tasks]
        for group_id in (name for name in tie.targets if name in graph.groups):
            inside = graph.tasks_in(group_id)
            followed = {parent for name in inside for parent in graph.parents[name]}
            found += [name for name in inside if name not in followed]
        return found or self._last

    def _keys(self, task_ids: Iterable[str]) -> list[str]:
        return [self._key_of(name) for name in task_ids if name in self._graph.tasks]

    def _dag(self, dag_id: str, side: str, task_id: str | None = None) -> str:
        ctx = self._view.ctx
        detail = "DAG" if ctx.find_dag(dag_id) else self._view.words.say("No such DAG")
        box = Box(dag_id, ctx.display_name(dag_id), ["dag"], links.dag(dag_id, "graph", task=task_id), detail)
        self._unplaced[key := f"{side}:{dag_id}"] = box
        return key

    def _join(self, pairs: Iterable[tuple[str, str]], label: str = "") -> None:
        for at, ends in enumerate(pairs):
            for key in (key for key in ends if key not in self._drawing.boxes):
                self._drawing.boxes[key] = self._unplaced[key]
            self._drawing.tie(*ends, "" if at else label).styles = ["margin"]


router = ui_router()


@router.get("/dags/{dag_id}/graph")
@requires(Permission.READ)
def graph(view: CurrentView, dag_id: str) -> Response:
    if moved := redirects.redirect_airflow_2_tab(view, dag_id, "graph"):
        return moved
    wants_current = view.form.text("graph") == "current"
    focus, placed = PageSelection.of(view, dag_id, with_panel=not wants_current), None
    # A link to a task that has not run yet leads to the only graph that has it.
    is_new_task = focus.task_id and not focus.run_is_chosen and focus.task_id not in focus.graph.tasks
    without_run = focus.run is not None and bool(wants_current or is_new_task)
    if without_run:
        focus = focus.without_run(view)
    sketch = _Sketch(view, focus)
    view.ctx.close()  # Laying out can take a while.
    with view.form.attempt():
        placed = sketch.drawing.lay_out() if sketch.drawing.boxes else None
    choices = page.nearby_runs(view, focus)
    return page.render_dag_tab(
        view, focus, "graph", drawing=sketch.drawing, placed=placed, choices=choices, without_run=without_run
    )


class _Sketch:
    def __init__(self, view: View, focus: PageSelection) -> None:
        self._view, self._focus, self._graph = view, focus, focus.graph
        self._folding = GroupFolding(focus.graph, view.form, focus.task_id)
        self._tasks: dict[str, list[TaskInstance]] = defaultdict(list)
        for task in runs.task_instances(view.ctx.tx, focus.run.id) if focus.run else ():
            self._tasks[task.task_id].append(task)
        #: The selected task, with all that leads to it or follows it.
        self._related: set[str] = set()
        if (selected := focus.task_id) and selected in focus.graph.tasks:
            self._related = {selected, *focus.graph.upstream_of([selected]), *focus.graph.downstream_of([selected])}
        self.drawing = Drawing()
        self._add_tasks()
        self._add_arrows()
        _Neighbours(view, self.drawing, focus.graph, self._key).add(focus.dag)
        found = [key for key, box in self.drawing.boxes.items() if "found" in box.styles]
        self.drawing.trim(self._key(focus.task_id) if focus.task_id in self._graph.tasks else next(iter(found), None))
        for key, box in self.drawing.boxes.items():
            box.link = box.link or selection_link(view, task=key.removeprefix("task:"))

    def _key(self, task_id: str | None) -> str:
        group_id = self._folding.hiding(task_id or "")
        return f"group:{group_id}" if group_id else f"task:{task_id}"

    def _add_tasks(self) -> None:
        graph, selected, wanted = self._graph, self._focus.task_id, self._view.form.text("q").casefold()
        for line in rows_by_group(self._folding):
            members = [line.name] if line.spec else line.members
            if line.spec:
                key, box = f"task:{line.name}", self._of_task(line.spec)
            else:
                toggle, parent = self._view.link(**self._folding.toggled(line.name)), graph.groups[line.name].parent
                if not line.folded:
                    self.drawing.frames[line.name] = Frame(line.title, toggle, parent)
                    continue
                size = self._view.words.say("{count:task}", count=len(members))
                key, box = f"group:{line.name}", Box(line.name, line.title, ["group"], toggle, size, frame=parent)
            self._add_state(box, [task for name in members for task in self._tasks.get(name, ())])
            box.styles += ["chosen"] * (line.name == selected)
            box.styles += ["aside"] * bool(self._related and self._related.isdisjoint(members))
            box.styles += ["found"] * bool(wanted and any(wanted in name.casefold() for name in (*members, line.title)))
            self.drawing.boxes[key] = box

    def _of_task(self, spec: TaskSpec) -> Box:
        rule = spec.trigger_rule if spec.trigger_rule is not TriggerRule.ALL_SUCCESS else ""
        tag = "setup" if spec.is_setup else "teardown" if spec.is_teardown else rule
        title = task_title(spec) + " [ ]" * (spec.task_id in self._graph.lengths)
        return Box(spec.task_id, title, ["task"], "", shorten(spec.operator), tag=tag, frame=spec.group)

    def _add_state(self, box: Box, tasks: list[TaskInstance]) -> None:
        counts = Counter(task.state for task in tasks)
        box.state = sorted_counts(counts)[0][0] if tasks else TaskState.NONE
        box.styles += ["stuck"] * any(
            task.reason.needs_attention for task in tasks if task.reason and not task.ended_at
        )
        if "group" in box.styles or any(task.map_index != UNMAPPED for task in tasks):
            box.stack = stacked_bar(counts) if tasks else None
            box.remark = f"\N{MULTIPLICATION SIGN}{len(tasks):,}" if "task" in box.styles else ""
        elif tasks and tasks[0].started_at:
            box.remark = self._view.words.span((tasks[0].ended_at or self._view.ctx.now) - tasks[0].started_at)

    def _add_arrows(self) -> None:
        labels = {(each.upstream, each.downstream): each.label for each in self._graph.spec.labels}
        keys = {task_id: self._key(task_id) for task_id in self._graph.tasks}
        for child, parents in self._graph.parents.items():
            for parent in (each for each in parents if keys[each] != keys[child]):
                ends = [self.drawing.boxes[keys[name]] for name in (parent, child)]
                arrow = self.drawing.tie(keys[parent], keys[child], labels.get((parent, child), ""))
                arrow.styles = ["untaken"] * any(box.state is TaskState.SKIPPED for box in ends)
                if self._related:
                    arrow.styles.append("aside" if any("aside" in box.styles for box in ends) else "related")
