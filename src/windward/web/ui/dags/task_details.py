"""A part of an attempt's log: its end, a page of it, or what a search finds."""

import itertools
import logging
from dataclasses import dataclass
from datetime import datetime

from fastapi import Response
from fastapi.responses import StreamingResponse
from markupsafe import Markup, escape

from windward.logs import pages
from windward.logs.lines import without_terminal_codes
from windward.logs.pages import LogPage
from windward.logs.search import level_of, search
from windward.model.access import Right
from windward.model.errors import NotFoundError
from windward.model.ids import digest
from windward.model.records import Attempt
from windward.scheduler.reading import queries
from windward.store.log_reading import UnreadableLogError
from windward.web.guard import needs
from windward.web.pages.view import View, Viewing, as_download, routes

router = routes()

LINES = 1000
_BEFORE_A_LINKED_LINE = 200
LEVELS = {"": logging.NOTSET, "warning": logging.WARNING, "error": logging.ERROR}
_STYLES = {logging.WARNING: " warning", logging.ERROR: " error", logging.CRITICAL: " error"}


@dataclass(frozen=True)
class Excerpt:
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


def excerpt(view: View, attempt: Attempt) -> Excerpt:
    try:
        return _excerpt(view, attempt)
    except UnreadableLogError as error:  # The rest of the page is of use all the same.
        return Excerpt("", True, Markup(), 0, 0, 0, False, False, view.visit.masker.mask(str(error)))


def _excerpt(view: View, attempt: Attempt) -> Excerpt:
    form, mask, source = view.form, view.visit.masker.mask, view.site.log(attempt.log)
    find, level, line = form.raw("find")[:200], LEVELS[form.choice("level", LEVELS)], form.number("line")
    is_search = bool(find or level)
    if is_search:
        page = search(source, form.offset("after"), LINES, text=find, level=level, mask=mask)
    elif line is not None:
        before = pages.page_before(source, form.offset("line"), _BEFORE_A_LINKED_LINE)
        page = pages.page_from(source, form.offset("line"), LINES - len(before.lines))
        page = page._replace(lines=before.lines + page.lines, start=before.start)
    elif form.text("after"):
        page = pages.page_from(source, form.offset("after"), LINES)
    else:
        page = pages.page_before(source, form.offset("before") if form.text("before") else None, LINES)
    is_tail = not (is_search or line is not None or form.text("before") or form.text("after"))
    if not is_tail:
        page = page.with_unfinished()
    name = digest(repr((attempt.log, find, level, line, form.text("before"), form.text("after"), is_tail or page.end)))
    exists = source.exists() or (False if source.must_exist else None)
    return Excerpt(name, exists, _html(view, page), page.start, page.end, page.size, is_search, is_tail)


@router.get("/dags/{dag_id}/log")
@needs(Right.READ)
def log(view: Viewing, dag_id: str) -> Response:
    """The whole of it as a download, or with `after` the lines that a page which follows it lacks."""
    form, visit = view.form, view.visit
    index = form.map_index()
    run = visit.run(dag_id, form.text("run"))
    attempt = queries.attempt(visit.tx, run, form.text("task"), index, form.number("try"))
    visit.close()
    source = view.site.log(attempt.log)
    if form.text("after"):
        page = pages.page_from(source, form.offset("after"))
        # A task can write faster than anyone reads, and then the page skips to the end.
        if skips := len(page.lines) > LINES or page.size - page.start > pages.PAGE_BYTES:
            page = pages.page_before(source, None, LINES)
        over = bool(attempt.ended_at) and page.with_unfinished().end >= page.size
        state = {"Log-End": str(page.end), "Log-Over": str(over), "Log-Skips": str(skips)}
        return Response(_html(view, page), media_type="text/html", headers=state)
    if not source.exists():
        raise NotFoundError("The log has been removed, or is not written yet.")
    remaining = pages.pages_from(source, 0)
    first = list(itertools.islice(remaining, 1))  # While a failure can still be told by the status.
    every = itertools.chain(first, remaining)
    text = ("".join(f"{line.stamp} {line.text}\n" for line in page.lines) for page in every)
    headers = as_download(f"{dag_id}.{attempt.task_id}.{attempt.try_number}.log")
    return StreamingResponse(map(visit.masker.mask, text), media_type="text/plain", headers=headers)


def _html(view: View, page: LogPage) -> Markup:
    """Masked again, for a secret that became known after it was written."""
    address = escape(view.link(line=None, before=None, after=None, find=None, level=None).partition("?")[2])
    clocks: dict[str, str] = {"": "·"}
    parts, linked = [], view.form.number("line")
    for at, stamp, text in page.with_unfinished().lines:
        if (second := stamp[:19]) not in clocks:
            clocks[second] = _clock(view, second)
        text = view.visit.masker.mask(without_terminal_codes(text))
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
