"""Routes for Variables, connections, pools, the settings and the audit log. Secrets can be written, but not read."""

import json
from datetime import datetime
from typing import Annotated, Any

from fastapi import Response
from fastapi.responses import PlainTextResponse
from msgspec.structs import asdict
from pydantic import AfterValidator, BaseModel, Field

from windward.model import records
from windward.model.access import Permission
from windward.model.connections import ConnectionSpec
from windward.model.errors import ForbiddenError, NotFoundError, WindwardError, suggestion
from windward.model.states import SUSPENDED_STATES, TaskState
from windward.protocol.commands import SetConnection, SetPool
from windward.protocol.task_api import Precondition, SetVariable
from windward.queries import etags, listings, lookups, masking, pool_usage
from windward.queries.listings import Op, Search, paginate
from windward.queries.masking import mask_value
from windward.secrets.masking import MASK
from windward.settings import masked_settings
from windward.web.api import common
from windward.web.api.common import Accept, Body, Collection, Id, Int32, Listing, UpdateMask, UtcDatetime
from windward.web.core.context import RequestContext
from windward.web.core.security import Ctx

variables_router = common.api_router("Variables")
connections_router = common.api_router("Connections")
pools_router = common.api_router("Pools")
config_router = common.api_router("Config")
audit_router = common.api_router("Audit log")

_VARIABLES = (
    Listing("key description", id="key", is_encrypted="key", team_name="key").patterns(variable_key="key").from_query()
)
_CONNECTIONS = (
    Listing("connection_id conn_type description host port team_name", id="connection_id", conn_id="connection_id")
    .patterns("connection_id")
    .from_query()
)
_CONNECTION_FIELDS = set(ConnectionSpec.__struct_fields__) - {"conn_id"}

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
_NO_ATTEMPT_FILTERS = common.unsupported("map_index", "try_number", reason="an entry does not belong to one attempt")

Slots = Annotated[Int32, Field(ge=-1, description="-1 is no limit.")]


class Variable(BaseModel):
    """A Variable, with its secrets masked."""

    key: str
    value: str | None
    description: str | None
    is_encrypted: bool = True
    team_name: None = None


class Variables(Collection):
    variables: list[Variable]


class VariableBody(Body):
    """A Variable to create or change. A value that is not a string is stored as JSON."""

    key: str
    value: Any
    description: str | None = None
    team_name: None = None

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else json.dumps(self.value, ensure_ascii=False)


def _check_json_object(text: str) -> str:
    try:
        if text == MASK or isinstance(json.loads(text or "{}"), dict):
            return text
    except (ValueError, RecursionError):
        pass
    raise ValueError("""it must be a JSON object, as in {"key": "value"}""")


class Connection(BaseModel):
    """A connection, with its secrets masked."""

    connection_id: str
    conn_type: str
    description: str | None
    host: str | None
    login: str | None
    schema_: str | None = Field(alias="schema")
    port: int | None
    password: str | None
    extra: str | None
    team_name: None = None


class Connections(Collection):
    connections: list[Connection]


class ConnectionTestResult(BaseModel):
    """Whether a connection works, and its hook's message."""

    status: bool
    message: str


class ConnectionBody(Body):
    """A connection to create, change or test."""

    connection_id: str = Field(pattern=r"^[\w.-]+$", max_length=250)
    conn_type: str
    description: str | None = None
    host: str | None = None
    login: str | None = None
    schema_: str | None = Field(None, alias="schema")
    port: int | None = Field(None, ge=0, le=65535)
    password: str | None = None
    extra: Annotated[str, AfterValidator(_check_json_object)] | None = None
    team_name: None = None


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


@variables_router.get("/variables", Permission.OPERATE)
def get_variables(ctx: Ctx, search: Search = _VARIABLES) -> Variables:
    descriptions = lookups.variable_descriptions(ctx.tx)
    page = paginate(descriptions, search, lambda key: {"key": key, "description": descriptions[key]})
    values = masking.masked_variables(ctx, page.rows)
    variables = [_variable_response(ctx, key, values[key], descriptions[key]) for key in page.rows]
    return Variables(variables=variables, total_entries=page.total)


@variables_router.post("/variables", Permission.OPERATE, status_code=201)
def post_variable(ctx: Ctx, body: VariableBody) -> Variable:
    ctx.send(_create_variable_command(body, "new"))
    return get_variable(ctx, body.key)


@variables_router.patch("/variables", Permission.OPERATE)
def bulk_variables(ctx: Ctx, body: common.Bulk[VariableBody]) -> common.BulkResults:
    return common.apply_by_name(
        ctx,
        body,
        name_of=lambda entity: entity.key,
        known=lambda: lookups.variable_keys(ctx.tx),
        created=_create_variable_command,
        updated=lambda entity, mask: _update_variable_command(ctx, entity, mask),
        deleted=lambda key: SetVariable(key, None),
    )


@variables_router.get("/variables/{variable_key:path}", Permission.OPERATE)
def get_variable(ctx: Ctx, variable_key: str) -> Variable:
    value = masking.masked_variable(ctx, variable_key)
    return _variable_response(ctx, variable_key, value, lookups.variable_description(ctx.tx, variable_key))


@variables_router.patch("/variables/{variable_key:path}", Permission.OPERATE)
def patch_variable(ctx: Ctx, variable_key: str, body: VariableBody, update_mask: UpdateMask = None) -> Variable:
    """Change a Variable. Any part that is sent back as `***` keeps its value."""
    if body.key != variable_key:
        raise WindwardError("The key in the body is not the one in the path. A Variable cannot be renamed.")
    common.send_update(ctx, lambda: _update_variable_command(ctx, body, update_mask))
    return get_variable(ctx, variable_key)


@variables_router.delete("/variables/{variable_key:path}", Permission.OPERATE)
def delete_variable(ctx: Ctx, variable_key: str) -> None:
    ctx.send(SetVariable(variable_key, None, expect="existing"))


@connections_router.get("/connections", Permission.OPERATE)
def get_connections(ctx: Ctx, search: Search = _CONNECTIONS) -> Connections:
    if any(name.removeprefix("-") != "connection_id" for name in search.order):
        # The other fields are stored encrypted, so sorting by one has to read every connection.
        page = paginate((_connection_response(*item) for item in masking.masked_connections(ctx).items()), search)
    else:
        ids = paginate(lookups.connection_ids(ctx.tx), search, lambda conn_id: {"connection_id": conn_id})
        masked = masking.masked_connections(ctx, ids.rows)
        page = ids.map(lambda conn_id: _connection_response(conn_id, masked[conn_id]))
    return Connections(connections=page.rows, total_entries=page.total)


@connections_router.post("/connections", Permission.OPERATE, status_code=201)
def post_connection(ctx: Ctx, body: ConnectionBody) -> Connection:
    ctx.send(_create_connection_command(body, "new"))
    return get_connection(ctx, body.connection_id)


@connections_router.patch("/connections", Permission.OPERATE)
def bulk_connections(ctx: Ctx, body: common.Bulk[ConnectionBody]) -> common.BulkResults:
    return common.apply_by_name(
        ctx,
        body,
        name_of=lambda entity: entity.connection_id,
        known=lambda: lookups.connection_ids(ctx.tx),
        created=_create_connection_command,
        updated=lambda entity, mask: _update_connection_command(ctx, entity, mask),
        deleted=lambda conn_id: SetConnection(conn_id, None),
    )


@connections_router.post("/connections/test", Permission.OPERATE)
def test_connection(ctx: Ctx, body: ConnectionBody) -> ConnectionTestResult:
    """Test a connection, if `[core] test_connection` allows. A part sent as `***` is taken from the stored one."""
    is_stored = body.connection_id in lookups.connection_ids(ctx.tx)
    command = _update_connection_command(ctx, body, None) if is_stored else _create_connection_command(body)
    assert command.connection
    works, message = ctx.test_connection(command.connection)
    return ConnectionTestResult(status=works, message=message)


@connections_router.get("/connections/{connection_id:path}", Permission.OPERATE)
def get_connection(ctx: Ctx, connection_id: str) -> Connection:
    return _connection_response(connection_id, masking.masked_connection(ctx, connection_id))


@connections_router.patch("/connections/{connection_id:path}", Permission.OPERATE)
def patch_connection(ctx: Ctx, connection_id: str, body: ConnectionBody, update_mask: UpdateMask = None) -> Connection:
    """Change a connection. Any part that is sent back as `***` keeps its value."""
    if body.connection_id != connection_id:
        raise WindwardError("The connection_id in the body is not the one in the path. A connection cannot be renamed.")
    common.send_update(ctx, lambda: _update_connection_command(ctx, body, update_mask))
    return get_connection(ctx, connection_id)


@connections_router.delete("/connections/{connection_id:path}", Permission.OPERATE)
def delete_connection(ctx: Ctx, connection_id: str) -> None:
    ctx.send(SetConnection(connection_id, None, "existing"))


@pools_router.get("/pools", Permission.BROWSE)
def get_pools(ctx: Ctx, search: Search = _POOLS) -> Pools:
    usage = ctx.usage_by_pool()
    page = paginate((_pool_response(ctx, pool, usage[name]) for name, pool in ctx.pools().items()), search)
    return Pools(pools=page.rows, total_entries=page.total)


@pools_router.post("/pools", Permission.OPERATE, status_code=201)
def post_pool(ctx: Ctx, body: PoolBody) -> Pool:
    ctx.send(_create_pool_command(body, "new"))
    return get_pool(ctx, body.name)


@pools_router.patch("/pools", Permission.OPERATE)
def bulk_pools(ctx: Ctx, body: common.Bulk[PoolBody]) -> common.BulkResults:
    return common.apply_by_name(
        ctx,
        body,
        name_of=lambda pool: pool.name,
        known=lambda: list(ctx.pools()),
        created=_create_pool_command,
        updated=lambda pool, mask: _update_pool_command(ctx, pool.name, pool.changes(mask)),
        deleted=lambda name: SetPool(name, None),
    )


@pools_router.get("/pools/{pool_name:path}", Permission.BROWSE)
def get_pool(ctx: Ctx, pool_name: str) -> Pool:
    return _pool_response(ctx, _get_pool(ctx, pool_name), ctx.usage_by_pool()[pool_name])


@pools_router.patch("/pools/{pool_name:path}", Permission.OPERATE)
def patch_pool(ctx: Ctx, pool_name: str, body: PoolPatch, update_mask: UpdateMask = None) -> Pool:
    if body.pool not in (None, pool_name) or body.name not in (None, pool_name):
        raise WindwardError("The name in the body is not the one in the path. A pool cannot be renamed.")
    common.send_update(ctx, lambda: _update_pool_command(ctx, pool_name, body.changes(update_mask)))
    return get_pool(ctx, pool_name)


@pools_router.delete("/pools/{pool_name:path}", Permission.OPERATE)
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


@config_router.get("/config", Permission.ADMINISTER, response_model=Config)
def get_config(ctx: Ctx, section: str | None = None, accept: Accept = "*/*") -> Config | Response:
    """Return the settings as JSON, or with `Accept: text/plain` as a file. This needs `[api] expose_config`."""
    sections = exposed_settings(ctx)
    return _config_response({section: _get_section(sections, section)} if section else sections, accept)


@config_router.get("/config/section/{section}/option/{option}", Permission.ADMINISTER, response_model=Config)
def get_config_value(ctx: Ctx, section: str, option: str, accept: Accept = "*/*") -> Config | Response:
    if option not in (values := _get_section(exposed_settings(ctx), section)):
        raise NotFoundError(f"[{section}] has no setting {option[:50]!r}. {suggestion(option, values)}".strip())
    return _config_response({section: {option: values[option]}}, accept)


@audit_router.get("/eventLogs", Permission.ADMINISTER, dependencies=[_NO_ATTEMPT_FILTERS])
def get_event_logs(ctx: Ctx, search: Search = _EVENT_LOGS) -> EventLogs:
    """List the audit log, which has every change and who made it."""
    page = listings.audit_entries(ctx.tx, search)
    ctx.preload({entry.dag_id for entry in page.rows if entry.dag_id})
    return EventLogs(event_logs=[_event_log(ctx, entry) for entry in page.rows], total_entries=page.total)


@audit_router.get("/eventLogs/{event_log_id}", Permission.ADMINISTER)
def get_event_log(ctx: Ctx, event_log_id: Id) -> EventLog:
    if not (found := get_event_logs(ctx, Search.of(id=event_log_id)).event_logs):
        raise NotFoundError(f"The audit log has no entry {event_log_id}.")
    return found[0]


def _variable_response(ctx: RequestContext, key: str, value: str | None, description: str | None) -> Variable:
    return Variable(key=key, value=value, description=mask_value(ctx, description))


def _create_variable_command(body: VariableBody, expect: Precondition = None) -> SetVariable:
    return SetVariable(body.key, body.text, body.description, expect=expect)


def _update_variable_command(ctx: RequestContext, body: VariableBody, mask: list[str] | None) -> SetVariable:
    changes = body.changes(mask)
    text = masking.edited_variable(ctx, body.key, body.text if "value" in changes else None)
    description = None
    if "description" in changes:
        stored = lookups.variable_description(ctx.tx, body.key) or ""
        description = masking.edited_text(ctx, body.description or "", stored)
    return SetVariable(body.key, text, description, expect="existing", etag=etags.variable_etag(ctx.tx, body.key))


def _connection_response(conn_id: str, connection: ConnectionSpec) -> Connection:
    fields = {name: getattr(connection, name) for name in _CONNECTION_FIELDS}
    return Connection.model_validate(fields | {"connection_id": conn_id, "conn_type": connection.conn_type or ""})


def _create_connection_command(body: ConnectionBody, expect: Precondition = None) -> SetConnection:
    fields = {name: value for name, value in body.changes(None).items() if name in _CONNECTION_FIELDS}
    return SetConnection(body.connection_id, ConnectionSpec(conn_id=body.connection_id, **fields), expect)


def _update_connection_command(ctx: RequestContext, body: ConnectionBody, mask: list[str] | None) -> SetConnection:
    changes = {name: value for name, value in body.changes(mask).items() if name in _CONNECTION_FIELDS}
    edited = masking.edited_connection(ctx, body.connection_id, changes)
    return SetConnection(body.connection_id, edited, "existing", etags.connection_etag(ctx.tx, body.connection_id))


def _get_pool(ctx: RequestContext, name: str) -> records.Pool:
    if name not in (pools := ctx.pools()):
        raise lookups.unknown_name_error("pool", name, pools)
    return pools[name]


def _create_pool_command(body: PoolBody, expect: Precondition = None) -> SetPool:
    return SetPool(body.name, body.slots, body.description or "", expect, body.include_deferred)


def _update_pool_command(ctx: RequestContext, name: str, changes: dict[str, Any]) -> SetPool:
    new_values = {key: value for key, value in changes.items() if value is not None or key == "description"}
    stored = _get_pool(ctx, name)
    pool = asdict(stored) | new_values
    description = stored.description
    if "description" in new_values:
        description = masking.edited_text(ctx, new_values["description"] or "", description)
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
        logical_date=entry.logical_date,
        dag_display_name=entry.dag_id and ctx.display_name(entry.dag_id),
        task_display_name=(task and task.display_name) or (entry.dag_id and entry.task_id),
    )
