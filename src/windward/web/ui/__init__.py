"""The web UI. Pages are rendered on the server and work without JavaScript; `web/static` adds live updates."""

from windward.web.ui import account, assets, live_updates, redirects, search
from windward.web.ui.admin import connections_and_variables, pools_and_workers, sections, users
from windward.web.ui.dags import actions, calendar, code, dag_list, gantt, graph, grid, task_details
from windward.web.ui.runs import approvals, backfills, clear_and_mark, run_list
from windward.web.ui.view import error_page

_MODULES = [
    *(account, live_updates, search, assets),
    *(dag_list, grid, graph, gantt, calendar, code, task_details, actions),
    *(run_list, clear_and_mark, backfills, approvals),
    *(sections, connections_and_variables, pools_and_workers, users),
    redirects,  # This matches every path, so it must come last.
]
ROUTERS = [module.router for module in _MODULES]
__all__ = ["ROUTERS", "error_page"]
