"""The list of Admin sections and their shared parts, and the audit log and configuration pages."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

from fastapi import Response

from windward.model.access import Permission
from windward.model.errors import closest_match
from windward.model.i18n import Phrase
from windward.queries import listings, runs
from windward.queries.listings import AuditEntry, Op, Search
from windward.settings import secrets_backend
from windward.web.api.admin import exposed_settings
from windward.web.core.security import Open
from windward.web.ui.components.forms import FieldError, Pagination, paginate
from windward.web.ui.dags.page import render_dag_tab
from windward.web.ui.dags.selection import PageSelection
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


class UndefinedName(NamedTuple):
    """A connection, Variable or pool that DAGs use but that does not exist."""

    name: str
    #: For each DAG that uses it: the DAG, its first such task, and a run if that task failed for this reason.
    uses: list[tuple[str, str, str | None]]
    closest_match: str | None


def render_section(view: View, section: str, **context: Any) -> Response:
    """Render one of the Admin sections."""
    return view.render(f"admin/{section}.html", sections=SECTIONS, section=section, **context)


def delete_form(view: View, kind: str, delete: Callable[[str], None]) -> Response:
    """Handle the form that deletes the item named by `id`. The user must type its name to confirm."""
    form, name = view.form, view.form.raw("id")
    with form.catch_errors():
        if form.is_confirmed():
            if form.raw("name") != name:
                raise FieldError("name", Phrase("The name does not match, so nothing was deleted."))
            delete(name)
            return view.redirect(Phrase("Deleted {name}.", name=name))
    used_by = [
        dag.dag_id
        for dag in view.ctx.dags()
        if any((reference.kind, reference.name) == (kind, name) for reference in dag.spec.references)
    ]
    return view.render("dialogs/delete_item.html", name=name, used_by=used_by)


def names_in_environment(prefix: str) -> list[str]:
    """Return the names of the connections or Variables that environment variables with a prefix define."""
    return sorted(name.removeprefix(prefix).lower() for name in os.environ if name.startswith(prefix))


def undefined_names(view: View, kind: str, stored: list[str], prefix: str | None = None) -> list[UndefinedName]:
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


def page_of_names(view: View, names: Iterable[str]) -> Pagination[str]:
    """Return the requested page of the names that match the filter box."""
    wanted = view.form.text("q").casefold()
    return paginate(view.form, [name for name in names if wanted in name.casefold()], ROWS)


@router.page("/admin", Open.TO_USERS)
def admin(view: CurrentView) -> Response:
    """Redirect to the first section that the user may see."""
    allowed = (name for name, (_, permission) in SECTIONS.items() if view.ctx.may(permission))
    return view.redirect(to=f"/admin/{next(allowed, 'pools')}")


@router.page("/admin/audit", Permission.ADMINISTER)
def audit(view: CurrentView) -> Response:
    return render_section(view, "audit", dag=None, page=_audit_entries(view, Search()))


@router.page("/dags/{dag_id}/audit", Permission.ADMINISTER)
def dag_audit(view: CurrentView, dag_id: str) -> Response:
    selection = PageSelection.of(view, dag_id)
    return render_dag_tab(view, selection, "audit", page=_audit_entries(view, Search.of(dag_id=dag_id)))


@router.page("/admin/config", Permission.ADMINISTER)
def config_page(view: CurrentView) -> Response:
    settings = exposed_settings(view.ctx) if view.app.settings.api.expose_config else None
    return render_section(view, "config", settings=settings)


def _audit_entries(view: View, search: Search) -> Pagination[AuditEntry]:
    actor, text, skip = view.form.text("actor")[:250], view.form.text("q")[:250], view.form.offset("skip")
    if actor:
        search = search.where("owner", Op.EQUAL, actor)
    found = listings.audit_entries(view.ctx.tx, Search(search.criteria, ["-id"], ROWS, skip), text)
    return Pagination(found.rows, skip, found.total, ROWS)
