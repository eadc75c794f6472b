"""The REST API, with the paths, fields and status codes of Airflow 3's."""

from windward.web.api import (
    approvals,
    assets,
    audit,
    backfills,
    batches,
    config,
    connections,
    dags,
    files,
    instances,
    logs,
    monitor,
    pools,
    reference,
    repairs,
    runs,
    tasks,
    variables,
    why,
    xcoms,
)

#: Paths that end in a word come before those in which a map index would stand there.
_MODULES = (
    monitor,
    dags,
    why,
    tasks,
    files,
    runs,
    logs,
    xcoms,
    approvals,
    repairs,
    batches,
    instances,
    backfills,
    assets,
    variables,
    connections,
    pools,
    config,
    audit,
    reference,
)
ROUTERS = [each.router for each in _MODULES]
