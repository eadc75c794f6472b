"""The contents of a task's panel: its failure, log, rendered templates and XComs."""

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
from windward.logs.reader import LogPage, level_of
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
from windward.web.ui.components.forms import Pagination
from windward.web.ui.view import CurrentView, UiRouter, View, download_headers, pretty

router = UiRouter()

RUNS_SEARCHED = 200
_FAILURES_SEARCHED = 5000
_LINES_BEFORE, _LINES_AFTER = 3, 1
XCOMS = 100
RETURN_KEY = "return_value"
_XCOM_READ_BYTES, _XCOM_PREVIEW_LENGTH = 64 << 10, 2000
_JSON_TYPES = {b"{": "dict", b"[": "list", b'"': "str", b"t": "bool", b"f": "bool", b"n": "None"}
#: How long a preview of templates is cached. An open page reloads often, and each preview starts a process.
_PREVIEW_SECONDS = 60
_previews: dict[tuple[TaskKey, str], tuple[float, RenderResult]] = {}
_previews_lock = threading.Lock()
LOG_LINES = 1000
_LINES_BEFORE_LINKED = 200
LEVELS = {"": logging.NOTSET, "warning": logging.WARNING, "error": logging.ERROR}
_LEVEL_CLASSES = {logging.WARNING: " warning", logging.ERROR: " error", logging.CRITICAL: " error"}


@dataclass(frozen=True)
class FailureHistory:
    """How often a task has failed with the same error in earlier runs."""

    #: The first earlier run that had this error, with the map index that had it.
    first_seen: tuple[Run, int] | None
    #: How many runs have had it, including this one.
    count: int
    #: How many earlier runs were searched, or None if all were.
    searched: int | None


@dataclass(frozen=True)
class FailureDetails:
    """A failed attempt's error, with its place in the code and its history."""

    failure: Failure
    #: The file of the innermost frame in user code, and the numbered lines around it, as the attempt ran them.
    path: str
    lines: list[tuple[int, str]]
    #: None if the attempt was stopped from outside.
    history: FailureHistory | None
    #: The code versions of the last success and of this attempt, if they differ.
    changed_versions: tuple[int, int] | None
    is_same_code: bool
    #: If a connection or Variable was missing, the most similar name that exists.
    closest_name: str


@dataclass(frozen=True)
class RenderedTemplates:
    """A task instance's templated fields, masked."""

    #: The name, template and result of each field.
    fields: list[tuple[str, Any, Any]] = field(default_factory=list)
    #: If rendering failed, the name and template of each field without a result.
    unrendered: list[tuple[str, Any]] = field(default_factory=list)
    is_preview: bool = False
    error: str | None = None


@dataclass(frozen=True)
class XComRow:
    """One XCom in the panel, with its type and the start of its masked value."""

    key: str
    kind: str
    size: int
    #: None for a large value that contains a secret.
    preview: str | None


@dataclass(frozen=True)
class LogExcerpt:
    """The part of a log that the panel shows."""

    #: Changes whenever the lines would, so that a live update knows when to replace them.
    name: str
    #: None if there is no log, but a task that wrote nothing would not have left one.
    exists: bool | None
    html: Markup
    start: int
    end: int
    size: int
    is_search: bool
    #: Whether this is the end of the log, which the page follows as it grows.
    is_tail: bool
    error: str | None = None


def failure_details(ctx: RequestContext, dag: Dag, run: Run, attempt: Attempt, failure: Failure) -> FailureDetails:
    """Return the details of a failure, and compare its code with that of the task's last success."""
    earlier = runs.earlier_attempts(ctx.tx, run, TaskKey(run.id, attempt.task_id, attempt.map_index), RUNS_SEARCHED)
    success = next(((other, ended) for other, ended in earlier if ended.state is TaskState.SUCCESS), None)
    new = dag_code.version_of_attempt(ctx, run, attempt)
    old = dag_code.version_of_attempt(ctx, *success) if success else None
    was_stopped = attempt.state is TaskState.RESTARTING or failure.kind == STOPPED
    return FailureDetails(
        failure=failure.masked(ctx.masker.mask),
        path=dag_code.short_path(ctx, failure.frames[0].path) if failure.frames else "",
        lines=_source_lines(ctx, dag, run, attempt, failure),
        history=None if was_stopped else _failure_history(ctx, run, attempt.task_id, failure),
        changed_versions=(old.number, new.number) if old and new and old.version != new.version else None,
        is_same_code=bool(success and attempt.code_version and success[1].code_version == attempt.code_version),
        closest_name=_closest_name(ctx, *failure.missing) if failure.missing and ctx.may(Permission.OPERATE) else "",
    )


def rendered_templates(
    view: View, run: Run, task: TaskInstance, spec: TaskSpec, stored: Rendering | None
) -> RenderedTemplates:
    """Return a task instance's stored rendered fields, or render a preview if it has not run."""
    found, message, secrets = stored or Rendering(), None, stored_secrets(run.conf)
    # The fields of a mapped task are not known until its file is parsed.
    if not stored and (spec.template_fields or spec.map_length) and not task.try_number:
        try:
            preview = _render_preview(view, run, task)
        except WindwardError as error:
            return RenderedTemplates(is_preview=True, error=formatting.error_message(view.ctx.masker, error))
        found, message = preview.rendering, str(preview.error) if preview.error else None

    def masked(name: str, text: str) -> Any:
        return masking.mask_value(view.ctx, masking.parse_rendered_field(text), name, secrets)

    fields = [(name, masked(name, item.template), masked(name, item.rendered)) for name, item in found.fields.items()]
    unrendered = [(name, masked(name, template)) for name, template in found.unrendered.items()]
    return RenderedTemplates(fields, unrendered, is_preview=not stored and not task.try_number, error=message)


def xcom_page(view: View, task: TaskInstance) -> Pagination[XComRow]:
    """Return a page of a task's XComs: its return value first, and then the others in the order they were pushed."""
    tx, start = view.ctx.tx, view.form.offset("keys")
    search = Search.of(run=task.run, task_id=task.task_id, map_index=task.map_index)
    returned = listings.xcoms(tx, search.where("key", Op.EQUAL, RETURN_KEY)).rows
    first = [] if start else returned
    others = search.where("key", Op.NOT_AMONG, [RETURN_KEY])
    limit, offset = XCOMS - len(first), max(start - len(returned), 0)
    found = listings.xcoms(tx, Search(others.criteria, ["timestamp"], limit, offset))
    entries = [*first, *found.rows]
    shown_keys = masking.xcom_keys(view.ctx, entries)
    rows = [_xcom_row(view, entry, key) for entry, key in zip(entries, shown_keys, strict=True)]
    return Pagination(rows, start, found.total + len(returned), XCOMS, parameter="keys")


@router.get("/dags/{dag_id}/xcom", Permission.READ)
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


def log_excerpt(view: View, attempt: Attempt) -> LogExcerpt:
    """Return the part of an attempt's log that the query asks for: search results, a page, or by default the end."""
    try:
        return _read_excerpt(view, attempt)
    except UnreadableLogError as error:  # The rest of the page is still useful.
        return LogExcerpt("", True, Markup(), 0, 0, 0, False, False, str(error))


@router.get("/dags/{dag_id}/log", Permission.READ)
def get_log(view: CurrentView, dag_id: str) -> Response:
    """Download a whole log. With `after`, return only the new lines as HTML, for a page that follows the log."""
    form, ctx = view.form, view.ctx
    index = form.map_index()
    run = ctx.run(dag_id, form.text("run"))
    attempt = lookups.get_attempt(ctx.tx, run, form.text("task"), index, form.number("try"))
    ctx.close()
    source = view.app.open_log(attempt.log)
    if form.text("after"):
        page = reader.page_from(source, form.offset("after"))
        # If the task writes faster than the page can show, skip to the end.
        skips = len(page.lines) > LOG_LINES or page.size - page.start > reader.PAGE_BYTES
        if skips:
            page = reader.page_before(source, None, LOG_LINES)
        over = bool(attempt.ended_at) and page.with_unfinished().end >= page.size
        state = {"Log-End": str(page.end), "Log-Over": str(over), "Log-Skips": str(skips)}
        return Response(_log_html(view, page), media_type="text/html", headers=state)
    if not source.exists():
        raise NotFoundError("The log has been removed, or is not written yet.")
    remaining = reader.pages_from(source, 0)
    first = list(itertools.islice(remaining, 1))  # Read this now, while an error can still set the status.
    pages = itertools.chain(first, remaining)
    text = ("".join(f"{line.stamp} {line.text}\n" for line in page.lines) for page in pages)
    headers = download_headers(f"{dag_id}.{attempt.task_id}.{attempt.try_number}.log")
    return StreamingResponse(map(ctx.masker.mask, text), media_type="text/plain", headers=headers)


def _failure_history(ctx: RequestContext, run: Run, task_id: str, failure: Failure) -> FailureHistory:
    found = runs.runs_before(ctx.tx, run.dag_id, run, RUNS_SEARCHED + 2)[:-1]
    earlier = found[-RUNS_SEARCHED:]
    failures = runs.earlier_failures(ctx.tx, [other.id for other in earlier], task_id, _FAILURES_SEARCHED)
    same_error = {key: index for key, index, other in failures if other.signature == failure.signature}
    first_seen = next(((other, same_error[other.id]) for other in earlier if other.id in same_error), None)
    return FailureHistory(first_seen, len(same_error) + 1, RUNS_SEARCHED if len(found) > RUNS_SEARCHED else None)


def _source_lines(ctx: RequestContext, dag: Dag, run: Run, attempt: Attempt, failure: Failure) -> list[tuple[int, str]]:
    """Return the numbered lines around a failure, or only the failing line if the source is unavailable."""
    if not failure.frames:
        return []
    frame, version, text = failure.frames[0], dag_code.version_of_attempt(ctx, run, attempt), ""
    if version and version.version == attempt.code_version:
        with contextlib.suppress(WindwardError):  # The source was deleted, or the user may not see it.
            text = dag_code.source_files(ctx, dag, version, only=frame.path).get(frame.path, "")
    first = max(frame.line - _LINES_BEFORE, 1)
    around = "\n".join(line[:500] for line in text.split("\n")[first - 1 : frame.line + _LINES_AFTER]).rstrip()
    if not around:
        return [(frame.line, frame.source)]
    return list(enumerate(textwrap.dedent(around).split("\n"), first))


def _closest_name(ctx: RequestContext, kind: str, name: str) -> str:
    known = lookups.connection_ids(ctx.tx) if kind == "connection" else lookups.variable_keys(ctx.tx)
    return closest_match(name, known) or ""


def _xcom_row(view: View, entry: listings.XComEntry, shown_key: str) -> XComRow:
    task, key, size = entry.task, entry.key, entry.size
    row = view.ctx.xcom(task, key) if size <= _XCOM_READ_BYTES else None
    head = row.value if row else view.ctx.xcom_head(task, key, _XCOM_READ_BYTES)
    if head is None:
        return XComRow(shown_key, "", size, None)
    try:
        start = pydantic_core.from_json(head.decode(errors="ignore"), allow_partial="trailing-strings")
    except ValueError:  # The value is nested too deeply for the parser.
        start = "…"
    kind = start[TAG] if isinstance(start, dict) and TAG in start else _JSON_TYPES.get(head[:1], type(start).__name__)
    value = masking.mask_xcom(view.ctx, row, key) if row else view.mask(start, key)
    return XComRow(shown_key, str(kind), size, pretty(value, _XCOM_PREVIEW_LENGTH))


def _render_preview(view: View, run: Run, task: TaskInstance) -> RenderResult:
    versions = view.ctx.versions(run.dag_id)
    key, now = (task.key, versions[-1].version if versions else ""), time.monotonic()
    with _previews_lock:
        for stale in [cached for cached, (rendered_at, _) in _previews.items() if rendered_at < now - _PREVIEW_SECONDS]:
            del _previews[stale]
        if key in _previews:
            return _previews[key][1]
    found = view.ctx.render_templates(run, task)
    with _previews_lock:
        _previews[key] = now, found
    return found


def _read_excerpt(view: View, attempt: Attempt) -> LogExcerpt:
    form, mask, source = view.form, view.ctx.masker.mask, view.app.open_log(attempt.log)
    find, level, line = form.raw("find")[:200], LEVELS[form.choice("level", LEVELS)], form.number("line")
    is_search = bool(find or level)
    if is_search:
        page = reader.search(source, form.offset("after"), LOG_LINES, text=find, level=level, mask=mask)
    elif line is not None:
        before = reader.page_before(source, form.offset("line"), _LINES_BEFORE_LINKED)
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
    return LogExcerpt(name, exists, _log_html(view, page), page.start, page.end, page.size, is_search, is_tail)


def _log_html(view: View, page: LogPage) -> Markup:
    """Render log lines. They are masked again, for secrets that became known after they were written."""
    query = escape(view.link(line=None, before=None, after=None, find=None, level=None).partition("?")[2])
    times: dict[str, str] = {"": "·"}
    parts, linked = [], view.form.number("line")
    for at, stamp, text in page.with_unfinished().lines:
        second = stamp[:19]
        if second not in times:
            times[second] = _time_of_day(view, second)
        text = view.ctx.masker.mask(strip_terminal_codes(text))
        styles = _LEVEL_CLASSES.get(level_of(text) or logging.NOTSET, "")
        if at == linked:
            styles += " linked"
        if page.unfinished and at == page.unfinished.at:
            styles += " unfinished"
        link = f'<a href="?{query}&amp;line={at}" tabindex="-1" title="{stamp}">{times[second]}</a>'
        parts.append(f'<div class="line{styles}" id="at-{at}">{link}<span>{escape(text)}</span></div>')
    return Markup("".join(parts))


def _time_of_day(view: View, second: str) -> str:
    try:
        return view.i18n.format_time(datetime.fromisoformat(f"{second}Z"))[11:]
    except ValueError:
        return "·"
