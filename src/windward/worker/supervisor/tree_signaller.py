"""Signal jobs' process trees without holding the event loop. Finding a tree reads every process of the machine."""

import asyncio
import functools
import signal
from collections.abc import Callable
from typing import NamedTuple

import psutil

from windward.async_utils import start_daemon_thread
from windward.protocol.fork_server import ProcessTags
from windward.worker.supervisor import process_tree


class _SignalRequest(NamedTuple):
    job: ProcessTags
    number: signal.Signals
    known: set[psutil.Process]
    done: asyncio.Future[None]


class TreeSignaller:
    """Signals process trees from a thread. Requests that are made together share one scan of the machine."""

    def __init__(self) -> None:
        self._requests: list[_SignalRequest] = []
        self._task: asyncio.Task[None] | None = None

    def send(self, job: ProcessTags, number: signal.Signals, known: set[psutil.Process]) -> asyncio.Future[None]:
        """Signal all that a job started, after any earlier signals, and even if the future is cancelled.

        The processes in `known` are signalled too, since one that loses its parent may not be found again. When the
        future is done, `known` holds those that the signal has reached.
        """
        loop = asyncio.get_running_loop()
        self._requests.append(_SignalRequest(job, number, known, loop.create_future()))
        if not self._task or self._task.done():
            self._task = loop.create_task(self._serve())
        return self._requests[-1].done

    async def _serve(self) -> None:
        while self._requests:
            requests, self._requests = self._requests, []
            error = None
            try:
                await _in_thread_if_possible(functools.partial(_signal_trees, requests))
            except OSError as raised:
                error = raised
            for request in requests:
                if request.done.cancelled():
                    continue
                if error:
                    request.done.set_exception(error)
                else:
                    request.done.set_result(None)


async def _in_thread_if_possible(work: Callable[[], None]) -> None:
    try:
        future = start_daemon_thread(work)
    except RuntimeError:  # The processes that must be killed may have used up the user's limit on threads.
        work()
    else:
        await asyncio.wrap_future(future)


def _signal_trees(requests: list[_SignalRequest]) -> None:
    trees = process_tree.find_trees({request.job for request in requests})
    for job, number, known, _ in requests:
        reached = process_tree.send_signal(process_tree.living(known) | trees[job], number)
        known.clear()
        known.update(reached)
