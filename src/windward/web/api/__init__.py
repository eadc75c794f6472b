"""The REST API, with the paths, fields and status codes of Airflow 3's."""

from windward.web.api import admin, assets, clear_and_mark, dags, monitor, runs, task_instances, xcoms

#: Order matters: a path that ends in a word must come before one that has a map index in that place.
ROUTERS = [
    monitor.router,
    dags.router,
    runs.why_router,
    dags.tasks_router,
    dags.files_router,
    runs.router,
    task_instances.logs_router,
    xcoms.router,
    task_instances.questions_router,
    clear_and_mark.router,
    task_instances.router,
    runs.backfills_router,
    assets.router,
    admin.variables_router,
    admin.connections_router,
    admin.pools_router,
    admin.config_router,
    admin.audit_router,
    monitor.reference_router,
    monitor.metrics_router,
]
