"""Read and write large XComs outside the scheduler's loop. The scheduler commits only a reference to each."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.protocol import values
from windward.protocol.commands import SetXCom
from windward.protocol.task_api import MAX_XCOM_IN_ROW, GetXComs, OffloadedValue, PushXCom, Query, Reply, XComRow
from windward.protocol.wire import Secrets
from windward.queries.task_api import answer
from windward.secrets.masking import Masker, secrets_of_xcom
from windward.settings import Settings
from windward.store import xcoms
from windward.store.db.database import Store, StoreUnavailableError
from windward.store.objects import blobs
from windward.store.objects.object_storage import run_in_daemon_thread
from windward.store.xcoms import StoredInFileError

#: How much stays in the row, so that a page can show a preview without the file.
HEAD_BYTES = 16 << 10


def is_large(value: bytes | None) -> bool:
    return len(value or b"") > MAX_XCOM_IN_ROW


def offload_push(store: Store, settings: Settings, masker: Masker, name: str, push: PushXCom) -> PushXCom:
    """Whoever calls this calls `blobs.give_up` afterwards, whatever came of it."""
    head, offloaded = _written(store, settings, Masker(push.secrets, within=masker), name, push.key, push.value)
    return replace(push, value=head, offloaded=offloaded)


@contextlib.contextmanager
def offload_command(
    store: Store, settings: Settings, masker: Masker, command: SetXCom, of_run: Iterable[str]
) -> Iterator[SetXCom]:
    """The command to send within the block. `of_run` are the secrets of the run's conf."""
    if not command.value or not is_large(command.value):
        yield command
        return
    named = secrets_of_xcom(command.key, command.value, settings.core.sensitive_var_conn_names)
    masker, name = Masker([*named, *command.secrets, *of_run], within=masker), blobs.new_name()
    try:
        head, offloaded = _written(store, settings, masker, name, command.key, command.value)
        yield replace(command, value=head, offloaded=offloaded)
    finally:
        blobs.abandon(store, name)


def _written(
    store: Store, settings: Settings, masker: Masker, name: str, key: str, value: bytes
) -> tuple[bytes, OffloadedValue]:
    in_database = store.backend.is_shared and not settings.storage.xcom_path
    try:
        blobs.write(store, blobs.IN_DATABASE if in_database else settings.xcom_root, name, value)
    except StoreUnavailableError:
        raise
    except WindwardError as error:
        raise WindwardError(
            f"XCom {key!r} has {len(value):,} bytes and so goes to a file, but {error}. "
            "Check [storage] xcom_path, and the server's access to it."
        ) from None
    return values.truncate(value, HEAD_BYTES), OffloadedValue(name, len(value), Secrets(masker.found_in(value)))


#: A shorter one costs less to send than to look after.
LEAST_BYTES = 8 << 10
MOST_KEPT, KEPT_SECONDS = 8, 10


class MapInputCache:
    def __init__(self, store: Store, fetch: Callable[[GetXComs], Awaitable[Reply]]) -> None:
        self._store, self._fetch = store, fetch
        #: By the serial of each value.
        self._kept: dict[int, tuple[XComRow, list[msgspec.Raw]]] = {}

    async def answer(self, query: GetXComs, position: int) -> Reply:
        with self._store.read() as tx:
            serial = xcoms.serial_if_larger(tx, query, LEAST_BYTES)
        if serial not in self._kept:
            whole = await self._fetch(query)
            if serial is not None and whole.error is None and len(self._kept) < MOST_KEPT:
                self._keep(serial, whole.unwrap(query.reply_type))
            return whole
        row, items = self._kept[serial]
        if position >= len(items):
            return Reply.of([row])
        return Reply.of([replace(row, value=bytes(items[position]), list_length=len(items))])

    def _keep(self, serial: int, rows: list[XComRow]) -> None:
        if not rows or serial in self._kept:
            return
        with contextlib.suppress(msgspec.DecodeError, RecursionError):  # It is no list, or one that only Python reads.
            # Only cut apart: the server never decodes a value.
            self._kept[serial] = rows[0], msgspec.json.decode(rows[0].value, type=list[msgspec.Raw])
            asyncio.get_running_loop().call_later(KEPT_SECONDS, self._kept.pop, serial)


T = TypeVar("T")

#: Each transfer holds a few copies of its value in memory.
TRANSFERS = 4


class XComStorage:
    def __init__(self, store: Store, settings: Settings, masker: Masker) -> None:
        self._store, self._settings, self._masker = store, settings, masker
        self._turns = asyncio.Semaphore(TRANSFERS)
        self._long_lists = MapInputCache(store, self._whole)

    async def answer(self, query: Query) -> Reply:
        if isinstance(query, GetXComs) and query.item is not None:
            return await self._long_lists.answer(query, query.item)
        return await self._whole(query)

    async def _whole(self, query: Query) -> Reply:
        try:
            return answer(self._store, query, read_files=False)
        except StoredInFileError:
            return await self._fetch(query)

    async def deliver(self, message: Any, commit: Callable[[Any], Awaitable[Reply]]) -> Reply:
        """A large XCom is written to its file first."""
        is_large_ = isinstance(message, PushXCom) and is_large(message.value)
        return await (self._push(message, commit) if is_large_ else commit(message))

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
            blobs.abandon(self._store, name)  # If the database is away, its age will tell.

        def write() -> PushXCom:
            try:
                return offload_push(self._store, self._settings, self._masker, name, push)
            finally:
                # From here, since a write that outlasts its timeout must end before its file is swept.
                run_in_daemon_thread(give_up)

        try:
            return await commit(await self._transfer(write))
        except TimeoutError:
            return self._too_slow(f"XCom {push.key!r} was not stored")
        except MemoryError:
            return _too_large(f"XCom {push.key!r} was not stored")
        except StoreUnavailableError:
            raise
        except WindwardError as error:
            return Reply.from_error(error)
        finally:
            over.set()

    async def _transfer(self, work: Callable[[], T]) -> T:
        async with self._turns, asyncio.timeout(self._settings.storage.timeout):
            return await asyncio.wrap_future(run_in_daemon_thread(work))

    def _too_slow(self, what: str) -> Reply:
        fix = "Check the store at [storage] xcom_path, or raise [storage] timeout."
        return Reply(error=f"{what} within {self._settings.storage.timeout:g} s. {fix}")


def _too_large(what: str) -> Reply:
    return Reply(error=f"{what}: the server ran out of memory. Give it more, or pass on a path in `scratch`.")
