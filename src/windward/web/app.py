"""Build the ASGI application from the routes and the middleware."""

from fastapi import Depends, FastAPI
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.routing import APIRoute
from starlette.types import ASGIApp

from windward.model.version import VERSION
from windward.web import api, ui
from windward.web.api.workers import WorkerRoutes
from windward.web.core import middleware, security, statics
from windward.web.core.context import AppState
from windward.web.core.middleware import AddBasePath, HardenRequests, MaskResponses, StripBasePath
from windward.web.core.request_queue import RequestQueue

ROUTERS = [router.api_router for router in (*api.ROUTERS, statics.router, *ui.ROUTERS)]


def create_app(state: AppState) -> ASGIApp:
    """Return the application that answers every HTTP request."""
    base_path = middleware.base_path_of(state.settings.base_url)
    app = FastAPI(
        title="Windward",
        version=VERSION,
        openapi_url=None,  # FastAPI's own documentation pages load scripts from other hosts.
        servers=[{"url": base_path}] if base_path else None,
        generate_unique_id_function=_operation_id,
        dependencies=[Depends(security.authorize)],
    )
    app.state.app = state
    for router in ROUTERS:
        app.include_router(router)
    app.add_middleware(HardenRequests)
    middleware.install_handlers(app, as_page=ui.error_page)
    for_users = GZipMiddleware(AddBasePath(MaskResponses(app, state.server.masker), base_path), compresslevel=5)
    queue = RequestQueue(for_users, lambda: state.server.heartbeat if state.server.is_leader else None)
    return StripBasePath(WorkerRoutes(state, queue), base_path)


def _operation_id(route: APIRoute) -> str:
    """Return a route's OpenAPI id. One function may serve a path both with and without a map index."""
    by_index = "{map_index}" in route.path and "hitl" not in route.name
    return f"{route.name}_by_map_index" if by_index else route.name
