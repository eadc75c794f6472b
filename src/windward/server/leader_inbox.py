"""Takes a worker's message from a server that stands by to the one that schedules, through the inbox."""

import asyncio
import contextlib
import uuid
from datetime import timedelta
from typing import NoReturn

import msgspec

from windward.protocol import wire
from windward.protocol.requests import Reply
from windward.scheduler import inbox_bell
from windward.scheduler.messages import Relayed
from windward.store import inbox
from windward.store.database import Store, StoreUnavailableError

PATIENCE = timedelta(seconds=60)
SHELF_LIFE = 10 * PATIENCE
#: It looks for replies often at first, and then less and less.
SOONEST_SECONDS, LATEST_SECONDS = 0.004, 0.25


class Relay:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[str, asyncio.Future[Reply]] = {}
        self._posted = asyncio.Event()

    async def send(self, message: Relayed) -> Reply:
        """Raises if there is no answer. It may have been applied all the same, so it must be safe to repeat."""
        row = uuid.uuid4().hex
        self._waiting[row] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.to_thread(self._post, row, message)
            self._posted.set()
            async with asyncio.timeout(PATIENCE.total_seconds()):
                return await self._waiting[row]
        except TimeoutError:
            raise StoreUnavailableError("No server is scheduling.") from None
        finally:
            del self._waiting[row]

    async def keep_collecting(self) -> NoReturn:
        pause = SOONEST_SECONDS
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause if self._waiting else None):
                    await self._posted.wait()
            pause = SOONEST_SECONDS if self._posted.is_set() else min(pause * 1.2, LATEST_SECONDS)
            self._posted.clear()
            with contextlib.suppress(StoreUnavailableError):
                replies = await asyncio.to_thread(self._replies, list(self._waiting))
                for row, reply in replies.items():
                    if (waiter := self._waiting.get(row)) and not waiter.done():
                        _settle(waiter, reply)
                if replies:
                    await asyncio.to_thread(self._discard, list(replies))

    def _post(self, row: str, message: Relayed) -> None:
        with self._store.jot() as tx:
            now = inbox.clock(tx)
            inbox.post(tx, row, wire.encode(message), "", now, now + SHELF_LIFE)
        inbox_bell.ring(self._store.home)

    def _replies(self, rows: list[str]) -> dict[str, bytes]:
        with self._store.read() as tx:
            return inbox.replies(tx, rows)

    def _discard(self, rows: list[str]) -> None:
        with self._store.jot() as tx:
            inbox.discard(tx, rows)


def _settle(waiter: asyncio.Future[Reply], reply: bytes) -> None:
    if reply:
        waiter.set_result(msgspec.msgpack.decode(reply, type=Reply))
    else:
        waiter.set_exception(StoreUnavailableError("The server that schedules has another key."))
