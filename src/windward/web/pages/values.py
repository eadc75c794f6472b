"""A task's rendered templates and XComs, masked and cut to size."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

import pydantic_core
from fastapi import Response

from windward.model.access import Right
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import Run, TaskInstance, TaskKey, secrets_held
from windward.model.spec import TaskSpec
from windward.protocol.reports import Previewed, Rendering
from windward.protocol.values import TAG
from windward.store import listings, xcoms
from windward.store.search import Is, Search
from windward.web import errands, showing
from windward.web.guard import needs
from windward.web.pages.paging import Window
from windward.web.pages.prose import pretty
from windward.web.pages.view import View, Viewing, as_download, routes

router = routes()

XCOMS = 100
RETURN_KEY = "return_value"
_READ, _SHOWN = 64 << 10, 2000
_KINDS = {b"{": "dict", b"[": "list", b'"': "str", b"t": "bool", b"f": "bool", b"n": "None"}
#: A live page asks again and again, and each preview costs a process.
_PREVIEW_SECONDS = 60


@dataclass(frozen=True)
class Rendered:
    #: Each with its name, its template and its result.
    fields: list[tuple[str, Any, Any]] = field(default_factory=list)
    #: If rendering failed: the fields that have no result, each with its template.
    unrendered: list[tuple[str, Any]] = field(default_factory=list)
    is_preview: bool = False
    problem: str | None = None


@dataclass(frozen=True)
class XCom:
    key: str
    kind: str
    size: int
    #: None for a large value that holds a secret.
    preview: str | None


_previews: dict[tuple[TaskKey, str], tuple[float, Previewed]] = {}
_previews_lock = threading.Lock()


def rendered(view: View, run: Run, task: TaskInstance, spec: TaskSpec, stored: Rendering | None) -> Rendered:
    found, problem, secrets = stored or Rendering(), None, secrets_held(run.conf)
    # The fields of a mapped task are not known until its file is run.
    if not stored and (spec.template_fields or spec.map_length) and not task.try_number:
        try:
            preview = _preview(view, run, task)
        except WindwardError as error:
            return Rendered(is_preview=True, problem=showing.message_of(view.visit.masker, error))
        found, problem = preview.rendering, str(preview.error) if preview.error else None

    def shown(name: str, text: str) -> Any:
        return showing.shown(view.visit, showing.field_value(text), name, secrets)

    fields = [(name, shown(name, each.template), shown(name, each.rendered)) for name, each in found.fields.items()]
    unrendered = [(name, shown(name, template)) for name, template in found.unrendered.items()]
    return Rendered(fields, unrendered, is_preview=not stored and not task.try_number, problem=problem)


def xcoms_of(view: View, task: TaskInstance) -> Window[XCom]:
    """Return a page of a task's XComs: its return value first, and then the others in the order they were pushed."""
    tx, start = view.visit.tx, view.form.offset("keys")
    of_task = Search.of(run=task.run, task_id=task.task_id, map_index=task.map_index)
    returned = listings.xcoms(tx, of_task.where("key", Is.EQUAL, RETURN_KEY)).rows
    first = [] if start else returned
    others = of_task.where("key", Is.NOT_AMONG, [RETURN_KEY])
    found = listings.xcoms(tx, Search(others.tests, ["timestamp"], XCOMS - len(first), max(start - len(returned), 0)))
    entries = [*first, *found.rows]
    rows = [_xcom(view, entry, key) for entry, key in zip(entries, showing.xcom_keys(view.visit, entries), strict=True)]
    return Window(rows, start, found.total + len(returned), XCOMS, parameter="keys")


@router.get("/dags/{dag_id}/xcom")
@needs(Right.READ)
def download(view: Viewing, dag_id: str) -> Response:
    form, index = view.form, view.form.map_index()
    task = TaskKey(view.visit.run(dag_id, form.text("run")).id, form.text("task"), index)
    key = form.raw("key")
    stored_key = showing.stored_xcom_key(view.visit, task, key)
    if not (row := xcoms.get(view.visit.tx, task, stored_key)):
        raise NotFoundError(f"Task {task.task_id[:250]!r} has no XCom {key[:250]!r} in that run.")
    headers = as_download(f"{task.task_id}.{key}.json")
    content = pydantic_core.to_json(showing.xcom(view.visit, row, stored_key))
    return Response(content, media_type="application/json", headers=headers)


def _xcom(view: View, entry: listings.XComEntry, shown_key: str) -> XCom:
    tx, task, key, size = view.visit.tx, entry.task, entry.key, entry.size
    row = xcoms.get(tx, task, key) if size <= _READ else None
    if (head := row.value if row else xcoms.head(tx, task, key, _READ)) is None:
        return XCom(shown_key, "", size, None)
    try:
        start = pydantic_core.from_json(head.decode(errors="ignore"), allow_partial="trailing-strings")
    except ValueError:  # It is nested more deeply than the parser goes.
        start = "…"
    kind = start[TAG] if isinstance(start, dict) and TAG in start else _KINDS.get(head[:1], type(start).__name__)
    value = showing.xcom(view.visit, row, key) if row else view.masked(start, key)
    return XCom(shown_key, str(kind), size, pretty(value, _SHOWN))


def _preview(view: View, run: Run, task: TaskInstance) -> Previewed:
    versions = view.visit.versions(run.dag_id)
    key, now = (task.key, versions[-1].version if versions else ""), time.monotonic()
    with _previews_lock:
        for stale in [each for each, (at, _) in _previews.items() if at < now - _PREVIEW_SECONDS]:
            del _previews[stale]
        if key in _previews:
            return _previews[key][1]
    found = errands.render(view.visit, run, task)
    with _previews_lock:
        _previews[key] = now, found
    return found
