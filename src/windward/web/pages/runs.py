"""The table of runs, of one DAG or of all."""

from dataclasses import dataclass
from typing import Any

from fastapi import Response

from windward.model.access import Right
from windward.model.records import Run
from windward.model.states import RunState
from windward.store import listings, summaries
from windward.store.search import Page, Search
from windward.web import sources
from windward.web.guard import needs
from windward.web.pages import dag_page, links, matches, status
from windward.web.pages.focus import Focus
from windward.web.pages.paging import Window
from windward.web.pages.status import Status, Tone
from windward.web.pages.view import View, Viewing, routes
from windward.web.pages.words import display_state
from windward.web.visit import ANY

router = routes()

ROWS = 50


@dataclass(frozen=True)
class Row:
    run: Run
    status: Status
    versions: list[int]


@router.get("/runs")
@needs(Right.READ)
def all_runs(view: Viewing) -> Response:
    return view.page("runs.html", dag=None, **_table(view, ANY))


@router.get("/dags/{dag_id}/runs")
@needs(Right.READ)
def runs_of_dag(view: Viewing, dag_id: str) -> Response:
    return dag_page.render(view, Focus.of(view, dag_id), "runs", **_table(view, dag_id))


def errors_of(view: View, search: Search) -> list[tuple[str, matches.SameError]]:
    return [(status.error_of(view.visit, each.example), each) for each in matches.errors_in(view, search)]


def _table(view: View, dag_id: str) -> dict[str, Any]:
    form, visit, found, errors, skip = view.form, view.visit, Page[Run]([], 0), [], 0
    with form.attempt():
        skip = form.offset("skip")
        found = listings.runs(visit.tx, Search(matches.search_of(view, dag_id).tests, ["-run_after"], ROWS, skip))
        if form.text("state") == RunState.FAILED or form.text("error"):
            errors = errors_of(view, matches.search_of(view, dag_id, by_error=False))
    failures = summaries.first_failures(visit.tx, [run.id for run in found.rows])
    versions = sources.versions_of_runs(visit, found.rows)

    def row(run: Run) -> Row:
        if display_state(run) == RunState.FAILED:
            said = status.of_failed(visit, run, failures.get(run.id))
        elif run.state is RunState.RUNNING:  # One chain for each row on show, as in the DAG list.
            said = status.of_running(visit, run, failures.get(run.id))
        elif run.state is RunState.SUCCESS and run.id in failures:
            said = status.of_succeeded(visit, run, failures[run.id])
        else:
            said = Status(Tone.BUSY, run.reason.phrase if run.reason else "", links.run(run))
        return Row(run, said, [version.number for version in versions[run.id]])

    filters = {name: form.text(name) for name in matches.FILTERS if form.text(name)}
    page = Window([row(run) for run in found.rows], skip, found.total, ROWS)
    return {"page": page, "errors": errors, "most_grouped": matches.MOST_GROUPED, "filters": filters}
