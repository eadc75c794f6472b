"""One run as a graph, with the datasets and other DAGs that it touches at the margins."""

from collections import Counter, defaultdict

from fastapi import Response

from windward.model.access import Right
from windward.model.records import UNMAPPED, TaskInstance
from windward.model.spec import TaskSpec
from windward.model.states import TaskState, TriggerRule
from windward.store import runs
from windward.web.guard import needs
from windward.web.pages import dag_page, redirects
from windward.web.pages.counts import in_order, stack
from windward.web.pages.drawing import Box, Drawing, Frame, clipped
from windward.web.pages.focus import Focus, selecting
from windward.web.pages.margins import Margins
from windward.web.pages.outline import Folding, by_group, title_of
from windward.web.pages.view import View, Viewing, routes

router = routes()


@router.get("/dags/{dag_id}/graph")
@needs(Right.READ)
def graph(view: Viewing, dag_id: str) -> Response:
    if moved := redirects.of_airflow_2(view, dag_id, "graph"):
        return moved
    wants_current = view.form.text("graph") == "current"
    focus, placed = Focus.of(view, dag_id, with_panel=not wants_current), None
    # A link to a task that has not run yet leads to the only graph that has it.
    is_new_task = focus.task_id and not focus.run_is_chosen and focus.task_id not in focus.graph.tasks
    without_run = focus.run is not None and bool(wants_current or is_new_task)
    if without_run:
        focus = focus.without_run(view)
    sketch = _Sketch(view, focus)
    view.visit.close()  # Laying out can take a while.
    with view.form.attempt():
        placed = sketch.drawing.lay_out() if sketch.drawing.boxes else None
    choices = dag_page.runs_near(view, focus)
    return dag_page.render(
        view, focus, "graph", drawing=sketch.drawing, placed=placed, choices=choices, without_run=without_run
    )


class _Sketch:
    def __init__(self, view: View, focus: Focus) -> None:
        self._view, self._focus, self._graph = view, focus, focus.graph
        self._folding = Folding(focus.graph, view.form, focus.task_id)
        self._tasks: dict[str, list[TaskInstance]] = defaultdict(list)
        for task in runs.tasks(view.visit.tx, focus.run.id) if focus.run else ():
            self._tasks[task.task_id].append(task)
        #: The selected task, with all that leads to it or follows it.
        self._related: set[str] = set()
        if (selected := focus.task_id) and selected in focus.graph.tasks:
            self._related = {selected, *focus.graph.upstream_of([selected]), *focus.graph.downstream_of([selected])}
        self.drawing = Drawing()
        self._add_tasks()
        self._add_arrows()
        Margins(view, self.drawing, focus.graph, self._key).add(focus.dag)
        found = [key for key, box in self.drawing.boxes.items() if "found" in box.styles]
        self.drawing.trim(self._key(focus.task_id) if focus.task_id in self._graph.tasks else next(iter(found), None))
        for key, box in self.drawing.boxes.items():
            box.link = box.link or selecting(view, task=key.removeprefix("task:"))

    def _key(self, task_id: str | None) -> str:
        group_id = self._folding.hiding(task_id or "")
        return f"group:{group_id}" if group_id else f"task:{task_id}"

    def _add_tasks(self) -> None:
        graph, selected, wanted = self._graph, self._focus.task_id, self._view.form.text("q").casefold()
        for line in by_group(self._folding):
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
        title = title_of(spec) + " [ ]" * (spec.task_id in self._graph.lengths)
        return Box(spec.task_id, title, ["task"], "", clipped(spec.operator), tag=tag, frame=spec.group)

    def _add_state(self, box: Box, tasks: list[TaskInstance]) -> None:
        counts = Counter(task.state for task in tasks)
        box.state = in_order(counts)[0][0] if tasks else TaskState.NONE
        box.styles += ["stuck"] * any(task.reason.needs_a_person for task in tasks if task.reason and not task.ended_at)
        if "group" in box.styles or any(task.map_index != UNMAPPED for task in tasks):
            box.stack = stack(counts) if tasks else None
            box.remark = f"\N{MULTIPLICATION SIGN}{len(tasks):,}" if "task" in box.styles else ""
        elif tasks and tasks[0].started_at:
            box.remark = self._view.words.span((tasks[0].ended_at or self._view.visit.now) - tasks[0].started_at)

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
