"""What there is to know about a failure: where in the code, since when, and what has changed."""

import contextlib
import itertools
import logging
import textwrap
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import pydantic_core
from fastapi import Response
from fastapi.responses import StreamingResponse
from markupsafe import Markup, escape

from windward.logs import reader
from windward.logs.reader import LogPage
from windward.logs.search import level_of, search
from windward.logs.writer import strip_terminal_codes
from windward.model.access import Permission
from windward.model.errors import NotFoundError, WindwardError, closest_match
from windward.model.ids import digest
from windward.model.reasons import STOPPED, Failure
from windward.model.records import Attempt, Dag, Run, TaskInstance, TaskKey, stored_secrets
from windward.model.spec import TaskSpec
from windward.model.states import TaskState
from windward.protocol.reports import Rendering, RenderResult
from windward.protocol.values import TAG
from windward.queries import dag_code, formatting, listings, lookups, masking, runs
from windward.queries.listings import Op, Search
from windward.queries.log_reader import UnreadableLogError
from windward.web.core.context import RequestContext
from windward.web.core.security import requires
from windward.web.ui.components.forms import Pagination
from windward.web.ui.templating import pretty
from windward.web.ui.view import CurrentView, View, download_headers, ui_router

RUNS_SEARCHED = 200
_FAILURES_SEARCHED = 5000
_LINES_BEFORE, _LINES_AFTER = 3, 1


@dataclass(frozen=True)
class FailureHistory:
    #: The first earlier run that had this error, with the map index that had it.
    began: tuple[Run, int] | None
    #: How many runs have had it, this one too.
    count: int
    #: How many earlier runs were searched, unless that was all of them.
    searched: int | None


@dataclass(frozen=True)
class FailureDetails:
    failure: Failure
    #: The user's innermost frame, in the code that the attempt ran: its file, and numbered lines.
    path: str
    lines: list[tuple[int, str]]
    #: None if the try was stopped, and did not fail by itself.
    history: FailureHistory | None
    #: The versions of the last success and of this attempt, if they differ.
    changed: tuple[int, int] | None
    is_same_code: bool
    #: For a missing connection or Variable.
    nearest: str


def failure_details(ctx: RequestContext, dag: Dag, run: Run, attempt: Attempt, failure: Failure) -> FailureDetails:
    key = TaskKey(run.id, attempt.task_id, attempt.map_index)
    endings = runs.earlier_attempts(ctx.tx, run, key, RUNS_SEARCHED)
    good = next((each for each in endings if each[1].state is TaskState.SUCCESS), None)
    now, then = (
        dag_code.version_of_attempt(ctx, run, attempt),
        dag_code.version_of_attempt(ctx, *good) if good else None,
    )
    same = bool(good and attempt.code_version and good[1].code_version == attempt.code_version)
    return FailureDetails(
        failure=failure.masked(ctx.masker.mask),
        path=dag_code.short_path(ctx, failure.frames[0].path) if failure.frames else "",
        lines=_lines(ctx, dag, run, attempt, failure),
        history=None
        if attempt.state is TaskState.RESTARTING or failure.kind == STOPPED
        else _history(ctx, run, attempt.task_id, failure),
        changed=(then.number, now.number) if then and now and then.version != now.version else None,
        is_same_code=same,
        nearest=_nearest(ctx, *failure.missing) if failure.missing and ctx.may(Permission.OPERATE) else "",
    )


def _history(ctx: RequestContext, run: Run, task_id: str, failure: Failure) -> FailureHistory:
    found = runs.runs_before(ctx.tx, run.dag_id, run, RUNS_SEARCHED + 2)[:-1]
    earlier = found[-RUNS_SEARCHED:]
    failures = runs.earlier_failures(ctx.tx, [each.id for each in earlier], task_id, _FAILURES_SEARCHED)
    alike = {key: index for key, index, other in failures if other.signature == failure.signature}
    began = next(((each, alike[each.id]) for each in earlier if each.id in alike), None)
    return FailureHistory(began, len(alike) + 1, RUNS_SEARCHED if len(found) > RUNS_SEARCHED else None)


def _lines(ctx: RequestContext, dag: Dag, run: Run, attempt: Attempt, failure: Failure) -> list[tuple[int, str]]:
    if not failure.frames:
        return []
    frame, version, text = failure.frames[0], dag_code.version_of_attempt(ctx, run, attempt), ""
    if version and version.version == attempt.code_version:
        with contextlib.suppress(WindwardError):  # It has been cleaned away, or is not for this user.
            text = dag_code.source_files(ctx, dag, version, only=frame.path).get(frame.path, "")
    first = max(frame.line - _LINES_BEFORE, 1)
    around = "\n".join(line[:500] for line in text.split("\n")[first - 1 : frame.line + _LINES_AFTER]).rstrip()
    if not around:
        return [(frame.line, ctx.masker.mask(frame.source))]
    return list(enumerate(textwrap.dedent(around).split("\n"), first))


def _nearest(ctx: RequestContext, kind: str, name: str) -> str:
    known = lookups.connection_ids(ctx.tx) if kind == "connection" else lookups.variable_keys(ctx.tx)
    return closest_match(name, known) or ""


router = ui_router()

XCOMS = 100
RETURN_KEY = "return_value"
_READ, _SHOWN = 64 << 10, 2000
_KINDS = {b"{": "dict", b"[": "list", b'"': "str", b"t": "bool", b"f": "bool", b"n": "None"}
#: A live page asks again and again, and each preview costs a process.
_PREVIEW_SECONDS = 60


@dataclass(frozen=True)
class RenderedTemplates:
    #: Each with its name, its template and its result.
    fields: list[tuple[str, Any, Any]] = field(default_factory=list)
    #: If rendering failed: the fields that have no result, each with its template.
    unrendered: list[tuple[str, Any]] = field(default_factory=list)
    is_preview: bool = False
    problem: str | None = None


@dataclass(frozen=True)
class XComRow:
    key: str
    kind: str
    size: int
    #: None for a large value that holds a secret.
    preview: str | None


_previews: dict[tuple[TaskKey, str], tuple[float, RenderResult]] = {}
_previews_lock = threading.Lock()


def rendered_templates(
    view: View, run: Run, task: TaskInstance, spec: TaskSpec, stored: Rendering | None
) -> RenderedTemplates:
    found, problem, secrets = stored or Rendering(), None, stored_secrets(run.conf)
    # The fields of a mapped task are not known until its file is run.
    if not stored and (spec.template_fields or spec.map_length) and not task.try_number:
        try:
            preview = _preview(view, run, task)
        except WindwardError as error:
            return RenderedTemplates(is_preview=True, problem=formatting.error_message(view.ctx.masker, error))
        found, problem = preview.rendering, str(preview.error) if preview.error else None

    def shown(name: str, text: str) -> Any:
        return masking.mask_value(view.ctx, masking.parse_rendered_field(text), name, secrets)

    fields = [(name, shown(name, each.template), shown(name, each.rendered)) for name, each in found.fields.items()]
    unrendered = [(name, shown(name, template)) for name, template in found.unrendered.items()]
    return RenderedTemplates(fields, unrendered, is_preview=not stored and not task.try_number, problem=problem)


def xcom_page(view: View, task: TaskInstance) -> Pagination[XComRow]:
    """Return a page of a task's XComs: its return value first, and then the others in the order they were pushed."""
    tx, start = view.ctx.tx, view.form.offset("keys")
    of_task = Search.of(run=task.run, task_id=task.task_id, map_index=task.map_index)
    returned = listings.xcoms(tx, of_task.where("key", Op.EQUAL, RETURN_KEY)).rows
    first = [] if start else returned
    others = of_task.where("key", Op.NOT_AMONG, [RETURN_KEY])
    found = listings.xcoms(tx, Search(others.tests, ["timestamp"], XCOMS - len(first), max(start - len(returned), 0)))
    entries = [*first, *found.rows]
    rows = [_xcom(view, entry, key) for entry, key in zip(entries, masking.xcom_keys(view.ctx, entries), strict=True)]
    return Pagination(rows, start, found.total + len(returned), XCOMS, parameter="keys")


@router.get("/dags/{dag_id}/xcom")
@requires(Permission.READ)
def download_xcom(view: CurrentView, dag_id: str) -> Response:
    form, index = view.form, view.form.map_index()
    task = TaskKey(view.ctx.run(dag_id, form.text("run")).id, form.text("task"), index)
    key = form.raw("key")
    stored_key = masking.stored_xcom_key(view.ctx, task, key)
    if not (row := view.ctx.xcom(task, stored_key)):
        raise NotFoundError(f"Task {task.task_id[:250]!r} has no XCom {key[:250]!r} in that run.")
    headers = download_headers(f"{task.task_id}.{key}.json")
    content = pydantic_core.to_json(masking.mask_xcom(view.ctx, row, stored_key))
    return Response(content, media_type="application/json", headers=headers)


def _xcom(view: View, entry: listings.XComEntry, shown_key: str) -> XComRow:
    _tx, task, key, size = view.ctx.tx, entry.task, entry.key, entry.size
    row = view.ctx.xcom(task, key) if size <= _READ else None
    if (head := row.value if row else view.ctx.xcom_head(task, key, _READ)) is None:
        return XComRow(shown_key, "", size, None)
    try:
        start = pydantic_core.from_json(head.decode(errors="ignore"), allow_partial="trailing-strings")
    except ValueError:  # It is nested more deeply than the parser goes.
        start = "…"
    kind = start[TAG] if isinstance(start, dict) and TAG in start else _KINDS.get(head[:1], type(start).__name__)
    value = masking.mask_xcom(view.ctx, row, key) if row else view.masked(start, key)
    return XComRow(shown_key, str(kind), size, pretty(value, _SHOWN))


def _preview(view: View, run: Run, task: TaskInstance) -> RenderResult:
    versions = view.ctx.versions(run.dag_id)
    key, now = (task.key, versions[-1].version if versions else ""), time.monotonic()
    with _previews_lock:
        for stale in [each for each, (at, _) in _previews.items() if at < now - _PREVIEW_SECONDS]:
            del _previews[stale]
        if key in _previews:
            return _previews[key][1]
    found = view.ctx.render_templates(run, task)
    with _previews_lock:
        _previews[key] = now, found
    return found


log_router = ui_router()

LOG_LINES = 1000
_BEFORE_A_LINKED_LINE = 200
LEVELS = {"": logging.NOTSET, "warning": logging.WARNING, "error": logging.ERROR}
_STYLES = {logging.WARNING: " warning", logging.ERROR: " error", logging.CRITICAL: " error"}


@dataclass(frozen=True)
class LogExcerpt:
    name: str
    #: None if a task that wrote nothing would have left no log either.
    exists: bool | None
    html: Markup
    start: int
    end: int
    size: int
    is_search: bool
    #: It shows the end of a log that may still grow.
    follows: bool
    #: Why it cannot be read.
    problem: str | None = None


def log_excerpt(view: View, attempt: Attempt) -> LogExcerpt:
    try:
        return _excerpt(view, attempt)
    except UnreadableLogError as error:  # The rest of the page is of use all the same.
        return LogExcerpt("", True, Markup(), 0, 0, 0, False, False, view.ctx.masker.mask(str(error)))


def _excerpt(view: View, attempt: Attempt) -> LogExcerpt:
    form, mask, source = view.form, view.ctx.masker.mask, view.app.open_log(attempt.log)
    find, level, line = form.raw("find")[:200], LEVELS[form.choice("level", LEVELS)], form.number("line")
    is_search = bool(find or level)
    if is_search:
        page = search(source, form.offset("after"), LOG_LINES, text=find, level=level, mask=mask)
    elif line is not None:
        before = reader.page_before(source, form.offset("line"), _BEFORE_A_LINKED_LINE)
        page = reader.page_from(source, form.offset("line"), LOG_LINES - len(before.lines))
        page = page._replace(lines=before.lines + page.lines, start=before.start)
    elif form.text("after"):
        page = reader.page_from(source, form.offset("after"), LOG_LINES)
    else:
        page = reader.page_before(source, form.offset("before") if form.text("before") else None, LOG_LINES)
    is_tail = not (is_search or line is not None or form.text("before") or form.text("after"))
    if not is_tail:
        page = page.with_unfinished()
    name = digest(repr((attempt.log, find, level, line, form.text("before"), form.text("after"), is_tail or page.end)))
    exists = source.exists() or (False if source.must_exist else None)
    return LogExcerpt(name, exists, _html(view, page), page.start, page.end, page.size, is_search, is_tail)


@log_router.get("/dags/{dag_id}/log")
@requires(Permission.READ)
def get_log(view: CurrentView, dag_id: str) -> Response:
    """The whole of it as a download, or with `after` the lines that a page which follows it lacks."""
    form, ctx = view.form, view.ctx
    index = form.map_index()
    run = ctx.run(dag_id, form.text("run"))
    attempt = lookups.get_attempt(ctx.tx, run, form.text("task"), index, form.number("try"))
    ctx.close()
    source = view.app.open_log(attempt.log)
    if form.text("after"):
        page = reader.page_from(source, form.offset("after"))
        # A task can write faster than anyone reads, and then the page skips to the end.
        if skips := len(page.lines) > LOG_LINES or page.size - page.start > reader.PAGE_BYTES:
            page = reader.page_before(source, None, LOG_LINES)
        over = bool(attempt.ended_at) and page.with_unfinished().end >= page.size
        state = {"Log-End": str(page.end), "Log-Over": str(over), "Log-Skips": str(skips)}
        return Response(_html(view, page), media_type="text/html", headers=state)
    if not source.exists():
        raise NotFoundError("The log has been removed, or is not written yet.")
    remaining = reader.pages_from(source, 0)
    first = list(itertools.islice(remaining, 1))  # While a failure can still be told by the status.
    every = itertools.chain(first, remaining)
    text = ("".join(f"{line.stamp} {line.text}\n" for line in page.lines) for page in every)
    headers = download_headers(f"{dag_id}.{attempt.task_id}.{attempt.try_number}.log")
    return StreamingResponse(map(ctx.masker.mask, text), media_type="text/plain", headers=headers)


def _html(view: View, page: LogPage) -> Markup:
    """Masked again, for a secret that became known after it was written."""
    address = escape(view.link(line=None, before=None, after=None, find=None, level=None).partition("?")[2])
    clocks: dict[str, str] = {"": "·"}
    parts, linked = [], view.form.number("line")
    for at, stamp, text in page.with_unfinished().lines:
        if (second := stamp[:19]) not in clocks:
            clocks[second] = _clock(view, second)
        text = view.ctx.masker.mask(strip_terminal_codes(text))
        styles = _STYLES.get(level_of(text) or logging.NOTSET, "")
        if at == linked:
            styles += " linked"
        if page.unfinished and at == page.unfinished.at:
            styles += " unfinished"
        link = f'<a href="?{address}&amp;line={at}" tabindex="-1" title="{stamp}">{clocks[second]}</a>'
        parts.append(f'<div class="line{styles}" id="at-{at}">{link}<span>{escape(text)}</span></div>')
    return Markup("".join(parts))


def _clock(view: View, second: str) -> str:
    try:
        return view.words.clock(datetime.fromisoformat(f"{second}Z"))[11:]
    except ValueError:
        return "·"
