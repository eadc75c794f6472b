"""Connections. A secret can be typed in, and is never shown again."""

from typing import Any, NamedTuple

from fastapi import Response
from msgspec.structs import replace

from windward.model.access import Right
from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.model.phrases import Phrase
from windward.protocol.commands import SetConnection
from windward.secrets.masking import MASK
from windward.store import etags, vault
from windward.web import errands, guarded_values, showing
from windward.web.guard import needs
from windward.web.pages.admin import sections
from windward.web.pages.edits import Edit
from windward.web.pages.forms import FieldError
from windward.web.pages.paging import window
from windward.web.pages.view import GET_AND_POST, View, Viewing, routes

router = routes()

_PREFIX = "AIRFLOW_CONN_"
#: The fields that have one line in the form, and those that have a text area.
_LINES, _TEXTS = ("conn_type", "host", "schema", "login"), ("extra", "description")
_LABELS = {
    "host": Phrase("Host"),
    "port": Phrase("Port"),
    "schema": Phrase("Schema"),
    "login": Phrase("Login"),
    "password": Phrase("Password"),
}


class Kind(NamedTuple):
    """How a type of connection uses the fields. One with no label is not used."""

    labels: dict[str, Phrase] = _LABELS
    port: int | None = None
    extra: str = ""


KINDS = {
    "postgres": Kind(_LABELS | {"schema": Phrase("Database")}, 5432, '{"sslmode": "require"}'),
    "mysql": Kind(_LABELS | {"schema": Phrase("Database")}, 3306, '{"charset": "utf8mb4"}'),
    "sqlite": Kind({"host": Phrase("Path")}),
    "http": Kind(_LABELS | {"schema": Phrase("Scheme")}, None, '{"Authorization": "Bearer ..."}'),
    "smtp": Kind({name: label for name, label in _LABELS.items() if name != "schema"}, 587, '{"from_email": "..."}'),
    "fs": Kind({}, None, '{"path": "/data"}'),
    "generic": Kind(),
}


@router.get("/admin/connections")
@needs(Right.OPERATE)
def connections(view: Viewing) -> Response:
    stored, outside = vault.connection_ids(view.visit.tx), sections.in_environment(_PREFIX)
    page = window(view.form, sections.matching(view, sorted({*stored, *outside})), 100)
    return sections.render(
        view,
        "connections",
        page=page,
        stored={name: guarded_values.connection(view.visit, name) for name in page.rows if name in stored},
        outside=outside,
        undefined=sections.undefined(view, "connection", stored, _PREFIX),
    )


@router.api_route("/admin/connections/edit", methods=GET_AND_POST)
@needs(Right.OPERATE)
def edit(view: Viewing) -> Response:
    form, visit, conn_id, tested = view.form, view.visit, view.form.raw("id"), None
    current, etag = ConnectionSpec(conn_id=conn_id), None
    if conn_id and (not form.posted or conn_id in vault.connection_ids(visit.tx)):
        current, etag = guarded_values.connection(visit, conn_id), etags.of_connection(visit.tx, conn_id)
    shown = {name: getattr(current, name) for name in (*_LINES, *_TEXTS)}
    edit = Edit(form, etag, shown | {"port": None if current.port is None else str(current.port)})
    with form.attempt():
        if form.posted and "test" in form.given:
            tested = _test(view, _edited(view, edit, conn_id))
        elif form.confirms():
            etag = edit.checked_etag() if conn_id else None
            spec = _edited(view, edit, conn_id)
            visit.send(SetConnection(conn_id or spec.conn_id, spec, None if conn_id else "new", etag))
            return view.done(Phrase("Saved {name}.", name=spec.conn_id))
    kind = KINDS.get(form.text("conn_type", current.conn_type or ""), Kind())
    labels = {
        name: kind.labels.get(name, label)
        for name, label in _LABELS.items()
        if name in kind.labels or getattr(current, name) not in (None, "") or form.text(name)
    }
    return view.page(
        "sheets/connection.html", edit=edit, current=current, kinds=KINDS, kind=kind, labels=labels, tested=tested
    )


@router.api_route("/admin/connections/delete", methods=GET_AND_POST)
@needs(Right.OPERATE)
def delete(view: Viewing) -> Response:
    return sections.deleting(view, "connection", lambda name: view.visit.send(SetConnection(name, None, "existing")))


def _test(view: View, spec: ConnectionSpec) -> tuple[bool, str]:
    try:
        return errands.test_connection(view.site, spec)
    except WindwardError as error:
        return False, showing.message_of(view.visit.masker, error)


def _edited(view: View, edit: Edit, conn_id: str) -> ConnectionSpec:
    """Return the connection as the form has it, with the stored secrets in place of their masks."""
    form, name = view.form, conn_id or view.form.needed("name")
    form.needed("conn_type")
    port = form.number("port")
    if port is not None and not 0 <= port <= 65535:
        raise FieldError("port", Phrase("A port is a number from 0 to 65535."))
    if form.text("extra") != MASK:
        form.object("extra")
    typed = {field: edit.line(field) for field in _LINES} | {field: edit.text(field) for field in _TEXTS}
    changes: dict[str, Any] = {
        field: text if text.strip() else None for field, text in typed.items() if text != edit.shown[field]
    }
    if conn_id:
        spec = guarded_values.edited_connection(view.visit, conn_id, changes)
    else:
        spec = ConnectionSpec(conn_id=name, **changes)
    if form.raw("password") or form.flag("no_password"):
        spec = replace(spec, password=form.raw("password") or None)
    return replace(spec, port=port)
