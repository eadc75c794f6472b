"""Airflow's addresses, which live on in bookmarks, alerts and runbooks."""

import contextlib
import re

from fastapi import Response

from windward.model.errors import NotFoundError, WindwardError
from windward.model.i18n import Phrase
from windward.queries import runs
from windward.timetables.datetimes import parse_datetime
from windward.web.core.security import Open, requires
from windward.web.ui import links
from windward.web.ui.view import CurrentView, View, ui_router

router = ui_router()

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
_TABS = {"graph": "graph", "tree": "tree", "gantt": "gantt", "calendar": "calendar", "code": "code", "runs": "runs"}
_TABS |= {"details": "docs", "dag_details": "docs", "audit_log": "audit", "events": "audit"}
_PANEL_TABS = {
    "xcom": "xcom",
    "rendered_templates": "rendered",
    "rendered-templates": "rendered",
    "details": "details",
    "task": "details",
}
#: Airflow 3 has everything in the path.
_OF_AIRFLOW_3 = re.compile(
    r"dags/(?P<dag>[^/]+)(/runs/(?P<run>[^/]+))?(/tasks/(?P<task>[^/]+))?(/mapped/(?P<map>-?\d+))?(/(?P<tab>[\w-]+))?"
)
_OF_AIRFLOW_2 = (
    "grid",
    "tree",
    "graph",
    "gantt",
    "calendar",
    "code",
    "dag_details",
    "log",
    "task",
    "xcom",
    "rendered-templates",
)


@router.get("/{path:path}")
@requires(Open.TO_USERS)
def elsewhere(view: CurrentView, path: str) -> Response:
    path = path.strip("/")
    if target := next((target for target, old in _MOVED.items() if path in old), None):
        return view.done(to=target)
    if found := re.fullmatch(r"assets/(\d+)", path):
        return view.done(to=f"/datasets/{found[1]}")
    if found := _OF_AIRFLOW_3.fullmatch(path):
        return view.done(to=_link(view, **found.groupdict()))
    if path in _OF_AIRFLOW_2 and view.form.text("dag_id"):
        return view.done(to=_link(view, view.form.text("dag_id"), path))
    raise NotFoundError(Phrase("There is no page at this address."))


def redirect_airflow_2_tab(view: View, dag_id: str, tab: str) -> Response | None:
    """Its tabs have our paths, with other words in the query."""
    if not any(view.form.text(name) for name in ("dag_run_id", "task_id", "execution_date")):
        return None
    return view.done(to=_link(view, dag_id, view.form.text("tab", tab)))


def _link(
    view: View, dag: str, tab: str | None, run: str | None = None, task: str | None = None, map: str | None = None
) -> str:
    form, task = view.form, task or view.form.text("task_id")
    # Alerts often hold an id or a date whose + was never encoded.
    run, date = run or form.text("dag_run_id").replace(" ", "+"), form.text("execution_date").replace(" ", "+")
    if date and not run:
        with contextlib.suppress(WindwardError):
            found = runs.by_logical_date(view.ctx.tx, view.ctx.dag(dag).dag_id, parse_datetime(date, view.words.zone))
            run = found.run_id if found else run
    index = map or form.text("map_index")
    in_panel = _PANEL_TABS.get(tab or "") if task else None
    address = links.dag(dag, "grid" if in_panel else _TABS.get(tab or "", "grid"))
    return links.to(
        address, run=run, task=task, map=None if index == "-1" else index, try_=form.text("try_number"), tab=in_panel
    )
