"""The Admin pages for connections and Variables, with import and export. A stored secret is never shown or exported."""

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
from windward.web.ui.admin import sections
from windward.web.ui.components.forms import EditForm, FieldError, errors_in_field
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

_CONNECTION_PREFIX = "AIRFLOW_CONN_"
#: The connection fields that have a one-line input, and those that have a text area.
_LINE_FIELDS, _TEXT_FIELDS = ("conn_type", "host", "schema", "login"), ("extra", "description")
_LABELS = {
    "host": Phrase("Host"),
    "port": Phrase("Port"),
    "schema": Phrase("Schema"),
    "login": Phrase("Login"),
    "password": Phrase("Password"),
}
_VARIABLE_PREFIX = "AIRFLOW_VAR_"
T = TypeVar("T")
_MAX_NAMES_LISTED = 10


class ConnectionType(NamedTuple):
    """The labels and placeholders of the form for one connection type. A field without a label is hidden."""

    labels: dict[str, Phrase] = _LABELS
    port: int | None = None
    extra: str = ""


CONNECTION_TYPES = {
    "postgres": ConnectionType(_LABELS | {"schema": Phrase("Database")}, 5432, '{"sslmode": "require"}'),
    "mysql": ConnectionType(_LABELS | {"schema": Phrase("Database")}, 3306, '{"charset": "utf8mb4"}'),
    "sqlite": ConnectionType({"host": Phrase("Path")}),
    "http": ConnectionType(_LABELS | {"schema": Phrase("Scheme")}, None, '{"Authorization": "Bearer ..."}'),
    "smtp": ConnectionType(
        {name: label for name, label in _LABELS.items() if name != "schema"}, 587, '{"from_email": "..."}'
    ),
    "fs": ConnectionType({}, None, '{"path": "/data"}'),
    "generic": ConnectionType(),
}


@router.page("/admin/connections", Permission.OPERATE)
def list_connections(view: CurrentView) -> Response:
    stored = lookups.connection_ids(view.ctx.tx)
    in_environment = sections.names_in_environment(_CONNECTION_PREFIX)
    page = sections.page_of_names(view, sorted({*stored, *in_environment}))
    return sections.render_section(
        view,
        "connections",
        page=page,
        stored={name: masking.masked_connection(view.ctx, name) for name in page.rows if name in stored},
        in_environment=in_environment,
        undefined=sections.undefined_names(view, "connection", stored, _CONNECTION_PREFIX),
    )


@router.action("/admin/connections/edit", Permission.OPERATE)
def edit_connection(view: CurrentView) -> Response:
    form, ctx, conn_id, test_result = view.form, view.ctx, view.form.raw("id"), None
    current, etag = ConnectionSpec(conn_id=conn_id), None
    if conn_id and (not form.posted or conn_id in lookups.connection_ids(ctx.tx)):
        current, etag = masking.masked_connection(ctx, conn_id), etags.connection_etag(ctx.tx, conn_id)
    shown = {name: getattr(current, name) for name in (*_LINE_FIELDS, *_TEXT_FIELDS)}
    edit = EditForm(form, etag, shown | {"port": None if current.port is None else str(current.port)})
    with form.catch_errors():
        if form.posted and "test" in form.data:
            test_result = _test_connection(view, _edited_connection(view, edit, conn_id))
        elif form.is_confirmed():
            etag = edit.checked_etag() if conn_id else None
            spec = _edited_connection(view, edit, conn_id)
            ctx.send(SetConnection(conn_id or spec.conn_id, spec, None if conn_id else "new", etag))
            return view.redirect(Phrase("Saved {name}.", name=spec.conn_id))
    conn_type = CONNECTION_TYPES.get(form.text("conn_type", current.conn_type or ""), ConnectionType())
    labels = {
        name: conn_type.labels.get(name, label)
        for name, label in _LABELS.items()
        if name in conn_type.labels or getattr(current, name) not in (None, "") or form.text(name)
    }
    return view.render(
        "dialogs/connection.html",
        edit=edit,
        current=current,
        connection_types=CONNECTION_TYPES,
        conn_type=conn_type,
        labels=labels,
        test_result=test_result,
    )


@router.action("/admin/connections/delete", Permission.OPERATE)
def delete_connection(view: CurrentView) -> Response:
    return sections.delete_form(view, "connection", lambda name: view.ctx.send(SetConnection(name, None, "existing")))


@router.page("/admin/variables", Permission.OPERATE)
def list_variables(view: CurrentView) -> Response:
    descriptions = lookups.variable_descriptions(view.ctx.tx)
    in_environment = sections.names_in_environment(_VARIABLE_PREFIX)
    page = sections.page_of_names(view, sorted({*descriptions, *in_environment}))
    return sections.render_section(
        view,
        "variables",
        page=page,
        stored={key: masking.masked_variable(view.ctx, key) for key in page.rows if key in descriptions},
        descriptions=descriptions,
        in_environment=in_environment,
        undefined=sections.undefined_names(view, "Variable", list(descriptions), _VARIABLE_PREFIX),
    )


@router.action("/admin/variables/edit", Permission.OPERATE)
def edit_variable(view: CurrentView) -> Response:
    form, ctx, key = view.form, view.ctx, view.form.raw("id")
    descriptions = lookups.variable_descriptions(ctx.tx)
    edit = EditForm(form, None, {})
    if key in descriptions or (key and not form.posted):
        shown = {"value": masking.masked_variable(ctx, key), "description": view.mask(descriptions[key])}
        edit = EditForm(form, etags.variable_etag(ctx.tx, key), shown)
    with form.catch_errors():
        if form.is_confirmed():
            if key:
                command = _edited_variable(ctx, edit, key, descriptions.get(key))
            else:
                command = SetVariable(form.required("name"), edit.text("value"), edit.text("description"), expect="new")
            ctx.send(command)
            return view.redirect(Phrase("Saved {name}.", name=command.key))
    return view.render("dialogs/variable.html", edit=edit)


@router.action("/admin/variables/delete", Permission.OPERATE)
def delete_variable(view: CurrentView) -> Response:
    return sections.delete_form(view, "Variable", lambda key: view.ctx.send(SetVariable(key, None, expect="existing")))


@router.action("/admin/variables/import", Permission.OPERATE)
def import_variables(view: CurrentView) -> Response:
    form = view.form
    with form.catch_errors():
        if form.is_confirmed():
            found = _read_upload(view, files.read_variables)
            kept = set() if form.flag("overwrite") else found.keys() & lookups.variable_keys(view.ctx.tx)
            expect: Precondition = None if form.flag("overwrite") else "new"
            changes = [SetVariable(key, *found[key], expect=expect) for key in sorted(found.keys() - kept)]
            view.ctx.send(SetMany([*changes]))
            notice = Phrase("Imported {count:Variable}. Unchanged: {kept}.", count=len(changes), kept=len(kept))
            return view.redirect(notice)
    return view.render("dialogs/import.html", is_connections=False)


@router.action("/admin/connections/import", Permission.OPERATE)
def import_connections(view: CurrentView) -> Response:
    form = view.form
    with form.catch_errors():
        if form.is_confirmed():
            found = _read_upload(view, files.read_connections)
            plan = exports.plan_import(view.ctx.tx, found, overwrite=form.flag("overwrite"))
            view.ctx.send(SetMany([*plan.changes]))
            done = Phrase(
                "Imported {count:connection}. Unchanged: {kept}.", count=len(plan.changes), kept=len(plan.kept)
            )
            if plan.incomplete:
                names = ", ".join(plan.incomplete[:_MAX_NAMES_LISTED])
                if len(plan.incomplete) > _MAX_NAMES_LISTED:
                    names += ", ..."
                done = Phrase(
                    "{done} The file contains no secrets for these connections, so set them by hand: {names}",
                    done=done,
                    names=names,
                )
            return view.redirect(done)
    return view.render("dialogs/import.html", is_connections=True)


@router.page("/admin/variables/export/preview", Permission.OPERATE)
def preview_variables(view: CurrentView) -> Response:
    exported, omitted = _exported_variables(view)
    return view.render("dialogs/export.html", section="variables", count=len(exported), omitted=omitted)


@router.page("/admin/connections/export/preview", Permission.OPERATE)
def preview_connections(view: CurrentView) -> Response:
    exported, omitted = _exported_connections(view)
    return view.render("dialogs/export.html", section="connections", count=len(exported), omitted=omitted)


@router.page("/admin/variables/export", Permission.OPERATE)
def export_variables(view: CurrentView) -> Response:
    return _download("variables.json", files.variables_text(_exported_variables(view)[0]))


@router.page("/admin/connections/export", Permission.OPERATE)
def export_connections(view: CurrentView) -> Response:
    return _download("connections.json", files.connections_text(_exported_connections(view)[0], "json"))


def _test_connection(view: View, spec: ConnectionSpec) -> tuple[bool, str]:
    try:
        return view.ctx.test_connection(spec)
    except WindwardError as error:
        return False, formatting.error_message(view.ctx.masker, error)


def _edited_connection(view: View, edit: EditForm, conn_id: str) -> ConnectionSpec:
    """Return the connection that the form describes, with the stored secrets in place of their masks."""
    form, name = view.form, conn_id or view.form.required("name")
    form.required("conn_type")
    port = form.number("port")
    if port is not None and not 0 <= port <= 65535:
        raise FieldError("port", Phrase("A port is a number from 0 to 65535."))
    if form.text("extra") != MASK:
        form.json_object("extra")
    typed = {field: edit.line(field) for field in _LINE_FIELDS} | {field: edit.text(field) for field in _TEXT_FIELDS}
    changes: dict[str, Any] = {
        field: text if text.strip() else None for field, text in typed.items() if text != edit.shown[field]
    }
    spec = masking.edited_connection(view.ctx, conn_id, changes) if conn_id else ConnectionSpec(conn_id=name, **changes)
    if form.raw("password") or form.flag("no_password"):
        spec = replace(spec, password=form.raw("password") or None)
    return replace(spec, port=port)


def _edited_variable(ctx: RequestContext, edit: EditForm, key: str, description: str | None) -> SetVariable:
    """Return the command that saves an edited Variable, with the stored secrets in place of their masks."""
    etag, typed = edit.checked_etag(), edit.text("value")
    with errors_in_field("value"):
        value = masking.edited_variable(ctx, key, None if typed == edit.shown["value"] else typed)
    edited = edit.unmasked("description", description)
    return SetVariable(key, value, None if edited == (description or "") else edited, etag=etag)


def _exported_variables(view: View) -> tuple[dict[str, files.StoredVariable], list[str]]:
    more_names = view.app.settings.core.sensitive_var_conn_names
    return exports.variables_without_secrets(view.ctx.tx, view.ctx.masker, more_names)


def _exported_connections(view: View) -> tuple[list[ConnectionSpec], list[str]]:
    more_names = view.app.settings.core.sensitive_var_conn_names
    return exports.connections_without_secrets(view.ctx.tx, view.ctx.masker, more_names)


def _read_upload(view: View, read: Callable[[files.TextFile], T]) -> T:
    upload = view.form.file("file")
    with errors_in_field("file"):
        return read(files.InMemoryFile(upload.filename or "", upload.file.read()))


def _download(name: str, text: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(text, media_type="application/json", headers=headers)
