"""Lead the user to a page: the search dialog, and redirects for the URLs of Airflow's UI."""

import contextlib
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from fastapi import Response

from windward.engine import run_creation
from windward.model.access import Permission
from windward.model.errors import NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.model.records import Dag
from windward.queries import runs
from windward.timetables.datetimes import parse_datetime
from windward.web.core.security import RouteAccess
from windward.web.ui import links
from windward.web.ui.admin import SECTIONS
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

MAX_PER_GROUP = 8
_PAGES = {
    "/": Phrase("DAGs"),
    "/runs": Phrase("Runs"),
    "/datasets": Phrase("Assets (datasets)"),
    "/backfills": Phrase("Backfills"),
    "/approvals": Phrase("Approvals"),
    "/import-errors": Phrase("Import errors"),
}
#: For each of our pages, Airflow's paths for it.
_MOVED = {
    "/": ("home", "dags", "search-dags"),
    "/runs": ("dag_runs", "dagrun/list", "task_instances", "taskinstance/list"),
    "/datasets": ("assets", "dag-dependencies"),
    "/approvals": ("required_actions",),
    "/admin/connections": ("connections", "connection/list"),
    "/admin/variables": ("variables", "variable/list"),
    "/admin/pools": ("pools", "pool/list"),
    "/admin/users": ("users/list", "roles/list", "security/users", "security/roles"),
    "/admin/config": ("configs", "configuration"),
    "/admin/audit": ("log/list",),
}
#: Our name for each of Airflow's DAG tabs. The next mapping is for task tabs.
_TABS = {"graph": "graph", "tree": "tree", "gantt": "gantt", "calendar": "calendar", "code": "code", "runs": "runs"}
_TABS |= {"details": "docs", "dag_details": "docs", "audit_log": "audit", "events": "audit"}
_PANEL_TABS = {"xcom": "xcom", "details": "details", "task": "details"}
_PANEL_TABS |= {"rendered_templates": "rendered", "rendered-templates": "rendered"}
#: Airflow 3 has the DAG, run and task in the path.
_AIRFLOW_3_PATH = re.compile(
    r"dags/(?P<dag>[^/]+)(/runs/(?P<run>[^/]+))?(/tasks/(?P<task>[^/]+))?(/mapped/(?P<map>-?\d+))?(/(?P<tab>[\w-]+))?"
)
#: Airflow 2 has the DAG in the query.
_AIRFLOW_2_PATH = re.compile("grid|tree|graph|gantt|calendar|code|dag_details|log|task|xcom|rendered-templates")


class SearchResult(NamedTuple):
    """One link in the search results."""

    title: str
    link: str
    #: The DAG of a task. It is searched too.
    dag_id: str = ""
    is_action: bool = False


@router.get("/search", RouteAccess.TO_USERS)
def search(view: CurrentView) -> Response:
    ctx, terms = view.ctx, view.form.text("q").casefold().split()
    dags = ctx.current_dags()
    pages = _PAGES | {f"/admin/{name}": title for name, (title, permission) in SECTIONS.items() if ctx.may(permission)}
    candidates = {Phrase("DAGs"): (SearchResult(_dag_title(dag), links.dag(dag.dag_id)) for dag in dags)}
    if terms:
        assets = [declared.asset for declared in ctx.assets()] if ctx.may(Permission.BROWSE) else []
        candidates[Phrase("Tasks")] = (result for dag in dags for result in _task_results(view, dag, terms))
        candidates[Phrase("Assets")] = (SearchResult(asset.title, links.asset(asset.uri)) for asset in assets)
        candidates[Phrase("Actions")] = (result for dag in dags for result in _action_results(view, dag))
    candidates[Phrase("Pages")] = (SearchResult(title, path) for path, title in pages.items())

    def matches(result: SearchResult) -> bool:
        title = f"{result.title} {view.i18n.to_text(result.title)}".casefold()
        has_all = all(term in f"{title} {result.dag_id.casefold()}" for term in terms)
        return has_all and (not terms or any(term in title for term in terms))

    # The extra result tells the template that there are more.
    groups = {title: list(islice(filter(matches, found), MAX_PER_GROUP + 1)) for title, found in candidates.items()}
    return view.render("dialogs/search.html", groups=groups, max_per_group=MAX_PER_GROUP)


def _dag_title(dag: Dag) -> str:
    return " ".join(dict.fromkeys([dag.dag_id, dag.spec.display_name or dag.dag_id]))


def _task_results(view: View, dag: Dag, terms: list[str]) -> Iterator[SearchResult]:
    for task_id in view.ctx.graph(dag).tasks:
        if any(term in task_id.casefold() for term in terms):
            yield SearchResult(task_id, links.dag(dag.dag_id, task=task_id), dag.dag_id)


def _action_results(view: View, dag: Dag) -> Iterator[SearchResult]:
    dag_id = dag.dag_id
    if view.ctx.may(Permission.TRIGGER, dag):
        yield SearchResult(Phrase("Trigger {dag}", dag=dag_id), links.dag(dag_id, "trigger"), is_action=True)
    if view.ctx.may(Permission.EDIT, dag):
        yield SearchResult(Phrase("Re-run failed in {dag}", dag=dag_id), links.to("/rerun", dag=dag_id), is_action=True)
        if run_creation.has_time_schedule(dag):
            yield SearchResult(Phrase("Backfill {dag}", dag=dag_id), links.to("/backfill", dag=dag_id), is_action=True)
        if dag.paused:
            yield SearchResult(Phrase("Unpause {dag}", dag=dag_id), links.dag(dag_id, "unpause"), is_action=True)
        else:
            yield SearchResult(Phrase("Pause {dag}", dag=dag_id), links.to("/pause", dag=dag_id), is_action=True)


@router.get("/{path:path}", RouteAccess.TO_USERS)
def redirect_or_not_found(view: CurrentView, path: str) -> Response:
    """Redirect a URL of Airflow's UI, such as one in a bookmark, an alert or a runbook."""
    path = path.strip("/")
    if target := next((target for target, old in _MOVED.items() if path in old), None):
        return view.redirect(to=target)
    if found := re.fullmatch(r"assets/(\d+)", path):
        return view.redirect(to=f"/datasets/{found[1]}")
    if found := _AIRFLOW_3_PATH.fullmatch(path):
        return view.redirect(to=_dag_link(view, **found.groupdict()))
    if _AIRFLOW_2_PATH.fullmatch(path) and view.form.text("dag_id"):
        return view.redirect(to=_dag_link(view, view.form.text("dag_id"), path))
    raise NotFoundError(Phrase("There is no page at this address."))


def redirect_airflow_2_tab(view: View, dag_id: str, tab: str) -> Response | None:
    """Return a redirect if the query has Airflow 2's parameter names. Its tabs have the same paths as ours."""
    if not any(view.form.text(name) for name in ("dag_run_id", "task_id", "execution_date")):
        return None
    return view.redirect(to=_dag_link(view, dag_id, view.form.text("tab", tab)))


def _dag_link(
    view: View, dag: str, tab: str | None, run: str | None = None, task: str | None = None, map: str | None = None
) -> str:
    """Return our URL for a DAG's tab. The run, task and map index default to Airflow 2's query parameters."""
    form, task = view.form, task or view.form.text("task_id")
    # Alerts often contain a run id or a date whose + was never encoded.
    run, date = run or form.text("dag_run_id").replace(" ", "+"), form.text("execution_date").replace(" ", "+")
    if date and not run:
        with contextlib.suppress(WindwardError):
            found = runs.by_logical_date(view.ctx.tx, view.ctx.dag(dag).dag_id, parse_datetime(date, view.i18n.zone))
            run = found.run_id if found else run
    index = map or form.text("map_index")
    panel_tab = _PANEL_TABS.get(tab or "") if task else None
    url = links.dag(dag, "grid" if panel_tab else _TABS.get(tab or "", "grid"))
    map_index = None if index == "-1" else index
    return links.to(url, run=run, task=task, map=map_index, try_=form.text("try_number"), tab=panel_tab)
