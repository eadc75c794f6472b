"""Answer tasks' queries and store large XComs without holding an event loop. The scheduler commits only a reference."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from windward.async_utils import start_daemon_thread, to_daemon_thread
from windward.model.errors import WindwardError
from windward.protocol import values
from windward.protocol.commands import SetXCom
from windward.protocol.task_api import MAX_XCOM_IN_ROW, GetXComs, OffloadedValue, PushXCom, Query, Reply, XComRow
from windward.protocol.wire import Secrets
from windward.queries.task_api import answer, answer_if_small
from windward.secrets.masking import Masker, secrets_of_xcom
from windward.settings import Settings
from windward.store import xcoms
from windward.store.db.database import Store, StoreUnavailableError
from windward.store.objects import blobs
from windward.store.xcoms import StoredInFileError

T = TypeVar("T")

#: How much of a large value stays in its row, so that the web UI can show a preview without the file.
HEAD_BYTES = 16 << 10
#: Kept low, because each transfer holds several copies of its value in memory.
MAX_TRANSFERS = 4
#: Kept low, because each thread that builds a large reply competes with the scheduler for the interpreter.
MAX_LARGE_READS = 2
#: A smaller list costs less to send whole than to cache.
MIN_CACHED_BYTES = 8 << 10
MAX_CACHED_LISTS, CACHE_SECONDS = 8, 10


class XComStorage:
    """Does large reads and writes in threads, so that each delays only its own task. It serves one event loop."""

    def __init__(self, store: Store, settings: Settings, masker: Masker, *, reads_in_loop: bool = True) -> None:
        """With `reads_in_loop`, a read of a few rows by key runs in the loop, which is quicker than a thread."""
        self._store, self._settings, self._masker, self._reads_in_loop = store, settings, masker, reads_in_loop
        self._large_read_slots = asyncio.Semaphore(MAX_LARGE_READS)
        self._transfer_slots = asyncio.Semaphore(MAX_TRANSFERS)
        self._map_inputs = MapInputCache(self._map_input_serial, self._answer_uncached)

    async def answer(self, query: Query) -> Reply:
        """Answer any query from a task, reading files if the answer includes large XComs."""
        if isinstance(query, GetXComs) and query.item is not None:
            return await self._map_inputs.answer(query, query.item)
        return await self._answer_uncached(query)

    async def deliver(self, message: Any, commit: Callable[[Any], Awaitable[Reply]]) -> Reply:
        """Pass any message from a task to `commit`. If it is a large XCom, write that to its file first."""
        if isinstance(message, PushXCom) and is_large(message.value):
            return await self._push(message, commit)
        return await commit(message)

    async def _answer_uncached(self, query: Query) -> Reply:
        if reply := await self._read_small(lambda: answer_if_small(self._store, query)):
            return reply
        with contextlib.suppress(StoredInFileError):
            async with self._large_read_slots:
                return await to_daemon_thread(lambda: answer(self._store, query, read_files=False))
        try:
            return await self._transfer(lambda: answer(self._store, query))
        except (TimeoutError, MemoryError) as error:
            return self._transfer_failed("A large XCom was not read", error)

    async def _map_input_serial(self, query: GetXComs) -> int | None:
        def read() -> int | None:
            with self._store.read() as tx:
                return xcoms.serial_if_larger(tx, query, MIN_CACHED_BYTES)

        return await self._read_small(read)

    async def _read_small(self, read: Callable[[], T]) -> T:
        return read() if self._reads_in_loop else await asyncio.to_thread(read)

    async def _push(self, push: PushXCom, commit: Callable[[PushXCom], Awaitable[Reply]]) -> Reply:
        name, finished = blobs.new_name(), threading.Event()

        def abandon_if_unused() -> None:
            finished.wait()
            blobs.abandon(self._store, name)  # If the database is unreachable, the blob expires by age.

        def write() -> PushXCom:
            try:
                return offload_push(self._store, self._settings, self._masker, name, push)
            finally:
                # Start the cleanup only now, so that a write that timed out ends before its file is deleted.
                start_daemon_thread(abandon_if_unused)

        try:
            return await commit(await self._transfer(write))
        except (TimeoutError, MemoryError) as error:
            return self._transfer_failed(f"XCom {push.key!r} was not stored", error)
        except StoreUnavailableError:
            raise
        except WindwardError as error:
            return Reply.from_error(error)
        finally:
            finished.set()

    async def _transfer(self, work: Callable[[], T]) -> T:
        async with self._transfer_slots, asyncio.timeout(self._settings.storage.timeout):
            return await to_daemon_thread(work)

    def _transfer_failed(self, what: str, error: TimeoutError | MemoryError) -> Reply:
        if isinstance(error, MemoryError):
            return Reply(error=f"{what}: the server ran out of memory. Give it more, or pass on a path in `scratch`.")
        fix = "Check the store at [storage] xcom_path, or raise [storage] timeout."
        return Reply(error=f"{what} within {self._settings.storage.timeout:g} s. {fix}")


class MapInputCache:
    """Briefly caches the long lists that tasks are mapped over, so that each instance is sent only its own item."""

    def __init__(
        self, find_serial: Callable[[GetXComs], Awaitable[int | None]], fetch: Callable[[GetXComs], Awaitable[Reply]]
    ) -> None:
        """`find_serial` returns the serial of the matching XCom, or None if it is too small to cache."""
        self._find_serial, self._fetch = find_serial, fetch
        #: Each list's row and encoded items, by the serial of its XCom.
        self._lists: dict[int, tuple[XComRow, list[msgspec.Raw]]] = {}

    async def answer(self, query: GetXComs, position: int) -> Reply:
        """Reply with the item at `position` if its list is cached, and otherwise with the whole value."""
        serial = await self._find_serial(query)
        if serial not in self._lists:
            reply = await self._fetch(query)
            if serial is not None and reply.error is None and len(self._lists) < MAX_CACHED_LISTS:
                self._add(serial, reply.unwrap(query.reply_type))
            return reply
        row, items = self._lists[serial]
        if position >= len(items):
            return Reply.of([row])
        return Reply.of([replace(row, value=bytes(items[position]), list_length=len(items))])

    def _add(self, serial: int, rows: list[XComRow]) -> None:
        if not rows or serial in self._lists:
            return
        with contextlib.suppress(msgspec.DecodeError, RecursionError):  # Not a list, or not one that msgspec reads.
            # The list is only split into items: the server never decodes a value.
            self._lists[serial] = rows[0], msgspec.json.decode(rows[0].value, type=list[msgspec.Raw])
            asyncio.get_running_loop().call_later(CACHE_SECONDS, self._lists.pop, serial)


def is_large(value: bytes | None) -> bool:
    """Return whether an encoded XCom is too large for its row."""
    return len(value or b"") > MAX_XCOM_IN_ROW


def offload_push(store: Store, settings: Settings, masker: Masker, name: str, push: PushXCom) -> PushXCom:
    """Write a task's XCom to the blob `name`, and return a message that refers to it.

    The caller must call `blobs.abandon` afterwards, whatever the outcome.
    """
    head, offloaded = _write_blob(store, settings, Masker(push.secrets, parent=masker), name, push.key, push.value)
    return replace(push, value=head, offloaded=offloaded)


@contextlib.contextmanager
def offload_command(
    store: Store, settings: Settings, masker: Masker, command: SetXCom, run_secrets: Iterable[str]
) -> Iterator[SetXCom]:
    """Write the command's XCom to a blob if it is large, and yield the command to send within the block."""
    if not command.value or not is_large(command.value):
        yield command
        return
    own_secrets = secrets_of_xcom(command.key, command.value, settings.core.sensitive_var_conn_names)
    masker = Masker([*own_secrets, *command.secrets, *run_secrets], parent=masker)
    name = blobs.new_name()
    try:
        head, offloaded = _write_blob(store, settings, masker, name, command.key, command.value)
        yield replace(command, value=head, offloaded=offloaded)
    finally:
        blobs.abandon(store, name)


def _write_blob(
    store: Store, settings: Settings, masker: Masker, name: str, key: str, value: bytes
) -> tuple[bytes, OffloadedValue]:
    """Store a large value, and return the start of it and the reference that go in its row."""
    in_database = store.backend.is_shared and not settings.storage.xcom_path
    try:
        blobs.write(store, blobs.IN_DATABASE if in_database else settings.xcom_root, name, value)
    except StoreUnavailableError:
        raise
    except WindwardError as error:
        raise WindwardError(
            f"XCom {masker.mask(key)!r} has {len(value):,} bytes and so goes to a file, but {error}. "
            "Check [storage] xcom_path, and the server's access to it."
        ) from None
    return values.truncate(value, HEAD_BYTES), OffloadedValue(name, len(value), Secrets(masker.found_in(value)))
