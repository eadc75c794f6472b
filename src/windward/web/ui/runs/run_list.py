"""The run list, for one DAG or all of them, and its filters, which the re-run and mark forms share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fastapi import Response

from windward.model.access import Permission
from windward.model.ids import digest
from windward.model.records import Run
from windward.model.states import RunState, RunType
from windward.queries import backfills, dag_code, listings, runs
from windward.queries.listings import Op, Page, Search
from windward.queries.runs import FailedTask
from windward.web.core.context import ANY
from windward.web.ui import links
from windward.web.ui.components import status
from windward.web.ui.components.forms import Pagination
from windward.web.ui.components.status import Severity, Status
from windward.web.ui.dags.page import render_dag_tab
from windward.web.ui.dags.selection import PageSelection
from windward.web.ui.i18n import display_state
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

FILTERS = ("state", "type", "from", "to", "q", "error", "backfill", "backfill_state")
#: Only this many of the latest failed runs are grouped by error.
MAX_GROUPED = 10_000
ROWS = 50


@dataclass
class ErrorGroup:
    """The failed runs whose first failure is the same type of exception, from the same line of the same task."""

    #: A digest of the error, for the query parameter `error`.
    name: str
    #: The failure, DAG and id of the latest such run.
    example: FailedTask
    dag_id: str
    run_id: str
    keys: list[int]


class Row(NamedTuple):
    """One run in the list."""

    run: Run
    status: Status
    versions: list[int]


def run_search(view: View, dag_id: str = ANY, *, by_error: bool = True, date_field: str = "date") -> Search:
    """Return the search for the runs that match the query's filters. The date range applies to `date_field`."""
    form, (start, end) = view.form, view.form.date_range()
    state, run_type = form.choice("state", ["", *RunState]), form.choice("type", ["", *RunType])
    search = view.ctx.narrow_to_dag(Search(), dag_id)
    for field, operator, value in (
        ("state", Op.EQUAL, state),
        ("run_type", Op.EQUAL, run_type),
        (date_field, Op.GTE, start),
        (date_field, Op.LTE, end),
        ("names", Op.LIKE, form.text("q")[:250]),
    ):
        if value:
            search = search.where(field, operator, value)
    if backfill_id := form.number("backfill"):
        search = search.where("run", Op.AMONG, _runs_of_backfill(view, backfill_id))
    if by_error and form.text("error"):
        keys_by_error = {group.name: group.keys for group in _group_by_error(view, search)}
        search = search.where("run", Op.AMONG, keys_by_error.get(form.text("error"), []))
    return search


@router.page("/runs", Permission.READ)
def all_runs(view: CurrentView) -> Response:
    return view.render("runs.html", dag=None, **_table_context(view, ANY))


@router.page("/dags/{dag_id}/runs", Permission.READ)
def dag_runs(view: CurrentView, dag_id: str) -> Response:
    return render_dag_tab(view, PageSelection.of(view, dag_id), "runs", **_table_context(view, dag_id))


def error_groups(view: View, search: Search) -> list[tuple[str, ErrorGroup]]:
    """Return the error groups of the runs that match a search, each with its description."""
    return [(status.describe_failure(view.ctx, group.example), group) for group in _group_by_error(view, search)]


def _group_by_error(view: View, search: Search) -> list[ErrorGroup]:
    """Group the failed runs that match a search by their error, largest group first."""
    tests = search.where("state", Op.EQUAL, RunState.FAILED).criteria
    failed = listings.run_names(view.ctx.tx, Search(tests, limit=MAX_GROUPED))
    failures = runs.first_failures(view.ctx.tx, [key for key, _, _ in failed])
    groups: dict[object, ErrorGroup] = {}
    for key, dag_id, run_id in failed:
        if first := failures.get(key):
            signature = (dag_id, first.task_id, first.failure and first.failure.signature)
            if signature not in groups:
                groups[signature] = ErrorGroup(digest(repr(signature))[:12], first, dag_id, run_id, [])
            groups[signature].keys.append(key)
    return sorted(groups.values(), key=lambda group: -len(group.keys))


def _runs_of_backfill(view: View, key: int) -> list[int]:
    """Return the keys of a backfill's runs. `backfill_state` filters by their result in that backfill."""
    backfill = backfills.by_id(view.ctx.tx, key)
    date_state = view.form.choice("backfill_state", ["", "running", "success", "failed"])
    return backfills.run_keys(view.ctx.tx, backfill, date_state) if backfill else []


def _table_context(view: View, dag_id: str) -> dict[str, Any]:
    form, ctx = view.form, view.ctx
    found, errors, skip = Page[Run]([], 0), [], 0
    with form.catch_errors():
        skip = form.offset("skip")
        found = listings.runs(ctx.tx, Search(run_search(view, dag_id).criteria, ["-run_after"], ROWS, skip))
        if form.text("state") == RunState.FAILED or form.text("error"):
            errors = error_groups(view, run_search(view, dag_id, by_error=False))
    failures = runs.first_failures(ctx.tx, [run.id for run in found.rows])
    versions = dag_code.versions_of_runs(ctx, found.rows)

    def row(run: Run) -> Row:
        if display_state(run) == RunState.FAILED:
            run_status = status.failed_run_status(ctx, run, failures.get(run.id))
        elif run.state is RunState.RUNNING:  # This costs queries, so it is done only for the rows shown.
            run_status = status.running_run_status(ctx, run, failures.get(run.id))
        elif run.state is RunState.SUCCESS and run.id in failures:
            run_status = status.succeeded_run_status(ctx, run, failures[run.id])
        else:
            run_status = Status(Severity.ACTIVE, run.reason.phrase if run.reason else "", links.run(run))
        return Row(run, run_status, [version.number for version in versions[run.id]])

    filters = {name: form.text(name) for name in FILTERS if form.text(name)}
    page = Pagination([row(run) for run in found.rows], skip, found.total, ROWS)
    return {"page": page, "errors": errors, "max_grouped": MAX_GROUPED, "filters": filters}
