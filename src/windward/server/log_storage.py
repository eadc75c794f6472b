"""Write task logs to files or the database, and archive finished logs to object storage."""

import asyncio
import contextlib
import logging
import os
import random
import tempfile
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from windward.logs.writer import DISK_WAS_FULL, WATCHER_LOG_FOLDER, LogFile, LogFolder, append_lines, gap_notice
from windward.model.errors import WindwardError
from windward.queries.log_reader import MAX_READ_AHEAD, StoredLog
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store import logs
from windward.store.db.database import Store, StoreUnavailableError
from windward.store.objects import object_storage
from windward.store.objects.blobs import CHUNK_BYTES
from windward.store.objects.object_storage import run_in_daemon_thread
from windward.worker.lease_holder import LOG_SECONDS

log = logging.getLogger(__name__)

#: The loop's other threads renew leases, and must not queue behind a flood of output.
_WRITERS = 3
_RETRY_SECONDS = 1.0


class LogWriter(LogFolder):
    def __init__(self, store: Store, settings: Settings, masker: Masker) -> None:
        super().__init__(settings.log_folder)
        self._store, self._masker = store, masker
        self._in_pieces = settings.stores_logs_in_chunks(store.backend.is_shared)
        self._turns = asyncio.Semaphore(_WRITERS if store.backend.is_shared else 1)
        self._drafts: dict[_Draft, asyncio.Task[None]] = {}
        #: By log, the bytes that its disk has not taken since it last took any.
        self._lost: dict[str, int] = {}
        if url := settings.log_url:
            object_storage.check_url(url, "The URL for logs in [logging]")
        elif self.path != settings.home / "logs":
            with store.write() as tx:
                logs.record_folder(tx, self.path)

    async def append(self, name: str, lines: bytes, source: str) -> None:
        """Lines that a `LogFile` has stamped. `source` is the same if they come again."""

        def write() -> None:
            masked = self._masker.mask(lines.decode(errors="replace")).encode()
            if self._in_pieces:
                logs.append(self._store, name, masked, source)
            else:
                self._append_to_file(name, masked)

        async with self._turns:
            await asyncio.to_thread(write)

    def _append_to_file(self, name: str, lines: bytes) -> None:
        """A full disk loses them, and the log says so. To refuse them would hold up their task's result."""
        lost = self._lost.pop(name, 0)
        if not append_lines(self.path / name, gap_notice(lost, DISK_WAS_FULL) + lines):
            self._lost[name] = lost + len(lines)
            if not lost:
                log.warning("The disk does not take the lines of the log %s.", self.path / name)

    def open(self, name: str) -> LogFile:
        if not self._in_pieces:
            return super().open(name)
        draft = _Draft(name, self._store.home)
        self._drafts[draft] = asyncio.create_task(self._keep_copying(draft))
        return draft

    async def stored(self, name: str | None = None) -> None:
        """Without a name, all of them."""
        for draft in [each for each in self._drafts if name in (None, each.name)]:
            await self._copy(draft)

    async def _keep_copying(self, draft: "_Draft") -> None:
        with draft.reader:
            while not draft.is_closed or draft.copied < draft.size():
                await draft.changed.wait()
                await asyncio.sleep(LOG_SECONDS)
                draft.changed.clear()
                await self._copy(draft)
            del self._drafts[draft]

    async def _copy(self, draft: "_Draft") -> None:
        end = draft.size()
        while draft.copied < end:
            async with draft.turn:
                if draft.copied >= end:
                    return
                with contextlib.suppress(StoreUnavailableError):
                    await self.append(draft.name, draft.next_lines(), f"{draft.id}:{draft.copied}")
                    draft.advance()
                    continue
            await asyncio.sleep(_RETRY_SECONDS)


class _Draft(LogFile):
    """A file without a name, so that a database which is slow or away costs disk, and neither memory nor time."""

    def __init__(self, name: str, folder: Path) -> None:
        descriptor, path = tempfile.mkstemp(prefix=".log-", dir=folder)
        self.reader = os.fdopen(descriptor, "rb", buffering=0)
        try:
            super().__init__(Path(path))
        finally:
            os.unlink(path)
        self.name, self.id, self.copied, self.is_closed = name, uuid.uuid4().hex, 0, False
        self.changed, self.turn = asyncio.Event(), asyncio.Lock()
        self._next = b""

    def size(self) -> int:
        return self.copied if self.reader.closed else os.fstat(self.reader.fileno()).st_size

    def next_lines(self) -> bytes:
        """The same until `advance`, since a write that has failed may have been made all the same."""
        if not self._next:
            data = os.pread(self.reader.fileno(), CHUNK_BYTES, self.copied)
            self._next = data[: data.rfind(b"\n") + 1] or data
        return self._next

    def advance(self) -> None:
        self.copied, self._next = self.copied + len(self._next), b""

    def close(self) -> None:
        super().close()
        self.is_closed = True

    def _append(self, data: bytes) -> None:
        super()._append(data)
        self.changed.set()


LOOK_SECONDS, LOOK_SECONDS_AT_MOST = 2.0, 60.0
MOVERS = 4
#: A store that is away takes long to say so. One log that cannot be moved, though, should not hold up the others.
_FAILURES_PER_ROUND = 3


async def run_log_archiver(store: Store, root: str, masker: Masker) -> None:
    pause = LOOK_SECONDS
    while True:
        await asyncio.sleep(pause)
        with contextlib.suppress(StoreUnavailableError):
            if problem := await archive_finished_logs(store, root):
                log.warning("%s", masker.mask(problem))
            pause = min(2 * pause, LOOK_SECONDS_AT_MOST) if problem else LOOK_SECONDS


async def archive_finished_logs(store: Store, root: str) -> str | None:
    """Returns what went wrong, if anything did."""
    due, failures = await asyncio.wrap_future(run_in_daemon_thread(lambda: _due(store))), list[WindwardError]()

    async def work() -> None:
        while due and len(failures) < _FAILURES_PER_ROUND:
            try:
                await asyncio.wrap_future(run_in_daemon_thread(partial(archive_log, store, root, due.pop())))
            except WindwardError as error:
                failures.append(error)

    await asyncio.gather(*(work() for _ in range(MOVERS)))
    if not failures:
        return None
    left = len(due) + len(failures)
    return f"{str(failures[0]).rstrip('.')}. Logs stay in the database until they can be moved; {left:,} so far."


def archive_log(store: Store, root: str, name: str) -> None:
    with store.read() as tx:
        size, moved = logs.size(tx, name), logs.get_object(tx, name)
    if size > (moved.size if moved else 0):
        key, location = logs.add_pending_object(store, name, root, size)
        object_storage.write_stream(location, _parts(StoredLog(store, name), size))
        if not logs.confirm_object(store, key):
            object_storage.remove(location)  # It may have been swept before it was there.
            return
        moved = logs.LogObject(location, size)
    if moved:
        logs.delete_archived(store, name, moved)


def _due(store: Store) -> list[str]:
    logs.abandon_pending_objects(store)  # Of the last round, or of a former scheduler.
    with store.read() as tx:
        due = [name for name in logs.finished_logs(tx) if not name.startswith(f"{WATCHER_LOG_FOLDER}/")]
    random.shuffle(due)
    return due


def _parts(source: StoredLog, size: int) -> Iterator[bytes]:
    for start in range(0, size, MAX_READ_AHEAD):
        length = min(MAX_READ_AHEAD, size - start)
        if len(part := source.read(start, length)) < length:
            raise WindwardError("its run has been deleted")
        yield part
