"""The pages. Each is rendered whole and works without scripts; `static/` makes them quick and live."""

from windward.web.pages import (
    account,
    approvals,
    backfills,
    calendar,
    code,
    controls,
    datasets,
    finder,
    gantt,
    graph,
    grid,
    home,
    live,
    logs,
    redirects,
    repairs,
    runs,
    session,
    values,
)
from windward.web.pages.admin import audit, config, connections, index, pools, transfers, users, variables, workers
from windward.web.pages.refused import refusal

#: `redirects` takes whatever is left, so it comes last.
ROUTERS = [
    session.router,
    live.router,
    home.router,
    finder.router,
    grid.router,
    graph.router,
    gantt.router,
    calendar.router,
    runs.router,
    code.router,
    logs.router,
    values.router,
    repairs.router,
    controls.router,
    datasets.router,
    backfills.router,
    approvals.router,
    account.router,
    index.router,
    connections.router,
    variables.router,
    transfers.router,
    pools.router,
    workers.router,
    users.router,
    audit.router,
    config.router,
    redirects.router,
]

__all__ = ["ROUTERS", "refusal"]
