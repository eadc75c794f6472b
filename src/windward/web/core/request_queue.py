"""Start users' requests one at a time, so that they do not starve the scheduler of the GIL.

The scheduler releases the GIL at each SQL statement and each message, and gets it back only after the other threads
that are waiting for it. Requests that run together also slow each other down.
"""

import asyncio
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

#: The next request starts after this long even if the last has not been answered, since that may be waiting for
#: something. The time is multiplied by the number of unanswered requests, so that slow ones do not pile up.
TURN_SECONDS = 0.01
MAX_TURN_SECONDS = 0.1
#: The scheduler counts as busy for this long after it has run, since it is then likely to run again soon.
BUSY_SECONDS = 0.1
#: A health check that waited behind other requests could get a working server restarted.
_UNQUEUED_PATHS = ("/health", "/api/v2/monitor/health")


class RequestQueue:
    """ASGI middleware that gives each request a turn, in order of arrival. A turn ends when the response starts."""

    def __init__(self, app: ASGIApp, scheduler_ran_at: Callable[[], float | None]) -> None:
        """`scheduler_ran_at` returns a monotonic time, or None if the scheduler is in another process."""
        self._app, self._scheduler_ran_at = app, scheduler_ran_at
        self._turn = asyncio.Lock()
        self._unanswered = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _UNQUEUED_PATHS:
            await self._app(scope, receive, send)
        elif scope["method"] in ("GET", "HEAD"):
            await self._run_in_turn(scope, receive, send, is_read=True)
        else:
            first_part = await receive()
            receive = _starting_with(first_part, receive)
            if first_part.get("more_body"):  # A client that sends slowly must not hold up the others.
                await self._app(scope, receive, send)
            else:
                await self._run_in_turn(scope, receive, send, is_read=False)

    async def _run_in_turn(self, scope: Scope, receive: Receive, send: Send, *, is_read: bool) -> None:
        await self._turn.acquire()
        self._unanswered += 1
        loop = asyncio.get_running_loop()
        started, has_turn, is_answered = loop.time(), True, False

        def end_turn() -> None:
            nonlocal has_turn
            if not has_turn:
                return
            has_turn = False
            timeout.cancel()
            # Pause after a read, so that a busy scheduler gets half the time. A write waits for the scheduler anyway.
            if is_read and self._is_scheduler_busy():
                loop.call_later(min(loop.time() - started, MAX_TURN_SECONDS), self._turn.release)
            else:
                self._turn.release()

        def note_answer() -> None:
            nonlocal is_answered
            if not is_answered:
                is_answered = True
                self._unanswered -= 1
                end_turn()

        async def send_and_note(message: Message) -> None:
            note_answer()
            await send(message)

        timeout = loop.call_later(min(TURN_SECONDS * self._unanswered, MAX_TURN_SECONDS), end_turn)
        try:
            await self._app(scope, receive, send_and_note)
        finally:
            note_answer()

    def _is_scheduler_busy(self) -> bool:
        ran_at = self._scheduler_ran_at()
        return ran_at is not None and time.monotonic() - ran_at < BUSY_SECONDS


def _starting_with(message: Message, receive: Receive) -> Receive:
    """Return a `receive` that first returns a message which has already been received."""
    unread = [message]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
