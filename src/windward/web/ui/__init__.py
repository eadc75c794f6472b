"""The pages. Each is rendered whole and works without scripts; `static/` makes them quick and live."""

from windward.web.ui import account, assets, live_updates, redirects, search
from windward.web.ui.admin import connections_and_variables, pools_and_workers, sections, users
from windward.web.ui.dags import actions, calendar, code, gantt, graph, grid, listing, task_details
from windward.web.ui.runs import approvals, backfills, clear_and_mark
from windward.web.ui.runs import listing as runs
from windward.web.ui.view import error_page

#: `redirects` takes whatever is left, so it comes last.
ROUTERS = [
    account.login_router,
    live_updates.router,
    listing.router,
    search.router,
    grid.router,
    graph.router,
    gantt.router,
    calendar.router,
    runs.router,
    code.router,
    task_details.log_router,
    task_details.router,
    clear_and_mark.router,
    actions.router,
    assets.router,
    backfills.router,
    approvals.router,
    account.router,
    sections.index_router,
    connections_and_variables.router,
    connections_and_variables.variables_router,
    connections_and_variables.import_export_router,
    pools_and_workers.router,
    pools_and_workers.workers_router,
    users.router,
    sections.audit_router,
    sections.router,
    redirects.router,
]

__all__ = ["ROUTERS", "error_page"]
