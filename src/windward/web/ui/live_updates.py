"""The event stream that tells an open page when to reload its content. It carries no content itself."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator

from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from windward.queries.lookups import StoreUnavailableError
from windward.queries.runs import ChangePosition
from windward.web.core.context import RequestContext
from windward.web.core.security import RouteAccess
from windward.web.ui.view import CurrentView, UiRouter

router = UiRouter()

POLL_SECONDS = 0.3
#: The browser reconnects if it misses several heartbeats.
POLLS_PER_HEARTBEAT = 10


@router.get("/events", RouteAccess.TO_USERS)
def events(view: CurrentView) -> StreamingResponse:
    """Stream `change` events, whose id is the position to resume from, and `beat` events with scheduler health."""
    dag_id = view.form.text("dag") and view.ctx.dag(view.form.text("dag")).dag_id
    last_id = view.request.headers.get("last-event-id") or view.form.text("from")
    last = re.fullmatch(r"([0-9]{1,15})-([0-9]{1,15})", last_id)
    start = ChangePosition(*map(int, last.groups())) if last else view.ctx.change_position()
    view.ctx.close()
    stream = _stream(view.ctx, dag_id, start)
    return StreamingResponse(stream, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


async def _stream(ctx: RequestContext, dag_id: str, position: ChangePosition) -> AsyncIterator[str]:
    app = ctx.app
    with contextlib.suppress(StoreUnavailableError):  # The browser shows a banner and reconnects.
        while await run_in_threadpool(app.logins.user_for_token, ctx.token):
            yield f"event: beat\ndata: {'healthy' if app.is_scheduling else 'stalled'}\n\n"
            for _ in range(POLLS_PER_HEARTBEAT):
                if app.closing.is_set():
                    return
                position, changed = await run_in_threadpool(ctx.poll_changes, position, dag_id)
                if changed:
                    yield f"event: change\nid: {position.sequence}-{position.audit}\ndata:\n\n"
                await asyncio.sleep(POLL_SECONDS)
