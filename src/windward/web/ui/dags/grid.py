"""The runs across the top of the grid and the tree."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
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
from windward.web.core.security import requires
from windward.web.ui import redirects
from windward.web.ui.components import status
from windward.web.ui.components.forms import paginate
from windward.web.ui.components.status import WORST_FIRST, describe_counts, sorted_counts, stacked_bar
from windward.web.ui.dags import page as dag_page
from windward.web.ui.dags import selection
from windward.web.ui.dags.selection import GroupFolding, PageSelection, TaskRow, selection_link
from windward.web.ui.i18n import STATE_LABELS
from windward.web.ui.templating import first_line
from windward.web.ui.view import CurrentView, View, ui_router

RUNS = 40
#: A page that stays open gains runs and loses none, so that nothing moves under the pointer. This is the end of that.
MOST_RUNS = 120
_NEWER_THAN_SELECTED = 8
#: A date takes up about this many columns.
_LABEL_WIDTH = 4


@dataclass(frozen=True)
class Column:
    run: Run
    length: timedelta | None
    #: Of the longest.
    share: float
    label: str
    #: The numbers of the code versions that it ran, and whether the run before it ran others.
    versions: list[int]
    changes_version: bool
    follows_a_gap: bool


@dataclass(frozen=True)
class Columns:
    columns: list[Column]
    longest: timedelta
    #: The keys with which the windows on either side end.
    older: int | None
    newer: int | None
    is_latest: bool


def _run_columns(view: View, focus: PageSelection) -> Columns:
    tx, dag_id = view.ctx.tx, focus.dag.dag_id
    last, first = (_run(view, focus.dag, name) for name in ("until", "since"))
    found = runs.runs_before(tx, dag_id, last, MOST_RUNS if first else RUNS, first) or runs.runs_before(
        tx, dag_id, None, RUNS
    )
    if not last and focus.run and focus.run.id not in {run.id for run in found}:
        last = [focus.run, *runs.runs_after(tx, focus.run, _NEWER_THAN_SELECTED)][-1]
        found = runs.runs_before(tx, dag_id, last, RUNS)
    earlier = runs.runs_before(tx, dag_id, found[0], 2)[:-1] if found else []
    later = runs.runs_after(tx, last, RUNS) if last else []
    lengths = [(run.ended_at or view.ctx.now) - run.started_at if run.started_at else None for run in found]
    longest = max(filter(None, lengths), default=timedelta(0))

    versions = dag_code.versions_of_runs(view.ctx, found)
    numbers = [[version.number for version in versions[run.id]] for run in found]
    columns = [
        Column(
            run,
            length,
            length / longest if length else 0,
            label,
            number,
            at > 0 and number != numbers[at - 1],
            gap,
        )
        for at, (run, length, label, number, gap) in enumerate(
            zip(found, lengths, _labels(view, found), numbers, _gaps(focus.dag, found), strict=True)
        )
    ]
    return Columns(
        columns, longest, earlier[0].id if earlier else None, later[-1].id if len(later) == RUNS else None, not later
    )


def _run(view: View, dag: Dag, name: str) -> Run | None:
    key = view.form.number(name)
    return next((run for run in runs.runs_by_key(view.ctx.tx, [key] if key else []) if run.dag_id == dag.dag_id), None)


def _labels(view: View, found: list[Run]) -> list[str]:
    """For every few columns: the day if it is a new one, and else the time."""
    labels, day = [""] * len(found), None
    for at in range(0, len(found), _LABEL_WIDTH):
        date = view.words.local(found[at].logical_date or found[at].run_after)
        other_year = date.year != (day.year if day else view.ctx.now.year)
        labels[at] = date.strftime("%Y-%m-%d" if other_year else "%m-%d" if date.date() != day else "%H:%M")
        day = date.date()
    return labels


def _gaps(dag: Dag, found: list[Run]) -> list[bool]:
    """Whether the schedule has a date with no run just before each."""
    gaps, expected = [], None
    for run in found:
        date = run.logical_date if run.run_type in (RunType.SCHEDULED, RunType.BACKFILL) else None
        gaps.append(bool(date and expected and expected < date))
        if date or (expected and run.logical_date == expected):
            expected = timetables.next_logical_date(dag.spec.timing.schedule, date or expected or run.run_after)
    return gaps


_NOT_RUN = (TaskState.NONE, TaskState.UPSTREAM_FAILED, TaskState.SKIPPED, TaskState.REMOVED)
#: The least part of a mixed cell that its worst state fills, however few instances have it.
_FAILED_SHARE, _WORST_SHARE = 0.8, 0.5


class _Look(NamedTuple):
    styles: str
    #: Its state, in words.
    said: str
    content: str = ""
    #: Whether the words are needed on hover too, since they hold counts.
    is_counted: bool = False


class Cells:
    def __init__(
        self,
        view: View,
        focus: PageSelection,
        folding: GroupFolding,
        columns: Sequence[Column],
        lines: Sequence[TaskRow],
    ) -> None:
        self._view, self._focus, self._folding = view, focus, folding
        self._selected = focus.run.id if focus.run and (focus.run_is_chosen or focus.task_id) else None
        self._columns = {column.run.id: self._parts_of(column) for column in columns}
        self._found: dict[tuple[int, str], list[runs.GridCell]] = defaultdict(list)
        for cell in runs.grid_cells(view.ctx.tx, self._columns.keys(), {line.name for line in lines if line.spec}):
            self._found[cell.run, cell.task_id].append(cell)
        self._stuck = runs.stuck_tasks(view.ctx.tx, [column.run.id for column in columns if not column.run.ended_at])
        self._plain = {state: _Look(f"s-{state}", str(escape(view.words.state(state)))) for state in STATE_LABELS}

    def of(self, line: TaskRow) -> Markup:
        looks = self._looks(line)
        changes = {"task": line.name} if line.spec else {"task": None, **self._folding.toggled(line.name)}
        address = selection_link(self._view, run=None, **changes)
        address, name = str(escape(address + ("&" if "?" in address else "?"))), str(escape(line.name))
        stuck = {key for key, task_id in self._stuck if task_id == line.name or task_id in line.members}
        cells = []
        for key, (td, run_id, date) in self._columns.items():
            if not (look := looks.get(key)):
                cells.append(f"{td}</td>")
                continue
            styles = f"{look.styles} stuck" if key in stuck else look.styles
            more = f' title="{look.said}"' if look.is_counted else ""
            if key == self._selected and line.name == self._focus.task_id:
                more += ' aria-current="true"'
            cells.append(
                f'{td}<a class="mark {styles}" href="{address}run={run_id}" tabindex="-1" '
                f'aria-label="{name}, {date}, {look.said}"{more}>{look.content}</a></td>'
            )
        return Markup("".join(cells))

    def _parts_of(self, column: Column) -> tuple[str, str, str]:
        """What all its cells share: their opening tag, the run's id for an address, and its date."""
        run = column.run
        styles = " ".join(
            name for name, holds in (("chosen", run.id == self._selected), ("gap", column.follows_a_gap)) if holds
        )
        date = self._view.words.clock(run.logical_date or run.run_after, seconds=False)
        return f'<td class="{styles}">' if styles else "<td>", quote(run.run_id, safe=":"), date

    def _looks(self, line: TaskRow) -> dict[int, _Look]:
        if line.spec:
            return {key: self._of_task(found) for key in self._columns if (found := self._found.get((key, line.name)))}
        if not line.folded:
            return {}
        tx, keys = self._view.ctx.tx, self._columns.keys()
        retried = {task.run for task in runs.retried_instances(tx, keys, line.members)}
        counts = runs.task_counts(tx, keys, line.members)
        return {key: self._of_many(of_run, retried=key in retried) for key, of_run in counts.items()}

    def _of_task(self, found: list[runs.GridCell]) -> _Look:
        if found[0].mapped or len(found) > 1:
            retried = any(cell.retried and cell.state is TaskState.SUCCESS for cell in found)
            return self._of_many(Counter({cell.state: cell.instances for cell in found}), retried=retried)
        if found[0].state is TaskState.SUCCESS and found[0].retried:
            return _Look(
                "s-success retried", str(self._view.words.html("success on try {number}", number=found[0].tries))
            )
        return self._plain[found[0].state]

    def _of_many(self, counts: Counts, *, retried: bool) -> _Look:
        worst, said = sorted_counts(counts)[0][0], describe_counts(self._view.words, counts)
        styles = f"s-{worst}"
        if retried:
            styles += " retried"
            said = self._view.words.say("{counts}, some after a retry", counts=said)
        said, count = str(escape(said)), f"<b>{_short(counts[worst])}</b>"
        if len(counts) == 1:
            # What has not run may not have been expanded either, so its count would mislead.
            return _Look(f"alike {styles}", said, "" if worst in _NOT_RUN else count, is_counted=True)
        share = _FAILED_SHARE if worst is TaskState.FAILED else _WORST_SHARE
        return _Look(f"many {styles}", said, f"{stacked_bar(counts, worst_share=share)}{count}", is_counted=True)


def _short(count: int) -> str:
    return str(count) if count < 1000 else f"{count // 1000}k"


router = ui_router()

ROWS = 100


@router.get("/dags/{dag_id}/grid")
@requires(Permission.READ)
def grid(view: CurrentView, dag_id: str) -> Response:
    if moved := redirects.redirect_airflow_2_tab(view, dag_id, "grid"):
        return moved
    focus = PageSelection.of(view, dag_id, with_panel=True)
    # The rows serve every run across, so they do not change with the selected one.
    folding = GroupFolding(view.ctx.graph(focus.dag), view.form, focus.task_id)
    lines = selection.flat_rows(folding.graph.spec.tasks) if _is_filtered(view) else selection.rows_by_group(folding)
    return _page(view, focus, "grid", folding, lines)


@router.get("/dags/{dag_id}/tree")
@requires(Permission.READ)
def tree(view: CurrentView, dag_id: str) -> Response:
    focus = PageSelection.of(view, dag_id, with_panel=True)
    upwards = view.form.text("direction", view.preference("direction")) == "up"
    lines = (
        selection.flat_rows(focus.graph.spec.tasks)
        if _is_filtered(view)
        else selection.rows_by_dependency(focus.graph, upwards=upwards)
    )
    response = _page(view, focus, "tree", GroupFolding(focus.graph, view.form, None), lines, upwards=upwards)
    if view.form.text("direction"):
        view.keep_preference(response, "direction", "up" if upwards else "down")
    return response


def _is_filtered(view: View) -> bool:
    return bool(view.form.text("q") or view.form.text("state"))


def _other_tasks(view: View, focus: PageSelection, shown: Graph, across: Columns) -> list[TaskSpec]:
    """Return the tasks that the DAG or a run on show has, and the graph that gives the rows lacks."""
    ctx = view.ctx
    removed = runs.removed_task_ids(ctx.tx, [column.run.id for column in across.columns])
    specs = {task_id: TaskSpec(task_id=task_id, operator="") for task_id in removed}
    owners: list[Run | Dag] = [*(column.run for column in across.columns), focus.dag]
    for owner in {owner.graph: owner for owner in owners}.values():
        specs |= ctx.graph(owner).tasks
    return [spec for task_id, spec in specs.items() if task_id not in shown.tasks]


def _page(
    view: View, focus: PageSelection, tab: str, folding: GroupFolding, lines: list[TaskRow], **more: object
) -> Response:
    across = _run_columns(view, focus)
    lines = lines + selection.flat_rows(_other_tasks(view, focus, folding.graph, across))
    wanted = view.form.text("q").casefold()
    lines = [line for line in lines if wanted in f"{line.name} {line.title}".casefold()] if wanted else lines
    if focus.run and (state := view.form.choice("state", ["", *TaskState])):
        having = {task.task_id for task in runs.task_instances(view.ctx.tx, focus.run.id) if task.state == state}
        lines = [line for line in lines if line.name in having]
    page = paginate(
        view.form, lines, ROWS, next((at for at, line in enumerate(lines) if line.name == focus.task_id), 0)
    )
    latest = across.columns[-1].run if across.columns and not focus.run_is_chosen and not focus.task_id else None
    return dag_page.render_dag_tab(
        view,
        focus,
        tab,
        page=page,
        across=across,
        folding=folding,
        current_tasks=view.ctx.graph(focus.dag).tasks,
        cells=Cells(view, focus, folding, across.columns, page.rows),
        remarks=_remarks(view, latest, page.rows) if latest else {},
        **more,
    )


def _remarks(view: View, run: Run, lines: Sequence[TaskRow]) -> dict[str, tuple[TaskState, object]]:
    """For each task: how long it took in a run, or why it failed or waits."""
    tx, task_ids = view.ctx.tx, [line.name for line in lines if line.spec]
    found: dict[str, list[TaskInstance]] = {}
    for task in why.with_blocking_upstream(tx, run, runs.instances(tx, run.id, task_ids)):
        found.setdefault(task.task_id, []).append(task)
    worst = [min(each, key=lambda task: WORST_FIRST.index(task.state)) for each in found.values()]
    attempts = runs.last_attempts(
        tx, [task for task in worst if task.state in (TaskState.FAILED, TaskState.UP_FOR_RETRY)]
    )

    def remark(task: TaskInstance) -> object:
        if task.state is TaskState.FAILED and (attempt := attempts.get(task.key)) and attempt.failure:
            return first_line(view.masked(str(attempt.failure)))
        if task.reason and task.reason.code is ReasonCode.TRIGGER_RULE:
            return Phrase("{state} after {task}", state=STATE_LABELS[task.state], task=task.reason.subject)
        if task.reason:
            return status.localize_reason(view.ctx, task) or task.reason.phrase
        if task.started_at and len(found[task.task_id]) == 1:
            return (task.ended_at or view.ctx.now) - task.started_at
        return None

    def counted(task: TaskInstance) -> object:
        if len(instances := found[task.task_id]) == 1:
            return remark(task)
        counts, said = describe_counts(view.words, runs.Counts(each.state for each in instances)), remark(task)
        return f"{counts} · {view.words.text(said)}" if said else counts

    return {task.task_id: (task.state, counted(task)) for task in worst}
