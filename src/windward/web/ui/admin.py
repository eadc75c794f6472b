"""The Admin pages: connections, Variables, pools, workers, users, the audit log and the configuration."""

import os
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from fastapi import Response
from msgspec.structs import replace

from windward import auth
from windward.model.access import ADMIN, Permission, TokenKind, User
from windward.model.connections import ConnectionSpec
from windward.model.errors import NotFoundError, WindwardError, closest_match
from windward.model.i18n import Phrase
from windward.model.nodes import Node, NodeKind
from windward.model.records import Pool
from windward.model.states import TaskState
from windward.protocol.commands import SetConnection, SetMany, SetPool
from windward.protocol.task_api import Precondition, SetVariable
from windward.queries import etags, exports, formatting, listings, lookups, masking, runs
from windward.queries.listings import AuditEntry, Op, Search
from windward.secrets import files
from windward.secrets.masking import MASK
from windward.settings import secrets_backend
from windward.web.api.admin import exposed_settings
from windward.web.core.context import RequestContext
from windward.web.core.security import RouteAccess
from windward.web.ui.components.forms import EditForm, FieldError, Pagination, errors_in_field, paginate
from windward.web.ui.dags.page import PageSelection, render_dag_tab
from windward.web.ui.view import CurrentView, UiRouter, View

router = UiRouter()

#: Undefined names are looked for in this many of the latest failures, within this time.
_FAILURES_SEARCHED, _RECENT = 1000, timedelta(days=7)
#: The title of each section, and the permission that it needs.
SECTIONS = {
    "connections": (Phrase("Connections"), Permission.OPERATE),
    "variables": (Phrase("Variables"), Permission.OPERATE),
    "pools": (Phrase("Pools"), Permission.BROWSE),
    "workers": (Phrase("Workers"), Permission.BROWSE),
    "users": (Phrase("Users and roles"), Permission.ADMINISTER),
    "audit": (Phrase("Audit log"), Permission.ADMINISTER),
    "config": (Phrase("Configuration"), Permission.ADMINISTER),
}
ROWS = 100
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


class UndefinedName(NamedTuple):
    """A connection, Variable or pool that DAGs use but that does not exist."""

    name: str
    #: For each DAG that uses it: the DAG, its first such task, and a run if that task failed for this reason.
    uses: list[tuple[str, str, str | None]]
    closest_match: str | None


@router.get("/admin", RouteAccess.TO_USERS)
def admin(view: CurrentView) -> Response:
    """Redirect to the first section that the user may see."""
    allowed = (name for name, (_, permission) in SECTIONS.items() if view.ctx.may(permission))
    return view.redirect(to=f"/admin/{next(allowed, 'pools')}")


@router.get("/admin/audit", Permission.ADMINISTER)
def audit(view: CurrentView) -> Response:
    return _render_section(view, "audit", dag=None, page=_audit_entries(view, Search()))


@router.get("/dags/{dag_id}/audit", Permission.ADMINISTER)
def dag_audit(view: CurrentView, dag_id: str) -> Response:
    selection = PageSelection.of(view, dag_id)
    return render_dag_tab(view, selection, "audit", page=_audit_entries(view, Search.of(dag_id=dag_id)))


@router.get("/admin/config", Permission.ADMINISTER)
def config_page(view: CurrentView) -> Response:
    settings = exposed_settings(view.ctx) if view.app.settings.api.expose_config else None
    return _render_section(view, "config", settings=settings)


def _audit_entries(view: View, search: Search) -> Pagination[AuditEntry]:
    actor, text, skip = view.form.text("actor")[:250], view.form.text("q")[:250], view.form.offset("skip")
    if actor:
        search = search.where("owner", Op.EQUAL, actor)
    found = listings.audit_entries(view.ctx.tx, Search(search.criteria, ["-id"], ROWS, skip), text)
    return Pagination(found.rows, skip, found.total, ROWS)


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
    "smtp": ConnectionType({key: _LABELS[key] for key in _LABELS if key != "schema"}, 587, '{"from_email": "..."}'),
    "fs": ConnectionType({}, None, '{"path": "/data"}'),
    "generic": ConnectionType(),
}


@router.get("/admin/connections", Permission.OPERATE)
def list_connections(view: CurrentView) -> Response:
    stored = lookups.connection_ids(view.ctx.tx)
    in_environment = _names_in_environment(_CONNECTION_PREFIX)
    page = _page_of_names(view, sorted({*stored, *in_environment}))
    masked = masking.masked_connections(view.ctx, page.rows)
    undefined = _undefined_names(view, "connection", stored, _CONNECTION_PREFIX)
    return _render_section(
        view, "connections", page=page, stored=masked, in_environment=in_environment, undefined=undefined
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
    return _delete_form(view, "connection", lambda name: view.ctx.send(SetConnection(name, None, "existing")))


@router.get("/admin/variables", Permission.OPERATE)
def list_variables(view: CurrentView) -> Response:
    descriptions = lookups.variable_descriptions(view.ctx.tx)
    in_environment = _names_in_environment(_VARIABLE_PREFIX)
    page = _page_of_names(view, sorted({*descriptions, *in_environment}))
    return _render_section(
        view,
        "variables",
        page=page,
        stored=masking.masked_variables(view.ctx, page.rows),
        descriptions=descriptions,
        in_environment=in_environment,
        undefined=_undefined_names(view, "Variable", list(descriptions), _VARIABLE_PREFIX),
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
    return _delete_form(view, "Variable", lambda key: view.ctx.send(SetVariable(key, None, expect="existing")))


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
            count, kept = len(plan.changes), len(plan.kept)
            done = Phrase("Imported {count:connection}. Unchanged: {kept}.", count=count, kept=kept)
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


@router.get("/admin/variables/export/preview", Permission.OPERATE)
def preview_variables(view: CurrentView) -> Response:
    exported, omitted = _exported_variables(view)
    return view.render("dialogs/export.html", section="variables", count=len(exported), omitted=omitted)


@router.get("/admin/connections/export/preview", Permission.OPERATE)
def preview_connections(view: CurrentView) -> Response:
    exported, omitted = _exported_connections(view)
    return view.render("dialogs/export.html", section="connections", count=len(exported), omitted=omitted)


@router.get("/admin/variables/export", Permission.OPERATE)
def export_variables(view: CurrentView) -> Response:
    return _download("variables.json", files.variables_text(_exported_variables(view)[0]))


@router.get("/admin/connections/export", Permission.OPERATE)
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


class NodeRow(NamedTuple):
    """A server or a worker in the table."""

    node: Node
    icon_state: str
    status: str
    task_count: int


@router.get("/admin/pools", Permission.BROWSE)
def list_pools(view: CurrentView) -> Response:
    pools = view.ctx.pools()
    page, undefined = _page_of_names(view, sorted(pools)), _undefined_names(view, "pool", list(pools))
    usage = view.ctx.usage_by_pool()
    return _render_section(view, "pools", page=page, pools=pools, usage=usage, undefined=undefined)


@router.action("/admin/pools/edit", Permission.OPERATE)
def edit_pool(view: CurrentView) -> Response:
    form, name = view.form, view.form.raw("id")
    stored = view.ctx.pools().get(name)
    if name and not stored and not form.posted:
        raise NotFoundError(Phrase("There is no pool '{name}'.", name=name[:250]))
    current = stored or Pool(name=name, slots=1)
    etag = etags.pool_etag(view.ctx.tx, stored) if stored else None
    edit = EditForm(form, etag, {"description": view.mask(current.description)})
    with form.catch_errors():
        if form.is_confirmed():
            form.required("slots")
            command = SetPool(
                etag=edit.checked_etag() if name else None,
                expect=None if name else "new",
                name=name or form.required("name"),
                slots=form.number("slots"),
                description=edit.unmasked("description", current.description),
                include_deferred=form.flag("include_deferred"),
            )
            view.ctx.send(command)
            return view.redirect(Phrase("Saved {name}.", name=command.name))
    return view.render("dialogs/pool.html", edit=edit, current=current)


@router.action("/admin/pools/delete", Permission.OPERATE)
def delete_pool(view: CurrentView) -> Response:
    return _delete_form(view, "pool", lambda name: view.ctx.send(SetPool(name, None)))


@router.get("/admin/workers", Permission.BROWSE)
def list_workers(view: CurrentView) -> Response:
    tx, app = view.ctx.tx, view.app
    nodes = lookups.list_nodes(tx)
    if not app.store.backend.is_shared:  # On SQLite the only server is not in the node table.
        host, url = socket.gethostname(), app.settings.base_url
        local_server = Node(id="", kind=NodeKind.SERVER, name=host, started_at=app.started_at, url=url)
        nodes.insert(0, lookups.NodeStatus(local_server, view.ctx.now, app.heartbeat_age, is_leader=True, proof=None))
    # A local worker has its server's name, and its tasks count as that server's.
    names = {status.node.id: status.node.name for status in nodes}
    holders = lookups.lease_holders(tx, local_as=None if app.store.backend.is_shared else "")
    active = [
        (run, task, holders.get(task.key))
        for run, task in runs.instances_holding_slots(tx)
        if task.state in (TaskState.QUEUED, TaskState.RUNNING)
    ]
    servers = {status.node.name: status.node.id for status in nodes if status.node.kind is NodeKind.SERVER}
    local_workers = [status.node for status in nodes if status.node.kind is NodeKind.LOCAL]
    server_of = {worker.id: servers.get(worker.name) for worker in local_workers}
    counts = Counter(server_of.get(holder, holder) for *_, holder in active if holder is not None)
    shown = [(run, task, names.get(holder) if holder is not None else None) for run, task, holder in active]
    rows = [
        NodeRow(status.node, *_describe_node(view, status), counts[status.node.id])
        for status in nodes
        if status.node.kind in (NodeKind.SERVER, NodeKind.WORKER)
    ]
    return _render_section(view, "workers", nodes=rows, page=paginate(view.form, shown, ROWS))


def _describe_node(view: View, status: lookups.NodeStatus) -> tuple[str, str]:
    """Return the task state whose icon stands for a node's health, and a label for it."""
    is_server = status.node.kind is NodeKind.SERVER
    limit = view.app.settings.scheduler.lease_timeout if is_server else lookups.HEARTBEAT_TIMEOUT.total_seconds()
    if status.heartbeat_age.total_seconds() > limit:
        return "failed", Phrase("No heartbeat since {time}", time=status.seen_at)
    if is_server:
        return ("running", Phrase("Leader")) if status.is_leader else ("scheduled", Phrase("Standby"))
    return ("up_for_retry", Phrase("Draining")) if status.node.draining else ("running", Phrase("Accepting tasks"))


@router.get("/admin/users", Permission.ADMINISTER)
def list_users(view: CurrentView) -> Response:
    tx, dags = view.ctx.tx, view.ctx.current_dags()
    users = {user.username: user for user in lookups.list_users(tx)}
    roles = {role: [dag.dag_id for dag in dags if role in dag.spec.access_control] for role in auth.list_roles(tx)}
    tokens = [token for token in lookups.list_tokens(tx, view.ctx.now) if token.kind is TokenKind.API]
    return _render_section(view, "users", page=_page_of_names(view, users), users=users, roles=roles, tokens=tokens)


@router.action("/admin/users/edit", Permission.ADMINISTER)
def edit_user(view: CurrentView) -> Response:
    form, ctx, name = view.form, view.ctx, view.form.raw("id")
    current, etag = User(username=name, roles=["Viewer"], created_at=ctx.now), None
    if name and (not form.posted or any(user.username == name for user in lookups.list_users(ctx.tx))):
        current, etag = auth.get_user(ctx.tx, name), etags.user_etag(ctx.tx, name)
    edit = EditForm(form, etag, {"email": current.email})
    with form.catch_errors():
        if form.is_confirmed():
            if name:
                _update_user(view, edit, current)
            else:
                _create_user(view)
            return view.redirect(Phrase("Saved {name}.", name=name or form.text("name")))
    # A user keeps a role that no DAG refers to any more, so the form must still offer it.
    roles = list(dict.fromkeys([*auth.list_roles(ctx.tx), *current.roles]))
    return view.render("dialogs/user.html", edit=edit, current=current, roles=roles)


@router.action("/admin/users/delete", Permission.ADMINISTER)
def delete_user_form(view: CurrentView) -> Response:
    def delete_user(name: str) -> None:
        if name == view.ctx.user.username:
            raise WindwardError(Phrase("You cannot delete yourself. Ask another Admin."))
        with view.ctx.user_manager() as manager:
            manager.delete_user(name)

    return _delete_form(view, "user", delete_user)


@router.action("/admin/tokens/revoke", Permission.ADMINISTER)
def revoke_token_form(view: CurrentView) -> Response:
    short_id = view.form.text("id")[: auth.SHORT_ID_LENGTH]
    tokens = lookups.list_tokens(view.ctx.tx, view.ctx.now)
    token = next((token for token in tokens if token.id[: auth.SHORT_ID_LENGTH] == short_id), None)
    if token is None:
        raise NotFoundError(Phrase("There is no token '{name}'. It may have expired or been revoked.", name=short_id))
    with view.form.catch_errors():
        if view.form.is_confirmed():
            with view.ctx.user_manager() as manager:
                manager.revoke_token(short_id)
            return view.redirect(Phrase("The token {name} is revoked.", name=token.name or short_id))
    return view.render("dialogs/revoke.html", token=token, short_id=short_id)


def _create_user(view: View) -> None:
    form, now = view.form, view.ctx.now
    new = User(username=form.required("name"), roles=form.get_all("role"), email=form.text("email"), created_at=now)
    form.required("password")
    hashed = auth.hash_password(form.raw("password"))
    with view.ctx.user_manager() as manager:
        manager.create_user(new, hashed)


def _update_user(view: View, edit: EditForm, current: User) -> None:
    form, name = view.form, current.username
    etag, roles = edit.checked_etag(), form.get_all("role")
    if name == view.ctx.user.username and ADMIN not in roles:
        raise FieldError("role", Phrase("You cannot remove your own Admin role. Ask another Admin."))
    hashed = auth.hash_password(form.raw("password")) if form.raw("password") else None
    with view.ctx.user_manager() as manager:
        etags.check(etag, etags.user_etag(manager.tx, name))
        manager.set_email(name, edit.line("email"))
        if hashed:
            manager.set_password(name, hashed)
        if set(roles) != set(current.roles):
            manager.set_roles(name, roles)


def _render_section(view: View, section: str, **context: Any) -> Response:
    return view.render(f"admin/{section}.html", sections=SECTIONS, section=section, **context)


def _delete_form(view: View, kind: str, delete: Callable[[str], None]) -> Response:
    """Handle the form that deletes the item named by `id`. The user must type its name to confirm."""
    form, name = view.form, view.form.raw("id")
    with form.catch_errors():
        if form.is_confirmed():
            if form.raw("name") != name:
                raise FieldError("name", Phrase("The name does not match, so nothing was deleted."))
            delete(name)
            return view.redirect(Phrase("Deleted {name}.", name=name))
    dags = view.ctx.dags()
    used_by = [dag.dag_id for dag in dags if any((use.kind, use.name) == (kind, name) for use in dag.spec.references)]
    return view.render("dialogs/delete_item.html", name=name, used_by=used_by)


def _names_in_environment(prefix: str) -> list[str]:
    return sorted(name.removeprefix(prefix).lower() for name in os.environ if name.startswith(prefix))


def _undefined_names(view: View, kind: str, stored: list[str], prefix: str | None = None) -> list[UndefinedName]:
    """Return the names that DAGs refer to, or that tasks recently failed to find, and that are not defined."""
    ctx = view.ctx
    dags = {dag.dag_id: dag for dag in ctx.current_dags()}
    uses: dict[str, dict[str, tuple[str, str, str | None]]] = defaultdict(dict)
    for dag_id, run_id, task_id, failure in runs.latest_failures(ctx.tx, ctx.now - _RECENT, _FAILURES_SEARCHED):
        missing_kind, name = failure.missing or ("", "")
        if missing_kind == kind and dag_id in dags and ctx.masker.mask(name) == name:
            uses[name].setdefault(dag_id, (dag_id, task_id, run_id))
    # A secrets backend may define any name, and only a task can find out.
    if not (prefix and secrets_backend(ctx.settings)):
        for dag_id, dag in dags.items():
            for reference in dag.spec.references:
                if reference.kind == kind:
                    uses[reference.name].setdefault(dag_id, (dag_id, reference.task_id, None))
    return [
        UndefinedName(name, list(by_dag.values()), closest_match(name, stored))
        for name, by_dag in sorted(uses.items())
        if name not in stored and not (prefix and prefix + name.upper() in os.environ)
    ]


def _page_of_names(view: View, names: Iterable[str]) -> Pagination[str]:
    """Return the requested page of the names that match the filter box."""
    wanted = view.form.text("q").casefold()
    return paginate(view.form, [name for name in names if wanted in name.casefold()], ROWS)
