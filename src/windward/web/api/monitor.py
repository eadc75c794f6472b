"""What anyone may ask: whether the server is well, its version, and a token for a password."""

from datetime import UTC, datetime
from typing import Literal

from fastapi import Request, Response
from pydantic import BaseModel

from windward.model.errors import NotFoundError
from windward.model.version import AIRFLOW_VERSION, VERSION
from windward.web import logins
from windward.web.api.shapes import PREFIX, Body, routes
from windward.web.guard import Here, Open, needs

router = routes("Logins and health", prefix="")

#: Seconds for which the health check waits for its turn to write.
WRITE_TIMEOUT = 5.0


class Credentials(Body):
    username: str
    password: str


class Login(BaseModel):
    access_token: str


class Status(BaseModel):
    status: Literal["healthy", "unhealthy"]


class SchedulerStatus(Status):
    latest_scheduler_heartbeat: datetime


class TriggererStatus(Status):
    latest_triggerer_heartbeat: datetime


class ProcessorStatus(Status):
    latest_dag_processor_heartbeat: datetime


class Health(BaseModel):
    metadatabase: Status
    scheduler: SchedulerStatus
    triggerer: TriggererStatus
    dag_processor: ProcessorStatus
    disk: Status


class Versions(BaseModel):
    version: str
    windward_version: str
    git_version: str | None = None


@router.post("/auth/token", status_code=201)
@router.post("/auth/token/cli", status_code=201, include_in_schema=False)
@needs(Open.TO_ALL)
def create_token(site: Here, request: Request, body: Credentials) -> Login:
    """A token for the header `Authorization: Bearer`."""
    address = request.client.host if request.client else ""
    return Login(access_token=logins.log_in(site, body.username, body.password, address))


@router.get(PREFIX + "/monitor/health", responses={503: {"model": Health}})
@router.get("/health", include_in_schema=False)
@needs(Open.TO_ALL)
def get_health(site: Here, response: Response) -> Health:
    """The status is 503 if scheduling has stalled, the database cannot be written or a disk is nearly full."""
    database = _status(site.store.takes_writes(WRITE_TIMEOUT))
    # One loop does the work of Airflow's three processes.
    loop, beat = _status(site.is_scheduling), datetime.now(UTC) - site.silence
    disk = _status(not site.server.disks.shortage)
    response.status_code = 200 if loop == database == disk == "healthy" else 503
    return Health(
        metadatabase=Status(status=database),
        scheduler=SchedulerStatus(status=loop, latest_scheduler_heartbeat=beat),
        triggerer=TriggererStatus(status=loop, latest_triggerer_heartbeat=beat),
        dag_processor=ProcessorStatus(status=loop, latest_dag_processor_heartbeat=beat),
        disk=Status(status=disk),
    )


@router.get(PREFIX + "/version")
@needs(Open.TO_ALL)
def get_version() -> Versions:
    """`version` is the Airflow whose API this is."""
    return Versions(version=AIRFLOW_VERSION, windward_version=VERSION)


@router.api_route("/api/v1/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"], include_in_schema=False)
@needs(Open.TO_ALL)
def refuse_old_api() -> None:
    raise NotFoundError(f"Airflow 2's /api/v1 is not served. Use {PREFIX}, which /docs describes.")


def _status(well: bool) -> Literal["healthy", "unhealthy"]:
    return "healthy" if well else "unhealthy"
