"""Routes about the server itself: login, health, version, Prometheus metrics and the API reference."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, Literal

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from markupsafe import Markup
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector
from pydantic import BaseModel

from windward.model.access import Permission
from windward.model.errors import NotFoundError
from windward.model.states import ACTIVE_RUN_STATES, TERMINAL_STATES, TaskState
from windward.model.version import AIRFLOW_VERSION, VERSION
from windward.queries import lookups, runs
from windward.server.monitoring import Totals
from windward.web.api.common import PREFIX, Body, api_router
from windward.web.core import statics
from windward.web.core.context import RequestContext
from windward.web.core.security import App, Ctx, Open, requires

router = api_router("Logins and health", prefix="")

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
@requires(Open.TO_ALL)
def create_token(app: App, request: Request, body: Credentials) -> Login:
    """A token for the header `Authorization: Bearer`."""
    address = request.client.host if request.client else ""
    return Login(access_token=app.logins.log_in(body.username, body.password, address))


@router.get(PREFIX + "/monitor/health", responses={503: {"model": Health}})
@router.get("/health", include_in_schema=False)
@requires(Open.TO_ALL)
def get_health(app: App, response: Response) -> Health:
    """The status is 503 if scheduling has stalled, the database cannot be written or a disk is nearly full."""
    database = _status(app.store.accepts_writes(WRITE_TIMEOUT))
    # One loop does the work of Airflow's three processes.
    loop, beat = _status(app.is_scheduling), datetime.now(UTC) - app.heartbeat_age
    disk = _status(not app.server.disks.shortage)
    response.status_code = 200 if loop == database == disk == "healthy" else 503
    return Health(
        metadatabase=Status(status=database),
        scheduler=SchedulerStatus(status=loop, latest_scheduler_heartbeat=beat),
        triggerer=TriggererStatus(status=loop, latest_triggerer_heartbeat=beat),
        dag_processor=ProcessorStatus(status=loop, latest_dag_processor_heartbeat=beat),
        disk=Status(status=disk),
    )


@router.get(PREFIX + "/version")
@requires(Open.TO_ALL)
def get_version() -> Versions:
    """`version` is the Airflow whose API this is."""
    return Versions(version=AIRFLOW_VERSION, windward_version=VERSION)


@router.api_route("/api/v1/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"], include_in_schema=False)
@requires(Open.TO_ALL)
def refuse_old_api() -> None:
    raise NotFoundError(f"Airflow 2's /api/v1 is not served. Use {PREFIX}, which /docs describes.")


def _status(well: bool) -> Literal["healthy", "unhealthy"]:
    return "healthy" if well else "unhealthy"


metrics_router = APIRouter(tags=["Monitoring"])


@metrics_router.get("/metrics", response_class=Response)
@requires(Permission.BROWSE)
def metrics(ctx: Ctx) -> Response:
    """Metrics, in Prometheus's text format."""
    return Response(generate_latest(_Snapshot(ctx)), media_type="text/plain; version=0.0.4; charset=utf-8")


class _Snapshot(Collector):
    def __init__(self, ctx: RequestContext) -> None:
        self._visit = ctx
        self._hidden = ctx.hidden_dags()  # The counters are in memory, where the transaction cannot filter them.

    def collect(self) -> Iterator[Metric]:
        ctx, app, tally = self._visit, self._visit.app, self._visit.app.server.metrics
        yield _gauge("scheduler_healthy", "1 while scheduling goes on.", {(): app.is_scheduling})
        yield _gauge(
            "scheduler_silence_seconds", "Since the scheduler last came round.", {(): app.heartbeat_age.total_seconds()}
        )
        yield _gauge("import_errors", "Files that do not load.", {(): len(lookups.broken_files(ctx.tx))})
        yield from self._dags()
        yield from self._work()
        yield from self._pools()
        yield self._ended("run", "Runs that have ended.", tally.runs)
        yield self._ended("task", "Tasks that have reached a final state, or a retry.", tally.tasks)
        failed = CounterMetricFamily("windward_callback_failures", "Callbacks that raised.", labels=["dag_id"])
        for dag_id, count in tally.failed_callbacks.copy().items():
            if dag_id not in self._hidden:
                failed.add_metric([dag_id], count)
        yield failed
        yield from ProcessCollector(registry=None).collect()

    def _dags(self) -> Iterator[Metric]:
        current = self._visit.current_dags()
        yield _gauge("dag_paused", "1 if it is paused.", {(dag.dag_id,): dag.paused for dag in current}, "dag_id")
        late: dict[tuple[str, ...], float] = {
            (dag.dag_id,): max((self._visit.now - dag.next_interval.due).total_seconds(), 0)
            for dag in current
            if dag.next_interval and not dag.paused
        }
        yield _gauge("dag_overdue_seconds", "How long its next run has been due.", late, "dag_id")

    def _work(self) -> Iterator[Metric]:
        tx = self._visit.tx
        active = runs.count_by_state(tx, states=ACTIVE_RUN_STATES)
        yield _gauge(
            "runs", "Runs that are not over.", {(*key,): count for key, count in active.items()}, "dag_id", "state"
        )
        tasks = Counter[tuple[str, ...]](
            (run.dag_id, task.state, task.reason.code if task.reason else "")
            for run, task in runs.instances_in_states(tx, set(TaskState) - TERMINAL_STATES - {TaskState.NONE})
        )
        yield _gauge("tasks", "Tasks under way, by why they wait.", tasks, "dag_id", "state", "reason")

    def _pools(self) -> Iterator[Metric]:
        pools, usage = self._visit.pools(), self._visit.usage_by_pool()
        yield _gauge("pool_slots", "-1 is no limit.", {(name,): pool.slots for name, pool in pools.items()}, "pool")
        yield _gauge("pool_occupied_slots", "Slots in use.", {(name,): usage[name].occupied for name in pools}, "pool")

    def _ended(self, what: str, meaning: str, totals: Totals) -> Metric:
        summary = SummaryMetricFamily(f"windward_{what}_duration_seconds", meaning, labels=["dag_id", "state"])
        for key, total in totals.copy().items():
            if key[0] not in self._hidden:
                summary.add_metric(key, total.count, total.seconds)
        return summary


def _gauge(name: str, meaning: str, values: Mapping[tuple[str, ...], float], *labels: str) -> Metric:
    gauge = GaugeMetricFamily(f"windward_{name}", meaning, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, value)
    return gauge


reference_router = APIRouter(include_in_schema=False)


@reference_router.get("/openapi.json")
@requires(Open.TO_ALL)
def openapi(request: Request) -> JSONResponse:
    return JSONResponse(request.app.openapi())


@reference_router.get("/docs")
@requires(Open.TO_ALL)
def docs(request: Request) -> HTMLResponse:
    spec, by_tag = request.app.openapi(), defaultdict(list)
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            by_tag[operation["tags"][0]].append(operation | {"method": method.upper(), "path": path})
    pages = jinja2.Environment(loader=jinja2.PackageLoader("windward.web"), autoescape=True, trim_blocks=True)
    pages.filters |= {"kind": _kind, "prose": _prose}
    page = pages.get_template("reference.html")
    return HTMLResponse(page.render(spec=spec, by_tag=by_tag, static=statics.static_prefix()))


def _kind(schema: dict[str, Any]) -> Markup:
    """A schema in a few words, with links to those that it names."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return Markup('<a href="#schema-{0}">{0}</a>').format(name)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return Markup(" or ").join(map(_kind, choices))
    if "enum" in schema:
        return Markup(" | ").join(schema["enum"])
    if "const" in schema:
        return Markup.escape(schema["const"])
    if "items" in schema:
        return Markup("list of {}").format(_kind(schema["items"]))
    return Markup.escape(schema.get("format") or schema.get("type", "any"))


def _prose(text: str) -> Markup:
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in parts)
