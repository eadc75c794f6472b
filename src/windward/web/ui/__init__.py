"""The web UI. Pages are rendered on the server and work without JavaScript; `web/static` adds live updates."""

from windward.web.ui import account, admin, approvals, assets, live_updates, navigation, runs
from windward.web.ui.dags import calendar, code, dag_list, gantt, graph, grid, task_details
from windward.web.ui.view import error_page

_MODULES = [
    *(account, live_updates, assets, runs, approvals, admin),
    *(dag_list, grid, graph, gantt, calendar, code, task_details),
    navigation,  # Its last route matches every path, so it must come last.
]
ROUTERS = [module.router for module in _MODULES]
__all__ = ["ROUTERS", "error_page"]
