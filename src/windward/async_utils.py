"""Small additions to asyncio."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class _BlockEndedError(Exception):
    """Raised to make a task group cancel its tasks."""


@contextlib.asynccontextmanager
async def service_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Yield a task group whose tasks are cancelled when the block ends. The first error is raised ungrouped."""
    task = asyncio.current_task()
    assert task
    cancellations = task.cancelling()
    try:
        async with asyncio.TaskGroup() as group:
            yield group
            raise _BlockEndedError
    except BaseExceptionGroup as errors:
        first: BaseException | None = errors.split(_BlockEndedError)[1]
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        if first:
            # Before Python 3.13 the error replaces a cancellation, and a caller that handles the error would run on.
            if task.cancelling() > cancellations:
                task.uncancel()
                task.cancel()
            raise first from first.__cause__


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> None:
    """Wait until the event is set or the timeout passes."""
    # Not `asyncio.wait_for`, which on Python 3.11 loses a cancellation that comes together with the event.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()


async def to_daemon_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, for a call that may hang: it neither fills a pool nor blocks the process's exit."""
    return await asyncio.wrap_future(start_daemon_thread(work))


def start_daemon_thread(work: Callable[[], T]) -> Future[T]:
    """Start a call in a new daemon thread, with the caller's context variables, and return its future."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future


def call_in_loop(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: object) -> None:
    """Have an event loop call a function, from any thread. Do nothing if the loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *arguments)
