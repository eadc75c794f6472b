"""What the pages of Admin share."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from fastapi import Response

from windward.model.access import Right
from windward.model.errors import nearest
from windward.model.phrases import Phrase
from windward.settings import secrets_backend
from windward.store import summaries
from windward.web.pages.forms import FieldError
from windward.web.pages.view import View

_LATELY, _FAILURES_SEARCHED = timedelta(days=7), 1000

SECTIONS = {
    "connections": (Phrase("Connections"), Right.OPERATE),
    "variables": (Phrase("Variables"), Right.OPERATE),
    "pools": (Phrase("Pools"), Right.BROWSE),
    "workers": (Phrase("Workers"), Right.BROWSE),
    "users": (Phrase("Users and roles"), Right.ADMINISTER),
    "audit": (Phrase("Audit log"), Right.ADMINISTER),
    "config": (Phrase("Configuration"), Right.ADMINISTER),
}


class Undefined(NamedTuple):
    name: str
    #: Each DAG that uses it, with the first task that does, and a run if that task failed for lack of it.
    users: list[tuple[str, str, str | None]]
    nearest: str | None


def render(view: View, section: str, **context: Any) -> Response:
    return view.page(f"admin/{section}.html", sections=SECTIONS, section=section, **context)


def deleting(view: View, kind: str, delete: Callable[[str], None]) -> Response:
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
        for dag in view.visit.dags()
        if any((each.kind, each.name) == (kind, name) for each in dag.spec.references)
    ]
    return view.page("sheets/remove.html", name=name, users=users)


def in_environment(prefix: str) -> list[str]:
    return sorted(name.removeprefix(prefix).lower() for name in os.environ if name.startswith(prefix))


def undefined(view: View, kind: str, stored: list[str], prefix: str | None = None) -> list[Undefined]:
    """The names that DAGs use, or that tasks have lately asked for in vain, but nobody has defined."""
    visit = view.visit
    dags = {dag.dag_id: dag for dag in visit.current_dags()}
    found: dict[str, dict[str, tuple[str, str, str | None]]] = {}
    for dag_id, run_id, task_id, failure in summaries.latest_failures(
        visit.tx, visit.now - _LATELY, _FAILURES_SEARCHED
    ):
        lacked, name = failure.missing or ("", "")
        if lacked == kind and dag_id in dags and visit.masker.mask(name) == name:
            found.setdefault(name, {}).setdefault(dag_id, (dag_id, task_id, run_id))
    # Only a task can tell what a secrets backend has.
    for dag_id, dag in () if prefix and secrets_backend(visit.site.settings) else dags.items():
        for each in (each for each in dag.spec.references if each.kind == kind):
            found.setdefault(each.name, {}).setdefault(dag_id, (dag_id, each.task_id, None))
    return [
        Undefined(name, list(users.values()), nearest(name, stored))
        for name, users in sorted(found.items())
        if name not in stored and not (prefix and prefix + name.upper() in os.environ)
    ]


def matching(view: View, names: list[str]) -> list[str]:
    return [name for name in names if view.form.text("q").casefold() in name.casefold()]
