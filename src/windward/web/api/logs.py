"""Task logs."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated

from fastapi import Header, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from windward.logs.pages import LogPage, pages_from
from windward.model.access import Right
from windward.model.records import UNMAPPED
from windward.scheduler.reading import queries
from windward.secrets.masking import Masker
from windward.web.api import instances
from windward.web.api.shapes import TASK, Whole, as_json, routes
from windward.web.guard import Visiting, needs

router = routes("Logs")

_NDJSON = "application/x-ndjson"


class Message(BaseModel):
    timestamp: str | None = None
    event: str


class Log(BaseModel):
    content: list[Message]
    continuation_token: str | None


@router.get(TASK + "/logs/{try_number}", response_model=Log)
@needs(Right.READ)
def get_log(
    visit: Visiting,
    dag_id: str,
    dag_run_id: str,
    task_id: str,
    try_number: Whole,
    map_index: Whole = UNMAPPED,
    full_content: bool = False,
    token: Annotated[str | None, Query(pattern=r"^[0-9]{0,18}$", description="A `continuation_token`.")] = None,
    accept: Annotated[str, Header()] = "*/*",
) -> Response:
    """Up to 1 MiB, with a token if there may be more. `full_content` or `Accept: application/x-ndjson` gives all."""
    run, _, _ = instances.named(visit, dag_id, dag_run_id, task_id, map_index)
    attempt = queries.attempt(visit.tx, run, task_id, map_index, try_number)
    visit.close()
    log, start = visit.site.log(attempt.log), int(token or 0)
    remaining = pages_from(log, start)
    first = list(itertools.islice(remaining, 1))  # While a failure can still be told by the status.
    every = itertools.chain(first, remaining)
    if accept.startswith(_NDJSON):
        lines = (b"\n".join([*_messages(visit.masker, page), b""]) for page in every)
        return StreamingResponse(lines, media_type=_NDJSON)
    pages = every if full_content else first
    return StreamingResponse(
        _as_one(visit.masker, pages, start, over=bool(attempt.ended_at)), media_type="application/json"
    )


def _as_one(masker: Masker, pages: Iterable[LogPage], end: int, *, over: bool) -> Iterator[bytes]:
    yield b'{"content":['
    more = False
    for number, page in enumerate(pages):
        if number:
            yield b","
        yield b",".join(_messages(masker, page))
        end, more = page.end, bool(page.lines) and page.end < page.size
    yield b'],"continuation_token":%s}' % as_json(str(end) if more or not over else None)


def _messages(masker: Masker, page: LogPage) -> Iterator[bytes]:
    for line in page.lines:  # Masked again, for a secret that became known after it was written.
        stamp = {"timestamp": line.stamp} if line.stamp else {}
        yield as_json(stamp | {"event": masker.mask(line.text)})
