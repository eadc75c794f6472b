"""Routes for pools, the settings and the audit log."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Response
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
from windward.queries.listings import Op, Search, paginate
from windward.queries.masking import edited_text, mask_value
from windward.settings import masked_settings
from windward.web.api import common
from windward.web.api.common import (
    Accept,
    Body,
    Collection,
    Id,
    Int32,
    Listing,
    UpdateMask,
    UtcDatetime,
    api_router,
    unsupported,
)
from windward.web.core.context import RequestContext
from windward.web.core.security import Ctx, requires

pools_router = api_router("Pools")
config_router = api_router("Config")
audit_router = api_router("Audit log")

_POOLS = Listing("name", id="name", pool="name").patterns(pool_name="name").from_query()
_EVENT_LOGS = (
    Listing("id when extra logical_date dag_id task_id run_id owner event", event_log_id="id", dttm="when")
    .equal(str, "dag_id", "task_id", "run_id", "owner", "event")
    .patterns("dag_id", "task_id", "run_id", "owner", "event")
    .among(str, included_events="event")
    .add(Op.NOT_AMONG, list[str], excluded_events="event")
    .add(Op.LT, UtcDatetime, before="when")
    .add(Op.GT, UtcDatetime, after="when")
    .from_query()
)
_NO_ATTEMPT_FILTERS = unsupported("map_index", "try_number", reason="an entry does not belong to one attempt")

Slots = Annotated[Int32, Field(ge=-1, description="-1 is no limit.")]


class Pool(BaseModel):
    """A pool, with the use of its slots by the DAGs that the user may see."""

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


class Pools(Collection):
    pools: list[Pool]


class PoolBody(Body):
    """A pool to create or replace."""

    name: str
    slots: Slots
    description: str | None = None
    include_deferred: bool = False
    team_name: None = None


class PoolPatch(Body):
    """The fields of a pool to change."""

    pool: str | None = Field(None, description="The pool's name, which cannot change.")
    name: str | None = Field(None, description="The same as `pool`.")
    slots: Slots | None = None
    description: str | None = None
    include_deferred: bool | None = None
    team_name: None = None


class Option(BaseModel):
    """One setting."""

    key: str
    value: str


class Section(BaseModel):
    """One section of the settings."""

    name: str
    options: list[Option]


class Config(BaseModel):
    """The server's settings, masked."""

    sections: list[Section]


class EventLog(BaseModel):
    """An entry of the audit log."""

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


class EventLogs(Collection):
    event_logs: list[EventLog]


@pools_router.get("/pools")
@requires(Permission.BROWSE)
def get_pools(ctx: Ctx, search: Search = _POOLS) -> Pools:
    usage = ctx.usage_by_pool()
    page = paginate((_pool_response(ctx, pool, usage[name]) for name, pool in ctx.pools().items()), search)
    return Pools(pools=page.rows, total_entries=page.total)


@pools_router.post("/pools", status_code=201)
@requires(Permission.OPERATE)
def post_pool(ctx: Ctx, body: PoolBody) -> Pool:
    ctx.send(_create_command(body, "new"))
    return get_pool(ctx, body.name)


@pools_router.patch("/pools")
@requires(Permission.OPERATE)
def bulk_pools(ctx: Ctx, body: common.Bulk[PoolBody]) -> common.BulkResults:
    return common.apply_by_name(
        ctx,
        body,
        name_of=lambda pool: pool.name,
        known=lambda: list(ctx.pools()),
        created=_create_command,
        updated=lambda pool, mask: _update_command(ctx, pool.name, pool.changes(mask)),
        deleted=lambda name: SetPool(name, None),
    )


@pools_router.get("/pools/{pool_name:path}")
@requires(Permission.BROWSE)
def get_pool(ctx: Ctx, pool_name: str) -> Pool:
    return _pool_response(ctx, _get_pool(ctx, pool_name), ctx.usage_by_pool()[pool_name])


@pools_router.patch("/pools/{pool_name:path}")
@requires(Permission.OPERATE)
def patch_pool(ctx: Ctx, pool_name: str, body: PoolPatch, update_mask: UpdateMask = None) -> Pool:
    if body.pool not in (None, pool_name) or body.name not in (None, pool_name):
        raise WindwardError("The name in the body is not the one in the path. A pool cannot be renamed.")
    common.send_update(ctx, lambda: _update_command(ctx, pool_name, body.changes(update_mask)))
    return get_pool(ctx, pool_name)


@pools_router.delete("/pools/{pool_name:path}", status_code=204)
@requires(Permission.OPERATE)
def delete_pool(ctx: Ctx, pool_name: str) -> None:
    ctx.send(SetPool(pool_name, None))


def exposed_settings(ctx: RequestContext) -> dict[str, dict[str, str]]:
    """Return the masked settings by section. Raise unless `[api] expose_config` is set."""
    if not ctx.settings.api.expose_config:
        raise ForbiddenError("The settings are not exposed. Set [api] expose_config to True, or use `windward config`.")
    return {
        section: {key: mask_value(ctx, value or "") for key, value in values.items()}
        for section, values in masked_settings(ctx.settings).items()
    }


@config_router.get("/config", response_model=Config)
@requires(Permission.ADMINISTER)
def get_config(ctx: Ctx, section: str | None = None, accept: Accept = "*/*") -> Config | Response:
    """Return the settings as JSON, or with `Accept: text/plain` as a file. This needs `[api] expose_config`."""
    sections = exposed_settings(ctx)
    return _config_response({section: _get_section(sections, section)} if section else sections, accept)


@config_router.get("/config/section/{section}/option/{option}", response_model=Config)
@requires(Permission.ADMINISTER)
def get_config_value(ctx: Ctx, section: str, option: str, accept: Accept = "*/*") -> Config | Response:
    if option not in (values := _get_section(exposed_settings(ctx), section)):
        raise NotFoundError(f"[{section}] has no setting {option[:50]!r}. {suggestion(option, values)}".strip())
    return _config_response({section: {option: values[option]}}, accept)


@audit_router.get("/eventLogs", dependencies=[_NO_ATTEMPT_FILTERS])
@requires(Permission.ADMINISTER)
def get_event_logs(ctx: Ctx, search: Search = _EVENT_LOGS) -> EventLogs:
    """List the audit log, which has every change and who made it."""
    page = listings.audit_entries(ctx.tx, search)
    return EventLogs(event_logs=[_event_log(ctx, entry) for entry in page.rows], total_entries=page.total)


@audit_router.get("/eventLogs/{event_log_id}")
@requires(Permission.ADMINISTER)
def get_event_log(ctx: Ctx, event_log_id: Id) -> EventLog:
    if not (found := get_event_logs(ctx, Search.of(id=event_log_id)).event_logs):
        raise NotFoundError(f"The audit log has no entry {event_log_id}.")
    return found[0]


def _get_pool(ctx: RequestContext, name: str) -> records.Pool:
    if name not in (pools := ctx.pools()):
        raise NotFoundError(f"There is no pool {name[:MAX_ID_LENGTH]!r}. {suggestion(name, pools)}".strip())
    return pools[name]


def _create_command(body: PoolBody, expect: Precondition = None) -> SetPool:
    return SetPool(body.name, body.slots, body.description or "", expect, body.include_deferred)


def _update_command(ctx: RequestContext, name: str, changes: dict[str, Any]) -> SetPool:
    new_values = {key: value for key, value in changes.items() if value is not None or key == "description"}
    stored = _get_pool(ctx, name)
    pool = asdict(stored) | new_values
    description = stored.description
    if "description" in new_values:
        description = edited_text(ctx, new_values["description"] or "", description)
    etag = etags.pool_etag(ctx.tx, stored)
    return SetPool(name, pool["slots"], description, "existing", pool["include_deferred"], etag)


def _pool_response(ctx: RequestContext, pool: records.Pool, usage: pool_usage.PoolUsage) -> Pool:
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


def _get_section(sections: dict[str, dict[str, str]], name: str) -> dict[str, str]:
    if name not in sections:
        raise NotFoundError(f"There is no section {name[:50]!r}. {suggestion(name, sections)}".strip())
    return sections[name]


def _config_response(sections: dict[str, dict[str, str]], accept: str) -> Config | Response:
    if accept.startswith("text/plain"):
        lines = []
        for name, values in sections.items():
            lines += [f"[{name}]", *(f"{key} = {value}" for key, value in values.items()), ""]
        return PlainTextResponse("\n".join(lines))
    options = {name: [Option(key=key, value=value) for key, value in sections[name].items()] for name in sections}
    return Config(sections=[Section(name=name, options=options[name]) for name in sections])


def _event_log(ctx: RequestContext, entry: listings.AuditEntry) -> EventLog:
    dag = ctx.find_dag(entry.dag_id) if entry.dag_id else None
    run = runs.by_run_id(ctx.tx, dag.dag_id, entry.run_id) if dag and entry.run_id else None
    task = ctx.graph(dag).tasks.get(entry.task_id) if dag and entry.task_id else None
    return EventLog(
        event_log_id=entry.id,
        when=entry.at,
        owner=entry.actor,
        event=entry.event,
        dag_id=entry.dag_id,
        run_id=entry.run_id,
        task_id=entry.task_id,
        extra=mask_value(ctx, entry.detail),
        logical_date=run.logical_date if run else None,
        dag_display_name=entry.dag_id and ctx.display_name(entry.dag_id),
        task_display_name=(task and task.display_name) or (entry.dag_id and entry.task_id),
    )
