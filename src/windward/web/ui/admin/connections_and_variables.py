"""Connections. A secret can be typed in, and is never shown again."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fastapi import Response
from msgspec.structs import replace

from windward.model.access import Permission
from windward.model.connections import ConnectionSpec
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.protocol.commands import SetConnection, SetMany
from windward.protocol.task_api import Precondition, SetVariable
from windward.queries import etags, exports, formatting, lookups, masking
from windward.secrets import files
from windward.secrets.masking import MASK
from windward.web.core.context import RequestContext
from windward.web.core.security import requires
from windward.web.ui.admin import sections
from windward.web.ui.components.forms import EditForm, FieldError, errors_in_field, paginate
from windward.web.ui.view import GET_AND_POST, CurrentView, View, ui_router

router = ui_router()

_CONNECTION_PREFIX = "AIRFLOW_CONN_"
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
@requires(Permission.OPERATE)
def list_connections(view: CurrentView) -> Response:
    stored, outside = (
        lookups.connection_ids(view.ctx.tx),
        sections.names_in_environment(_CONNECTION_PREFIX),
    )
    page = paginate(view.form, sections.filter_names(view, sorted({*stored, *outside})), 100)
    return sections.render_section(
        view,
        "connections",
        page=page,
        stored={name: masking.masked_connection(view.ctx, name) for name in page.rows if name in stored},
        outside=outside,
        undefined=sections.undefined_names(view, "connection", stored, _CONNECTION_PREFIX),
    )


@router.api_route("/admin/connections/edit", methods=GET_AND_POST)
@requires(Permission.OPERATE)
def edit_connection(view: CurrentView) -> Response:
    form, ctx, conn_id, tested = view.form, view.ctx, view.form.raw("id"), None
    current, etag = ConnectionSpec(conn_id=conn_id), None
    if conn_id and (not form.posted or conn_id in lookups.connection_ids(ctx.tx)):
        current, etag = masking.masked_connection(ctx, conn_id), etags.connection_etag(ctx.tx, conn_id)
    shown = {name: getattr(current, name) for name in (*_LINES, *_TEXTS)}
    edit = EditForm(form, etag, shown | {"port": None if current.port is None else str(current.port)})
    with form.attempt():
        if form.posted and "test" in form.given:
            tested = _test(view, _edited(view, edit, conn_id))
        elif form.confirms():
            etag = edit.checked_etag() if conn_id else None
            spec = _edited(view, edit, conn_id)
            ctx.send(SetConnection(conn_id or spec.conn_id, spec, None if conn_id else "new", etag))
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
@requires(Permission.OPERATE)
def delete_connection(view: CurrentView) -> Response:
    return sections.delete_form(view, "connection", lambda name: view.ctx.send(SetConnection(name, None, "existing")))


def _test(view: View, spec: ConnectionSpec) -> tuple[bool, str]:
    try:
        return view.ctx.test_connection(spec)
    except WindwardError as error:
        return False, formatting.error_message(view.ctx.masker, error)


def _edited(view: View, edit: EditForm, conn_id: str) -> ConnectionSpec:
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
    spec = masking.edited_connection(view.ctx, conn_id, changes) if conn_id else ConnectionSpec(conn_id=name, **changes)
    if form.raw("password") or form.flag("no_password"):
        spec = replace(spec, password=form.raw("password") or None)
    return replace(spec, port=port)


variables_router = ui_router()

_VARIABLE_PREFIX = "AIRFLOW_VAR_"


@variables_router.get("/admin/variables")
@requires(Permission.OPERATE)
def list_variables(view: CurrentView) -> Response:
    descriptions, outside = (
        lookups.variable_descriptions(view.ctx.tx),
        sections.names_in_environment(_VARIABLE_PREFIX),
    )
    page = paginate(view.form, sections.filter_names(view, sorted({*descriptions, *outside})), 100)
    return sections.render_section(
        view,
        "variables",
        page=page,
        stored={key: masking.masked_variable(view.ctx, key) for key in page.rows if key in descriptions},
        descriptions=descriptions,
        outside=outside,
        undefined=sections.undefined_names(view, "Variable", list(descriptions), _VARIABLE_PREFIX),
    )


@variables_router.api_route("/admin/variables/edit", methods=GET_AND_POST)
@requires(Permission.OPERATE)
def edit_variable(view: CurrentView) -> Response:
    form, ctx, key = view.form, view.ctx, view.form.raw("id")
    descriptions = lookups.variable_descriptions(ctx.tx)
    edit = EditForm(form, None, {})
    if key in descriptions or (key and not form.posted):
        shown = {"value": masking.masked_variable(ctx, key), "description": view.masked(descriptions[key])}
        edit = EditForm(form, etags.variable_etag(ctx.tx, key), shown)
    with form.attempt():
        if form.confirms():
            if key:
                command = _changed(ctx, edit, key, descriptions.get(key))
            else:
                command = SetVariable(form.needed("name"), edit.text("value"), edit.text("description"), expect="new")
            ctx.send(command)
            return view.done(Phrase("Saved {name}.", name=command.key))
    return view.page("sheets/variable.html", edit=edit)


def _changed(ctx: RequestContext, edit: EditForm, key: str, description: str | None) -> SetVariable:
    etag, typed = edit.checked_etag(), edit.text("value")
    with errors_in_field("value"):
        value = masking.edited_variable(ctx, key, None if typed == edit.shown["value"] else typed)
    edited = edit.unmasked("description", description)
    return SetVariable(key, value, None if edited == (description or "") else edited, etag=etag)


@variables_router.api_route("/admin/variables/delete", methods=GET_AND_POST)
@requires(Permission.OPERATE)
def delete_variable(view: CurrentView) -> Response:
    return sections.delete_form(view, "Variable", lambda key: view.ctx.send(SetVariable(key, None, expect="existing")))


T = TypeVar("T")

import_export_router = ui_router()

_MOST_NAMED = 10


@import_export_router.api_route("/admin/variables/import", methods=GET_AND_POST)
@requires(Permission.OPERATE)
def import_variables(view: CurrentView) -> Response:
    form = view.form
    with form.attempt():
        if form.confirms():
            found = _uploaded(view, files.read_variables)
            kept = set() if form.flag("overwrite") else found.keys() & lookups.variable_keys(view.ctx.tx)
            expect: Precondition = None if form.flag("overwrite") else "new"
            changes = [SetVariable(key, *found[key], expect=expect) for key in sorted(found.keys() - kept)]
            view.ctx.send(SetMany([*changes]))
            count = len(found) - len(kept)
            return view.done(
                Phrase("Imported {count:Variable}. Kept as they were: {kept}.", count=count, kept=len(kept))
            )
    return view.page("sheets/import.html", of_connections=False)


@import_export_router.api_route("/admin/connections/import", methods=GET_AND_POST)
@requires(Permission.OPERATE)
def import_connections(view: CurrentView) -> Response:
    form = view.form
    with form.attempt():
        if form.confirms():
            found = _uploaded(view, files.read_connections)
            plan = exports.plan_import(view.ctx.tx, found, overwrite=form.flag("overwrite"))
            view.ctx.send(SetMany([*plan.changes]))
            done = Phrase(
                "Imported {count:connection}. Kept as they were: {kept}.", count=len(plan.changes), kept=len(plan.kept)
            )
            if plan.incomplete:
                names = ", ".join(plan.incomplete[:_MOST_NAMED])
                if len(plan.incomplete) > _MOST_NAMED:
                    names += ", ..."
                done = Phrase("{done} The file has no secrets for these, so set them: {names}", done=done, names=names)
            return view.done(done)
    return view.page("sheets/import.html", of_connections=True)


@import_export_router.get("/admin/variables/export/preview")
@requires(Permission.OPERATE)
def preview_variables(view: CurrentView) -> Response:
    exported, left_out = _variables(view)
    return view.page("sheets/export.html", section="variables", count=len(exported), left_out=left_out)


@import_export_router.get("/admin/connections/export/preview")
@requires(Permission.OPERATE)
def preview_connections(view: CurrentView) -> Response:
    exported, left_out = _connections(view)
    return view.page("sheets/export.html", section="connections", count=len(exported), left_out=left_out)


@import_export_router.get("/admin/variables/export")
@requires(Permission.OPERATE)
def export_variables(view: CurrentView) -> Response:
    return _download("variables.json", files.variables_text(_variables(view)[0]))


@import_export_router.get("/admin/connections/export")
@requires(Permission.OPERATE)
def export_connections(view: CurrentView) -> Response:
    return _download("connections.json", files.connections_text(_connections(view)[0], "json"))


def _variables(view: View) -> tuple[dict[str, files.StoredVariable], list[str]]:
    more_names = view.app.settings.core.sensitive_var_conn_names
    return exports.variables_without_secrets(view.ctx.tx, view.ctx.masker, more_names)


def _connections(view: View) -> tuple[list[ConnectionSpec], list[str]]:
    more_names = view.app.settings.core.sensitive_var_conn_names
    return exports.connections_without_secrets(view.ctx.tx, view.ctx.masker, more_names)


def _uploaded(view: View, read: Callable[[files.TextFile], T]) -> T:
    upload = view.form.file("file")
    with errors_in_field("file"):
        return read(files.InMemoryFile(upload.filename or "", upload.file.read()))


def _download(name: str, text: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(text, media_type="application/json", headers=headers)
