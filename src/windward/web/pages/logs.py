"""A part of an attempt's log: its end, a page of it, or what a search finds."""

import itertools
import re
from dataclasses import dataclass
from datetime import datetime

from fastapi import Response
from fastapi.responses import StreamingResponse
from markupsafe import Markup, escape

from windward.logs import pages
from windward.logs.pages import Line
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
_ERRORS = ("ERROR - ", "CRITICAL - ", "Failed: ", "Traceback ")
LEVELS = {"": (), "warning": ("WARNING - ", *_ERRORS), "error": _ERRORS}
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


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
    find, starts, line = form.raw("find")[:200], LEVELS[form.choice("level", LEVELS)], form.number("line")
    if find or starts:
        # Masked before it is matched, so that a search cannot spell out a secret.
        def wanted(text: str) -> bool:
            return text.startswith(starts or "") and find.lower() in mask(text).lower()

        page = pages.search(source, form.offset("after"), wanted, [find] if find else starts, LINES)
    elif line is not None:
        before = pages.page_before(source, form.offset("line"), _BEFORE_A_LINKED_LINE)
        page = pages.page_from(source, form.offset("line"), LINES - len(before.lines))
        page = page._replace(lines=before.lines + page.lines, start=before.start)
    elif form.text("after"):
        page = pages.page_from(source, form.offset("after"), LINES)
    else:
        page = pages.page_before(source, form.offset("before") if form.text("before") else None, LINES)
    is_tail = not (find or starts or line is not None or form.text("before") or form.text("after"))
    name = digest(repr((attempt.log, find, starts, line, form.text("before"), form.text("after"), is_tail or page.end)))
    exists = source.exists() or (False if source.must_exist else None)
    return Excerpt(
        name, exists, _html(view, page.lines), page.start, page.end, page.size, bool(find or starts), is_tail
    )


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
        over = bool(attempt.ended_at) and page.end >= page.size
        state = {"Log-End": str(page.end), "Log-Over": str(over), "Log-Skips": str(skips)}
        return Response(_html(view, page.lines), media_type="text/html", headers=state)
    if not source.exists():
        raise NotFoundError("The log has been removed, or is not written yet.")
    first = pages.page_from(source, 0)  # While a failure can still be told by the status.
    every = itertools.chain([first], pages.pages_from(source, first.end))
    text = ("".join(f"{line.stamp} {line.text}\n" for line in page.lines) for page in every)
    headers = as_download(f"{dag_id}.{attempt.task_id}.{attempt.try_number}.log")
    return StreamingResponse(map(visit.masker.mask, text), media_type="text/plain", headers=headers)


def _html(view: View, lines: list[Line]) -> Markup:
    """Masked again, for a secret that became known after it was written."""
    address = escape(view.link(line=None, before=None, after=None, find=None, level=None).partition("?")[2])
    clocks: dict[str, str] = {"": "·"}
    parts, linked = [], view.form.number("line")
    for at, stamp, text in lines:
        if (second := stamp[:19]) not in clocks:
            clocks[second] = _clock(view, second)
        text = view.visit.masker.mask(_COLOURS.sub("", text))
        level = " error" if text.startswith(_ERRORS) else " warning" if text.startswith("WARNING - ") else ""
        level += " linked" * (at == linked)
        link = f'<a href="?{address}&amp;line={at}" tabindex="-1" title="{stamp}">{clocks[second]}</a>'
        parts.append(f'<div class="line{level}" id="at-{at}">{link}<span>{escape(text)}</span></div>')
    return Markup("".join(parts))


def _clock(view: View, second: str) -> str:
    try:
        return view.words.clock(datetime.fromisoformat(f"{second}Z"))[11:]
    except ValueError:
        return "·"
