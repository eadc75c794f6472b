"""Write task logs to files or the database, and archive finished logs to object storage."""

import asyncio
import contextlib
import fcntl
import logging
import os
import random
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from windward.async_utils import to_daemon_thread
from windward.logs.writer import DISK_WAS_FULL, WATCHER_LOG_FOLDER, append_lines, gap_notice
from windward.model.errors import WindwardError
from windward.queries.log_reader import MAX_READ_AHEAD, StoredLog
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store import cluster, logs
from windward.store.db.database import Store
from windward.store.objects import object_storage

log = logging.getLogger(__name__)

_WRITERS = 3
_ARCHIVERS = 4
#: Unreachable storage is slow to fail, so stop after a few failures. One failing log must not block the rest.
_MAX_FAILURES_PER_ROUND = 3
#: In the log folder, a file for each running remote launch, which names the last message written to its log.
RECEIPT_FOLDER = ".receipts"
#: A receipt holds the serial of that message, and the size of the log before it.
_RECEIPT = struct.Struct("!QQ")


class LogWriter:
    """Writes the logs that reach this server: to files, or as chunks to the database. Any event loop may use it."""

    def __init__(self, store: Store, settings: Settings, masker: Masker) -> None:
        self.path = settings.log_folder
        self._store, self._masker = store, masker
        self._in_database = settings.stores_logs_in_chunks(store.backend.is_shared)
        self._writers = ThreadPoolExecutor(_WRITERS if store.backend.is_shared else 1, "log writer")
        #: For each log, how many bytes were lost to a full disk since its last successful write.
        self._lost_bytes: dict[str, int] = {}
        if url := settings.log_url:
            object_storage.check_url(url, "The URL for logs in [logging]")
        elif self.path != settings.home / "logs":
            with store.write() as tx:
                logs.record_folder(tx, self.path)

    async def append(self, name: str, lines: bytes, source: str) -> None:
        """Mask and store lines from a worker, unless any server has stored them already.

        `source` identifies them as `SENDER:SERIAL`, with a serial that grows from each message to the next.
        """

        def write() -> None:
            masked = self._masker.mask(lines.decode(errors="replace")).encode()
            if self._in_database:
                logs.append(self._store, name, masked, source)
                return
            with _receipt(self.path, name, source) as is_repeat:
                if not is_repeat:
                    self._append_to_file(name, masked)

        await asyncio.get_running_loop().run_in_executor(self._writers, write)

    def _append_to_file(self, name: str, lines: bytes) -> None:
        """Append to a log file. On a full disk, drop the lines and note it later: an error would delay the result."""
        lost = self._lost_bytes.pop(name, 0)
        if not append_lines(self.path / name, gap_notice(lost, DISK_WAS_FULL) + lines):
            self._lost_bytes[name] = lost + len(lines)
            if not lost:
                log.warning("Cannot write to the log %s. Its disk may be full.", self.path / name)


@contextlib.contextmanager
def _receipt(folder: Path, name: str, source: str) -> Iterator[bool]:
    """Yield whether a log file already has the lines from `source`, and record that they are about to be written.

    The receipt holds the log's size before the write, which shows after a crash whether the write was made.
    """
    sender, _, serial = source.rpartition(":")
    receipts, path = folder / RECEIPT_FOLDER, folder / name
    is_repeat = False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # On a full disk the write fails too, and reports that itself.
            receipts.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(receipts / sender, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # Another server may be writing the same message.
            size = path.stat().st_size if path.exists() else 0
            if last := os.pread(descriptor, _RECEIPT.size, 0):
                last_serial, size_before = _RECEIPT.unpack(last)
                is_repeat = int(serial) < last_serial or (int(serial) == last_serial and size > size_before)
            if not is_repeat:
                os.pwrite(descriptor, _RECEIPT.pack(int(serial), size), 0)
        yield is_repeat


def delete_old_receipts(store: Store, folder: Path) -> None:
    """Delete the receipts of launches that have ended, whose messages are no longer accepted."""
    if receipts := list((folder / RECEIPT_FOLDER).glob("*")):
        with store.read() as tx:
            running = {lease.launch for lease in cluster.held_leases(tx)}
        for receipt in receipts:
            if receipt.name not in running:
                receipt.unlink(missing_ok=True)


async def archive_finished_logs(store: Store, root: str) -> str | None:
    """Move finished logs from the database to object storage. Return an error message if some remain."""
    names = await to_daemon_thread(partial(_logs_to_archive, store))
    failures: list[WindwardError] = []

    async def archive_some() -> None:
        while names and len(failures) < _MAX_FAILURES_PER_ROUND:
            try:
                await to_daemon_thread(partial(archive_log, store, root, names.pop()))
            except WindwardError as error:
                failures.append(error)

    await asyncio.gather(*(archive_some() for _ in range(_ARCHIVERS)))
    if not failures:
        return None
    remaining = len(names) + len(failures)
    return f"{str(failures[0]).rstrip('.')}. Logs stay in the database until they can be moved; {remaining:,} so far."


def archive_log(store: Store, root: str, name: str) -> None:
    """Write a log to one object under `root`, and only then delete its chunks from the database."""
    with store.read() as tx:
        size, archived = logs.size(tx, name), logs.get_object(tx, name)
    if size > (archived.size if archived else 0):
        key, location = logs.add_pending_object(store, name, root, size)
        object_storage.write_stream(location, _read_parts(StoredLog(store, name), size))
        if not logs.confirm_object(store, key):
            object_storage.remove(location)  # Garbage collection may have run before the object existed.
            return
        archived = logs.LogObject(location, size)
    if archived:
        logs.delete_archived(store, name, archived)


def _logs_to_archive(store: Store) -> list[str]:
    logs.abandon_pending_objects(store)  # Left by the last round, or by a former leader.
    with store.read() as tx:
        names = [name for name in logs.finished_logs(tx) if not name.startswith(f"{WATCHER_LOG_FOLDER}/")]
    random.shuffle(names)
    return names


def _read_parts(source: StoredLog, size: int) -> Iterator[bytes]:
    for start in range(0, size, MAX_READ_AHEAD):
        length = min(MAX_READ_AHEAD, size - start)
        if len(part := source.read(start, length)) < length:
            raise WindwardError("its run has been deleted")
        yield part
