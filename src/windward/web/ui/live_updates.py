"""Tells an open page when to fetch itself again. No content passes this way, so there is nothing to guard twice."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator

from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from windward.queries import summaries
from windward.queries.summaries import ChangePosition
from windward.store.db.database import StoreUnavailableError
from windward.web.core import security
from windward.web.core.context import RequestContext
from windward.web.core.security import Open, requires
from windward.web.ui.view import CurrentView, ui_router

router = ui_router()

LOOK_SECONDS = 0.3
#: The browser takes a silence of several beats for a lost stream.
LOOKS_PER_BEAT = 10


@router.get("/events")
@requires(Open.TO_USERS)
def events(view: CurrentView) -> StreamingResponse:
    """`change` has the store's position as its id, from which a stream resumes. `beat` has the scheduler's health."""
    dag_id = view.form.text("dag") and view.visit.dag(view.form.text("dag")).dag_id
    last = re.fullmatch(
        r"([0-9]{1,15})-([0-9]{1,15})", view.request.headers.get("last-event-id") or view.form.text("from")
    )
    start = ChangePosition(*map(int, last.groups())) if last else view.visit.position()
    view.visit.close()
    stream = _stream(view.visit, dag_id, start)
    return StreamingResponse(stream, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


async def _stream(visit: RequestContext, dag_id: str, seen: ChangePosition) -> AsyncIterator[str]:
    site = visit.site

    def look() -> tuple[ChangePosition, bool]:
        with site.store.read() as tx:
            now = summaries.change_position(tx)
            return now, now != seen and (not dag_id or summaries.has_changed(tx, dag_id, seen))

    def is_logged_in() -> bool:
        with site.store.read() as tx:
            return security.user_for_token(tx, visit.token) is not None

    with contextlib.suppress(StoreUnavailableError):  # The browser reconnects, and says so meanwhile.
        while await run_in_threadpool(is_logged_in):
            yield f"event: beat\ndata: {'healthy' if site.is_scheduling else 'stalled'}\n\n"
            for _ in range(LOOKS_PER_BEAT):
                if site.closing.is_set():
                    return
                seen, changed = await run_in_threadpool(look)
                if changed:
                    yield f"event: change\nid: {seen.sequence}-{seen.audit}\ndata:\n\n"
                await asyncio.sleep(LOOK_SECONDS)
