"""Reads and writes large XComs in threads, so that a slow store holds up only the task that needs it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from windward.model.errors import WindwardError
from windward.protocol.requests import GetXComs, PushXCom, Query, Reply
from windward.scheduler.reading.answers import answer
from windward.scheduler.serving import offloading
from windward.scheduler.serving.long_lists import LongLists
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store import blobs
from windward.store.database import Store, StoreUnavailableError
from windward.store.impatience import in_thread
from windward.store.xcoms import InAFileError

T = TypeVar("T")

#: Each transfer holds a few copies of its value in memory.
TRANSFERS = 4


class Transfers:
    def __init__(self, store: Store, settings: Settings, masker: Masker) -> None:
        self._store, self._settings, self._masker = store, settings, masker
        self._turns = asyncio.Semaphore(TRANSFERS)
        self._long_lists = LongLists(store, self._whole)

    async def answer(self, query: Query) -> Reply:
        if isinstance(query, GetXComs) and query.item is not None:
            return await self._long_lists.answer(query, query.item)
        return await self._whole(query)

    async def _whole(self, query: Query) -> Reply:
        try:
            return answer(self._store, query, read_files=False)
        except InAFileError:
            return await self._fetch(query)

    async def deliver(self, message: Any, commit: Callable[[Any], Awaitable[Reply]]) -> Reply:
        """A large XCom is written to its file first."""
        is_large = isinstance(message, PushXCom) and offloading.is_large(message.value)
        return await (self._push(message, commit) if is_large else commit(message))

    async def _fetch(self, query: Query) -> Reply:
        try:
            return await self._transfer(lambda: answer(self._store, query))
        except TimeoutError:
            return self._too_slow("A large XCom was not read")
        except MemoryError:
            return _too_large("A large XCom was not read")

    async def _push(self, push: PushXCom, commit: Callable[[PushXCom], Awaitable[Reply]]) -> Reply:
        name, over = blobs.new_name(), threading.Event()

        def give_up() -> None:
            over.wait()
            blobs.give_up(self._store, name)  # If the database is away, its age will tell.

        def write() -> PushXCom:
            try:
                return offloading.pushed(self._store, self._settings, self._masker, name, push)
            finally:
                # From here, since a write that outlasts its timeout must end before its file is swept.
                in_thread(give_up)

        try:
            return await commit(await self._transfer(write))
        except TimeoutError:
            return self._too_slow(f"XCom {push.key!r} was not stored")
        except MemoryError:
            return _too_large(f"XCom {push.key!r} was not stored")
        except StoreUnavailableError:
            raise
        except WindwardError as error:
            return Reply.refusing(error)
        finally:
            over.set()

    async def _transfer(self, work: Callable[[], T]) -> T:
        async with self._turns, asyncio.timeout(self._settings.storage.timeout):
            return await asyncio.wrap_future(in_thread(work))

    def _too_slow(self, what: str) -> Reply:
        fix = "Check the store at [storage] xcom_path, or raise [storage] timeout."
        return Reply(error=f"{what} within {self._settings.storage.timeout:g} s. {fix}")


def _too_large(what: str) -> Reply:
    return Reply(error=f"{what}: the server ran out of memory. Give it more, or pass on a path in `scratch`.")
