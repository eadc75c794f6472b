"""The grid and the tree: tasks down, runs across."""

from collections.abc import Sequence

from fastapi import Response

from windward.engine.graph import Graph
from windward.model.access import Right
from windward.model.phrases import Phrase
from windward.model.reasons import Why
from windward.model.records import Dag, Run, TaskInstance
from windward.model.spec import TaskSpec
from windward.model.states import TaskState
from windward.scheduler.reading import why
from windward.store import runs, summaries
from windward.web.guard import needs
from windward.web.pages import causes, columns, dag_page, outline, redirects
from windward.web.pages.cells import Cells
from windward.web.pages.counts import WORST_FIRST, in_words
from windward.web.pages.focus import Focus
from windward.web.pages.outline import Folding, Line
from windward.web.pages.paging import window
from windward.web.pages.prose import brief
from windward.web.pages.view import View, Viewing, routes
from windward.web.pages.words import STATES

router = routes()

ROWS = 100


@router.get("/dags/{dag_id}/grid")
@needs(Right.READ)
def grid(view: Viewing, dag_id: str) -> Response:
    if moved := redirects.of_airflow_2(view, dag_id, "grid"):
        return moved
    focus = Focus.of(view, dag_id, with_panel=True)
    # The rows serve every run across, so they do not change with the selected one.
    folding = Folding(view.visit.graph(focus.dag), view.form, focus.task_id)
    lines = outline.flat(folding.graph.spec.tasks) if _is_filtered(view) else outline.by_group(folding)
    return _page(view, focus, "grid", folding, lines)


@router.get("/dags/{dag_id}/tree")
@needs(Right.READ)
def tree(view: Viewing, dag_id: str) -> Response:
    focus = Focus.of(view, dag_id, with_panel=True)
    upwards = view.form.text("direction", view.preference("direction")) == "up"
    lines = (
        outline.flat(focus.graph.spec.tasks)
        if _is_filtered(view)
        else outline.by_dependency(focus.graph, upwards=upwards)
    )
    response = _page(view, focus, "tree", Folding(focus.graph, view.form, None), lines, upwards=upwards)
    if view.form.text("direction"):
        view.keep_preference(response, "direction", "up" if upwards else "down")
    return response


def _is_filtered(view: View) -> bool:
    return bool(view.form.text("q") or view.form.text("state"))


def _other_tasks(view: View, focus: Focus, shown: Graph, across: columns.Columns) -> list[TaskSpec]:
    """Return the tasks that the DAG or a run on show has, and the graph that gives the rows lacks."""
    visit = view.visit
    removed = summaries.removed_task_ids(visit.tx, [column.run.id for column in across.columns])
    specs = {task_id: TaskSpec(task_id=task_id, operator="") for task_id in removed}
    owners: list[Run | Dag] = [*(column.run for column in across.columns), focus.dag]
    for owner in {owner.graph: owner for owner in owners}.values():
        specs |= visit.graph(owner).tasks
    return [spec for task_id, spec in specs.items() if task_id not in shown.tasks]


def _page(view: View, focus: Focus, tab: str, folding: Folding, lines: list[Line], **more: object) -> Response:
    across = columns.of(view, focus)
    lines = lines + outline.flat(_other_tasks(view, focus, folding.graph, across))
    wanted = view.form.text("q").casefold()
    lines = [line for line in lines if wanted in f"{line.name} {line.title}".casefold()] if wanted else lines
    if focus.run and (state := view.form.choice("state", ["", *TaskState])):
        having = {task.task_id for task in runs.tasks(view.visit.tx, focus.run.id) if task.state == state}
        lines = [line for line in lines if line.name in having]
    page = window(view.form, lines, ROWS, next((at for at, line in enumerate(lines) if line.name == focus.task_id), 0))
    latest = across.columns[-1].run if across.columns and not focus.run_is_chosen and not focus.task_id else None
    return dag_page.render(
        view,
        focus,
        tab,
        page=page,
        across=across,
        folding=folding,
        current_tasks=view.visit.graph(focus.dag).tasks,
        cells=Cells(view, focus, folding, across.columns, page.rows),
        remarks=_remarks(view, latest, page.rows) if latest else {},
        **more,
    )


def _remarks(view: View, run: Run, lines: Sequence[Line]) -> dict[str, tuple[TaskState, object]]:
    """For each task: how long it took in a run, or why it failed or waits."""
    tx, task_ids = view.visit.tx, [line.name for line in lines if line.spec]
    found: dict[str, list[TaskInstance]] = {}
    for task in why.naming_stuck_parents(tx, run, summaries.tasks(tx, run.id, task_ids)):
        found.setdefault(task.task_id, []).append(task)
    worst = [min(each, key=lambda task: WORST_FIRST.index(task.state)) for each in found.values()]
    attempts = runs.last_attempts(
        tx, [task for task in worst if task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY)]
    )

    def remark(task: TaskInstance) -> object:
        if task.state is TaskState.FAILED and (attempt := attempts.get(task.key)) and attempt.failure:
            return brief(view.masked(str(attempt.failure)))
        if task.reason and task.reason.code is Why.TRIGGER_RULE:
            return Phrase("{state} after {task}", state=STATES[task.state], task=task.reason.subject)
        if task.reason:
            return causes.reworded(view.visit, task) or task.reason.phrase
        if task.started_at and len(found[task.task_id]) == 1:
            return (task.ended_at or view.visit.now) - task.started_at
        return None

    def counted(task: TaskInstance) -> object:
        if len(instances := found[task.task_id]) == 1:
            return remark(task)
        counts, said = in_words(view.words, summaries.Counts(each.state for each in instances)), remark(task)
        return f"{counts} · {view.words.text(said)}" if said else counts

    return {task.task_id: (task.state, counted(task)) for task in worst}
