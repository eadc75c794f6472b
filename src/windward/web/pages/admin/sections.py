"""What the pages of Admin share."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from fastapi import Response

from windward.model.access import Right
from windward.model.errors import nearest
from windward.model.phrases import Phrase
from windward.web.pages.forms import FieldError
from windward.web.pages.view import View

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
    #: Each DAG that uses it, with the first task that does.
    users: list[tuple[str, str]]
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
        if any((each.kind, each.name) == (kind, name) for each in dag.spec.mentions)
    ]
    return view.page("sheets/remove.html", name=name, users=users)


def in_environment(prefix: str) -> list[str]:
    return sorted(name.removeprefix(prefix).lower() for name in os.environ if name.startswith(prefix))


def undefined(view: View, kind: str, stored: list[str], prefix: str | None = None) -> list[Undefined]:
    """The names that DAGs use, but nobody has defined."""
    found: dict[str, list[tuple[str, str]]] = {}
    for dag in (dag for dag in view.visit.dags() if not dag.removed_at):
        for each in (each for each in dag.spec.mentions if each.kind == kind and each.name not in stored):
            if not (prefix and prefix + each.name.upper() in os.environ):
                found.setdefault(each.name, []).append((dag.dag_id, each.task_id))
    return [Undefined(name, users, nearest(name, stored)) for name, users in sorted(found.items())]


def matching(view: View, names: list[str]) -> list[str]:
    return [name for name in names if view.form.text("q").casefold() in name.casefold()]
