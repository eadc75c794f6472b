"""What the pages of Admin share."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from fastapi import Response

from windward.model.access import Permission
from windward.model.errors import closest_match
from windward.model.i18n import Phrase
from windward.queries import listings, runs
from windward.queries.listings import AuditEntry, Op, Search
from windward.settings import secrets_backend
from windward.web.api import admin as config
from windward.web.core.security import Open, requires
from windward.web.ui.components.forms import FieldError, Pagination
from windward.web.ui.dags import page
from windward.web.ui.dags.selection import PageSelection
from windward.web.ui.view import CurrentView, View, ui_router

_LATELY, _FAILURES_SEARCHED = timedelta(days=7), 1000

SECTIONS = {
    "connections": (Phrase("Connections"), Permission.OPERATE),
    "variables": (Phrase("Variables"), Permission.OPERATE),
    "pools": (Phrase("Pools"), Permission.BROWSE),
    "workers": (Phrase("Workers"), Permission.BROWSE),
    "users": (Phrase("Users and roles"), Permission.ADMINISTER),
    "audit": (Phrase("Audit log"), Permission.ADMINISTER),
    "config": (Phrase("Configuration"), Permission.ADMINISTER),
}


class Undefined(NamedTuple):
    name: str
    #: Each DAG that uses it, with the first task that does, and a run if that task failed for lack of it.
    users: list[tuple[str, str, str | None]]
    nearest: str | None


def render_section(view: View, section: str, **context: Any) -> Response:
    return view.page(f"admin/{section}.html", sections=SECTIONS, section=section, **context)


def delete_form(view: View, kind: str, delete: Callable[[str], None]) -> Response:
    """Of the thing whose name is `id`, which has to be typed again."""
    form, name = view.form, view.form.raw("id")
    with form.attempt():
        if form.confirms():
            if form.raw("name") != name:
                raise FieldError("name", Phrase("That is not its name, so nothing was deleted."))
            delete(name)
            return view.done(Phrase("Deleted {name}.", name=name))
    users = [
        dag.dag_id
        for dag in view.ctx.dags()
        if any((each.kind, each.name) == (kind, name) for each in dag.spec.references)
    ]
    return view.page("sheets/remove.html", name=name, users=users)


def names_in_environment(prefix: str) -> list[str]:
    return sorted(name.removeprefix(prefix).lower() for name in os.environ if name.startswith(prefix))


def undefined_names(view: View, kind: str, stored: list[str], prefix: str | None = None) -> list[Undefined]:
    """The names that DAGs use, or that tasks have lately asked for in vain, but nobody has defined."""
    ctx = view.ctx
    dags = {dag.dag_id: dag for dag in ctx.current_dags()}
    found: dict[str, dict[str, tuple[str, str, str | None]]] = {}
    for dag_id, run_id, task_id, failure in runs.latest_failures(ctx.tx, ctx.now - _LATELY, _FAILURES_SEARCHED):
        lacked, name = failure.missing or ("", "")
        if lacked == kind and dag_id in dags and ctx.masker.mask(name) == name:
            found.setdefault(name, {}).setdefault(dag_id, (dag_id, task_id, run_id))
    # Only a task can tell what a secrets backend has.
    for dag_id, dag in () if prefix and secrets_backend(ctx.settings) else dags.items():
        for each in (each for each in dag.spec.references if each.kind == kind):
            found.setdefault(each.name, {}).setdefault(dag_id, (dag_id, each.task_id, None))
    return [
        Undefined(name, list(users.values()), closest_match(name, stored))
        for name, users in sorted(found.items())
        if name not in stored and not (prefix and prefix + name.upper() in os.environ)
    ]


def filter_names(view: View, names: list[str]) -> list[str]:
    return [name for name in names if view.form.text("q").casefold() in name.casefold()]


index_router = ui_router()


@index_router.get("/admin")
@requires(Open.TO_USERS)
def admin(view: CurrentView) -> Response:
    allowed = (name for name, (_, right) in SECTIONS.items() if view.ctx.may(right))
    return view.done(to=f"/admin/{next(allowed, 'pools')}")


audit_router = ui_router()

ROWS = 100


@audit_router.get("/admin/audit")
@requires(Permission.ADMINISTER)
def audit(view: CurrentView) -> Response:
    return render_section(view, "audit", dag=None, page=_entries(view, Search()))


@audit_router.get("/dags/{dag_id}/audit")
@requires(Permission.ADMINISTER)
def audit_of_dag(view: CurrentView, dag_id: str) -> Response:
    return page.render_dag_tab(
        view, PageSelection.of(view, dag_id), "audit", page=_entries(view, Search.of(dag_id=dag_id))
    )


def _entries(view: View, search: Search) -> Pagination[AuditEntry]:
    actor, text, skip = view.form.text("actor")[:250], view.form.text("q")[:250], view.form.offset("skip")
    if actor:
        search = search.where("owner", Op.EQUAL, actor)
    found = listings.audit_entries(view.ctx.tx, Search(search.tests, ["-id"], ROWS, skip), text)
    return Pagination(found.rows, skip, found.total, ROWS)


router = ui_router()


@router.get("/admin/config")
@requires(Permission.ADMINISTER)
def config_page(view: CurrentView) -> Response:
    return render_section(
        view, "config", settings=config.exposed_settings(view.ctx) if view.app.settings.api.expose_config else None
    )
