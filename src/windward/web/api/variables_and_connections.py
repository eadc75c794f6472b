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
from windward.queries import etags
from windward.queries.listings import Search
from windward.secrets.masking import MASK
from windward.store import variables_and_connections
from windward.web.api import bulk
from windward.web.api.common import Body, Counted, Listing, UpdateMask, api_router, paginate, patterns
from windward.web.core import secret_fields, user_code
from windward.web.core.context import RequestContext
from windward.web.core.masking import mask_value
from windward.web.core.secret_fields import restore_secrets
from windward.web.core.security import Ctx, requires

variables_router = api_router("Variables")

_VARIABLES = Listing(
    patterns(variable_key="key"), order="key description", id="key", is_encrypted="key", team_name="key"
).from_query()


class Variable(BaseModel):
    key: str
    value: str | None
    description: str | None
    is_encrypted: bool = True
    team_name: None = None


class Variables(Counted):
    variables: list[Variable]


class VariableBody(Body):
    key: str
    value: Any
    description: str | None = None
    team_name: None = None

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else json.dumps(self.value, ensure_ascii=False)


@variables_router.get("/variables")
@requires(Permission.OPERATE)
def get_variables(visit: Ctx, search: Search = _VARIABLES) -> Variables:
    descriptions = variables_and_connections.variable_descriptions(visit.tx)
    page = paginate(descriptions, search, lambda key: {"key": key, "description": descriptions[key]})
    found = [_described(visit, key, descriptions[key]) for key in page.rows]
    return Variables(variables=found, total_entries=page.total)


@variables_router.post("/variables", status_code=201)
@requires(Permission.OPERATE)
def post_variable(visit: Ctx, body: VariableBody) -> Variable:
    visit.send(replace(_create_variable(body), expect="new"))
    return get_variable(visit, body.key)


@variables_router.patch("/variables")
@requires(Permission.OPERATE)
def bulk_variables(visit: Ctx, body: bulk.Bulk[VariableBody]) -> bulk.Outcomes:
    return bulk.of_named(
        visit,
        body,
        name_of=lambda each: each.key,
        known=lambda: variables_and_connections.variable_keys(visit.tx),
        created=_create_variable,
        updated=lambda each, mask: _update_variable(visit, each, mask),
        deleted=lambda key: SetVariable(key, None),
    )


@variables_router.get("/variables/{variable_key:path}")
@requires(Permission.OPERATE)
def get_variable(visit: Ctx, variable_key: str) -> Variable:
    return _described(visit, variable_key, variables_and_connections.variable_descriptions(visit.tx).get(variable_key))


@variables_router.patch("/variables/{variable_key:path}")
@requires(Permission.OPERATE)
def patch_variable(visit: Ctx, variable_key: str, body: VariableBody, update_mask: UpdateMask = None) -> Variable:
    """Whatever is sent back as `***` keeps its value."""
    if body.key != variable_key:
        raise WindwardError("The key in the body is not the one in the path. A Variable cannot be renamed.")
    bulk.send_update(visit, lambda: _update_variable(visit, body, update_mask))
    return get_variable(visit, variable_key)


@variables_router.delete("/variables/{variable_key:path}", status_code=204)
@requires(Permission.OPERATE)
def delete_variable(visit: Ctx, variable_key: str) -> None:
    visit.send(SetVariable(variable_key, None, expect="existing"))


def _described(visit: RequestContext, key: str, description: str | None) -> Variable:
    value = secret_fields.masked_variable(visit, key)
    return Variable(key=key, value=value, description=mask_value(visit, description))


def _create_variable(body: VariableBody) -> SetVariable:
    return SetVariable(body.key, body.text, body.description)


def _update_variable(visit: RequestContext, body: VariableBody, mask: list[str] | None) -> SetVariable:
    changes = body.changes(mask)
    text = secret_fields.edited_variable(visit, body.key, body.text if "value" in changes else None)
    description = None
    if "description" in changes:
        stored = variables_and_connections.variable_descriptions(visit.tx).get(body.key) or ""
        description = restore_secrets(body.description or "", mask_value(visit, stored), stored)
    return SetVariable(body.key, text, description, expect="existing", etag=etags.variable_etag(visit.tx, body.key))


connections_router = api_router("Connections")

_FIELDS = set(ConnectionSpec.__struct_fields__) - {"conn_id"}
_CONNECTIONS = Listing(
    patterns("connection_id"),
    order="connection_id conn_type description host port team_name",
    id="connection_id",
    conn_id="connection_id",
).from_query()


def _json_object(text: str) -> str:
    try:
        if text == MASK or isinstance(json.loads(text or "{}"), dict):
            return text
    except (ValueError, RecursionError):
        pass
    raise ValueError("""it must be a JSON object, as in {"key": "value"}""")


class Connection(BaseModel):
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


class Connections(Counted):
    connections: list[Connection]


class Tested(BaseModel):
    status: bool
    message: str


class ConnectionBody(Body):
    connection_id: str = Field(pattern=r"^[\w.-]+$", max_length=250)
    conn_type: str
    description: str | None = None
    host: str | None = None
    login: str | None = None
    schema_: str | None = Field(None, alias="schema")
    port: int | None = Field(None, ge=0, le=65535)
    password: str | None = None
    extra: Annotated[str, AfterValidator(_json_object)] | None = None
    team_name: None = None


@connections_router.get("/connections")
@requires(Permission.OPERATE)
def get_connections(visit: Ctx, search: Search = _CONNECTIONS) -> Connections:
    page = paginate(
        (get_connection(visit, conn_id) for conn_id in variables_and_connections.connection_ids(visit.tx)), search
    )
    return Connections(connections=page.rows, total_entries=page.total)


@connections_router.post("/connections", status_code=201)
@requires(Permission.OPERATE)
def post_connection(visit: Ctx, body: ConnectionBody) -> Connection:
    visit.send(_create_connection(body, "new"))
    return get_connection(visit, body.connection_id)


@connections_router.patch("/connections")
@requires(Permission.OPERATE)
def bulk_connections(visit: Ctx, body: bulk.Bulk[ConnectionBody]) -> bulk.Outcomes:
    return bulk.of_named(
        visit,
        body,
        name_of=lambda each: each.connection_id,
        known=lambda: variables_and_connections.connection_ids(visit.tx),
        created=_create_connection,
        updated=lambda each, mask: _update_connection(visit, each, mask),
        deleted=lambda conn_id: SetConnection(conn_id, None),
    )


@connections_router.post("/connections/test")
@requires(Permission.OPERATE)
def test_connection(visit: Ctx, body: ConnectionBody) -> Tested:
    """It needs `[core] test_connection`. Whatever is sent as `***` is taken from the stored connection."""
    is_stored = body.connection_id in variables_and_connections.connection_ids(visit.tx)
    command = _update_connection(visit, body, None) if is_stored else _create_connection(body)
    assert command.connection
    works, message = user_code.test_connection(visit.site, command.connection)
    return Tested(status=works, message=visit.masker.mask(message))


@connections_router.get("/connections/{connection_id:path}")
@requires(Permission.OPERATE)
def get_connection(visit: Ctx, connection_id: str) -> Connection:
    found = secret_fields.masked_connection(visit, connection_id)
    fields = {name: getattr(found, name) for name in _FIELDS}
    return Connection.model_validate(fields | {"connection_id": connection_id, "conn_type": found.conn_type or ""})


@connections_router.patch("/connections/{connection_id:path}")
@requires(Permission.OPERATE)
def patch_connection(
    visit: Ctx, connection_id: str, body: ConnectionBody, update_mask: UpdateMask = None
) -> Connection:
    """Whatever is sent back as `***` keeps its value."""
    if body.connection_id != connection_id:
        raise WindwardError("The connection_id in the body is not the one in the path. A connection cannot be renamed.")
    bulk.send_update(visit, lambda: _update_connection(visit, body, update_mask))
    return get_connection(visit, connection_id)


@connections_router.delete("/connections/{connection_id:path}", status_code=204)
@requires(Permission.OPERATE)
def delete_connection(visit: Ctx, connection_id: str) -> None:
    visit.send(SetConnection(connection_id, None, "existing"))


def _create_connection(body: ConnectionBody, expect: Precondition = None) -> SetConnection:
    fields = {name: value for name, value in body.changes(None).items() if name in _FIELDS}
    return SetConnection(body.connection_id, ConnectionSpec(conn_id=body.connection_id, **fields), expect)


def _update_connection(visit: RequestContext, body: ConnectionBody, mask: list[str] | None) -> SetConnection:
    changes = {name: value for name, value in body.changes(mask).items() if name in _FIELDS}
    edited = secret_fields.edited_connection(visit, body.connection_id, changes)
    return SetConnection(body.connection_id, edited, "existing", etags.connection_etag(visit.tx, body.connection_id))
