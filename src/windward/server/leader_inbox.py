"""Reach the leader from another process: wake it up, and forward workers' messages through the inbox table."""

import asyncio
import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import msgspec

from windward.protocol import wire
from windward.protocol.task_api import Reply
from windward.scheduler.messages import WorkerMessage
from windward.store import inbox
from windward.store.db.database import Store, StoreUnavailableError


@contextlib.contextmanager
def listen_for_wakeups(home: Path, on_ring: Callable[[], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        if (descriptor := _install(home)) is not None:
            stack.callback(os.close, descriptor)
            stack.callback(loop.remove_reader, descriptor)
            loop.add_reader(descriptor, _hear, descriptor, on_ring)
        yield


def _hear(descriptor: int, on_ring: Callable[[], None]) -> None:
    with contextlib.suppress(BlockingIOError):  # A server that has yet to notice that its term is over had it first.
        os.read(descriptor, 4096)
    on_ring()


def _install(home: Path) -> int | None:
    """A descriptor that becomes readable at each ring, or None on a file system without named pipes."""
    try:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(home / "bell", 0o600)
        # Open for writing too, or it would read as ended whenever nobody else has it open.
        return os.open(home / "bell", os.O_RDWR | os.O_NONBLOCK)
    except OSError:
        return None


def wake_leader(home: Path) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(home / "bell", os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b".")
        finally:
            os.close(descriptor)


REPLY_TIMEOUT = timedelta(seconds=60)
MESSAGE_TTL = 10 * REPLY_TIMEOUT
#: It looks for replies often at first, and then less and less.
SOONEST_SECONDS, LATEST_SECONDS = 0.004, 0.25


class LeaderProxy:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[str, asyncio.Future[Reply]] = {}
        self._posted = asyncio.Event()

    async def send(self, message: WorkerMessage) -> Reply:
        """Raises if there is no answer. It may have been applied all the same, so it must be safe to repeat."""
        row = uuid.uuid4().hex
        self._waiting[row] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.to_thread(self._post, row, message)
            self._posted.set()
            async with asyncio.timeout(REPLY_TIMEOUT.total_seconds()):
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

    def _post(self, row: str, message: WorkerMessage) -> None:
        with self._store.write_unlocked() as tx:
            now = inbox.database_time(tx)
            inbox.add_command(tx, row, wire.encode(message), "", now, now + MESSAGE_TTL)
        wake_leader(self._store.home)

    def _replies(self, rows: list[str]) -> dict[str, bytes]:
        with self._store.read() as tx:
            return inbox.replies(tx, rows)

    def _discard(self, rows: list[str]) -> None:
        with self._store.write_unlocked() as tx:
            inbox.delete_commands(tx, rows)


def _settle(waiter: asyncio.Future[Reply], reply: bytes) -> None:
    if reply:
        waiter.set_result(msgspec.msgpack.decode(reply, type=Reply))
    else:
        waiter.set_exception(StoreUnavailableError("The server that schedules has another key."))
