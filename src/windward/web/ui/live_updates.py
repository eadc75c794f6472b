"""Tells an open page when to fetch itself again. No content passes this way, so there is nothing to guard twice."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator

from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from windward.queries.lookups import StoreUnavailableError
from windward.queries.runs import ChangePosition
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
    dag_id = view.form.text("dag") and view.ctx.dag(view.form.text("dag")).dag_id
    last = re.fullmatch(
        r"([0-9]{1,15})-([0-9]{1,15})", view.request.headers.get("last-event-id") or view.form.text("from")
    )
    start = ChangePosition(*map(int, last.groups())) if last else view.ctx.change_position()
    view.ctx.close()
    stream = _stream(view.ctx, dag_id, start)
    return StreamingResponse(stream, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


async def _stream(ctx: RequestContext, dag_id: str, seen: ChangePosition) -> AsyncIterator[str]:
    app = ctx.app
    with contextlib.suppress(StoreUnavailableError):  # The browser reconnects, and says so meanwhile.
        while await run_in_threadpool(app.logins.user_for_token, ctx.token):
            yield f"event: beat\ndata: {'healthy' if app.is_scheduling else 'stalled'}\n\n"
            for _ in range(LOOKS_PER_BEAT):
                if app.closing.is_set():
                    return
                seen, changed = await run_in_threadpool(ctx.poll_changes, seen, dag_id)
                if changed:
                    yield f"event: change\nid: {seen.sequence}-{seen.audit}\ndata:\n\n"
                await asyncio.sleep(LOOK_SECONDS)
