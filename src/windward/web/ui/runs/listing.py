"""The runs that some filters match. The table of runs and the actions on all of its matches both ask here."""

from dataclasses import dataclass
from typing import Any

from fastapi import Response

from windward.model.access import Permission
from windward.model.ids import digest
from windward.model.records import Run
from windward.model.states import RunState, RunType
from windward.queries import backfills, dag_code, listings, runs
from windward.queries.listings import Op, Page, Search
from windward.queries.runs import FailedTask
from windward.web.core.context import ANY
from windward.web.core.security import requires
from windward.web.ui import links
from windward.web.ui.components import status
from windward.web.ui.components.forms import Pagination
from windward.web.ui.components.status import Severity, Status
from windward.web.ui.dags import page
from windward.web.ui.dags.selection import PageSelection
from windward.web.ui.i18n import display_state
from windward.web.ui.view import CurrentView, View, ui_router

FILTERS = ("state", "type", "from", "to", "q", "error", "backfill", "backfill_state")
#: Errors are grouped over the latest failed runs.
MOST_GROUPED = 10_000


@dataclass
class ErrorGroup:
    name: str
    #: Of the latest run.
    example: FailedTask
    dag_id: str
    run_id: str
    keys: list[int]


def run_search(view: View, dag_id: str = ANY, *, by_error: bool = True, timed_by: str = "date") -> Search:
    form, (start, end) = view.form, view.form.dates()
    state, kind = form.choice("state", ["", *RunState]), form.choice("type", ["", *RunType])
    search = view.ctx.narrow_to_dag(Search(), dag_id)
    for field, how, value in (
        ("state", Op.EQUAL, state),
        ("run_type", Op.EQUAL, kind),
        (timed_by, Op.GTE, start),
        (timed_by, Op.LTE, end),
        ("names", Op.LIKE, form.text("q")[:250]),
    ):
        search = search.where(field, how, value) if value else search
    if backfill_id := form.number("backfill"):
        search = search.where("run", Op.AMONG, _runs_of_backfill(view, backfill_id))
    if by_error and form.text("error"):
        keys = [key for each in _group_by_error(view, search) if each.name == form.text("error") for key in each.keys]
        search = search.where("run", Op.AMONG, keys)
    return search


def _group_by_error(view: View, search: Search) -> list[ErrorGroup]:
    """The commonest first. An error is one kind of exception from one line of one task."""
    failed = listings.run_names(
        view.ctx.tx, Search(search.where("state", Op.EQUAL, RunState.FAILED).tests, limit=MOST_GROUPED)
    )
    failures = runs.first_failures(view.ctx.tx, [key for key, _, _ in failed])
    groups: dict[object, ErrorGroup] = {}
    for key, dag_id, run_id in failed:
        if first := failures.get(key):
            likeness = (dag_id, first.task_id, first.failure and first.failure.signature)
            if likeness not in groups:
                groups[likeness] = ErrorGroup(digest(repr(likeness))[:12], first, dag_id, run_id, [])
            groups[likeness].keys.append(key)
    return sorted(groups.values(), key=lambda each: -len(each.keys))


def _runs_of_backfill(view: View, key: int) -> list[int]:
    """Return the runs that a backfill counts. `backfill_state` is their state in it, whatever has run them since."""
    backfill = backfills.by_id(view.ctx.tx, key)
    date_state = view.form.choice("backfill_state", ["", "running", "success", "failed"])
    return backfills.run_keys(view.ctx.tx, backfill, date_state) if backfill else []


router = ui_router()

ROWS = 50


@dataclass(frozen=True)
class Row:
    run: Run
    status: Status
    versions: list[int]


@router.get("/runs")
@requires(Permission.READ)
def all_runs(view: CurrentView) -> Response:
    return view.page("runs.html", dag=None, **_table(view, ANY))


@router.get("/dags/{dag_id}/runs")
@requires(Permission.READ)
def runs_of_dag(view: CurrentView, dag_id: str) -> Response:
    return page.render_dag_tab(view, PageSelection.of(view, dag_id), "runs", **_table(view, dag_id))


def error_groups(view: View, search: Search) -> list[tuple[str, ErrorGroup]]:
    return [(status.describe_failure(view.ctx, each.example), each) for each in _group_by_error(view, search)]


def _table(view: View, dag_id: str) -> dict[str, Any]:
    form, ctx, found, errors, skip = view.form, view.ctx, Page[Run]([], 0), [], 0
    with form.attempt():
        skip = form.offset("skip")
        found = listings.runs(ctx.tx, Search(run_search(view, dag_id).tests, ["-run_after"], ROWS, skip))
        if form.text("state") == RunState.FAILED or form.text("error"):
            errors = error_groups(view, run_search(view, dag_id, by_error=False))
    failures = runs.first_failures(ctx.tx, [run.id for run in found.rows])
    versions = dag_code.versions_of_runs(ctx, found.rows)

    def row(run: Run) -> Row:
        if display_state(run) == RunState.FAILED:
            said = status.failed_run_status(ctx, run, failures.get(run.id))
        elif run.state is RunState.RUNNING:  # One chain for each row on show, as in the DAG list.
            said = status.running_run_status(ctx, run, failures.get(run.id))
        elif run.state is RunState.SUCCESS and run.id in failures:
            said = status.succeeded_run_status(ctx, run, failures[run.id])
        else:
            said = Status(Severity.BUSY, run.reason.phrase if run.reason else "", links.run(run))
        return Row(run, said, [version.number for version in versions[run.id]])

    filters = {name: form.text(name) for name in FILTERS if form.text(name)}
    page = Pagination([row(run) for run in found.rows], skip, found.total, ROWS)
    return {"page": page, "errors": errors, "most_grouped": MOST_GROUPED, "filters": filters}
