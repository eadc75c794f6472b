"""Pass workers' messages from the web server's event loop to the scheduler's, several at a time under load.

A step and its commit cost as much as ten messages in it, and so does waking the other loop for each message.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from windward.protocol.commands import TriggerDagRun
from windward.protocol.reports import Report
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import Claim, TaskMessage

#: A running launch counts as active for this long after its last message.
ACTIVE_SECONDS = 0.25
#: A batch is sent once it has a message for one in this many active launches. The others keep the workers busy.
LAUNCHES_PER_MESSAGE = 4
MAX_DELAY_SECONDS = 0.025

#: Commits messages, and returns the reply or the error for each.
SendBatch = Callable[[list[Claim | TaskMessage]], Awaitable[list[Reply | BaseException]]]


class MessageBatcher:
    """Collects messages while many launches are active. With only a few, as in a chain, none is delayed."""

    def __init__(self, send_batch: SendBatch) -> None:
        self._send_batch = send_batch
        self._waiting: list[tuple[Claim | TaskMessage, asyncio.Future[Reply]]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._sending: set[asyncio.Task[None]] = set()
        #: When each active launch sent its last message, oldest first.
        self._active: OrderedDict[str, float] = OrderedDict()

    async def submit(self, message: Claim | TaskMessage) -> Reply:
        """Return the reply to a message, once that has been committed."""
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Reply] = loop.create_future()
        request = message.request if isinstance(message, TaskMessage) else None
        if isinstance(request, TriggerDagRun):  # It may wait for a parse, which must not delay the rest of a batch.
            await self._send([(message, reply)])
            return await reply
        self._note_activity(message.launch, loop.time(), has_ended=isinstance(request, Report))
        self._waiting.append((message, reply))
        if len(self._waiting) >= len(self._active) // LAUNCHES_PER_MESSAGE:
            self._flush()
        elif not self._timer:
            self._timer = loop.call_later(MAX_DELAY_SECONDS, self._flush)
        return await reply

    def _note_activity(self, launch: str, now: float, *, has_ended: bool) -> None:
        self._active.pop(launch, None)
        if not has_ended:
            self._active[launch] = now
        while self._active and next(iter(self._active.values())) < now - ACTIVE_SECONDS:
            self._active.popitem(last=False)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        batch, self._waiting, self._timer = self._waiting, [], None
        task = asyncio.create_task(self._send(batch))
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)

    async def _send(self, batch: list[tuple[Claim | TaskMessage, asyncio.Future[Reply]]]) -> None:
        try:
            results = await self._send_batch([message for message, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        for (_, reply), result in zip(batch, results, strict=True):
            if reply.done():
                continue
            if isinstance(result, Reply):
                reply.set_result(result)
            else:
                reply.set_exception(result)
