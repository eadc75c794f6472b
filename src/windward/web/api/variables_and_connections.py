"""Routes for Variables and connections. Their secrets can be written, but not read."""

import json
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import AfterValidator, BaseModel, Field

from windward.model.access import Permission
from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.protocol.commands import SetConnection
from windward.protocol.task_api import Precondition, SetVariable
from windward.queries import etags, lookups, masking
from windward.queries.listings import Search, paginate
from windward.secrets.masking import MASK
from windward.web.api import common
from windward.web.api.common import Body, Collection, Listing, UpdateMask, api_router
from windward.web.core.context import RequestContext
from windward.web.core.security import Ctx, requires

variables_router = api_router("Variables")
connections_router = api_router("Connections")

_VARIABLES = (
    Listing("key description", id="key", is_encrypted="key", team_name="key").patterns(variable_key="key").from_query()
)
_CONNECTIONS = (
    Listing("connection_id conn_type description host port team_name", id="connection_id", conn_id="connection_id")
    .patterns("connection_id")
    .from_query()
)
_CONNECTION_FIELDS = set(ConnectionSpec.__struct_fields__) - {"conn_id"}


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


@variables_router.get("/variables")
@requires(Permission.OPERATE)
def get_variables(ctx: Ctx, search: Search = _VARIABLES) -> Variables:
    descriptions = lookups.variable_descriptions(ctx.tx)
    page = paginate(descriptions, search, lambda key: {"key": key, "description": descriptions[key]})
    variables = [_variable_response(ctx, key, descriptions[key]) for key in page.rows]
    return Variables(variables=variables, total_entries=page.total)


@variables_router.post("/variables", status_code=201)
@requires(Permission.OPERATE)
def post_variable(ctx: Ctx, body: VariableBody) -> Variable:
    ctx.send(replace(_create_variable_command(body), expect="new"))
    return get_variable(ctx, body.key)


@variables_router.patch("/variables")
@requires(Permission.OPERATE)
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


@variables_router.get("/variables/{variable_key:path}")
@requires(Permission.OPERATE)
def get_variable(ctx: Ctx, variable_key: str) -> Variable:
    return _variable_response(ctx, variable_key, lookups.variable_descriptions(ctx.tx).get(variable_key))


@variables_router.patch("/variables/{variable_key:path}")
@requires(Permission.OPERATE)
def patch_variable(ctx: Ctx, variable_key: str, body: VariableBody, update_mask: UpdateMask = None) -> Variable:
    """Change a Variable. Any part that is sent back as `***` keeps its value."""
    if body.key != variable_key:
        raise WindwardError("The key in the body is not the one in the path. A Variable cannot be renamed.")
    common.send_update(ctx, lambda: _update_variable_command(ctx, body, update_mask))
    return get_variable(ctx, variable_key)


@variables_router.delete("/variables/{variable_key:path}", status_code=204)
@requires(Permission.OPERATE)
def delete_variable(ctx: Ctx, variable_key: str) -> None:
    ctx.send(SetVariable(variable_key, None, expect="existing"))


@connections_router.get("/connections")
@requires(Permission.OPERATE)
def get_connections(ctx: Ctx, search: Search = _CONNECTIONS) -> Connections:
    page = paginate((get_connection(ctx, conn_id) for conn_id in lookups.connection_ids(ctx.tx)), search)
    return Connections(connections=page.rows, total_entries=page.total)


@connections_router.post("/connections", status_code=201)
@requires(Permission.OPERATE)
def post_connection(ctx: Ctx, body: ConnectionBody) -> Connection:
    ctx.send(_create_connection_command(body, "new"))
    return get_connection(ctx, body.connection_id)


@connections_router.patch("/connections")
@requires(Permission.OPERATE)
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


@connections_router.post("/connections/test")
@requires(Permission.OPERATE)
def test_connection(ctx: Ctx, body: ConnectionBody) -> ConnectionTestResult:
    """Test a connection, if `[core] test_connection` allows. A part sent as `***` is taken from the stored one."""
    is_stored = body.connection_id in lookups.connection_ids(ctx.tx)
    command = _update_connection_command(ctx, body, None) if is_stored else _create_connection_command(body)
    assert command.connection
    works, message = ctx.test_connection(command.connection)
    return ConnectionTestResult(status=works, message=message)


@connections_router.get("/connections/{connection_id:path}")
@requires(Permission.OPERATE)
def get_connection(ctx: Ctx, connection_id: str) -> Connection:
    connection = masking.masked_connection(ctx, connection_id)
    fields = {name: getattr(connection, name) for name in _CONNECTION_FIELDS}
    return Connection.model_validate(fields | {"connection_id": connection_id, "conn_type": connection.conn_type or ""})


@connections_router.patch("/connections/{connection_id:path}")
@requires(Permission.OPERATE)
def patch_connection(ctx: Ctx, connection_id: str, body: ConnectionBody, update_mask: UpdateMask = None) -> Connection:
    """Change a connection. Any part that is sent back as `***` keeps its value."""
    if body.connection_id != connection_id:
        raise WindwardError("The connection_id in the body is not the one in the path. A connection cannot be renamed.")
    common.send_update(ctx, lambda: _update_connection_command(ctx, body, update_mask))
    return get_connection(ctx, connection_id)


@connections_router.delete("/connections/{connection_id:path}", status_code=204)
@requires(Permission.OPERATE)
def delete_connection(ctx: Ctx, connection_id: str) -> None:
    ctx.send(SetConnection(connection_id, None, "existing"))


def _variable_response(ctx: RequestContext, key: str, description: str | None) -> Variable:
    value = masking.masked_variable(ctx, key)
    return Variable(key=key, value=value, description=masking.mask_value(ctx, description))


def _create_variable_command(body: VariableBody) -> SetVariable:
    return SetVariable(body.key, body.text, body.description)


def _update_variable_command(ctx: RequestContext, body: VariableBody, mask: list[str] | None) -> SetVariable:
    changes = body.changes(mask)
    text = masking.edited_variable(ctx, body.key, body.text if "value" in changes else None)
    description = None
    if "description" in changes:
        stored = lookups.variable_descriptions(ctx.tx).get(body.key) or ""
        description = masking.edited_text(ctx, body.description or "", stored)
    return SetVariable(body.key, text, description, expect="existing", etag=etags.variable_etag(ctx.tx, body.key))


def _create_connection_command(body: ConnectionBody, expect: Precondition = None) -> SetConnection:
    fields = {name: value for name, value in body.changes(None).items() if name in _CONNECTION_FIELDS}
    return SetConnection(body.connection_id, ConnectionSpec(conn_id=body.connection_id, **fields), expect)


def _update_connection_command(ctx: RequestContext, body: ConnectionBody, mask: list[str] | None) -> SetConnection:
    changes = {name: value for name, value in body.changes(mask).items() if name in _CONNECTION_FIELDS}
    edited = masking.edited_connection(ctx, body.connection_id, changes)
    return SetConnection(body.connection_id, edited, "existing", etags.connection_etag(ctx.tx, body.connection_id))
