"""Puts the routes together, behind one guard."""

from fastapi import Depends, FastAPI
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.routing import APIRoute

from windward.model.version import VERSION
from windward.web import api, guard, metrics, pages, refusals, statics
from windward.web.envelope import Envelope
from windward.web.site import Site

ROUTERS = [*api.ROUTERS, metrics.router, statics.router, *pages.ROUTERS]


def create_app(site: Site) -> FastAPI:
    # FastAPI's own documentation pages load scripts from other hosts, and would not pass the guard.
    app = FastAPI(
        title="Windward",
        version=VERSION,
        openapi_url=None,
        generate_unique_id_function=_operation_id,
        dependencies=[Depends(guard.admit)],
    )
    app.state.site = site
    for router in ROUTERS:
        app.include_router(router)
    app.add_middleware(Envelope)
    app.add_middleware(GZipMiddleware, compresslevel=5)
    refusals.install(app, as_page=pages.refusal)
    return app


def _operation_id(route: APIRoute) -> str:
    """One function may answer two paths, of which the longer has the map index."""
    return route.name + "_by_map_index" * ("{map_index}" in route.path and "hitl" not in route.name)
