"""Redirect the URLs of Airflow's UI, which remain in bookmarks, alerts and runbooks."""

import contextlib
import re

from fastapi import Response

from windward.model.errors import NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.queries import runs
from windward.timetables.datetimes import parse_datetime
from windward.web.core.security import Open
from windward.web.ui import links
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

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
#: Airflow's names for a DAG's tabs, and below for a task's, with ours.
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


@router.page("/{path:path}", Open.TO_USERS)
def redirect_or_not_found(view: CurrentView, path: str) -> Response:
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
    return links.to(
        url, run=run, task=task, map=None if index == "-1" else index, try_=form.text("try_number"), tab=panel_tab
    )
