"""Routes for pools, the settings and the audit log."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Header, Response
from fastapi.responses import PlainTextResponse
from msgspec.structs import asdict
from pydantic import BaseModel, Field

from windward.model import records
from windward.model.access import Permission
from windward.model.errors import ForbiddenError, NotFoundError, WindwardError, suggestion
from windward.model.ids import MAX_ID_LENGTH
from windward.model.states import SUSPENDED_STATES, TaskState
from windward.protocol.commands import SetPool
from windward.protocol.task_api import Precondition
from windward.queries import etags, listings, pool_usage, runs
from windward.queries.listings import Op, Search
from windward.queries.masking import mask_value, restore_secrets
from windward.settings import masked_settings
from windward.web.api import common
from windward.web.api.common import (
    Body,
    Counted,
    Filter,
    Int32,
    Key,
    Listing,
    UpdateMask,
    UtcDatetime,
    among,
    api_router,
    equal,
    paginate,
    patterns,
    unsupported,
)
from windward.web.core.context import RequestContext
from windward.web.core.security import Ctx, requires

pools_router = api_router("Pools")

_POOLS = Listing(patterns(pool_name="name"), order="name", id="name", pool="name").from_query()

Slots = Annotated[Int32, Field(ge=-1, description="-1 is no limit.")]


class Pool(BaseModel):
    name: str
    slots: int
    description: str | None
    include_deferred: bool
    occupied_slots: int
    running_slots: int
    queued_slots: int
    scheduled_slots: int
    deferred_slots: int
    open_slots: int
    team_name: None = None


class Pools(Counted):
    pools: list[Pool]


class PoolBody(Body):
    name: str
    slots: Slots
    description: str | None = None
    include_deferred: bool = False
    team_name: None = None


class PoolPatch(Body):
    pool: str | None = Field(None, description="Its name, which cannot change.")
    name: str | None = Field(None, description="The same.")
    slots: Slots | None = None
    description: str | None = None
    include_deferred: bool | None = None
    team_name: None = None


@pools_router.get("/pools")
@requires(Permission.BROWSE)
def get_pools(ctx: Ctx, search: Search = _POOLS) -> Pools:
    usage = ctx.usage_by_pool()
    page = paginate((_described(ctx, each, usage[name]) for name, each in ctx.pools().items()), search)
    return Pools(pools=page.rows, total_entries=page.total)


@pools_router.post("/pools", status_code=201)
@requires(Permission.OPERATE)
def post_pool(ctx: Ctx, body: PoolBody) -> Pool:
    ctx.send(_created(body, "new"))
    return get_pool(ctx, body.name)


@pools_router.patch("/pools")
@requires(Permission.OPERATE)
def bulk_pools(ctx: Ctx, body: common.Bulk[PoolBody]) -> common.Outcomes:
    return common.apply_by_name(
        ctx,
        body,
        name_of=lambda each: each.name,
        known=lambda: list(ctx.pools()),
        created=_created,
        updated=lambda each, mask: _updated(ctx, each.name, each.changes(mask)),
        deleted=lambda name: SetPool(name, None),
    )


@pools_router.get("/pools/{pool_name:path}")
@requires(Permission.BROWSE)
def get_pool(ctx: Ctx, pool_name: str) -> Pool:
    return _described(ctx, _named(ctx, pool_name), ctx.usage_by_pool()[pool_name])


@pools_router.patch("/pools/{pool_name:path}")
@requires(Permission.OPERATE)
def patch_pool(ctx: Ctx, pool_name: str, body: PoolPatch, update_mask: UpdateMask = None) -> Pool:
    if body.pool not in (None, pool_name) or body.name not in (None, pool_name):
        raise WindwardError("The name in the body is not the one in the path. A pool cannot be renamed.")
    common.send_update(ctx, lambda: _updated(ctx, pool_name, body.changes(update_mask)))
    return get_pool(ctx, pool_name)


@pools_router.delete("/pools/{pool_name:path}", status_code=204)
@requires(Permission.OPERATE)
def delete_pool(ctx: Ctx, pool_name: str) -> None:
    ctx.send(SetPool(pool_name, None))


def _named(ctx: RequestContext, name: str) -> records.Pool:
    if name not in (pools := ctx.pools()):
        raise NotFoundError(f"There is no pool {name[:MAX_ID_LENGTH]!r}. {suggestion(name, pools)}".strip())
    return pools[name]


def _created(body: PoolBody, expect: Precondition = None) -> SetPool:
    return SetPool(body.name, body.slots, body.description or "", expect, body.include_deferred)


def _updated(ctx: RequestContext, name: str, changes: dict[str, Any]) -> SetPool:
    given = {key: value for key, value in changes.items() if value is not None or key == "description"}
    stored = _named(ctx, name)
    pool = asdict(stored) | given
    description = stored.description
    if "description" in given:
        description = restore_secrets(given["description"] or "", mask_value(ctx, description), description)
    etag = etags.pool_etag(ctx.tx, stored)
    return SetPool(name, pool["slots"], description, "existing", pool["include_deferred"], etag)


def _described(ctx: RequestContext, pool: records.Pool, usage: pool_usage.PoolUsage) -> Pool:
    return Pool(
        name=pool.name,
        slots=pool.slots,
        description=mask_value(ctx, pool.description) or None,
        include_deferred=pool.include_deferred,
        occupied_slots=usage.occupied,
        running_slots=usage.slots[TaskState.RUNNING],
        queued_slots=usage.slots[TaskState.QUEUED],
        scheduled_slots=usage.slots[TaskState.SCHEDULED],
        deferred_slots=sum(usage.slots[state] for state in SUSPENDED_STATES - {TaskState.UP_FOR_RESCHEDULE}),
        open_slots=pool_usage.open_slots(pool, usage),
    )


config_router = api_router("Config")

Accept = Annotated[str, Header()]


class Option(BaseModel):
    key: str
    value: str


class Section(BaseModel):
    name: str
    options: list[Option]


class Config(BaseModel):
    sections: list[Section]


def exposed_settings(ctx: RequestContext) -> dict[str, dict[str, str]]:
    if not ctx.settings.api.expose_config:
        raise ForbiddenError("The settings are not exposed. Set [api] expose_config to True, or use `windward config`.")
    return {
        section: {key: mask_value(ctx, value or "") for key, value in values.items()}
        for section, values in masked_settings(ctx.settings).items()
    }


@config_router.get("/config", response_model=Config)
@requires(Permission.ADMINISTER)
def get_config(ctx: Ctx, section: str | None = None, accept: Accept = "*/*") -> Config | Response:
    """As JSON, or with `Accept: text/plain` as a config file. It needs `[api] expose_config` too."""
    sections = exposed_settings(ctx)
    return _answer({section: _section(sections, section)} if section else sections, accept)


@config_router.get("/config/section/{section}/option/{option}", response_model=Config)
@requires(Permission.ADMINISTER)
def get_config_value(ctx: Ctx, section: str, option: str, accept: Accept = "*/*") -> Config | Response:
    if option not in (values := _section(exposed_settings(ctx), section)):
        raise NotFoundError(f"[{section}] has no setting {option[:50]!r}. {suggestion(option, values)}".strip())
    return _answer({section: {option: values[option]}}, accept)


def _section(sections: dict[str, dict[str, str]], name: str) -> dict[str, str]:
    if name not in sections:
        raise NotFoundError(f"There is no section {name[:50]!r}. {suggestion(name, sections)}".strip())
    return sections[name]


def _answer(sections: dict[str, dict[str, str]], accept: str) -> Config | Response:
    if accept.startswith("text/plain"):
        lines = []
        for name, values in sections.items():
            lines += [f"[{name}]", *(f"{key} = {value}" for key, value in values.items()), ""]
        return PlainTextResponse("\n".join(lines))
    return Config(
        sections=[
            Section(name=name, options=[Option(key=key, value=value) for key, value in values.items()])
            for name, values in sections.items()
        ]
    )


audit_router = api_router("Audit log")

_NAMES = ("dag_id", "task_id", "run_id", "owner", "event")
_ENTRIES = Listing(
    *map(equal, _NAMES),
    patterns(*_NAMES),
    among("included_events", field="event"),
    [Filter("excluded_events", "event", Op.NOT_AMONG, list[str])],
    [Filter("before", "when", Op.LT, UtcDatetime), Filter("after", "when", Op.GT, UtcDatetime)],
    order=" ".join(("id", "when", "extra", "logical_date", *_NAMES)),
    event_log_id="id",
    dttm="when",
).from_query()


class EventLog(BaseModel):
    event_log_id: int
    when: datetime
    owner: str
    event: str
    dag_id: str | None
    run_id: str | None
    task_id: str | None
    extra: str
    map_index: None = None
    try_number: None = None
    logical_date: datetime | None
    dag_display_name: str | None
    task_display_name: str | None


class EventLogs(Counted):
    event_logs: list[EventLog]


@audit_router.get(
    "/eventLogs", dependencies=[unsupported("map_index", "try_number", why="an entry is of no one attempt")]
)
@requires(Permission.ADMINISTER)
def get_event_logs(ctx: Ctx, search: Search = _ENTRIES) -> EventLogs:
    """Every change, and who made it."""
    page = listings.audit_entries(ctx.tx, search)
    found = [
        EventLog(
            event_log_id=each.id,
            when=each.at,
            owner=each.actor,
            event=each.event,
            dag_id=each.dag_id,
            run_id=each.run_id,
            task_id=each.task_id,
            extra=mask_value(ctx, each.detail),
            logical_date=_logical_date(ctx, each),
            dag_display_name=each.dag_id and ctx.display_name(each.dag_id),
            task_display_name=_task_display_name(ctx, each),
        )
        for each in page.rows
    ]
    return EventLogs(event_logs=found, total_entries=page.total)


@audit_router.get("/eventLogs/{event_log_id}")
@requires(Permission.ADMINISTER)
def get_event_log(ctx: Ctx, event_log_id: Key) -> EventLog:
    if not (found := get_event_logs(ctx, Search.of(id=event_log_id)).event_logs):
        raise NotFoundError(f"The audit log has no entry {event_log_id}.")
    return found[0]


def _logical_date(ctx: RequestContext, entry: listings.AuditEntry) -> datetime | None:
    if not entry.dag_id or not entry.run_id:
        return None
    run = runs.by_run_id(ctx.tx, entry.dag_id, entry.run_id)
    return run.logical_date if run else None


def _task_display_name(ctx: RequestContext, entry: listings.AuditEntry) -> str | None:
    if not entry.dag_id or not entry.task_id:
        return None
    dag = ctx.find_dag(entry.dag_id)
    task = ctx.graph(dag).tasks.get(entry.task_id) if dag else None
    return task.display_name if task and task.display_name else entry.task_id
