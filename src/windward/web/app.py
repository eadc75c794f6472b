"""Puts the routes together, behind one guard."""

from fastapi import Depends, FastAPI
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from windward.model.version import VERSION
from windward.web import api, ui
from windward.web.api import monitor
from windward.web.api.workers import WorkerRoutes
from windward.web.core import errors, security, statics
from windward.web.core.middleware import AddBasePath, HardenRequests, MaskResponses, StripBasePath, base_path_of
from windward.web.core.state import AppState

ROUTERS = [*api.ROUTERS, monitor.metrics_router, statics.router, *ui.ROUTERS]


def create_app(site: AppState) -> ASGIApp:
    """Return the application that answers every request on the port."""
    base_path = base_path_of(site.settings.base_url)
    # FastAPI's own documentation pages load scripts from other hosts, and would not pass the guard.
    app = FastAPI(
        title="Windward",
        version=VERSION,
        openapi_url=None,
        servers=[{"url": base_path}] if base_path else None,
        generate_unique_id_function=_operation_id,
        dependencies=[Depends(security.authorize)],
    )
    app.state.site = site
    for router in ROUTERS:
        app.include_router(router)
    app.add_middleware(HardenRequests)
    errors.install_handlers(app, as_page=ui.error_page)
    for_users = GZipMiddleware(AddBasePath(MaskResponses(app, site.server.masker), base_path), compresslevel=5)
    return StripBasePath(WorkerRoutes(site, for_users), base_path)


def _operation_id(route: APIRoute) -> str:
    """One function may answer two paths, of which the longer has the map index."""
    return route.name + "_by_map_index" * ("{map_index}" in route.path and "hitl" not in route.name)
