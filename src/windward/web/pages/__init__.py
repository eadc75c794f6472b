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
    each.router
    for each in (
        *(session, live, home, finder, grid, graph, gantt, calendar, runs, code, logs, values, repairs, controls),
        *(datasets, backfills, approvals, account),
        *(index, connections, variables, transfers, pools, workers, users, audit, config),
        redirects,
    )
]

__all__ = ["ROUTERS", "refusal"]
