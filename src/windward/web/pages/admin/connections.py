"""Connections. A secret can be typed in, and is never shown again."""

from typing import Any, NamedTuple

from fastapi import Response

from windward.model.access import Right
from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.model.phrases import Phrase
from windward.protocol.commands import SetConnection
from windward.secrets.masking import MASK
from windward.store import vault
from windward.web import errands, guarded_values, showing
from windward.web.guard import needs
from windward.web.pages.admin import sections
from windward.web.pages.forms import FieldError, Form
from windward.web.pages.paging import window
from windward.web.pages.view import GET_AND_POST, View, Viewing, routes

router = routes()

_PREFIX = "AIRFLOW_CONN_"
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
    current = guarded_values.connection(visit, conn_id) if conn_id else ConnectionSpec(conn_id="")
    with form.attempt():
        if form.confirms() or (form.posted and "test" in form.given):
            name, changes = conn_id or form.needed("name"), _changes(form, current)
            spec = (
                guarded_values.edited_connection(visit, conn_id, changes)
                if conn_id
                else ConnectionSpec(conn_id=name, **changes)
            )
            if "test" not in form.given:
                visit.send(SetConnection(name, spec, "existing" if conn_id else "new"))
                return view.done(Phrase("Saved {name}.", name=name))
            tested = _test(view, spec)
    kind = KINDS.get(form.text("conn_type", current.conn_type or ""), Kind())
    labels = {
        name: kind.labels.get(name, label)
        for name, label in _LABELS.items()
        if name in kind.labels or getattr(current, name) or form.text(name)
    }
    return view.page("sheets/connection.html", current=current, kinds=KINDS, kind=kind, labels=labels, tested=tested)


@router.api_route("/admin/connections/delete", methods=GET_AND_POST)
@needs(Right.OPERATE)
def delete(view: Viewing) -> Response:
    return sections.deleting(view, "connection", lambda name: view.visit.send(SetConnection(name, None, "existing")))


def _test(view: View, spec: ConnectionSpec) -> tuple[bool, str]:
    try:
        return errands.test_connection(view.site, spec)
    except WindwardError as error:
        return False, showing.message_of(view.visit.masker, error)


def _changes(form: Form, current: ConnectionSpec) -> dict[str, Any]:
    port, extra = form.number("port"), form.text("extra")
    if port is not None and not 0 <= port <= 65535:
        raise FieldError("port", Phrase("A port is a number from 0 to 65535."))
    if extra != MASK:
        form.object("extra")
    changes: dict[str, Any] = {
        name: form.text(name) or None for name in ("description", "host", "schema", "login", "extra")
    }
    password = form.raw("password") or (None if form.flag("no_password") else current.password)
    return changes | {"conn_type": form.needed("conn_type"), "port": port, "password": password}
