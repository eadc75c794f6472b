"""Connections. Their secrets can be written, but not read."""

import json
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from windward.model.access import Right
from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.protocol.commands import SetConnection
from windward.protocol.requests import Expect
from windward.secrets.masking import MASK
from windward.store import etags, vault
from windward.store.search import Search
from windward.web import errands, guarded_values
from windward.web.api import bulk, updates
from windward.web.api.searching import Listing, page_of, patterns
from windward.web.api.shapes import Body, Counted, Mask, routes
from windward.web.guard import Visiting, needs
from windward.web.visit import Visit

router = routes("Connections")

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


@router.get("/connections")
@needs(Right.OPERATE)
def get_connections(visit: Visiting, search: Search = _CONNECTIONS) -> Connections:
    page = page_of((get_connection(visit, conn_id) for conn_id in vault.connection_ids(visit.tx)), search)
    return Connections(connections=page.rows, total_entries=page.total)


@router.post("/connections", status_code=201)
@needs(Right.OPERATE)
def post_connection(visit: Visiting, body: ConnectionBody) -> Connection:
    visit.send(_created(body, "new"))
    return get_connection(visit, body.connection_id)


@router.patch("/connections")
@needs(Right.OPERATE)
def bulk_connections(visit: Visiting, body: bulk.Bulk[ConnectionBody]) -> bulk.Outcomes:
    return bulk.of_named(
        visit,
        body,
        name_of=lambda each: each.connection_id,
        known=lambda: vault.connection_ids(visit.tx),
        created=_created,
        updated=lambda each, mask: _updated(visit, each, mask),
        deleted=lambda conn_id: SetConnection(conn_id, None),
    )


@router.post("/connections/test")
@needs(Right.OPERATE)
def test_connection(visit: Visiting, body: ConnectionBody) -> Tested:
    """It needs `[core] test_connection`. Whatever is sent as `***` is taken from the stored connection."""
    is_stored = body.connection_id in vault.connection_ids(visit.tx)
    command = _updated(visit, body, None) if is_stored else _created(body)
    assert command.connection
    works, message = errands.test_connection(visit.site, command.connection)
    return Tested(status=works, message=visit.masker.mask(message))


@router.get("/connections/{connection_id:path}")
@needs(Right.OPERATE)
def get_connection(visit: Visiting, connection_id: str) -> Connection:
    found = guarded_values.connection(visit, connection_id)
    fields = {name: getattr(found, name) for name in _FIELDS}
    return Connection.model_validate(fields | {"connection_id": connection_id, "conn_type": found.conn_type or ""})


@router.patch("/connections/{connection_id:path}")
@needs(Right.OPERATE)
def patch_connection(visit: Visiting, connection_id: str, body: ConnectionBody, update_mask: Mask = None) -> Connection:
    """Whatever is sent back as `***` keeps its value."""
    if body.connection_id != connection_id:
        raise WindwardError("The connection_id in the body is not the one in the path. A connection cannot be renamed.")
    updates.send(visit, lambda: _updated(visit, body, update_mask))
    return get_connection(visit, connection_id)


@router.delete("/connections/{connection_id:path}", status_code=204)
@needs(Right.OPERATE)
def delete_connection(visit: Visiting, connection_id: str) -> None:
    visit.send(SetConnection(connection_id, None, "existing"))


def _created(body: ConnectionBody, expect: Expect = None) -> SetConnection:
    fields = {name: value for name, value in body.changes(None).items() if name in _FIELDS}
    return SetConnection(body.connection_id, ConnectionSpec(conn_id=body.connection_id, **fields), expect)


def _updated(visit: Visit, body: ConnectionBody, mask: list[str] | None) -> SetConnection:
    changes = {name: value for name, value in body.changes(mask).items() if name in _FIELDS}
    edited = guarded_values.edited_connection(visit, body.connection_id, changes)
    return SetConnection(body.connection_id, edited, "existing", etags.of_connection(visit.tx, body.connection_id))
