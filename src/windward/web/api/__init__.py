"""The REST API, with the paths, fields and status codes of Airflow 3's."""

from windward.web.api import (
    admin,
    approvals,
    assets,
    backfills,
    clear_and_mark,
    dag_files,
    dags,
    monitor,
    runs,
    task_instances,
    variables_and_connections,
    xcoms,
)

#: Order matters: a path that ends in a word must come before one that has a map index in that place.
ROUTERS = [
    monitor.router,
    dags.router,
    runs.why_router,
    dags.tasks_router,
    dag_files.router,
    runs.router,
    task_instances.logs_router,
    xcoms.router,
    approvals.router,
    clear_and_mark.router,
    task_instances.router,
    backfills.router,
    assets.router,
    variables_and_connections.variables_router,
    variables_and_connections.connections_router,
    admin.pools_router,
    admin.config_router,
    admin.audit_router,
    monitor.reference_router,
    monitor.metrics_router,
]
