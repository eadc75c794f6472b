"""Routes about the server itself: login, health, version, Prometheus metrics and the API reference."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any, Literal

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from markupsafe import Markup
from pydantic import BaseModel

from windward.model.access import Permission
from windward.model.errors import NotFoundError
from windward.model.version import AIRFLOW_VERSION, VERSION
from windward.web.api.common import PREFIX, Body, api_router
from windward.web.core import statics
from windward.web.core.security import App, Ctx, RouteAccess, Router

router = api_router("Logins and health", prefix="")
metrics_router = Router(tags=["Monitoring"])
reference_router = Router(include_in_schema=False)

#: How many seconds the health check waits for the database's write lock.
WRITE_TIMEOUT = 5.0


class Credentials(Body):
    """A username and a password."""

    username: str
    password: str


class Login(BaseModel):
    """A login token."""

    access_token: str


class Status(BaseModel):
    """Whether one component is healthy."""

    status: Literal["healthy", "unhealthy"]


class SchedulerStatus(Status):
    """The scheduler's health."""

    latest_scheduler_heartbeat: datetime


class TriggererStatus(Status):
    """The triggerer's health."""

    latest_triggerer_heartbeat: datetime


class ProcessorStatus(Status):
    """The DAG processor's health."""

    latest_dag_processor_heartbeat: datetime


class Health(BaseModel):
    """The health of each component, under the names of Airflow's."""

    metadatabase: Status
    scheduler: SchedulerStatus
    triggerer: TriggererStatus
    dag_processor: ProcessorStatus
    disk: Status


class Versions(BaseModel):
    """Windward's version. `version` is that of the Airflow whose API it serves."""

    version: str
    windward_version: str
    git_version: str | None = None


@router.post("/auth/token", RouteAccess.TO_ALL, status_code=201)
@router.post("/auth/token/cli", RouteAccess.TO_ALL, status_code=201, include_in_schema=False)
def create_token(app: App, request: Request, body: Credentials) -> Login:
    """Exchange a username and a password for a token, to send in the header `Authorization: Bearer`."""
    address = request.client.host if request.client else ""
    return Login(access_token=app.logins.log_in(body.username, body.password, address))


@router.get(PREFIX + "/monitor/health", RouteAccess.TO_ALL, responses={503: {"model": Health}})
@router.get("/health", RouteAccess.TO_ALL, include_in_schema=False)
def get_health(app: App, response: Response) -> Health:
    """Report the server's health. The status is 503 if the scheduler, the database or a disk is unhealthy."""
    database = _status(app.store.accepts_writes(WRITE_TIMEOUT))
    # One loop does the work of Airflow's three processes.
    scheduler, heartbeat = _status(app.is_scheduling), datetime.now(UTC) - app.heartbeat_age
    disk = _status(not app.server.disks.shortage)
    response.status_code = 200 if scheduler == database == disk == "healthy" else 503
    return Health(
        metadatabase=Status(status=database),
        scheduler=SchedulerStatus(status=scheduler, latest_scheduler_heartbeat=heartbeat),
        triggerer=TriggererStatus(status=scheduler, latest_triggerer_heartbeat=heartbeat),
        dag_processor=ProcessorStatus(status=scheduler, latest_dag_processor_heartbeat=heartbeat),
        disk=Status(status=disk),
    )


@router.get(PREFIX + "/version", RouteAccess.TO_ALL)
def get_version() -> Versions:
    return Versions(version=AIRFLOW_VERSION, windward_version=VERSION)


@router.route(
    ["GET", "POST", "PUT", "PATCH", "DELETE"], "/api/v1/{rest:path}", RouteAccess.TO_ALL, include_in_schema=False
)
def reject_old_api() -> None:
    raise NotFoundError(f"Airflow 2's /api/v1 is not served. Use {PREFIX}, which /docs describes.")


@metrics_router.get("/metrics", Permission.BROWSE, response_class=Response)
def metrics(ctx: Ctx) -> Response:
    """Return the metrics of the DAGs that the user may see, in Prometheus's text format."""
    from windward.web.api.metrics import render_metrics  # Many installations never ask for them.

    return Response(render_metrics(ctx), media_type="text/plain; version=0.0.4; charset=utf-8")


@reference_router.get("/openapi.json", RouteAccess.TO_ALL)
def openapi(request: Request) -> JSONResponse:
    return JSONResponse(request.app.openapi())


@reference_router.get("/docs", RouteAccess.TO_ALL)
def docs(request: Request) -> HTMLResponse:
    """Return the API reference, as a page that needs no script and no other host."""
    spec, by_tag = request.app.openapi(), defaultdict(list)
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            by_tag[operation["tags"][0]].append(operation | {"method": method.upper(), "path": path})
    templates = jinja2.Environment(loader=jinja2.PackageLoader("windward.web"), autoescape=True, trim_blocks=True)
    templates.filters |= {"kind": _describe_schema, "prose": _format_code_spans}
    page = templates.get_template("reference.html")
    return HTMLResponse(page.render(spec=spec, by_tag=by_tag, static=statics.static_prefix()))


def _status(is_healthy: bool) -> Literal["healthy", "unhealthy"]:
    return "healthy" if is_healthy else "unhealthy"


def _describe_schema(schema: dict[str, Any]) -> Markup:
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return Markup('<a href="#schema-{0}">{0}</a>').format(name)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return Markup(" or ").join(map(_describe_schema, choices))
    if "enum" in schema:
        return Markup(" | ").join(schema["enum"])
    if "const" in schema:
        return Markup.escape(schema["const"])
    if "items" in schema:
        return Markup("list of {}").format(_describe_schema(schema["items"]))
    return Markup.escape(schema.get("format") or schema.get("type", "any"))


def _format_code_spans(text: str) -> Markup:
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if index % 2 else part for index, part in parts)
