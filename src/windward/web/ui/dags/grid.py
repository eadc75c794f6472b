"""The Grid and Tree tabs, which have a row for each task and a column for each run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import quote

from fastapi import Response
from markupsafe import Markup, escape

from windward import timetables
from windward.engine.graph import Graph
from windward.model.access import Permission
from windward.model.i18n import Phrase
from windward.model.reasons import ReasonCode
from windward.model.records import Dag, Run, TaskInstance
from windward.model.spec import TaskSpec
from windward.model.states import RunType, TaskState
from windward.queries import dag_code, runs, why
from windward.queries.runs import Counts
from windward.web.ui import navigation
from windward.web.ui.components import status
from windward.web.ui.components.forms import paginate
from windward.web.ui.components.status import WORST_FIRST, describe_counts, sorted_counts, stacked_bar
from windward.web.ui.dags.page import CollapsedGroups, PageSelection, TaskRow, render_dag_tab, selection_link
from windward.web.ui.i18n import STATE_LABELS
from windward.web.ui.view import CurrentView, UiRouter, View, first_line

router = UiRouter()

RUNS = 40
#: An open page keeps its old columns as new runs arrive, so that nothing moves under the pointer, up to this many.
MAX_RUNS = 120
_NEWER_THAN_SELECTED = 8
#: A date label is about this many columns wide.
_LABEL_WIDTH = 4
_NOT_RUN = (TaskState.NONE, TaskState.UPSTREAM_FAILED, TaskState.SKIPPED, TaskState.REMOVED)
#: The minimum share of a mixed cell that its worst state fills, however few instances have that state.
_FAILED_SHARE, _WORST_SHARE = 0.8, 0.5
ROWS = 100


class Column(NamedTuple):
    """One run in the grid."""

    run: Run
    duration: timedelta | None
    #: The duration as a share of the longest that is shown.
    share: float
    label: str
    #: The code versions that the run used, and whether they differ from those of the run before.
    versions: list[int]
    changes_version: bool
    #: Whether a scheduled run is missing just before this one.
    follows_a_gap: bool


class RunWindow(NamedTuple):
    """The runs that the grid shows."""

    columns: list[Column]
    longest: timedelta
    #: The keys of the last runs of the previous and next windows.
    older: int | None
    newer: int | None
    is_latest: bool


class _CellContent(NamedTuple):
    """The CSS classes, escaped state label and inner HTML of a cell."""

    styles: str
    label: str
    content: str = ""
    #: Whether the label has counts, and so is also shown on hover.
    has_tooltip: bool = False


class Cells:
    """Renders the grid's cells. A page has thousands, which would be too slow in a template."""

    def __init__(
        self, view: View, selection: PageSelection, groups: CollapsedGroups, window: RunWindow, rows: Sequence[TaskRow]
    ) -> None:
        self._view, self._selection, self._groups = view, selection, groups
        has_selection = selection.run_is_explicit or selection.task_id
        self._selected = selection.run.id if selection.run and has_selection else None
        self._columns = {column.run.id: self._column_parts(column) for column in window.columns}
        self._stored_cells: dict[tuple[int, str], list[runs.GridCell]] = defaultdict(list)
        for cell in runs.grid_cells(view.ctx.tx, self._columns.keys(), {row.name for row in rows if row.spec}):
            self._stored_cells[cell.run, cell.task_id].append(cell)
        active = [column.run.id for column in window.columns if not column.run.ended_at]
        self._stuck = runs.stuck_tasks(view.ctx.tx, active)
        labels = {state: str(escape(view.i18n.state(state))) for state in STATE_LABELS}
        self._plain_cells = {state: _CellContent(f"s-{state}", label) for state, label in labels.items()}

    def render(self, row: TaskRow) -> Markup:
        """Return the `<td>` elements of one row."""
        by_run = self._row_cells(row)
        changes = {"task": row.name} if row.spec else {"task": None, **self._groups.toggled(row.name)}
        url = selection_link(self._view, run=None, **changes)
        url, name = str(escape(url + ("&" if "?" in url else "?"))), str(escape(row.name))
        stuck = {key for key, task_id in self._stuck if task_id == row.name or task_id in row.members}
        cells = []
        for key, (td, run_id, date) in self._columns.items():
            if not (cell := by_run.get(key)):
                cells.append(f"{td}</td>")
                continue
            styles = f"{cell.styles} stuck" if key in stuck else cell.styles
            extra = f' title="{cell.label}"' if cell.has_tooltip else ""
            if key == self._selected and row.name == self._selection.task_id:
                extra += ' aria-current="true"'
            cells.append(
                f'{td}<a class="mark {styles}" href="{url}run={run_id}" tabindex="-1" '
                f'aria-label="{name}, {date}, {cell.label}"{extra}>{cell.content}</a></td>'
            )
        return Markup("".join(cells))

    def _column_parts(self, column: Column) -> tuple[str, str, str]:
        """Return what all cells of a column share: the opening tag, the URL-quoted run id and the date."""
        run = column.run
        classes = {"chosen": run.id == self._selected, "gap": column.follows_a_gap}
        styles = " ".join(name for name, applies in classes.items() if applies)
        date = self._view.i18n.format_time(run.logical_date or run.run_after, seconds=False)
        return f'<td class="{styles}">' if styles else "<td>", quote(run.run_id, safe=":"), date

    def _row_cells(self, row: TaskRow) -> dict[int, _CellContent]:
        """Return a row's non-empty cells, by run key."""
        if row.spec:
            stored = {key: self._stored_cells.get((key, row.name)) for key in self._columns}
            return {key: self._task_cell(found) for key, found in stored.items() if found}
        if not row.collapsed:
            return {}
        tx, keys = self._view.ctx.tx, self._columns.keys()
        retried = {task.run for task in runs.retried_instances(tx, keys, row.members)}
        counts = runs.task_counts(tx, keys, row.members)
        return {key: self._summary_cell(of_run, retried=key in retried) for key, of_run in counts.items()}

    def _task_cell(self, found: list[runs.GridCell]) -> _CellContent:
        if found[0].mapped or len(found) > 1:
            retried = any(cell.retried and cell.state is TaskState.SUCCESS for cell in found)
            return self._summary_cell(Counter({cell.state: cell.instances for cell in found}), retried=retried)
        if found[0].state is TaskState.SUCCESS and found[0].retried:
            label = self._view.i18n.html("success on try {number}", number=found[0].tries)
            return _CellContent("s-success retried", str(label))
        return self._plain_cells[found[0].state]

    def _summary_cell(self, counts: Counts, *, retried: bool) -> _CellContent:
        """Return the cell for the instances of a mapped task or a collapsed group."""
        worst, label = sorted_counts(counts)[0][0], describe_counts(self._view.i18n, counts)
        styles = f"s-{worst}"
        if retried:
            styles += " retried"
            label = self._view.i18n.translate("{counts}, some after a retry", counts=label)
        label, count = str(escape(label)), f"<b>{_abbreviate(counts[worst])}</b>"
        if len(counts) == 1:
            # A task that has not run may not be expanded yet, so its count would mislead.
            return _CellContent(f"alike {styles}", label, "" if worst in _NOT_RUN else count, has_tooltip=True)
        share = _FAILED_SHARE if worst is TaskState.FAILED else _WORST_SHARE
        bar = stacked_bar(counts, worst_share=share)
        return _CellContent(f"many {styles}", label, f"{bar}{count}", has_tooltip=True)


@router.get("/dags/{dag_id}/grid", Permission.READ)
def grid(view: CurrentView, dag_id: str) -> Response:
    if redirect := navigation.redirect_airflow_2_tab(view, dag_id, "grid"):
        return redirect
    selection = PageSelection.of(view, dag_id, with_panel=True)
    # The rows come from the DAG's current graph, so that they do not change with the selected run.
    groups = CollapsedGroups(view.ctx.graph(selection.dag), view.form, selection.task_id)
    rows = _flat_rows(groups.graph.spec.tasks) if _is_filtered(view) else groups.rows()
    return _render(view, selection, "grid", groups, rows)


@router.get("/dags/{dag_id}/tree", Permission.READ)
def tree(view: CurrentView, dag_id: str) -> Response:
    selection = PageSelection.of(view, dag_id, with_panel=True)
    graph, upwards = selection.graph, view.form.text("direction", view.preference("direction")) == "up"
    rows = _flat_rows(graph.spec.tasks) if _is_filtered(view) else rows_by_dependency(graph, upwards=upwards)
    response = _render(view, selection, "tree", CollapsedGroups(graph, view.form, None), rows, upwards=upwards)
    if view.form.text("direction"):
        view.set_preference(response, "direction", "up" if upwards else "down")
    return response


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


def _flat_rows(specs: Iterable[TaskSpec]) -> list[TaskRow]:
    return [TaskRow(spec.task_id, spec.display_name or spec.task_id, spec=spec) for spec in specs]


def _run_window(view: View, selection: PageSelection) -> RunWindow:
    """Return the runs from `since` to `until` in the query, or else the latest, or those around the selected run."""
    tx, dag_id = view.ctx.tx, selection.dag.dag_id
    first, last = _run_in_query(view, dag_id, "since"), _run_in_query(view, dag_id, "until")
    shown = runs.runs_before(tx, dag_id, last, MAX_RUNS if first else RUNS, first)
    shown = shown or runs.runs_before(tx, dag_id, None, RUNS)
    if not last and selection.run and selection.run.id not in {run.id for run in shown}:
        last = [selection.run, *runs.runs_after(tx, selection.run, _NEWER_THAN_SELECTED)][-1]
        shown = runs.runs_before(tx, dag_id, last, RUNS)
    earlier = runs.runs_before(tx, dag_id, shown[0], 2)[:-1] if shown else []
    later = runs.runs_after(tx, last, RUNS) if last else []
    durations = [(run.ended_at or view.ctx.now) - run.started_at if run.started_at else None for run in shown]
    longest = max(filter(None, durations), default=timedelta(0))
    labels, gaps = _date_labels(view, shown), _find_gaps(selection.dag, shown)
    versions = dag_code.versions_of_runs(view.ctx, shown)
    columns: list[Column] = []
    for run, duration, label, follows_a_gap in zip(shown, durations, labels, gaps, strict=True):
        numbers = [version.number for version in versions[run.id]]
        changes_version = bool(columns) and numbers != columns[-1].versions
        share = duration / longest if duration else 0
        columns.append(Column(run, duration, share, label, numbers, changes_version, follows_a_gap))
    older = earlier[0].id if earlier else None
    newer = later[-1].id if len(later) == RUNS else None
    return RunWindow(columns, longest, older, newer, is_latest=not later)


def _run_in_query(view: View, dag_id: str, parameter: str) -> Run | None:
    key = view.form.number(parameter)
    return next((run for run in runs.runs_by_key(view.ctx.tx, [key] if key else []) if run.dag_id == dag_id), None)


def _date_labels(view: View, found: list[Run]) -> list[str]:
    """Return a label for each run. Every few columns have one: the date if it has changed, or else the time."""
    labels, day = [""] * len(found), None
    for index in range(0, len(found), _LABEL_WIDTH):
        date = view.i18n.to_local(found[index].logical_date or found[index].run_after)
        if date.year != (day.year if day else view.ctx.now.year):
            labels[index] = f"{date:%Y-%m-%d}"
        else:
            labels[index] = f"{date:%H:%M}" if date.date() == day else f"{date:%m-%d}"
        day = date.date()
    return labels


def _find_gaps(dag: Dag, found: list[Run]) -> list[bool]:
    """Return, for each run, whether a scheduled run is missing just before it."""
    gaps, expected = [], None
    for run in found:
        date = run.logical_date if run.run_type in (RunType.SCHEDULED, RunType.BACKFILL) else None
        gaps.append(bool(date and expected and expected < date))
        if date or (expected and run.logical_date == expected):
            expected = timetables.next_logical_date(dag.spec.timing.schedule, date or expected or run.run_after)
    return gaps


def _abbreviate(count: int) -> str:
    return str(count) if count < 1000 else f"{count // 1000}k"


def _is_filtered(view: View) -> bool:
    return bool(view.form.text("q") or view.form.text("state"))


def _tasks_outside_graph(view: View, selection: PageSelection, shown: Graph, window: RunWindow) -> list[TaskSpec]:
    """Return the tasks that the DAG or a visible run has, but that the graph behind the rows lacks."""
    ctx = view.ctx
    removed = runs.removed_task_ids(ctx.tx, [column.run.id for column in window.columns])
    specs = {task_id: TaskSpec(task_id=task_id, operator="") for task_id in removed}
    owners: list[Run | Dag] = [*(column.run for column in window.columns), selection.dag]
    for owner in {owner.graph: owner for owner in owners}.values():
        specs |= ctx.graph(owner).tasks
    return [spec for task_id, spec in specs.items() if task_id not in shown.tasks]


def _render(
    view: View, selection: PageSelection, tab: str, groups: CollapsedGroups, rows: list[TaskRow], **extra: object
) -> Response:
    window = _run_window(view, selection)
    rows = rows + _flat_rows(_tasks_outside_graph(view, selection, groups.graph, window))
    wanted = view.form.text("q").casefold()
    if wanted:
        rows = [row for row in rows if wanted in f"{row.name} {row.title}".casefold()]
    state = view.form.choice("state", ["", *TaskState])
    if selection.run and state:
        having = {task.task_id for task in runs.task_instances(view.ctx.tx, selection.run.id) if task.state == state}
        rows = [row for row in rows if row.name in having]
    selected_index = next((index for index, row in enumerate(rows) if row.name == selection.task_id), 0)
    page = paginate(view.form, rows, ROWS, selected_index)
    has_selection = selection.run_is_explicit or selection.task_id
    latest = window.columns[-1].run if window.columns and not has_selection else None
    return render_dag_tab(
        view,
        selection,
        tab,
        page=page,
        window=window,
        collapsed_groups=groups,
        current_tasks=view.ctx.graph(selection.dag).tasks,
        cells=Cells(view, selection, groups, window, page.rows),
        summaries=_task_summaries(view, latest, page.rows) if latest else {},
        **extra,
    )


def _task_summaries(view: View, run: Run, rows: Sequence[TaskRow]) -> dict[str, tuple[TaskState, object]]:
    """Return each task's worst state in a run, with its error, its reason or else its duration."""
    ctx, task_ids = view.ctx, [row.name for row in rows if row.spec]
    by_task: dict[str, list[TaskInstance]] = defaultdict(list)
    for task in why.with_blocking_upstream(ctx.tx, run, runs.instances(ctx.tx, run.id, task_ids)):
        by_task[task.task_id].append(task)
    worst = [min(instances, key=lambda task: WORST_FIRST.index(task.state)) for instances in by_task.values()]
    attempts = runs.last_attempts(ctx.tx, [task for task in worst if task.state is TaskState.FAILED])
    summaries = {}
    for task in worst:
        instances, attempt = by_task[task.task_id], attempts.get(task.key)
        summary: object = None
        if attempt and attempt.failure:
            summary = first_line(view.mask(str(attempt.failure)))
        elif task.reason and task.reason.code is ReasonCode.TRIGGER_RULE:
            summary = Phrase("{state} after {task}", state=STATE_LABELS[task.state], task=task.reason.subject)
        elif task.reason:
            summary = status.localize_reason(ctx, task) or task.reason.phrase
        elif task.started_at and len(instances) == 1:
            summary = (task.ended_at or ctx.now) - task.started_at
        if len(instances) > 1:
            counts = describe_counts(view.i18n, Counter(instance.state for instance in instances))
            summary = f"{counts} · {view.i18n.to_text(summary)}" if summary else counts
        summaries[task.task_id] = (task.state, summary)
    return summaries
