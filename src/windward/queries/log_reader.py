"""Read a log by byte ranges, wherever it was written: in a folder, in the database or in object storage."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from windward.logs.reader import FileLogSource, LogSource, open_imported_log
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.settings import Settings
from windward.store import airflow_imports, logs
from windward.store.db.database import Store
from windward.store.objects import object_storage
from windward.store.objects.object_storage import BoundedCaller

#: While a log is read from start to end, each fetch asks for twice as many bytes, up to this.
MAX_READ_AHEAD = 8 << 20
#: The length of the timestamp at the start of a log.
_STAMP_BYTES = 24


class UnreadableLogError(WindwardError):
    """A log is in object storage, and cannot be read from there."""


class LogReader:
    """The log of one attempt. It has several parts if the log settings changed while its task was waiting."""

    def __init__(self, store: Store, settings: Settings, name: str, caller: BoundedCaller | None = None) -> None:
        with store.read() as tx:
            self._paths = [folder / name for folder in (*settings.log_folders, *logs.folders(tx))]
            self._airflow_location = airflow_imports.log_location(tx, name)
        self._stored = StoredLog(store, name, caller)
        self._parts: Sequence[LogSource] = []
        is_local = settings.executors.names == [ExecutorName.LOCAL]
        #: Whether every attempt has a log. With other settings, a task that writes nothing leaves none.
        self.must_exist = is_local and not (store.backend.is_shared or settings.log_url)

    def exists(self) -> bool:
        """Return whether any part of the log has been written."""
        return bool(self._find_parts())

    def size(self) -> int:
        """Return the log's current length in bytes."""
        return sum(part.size() for part in self._find_parts())

    def read(self, start: int, length: int) -> bytes:
        """Return up to `length` bytes from an offset."""
        *earlier, last = self._parts or self._find_parts() or [self._stored]
        data = b""
        for part in earlier:
            data += part.read(start, length - len(data))
            start = max(start - part.size(), 0)
        return data + last.read(start, length - len(data))

    def _find_parts(self) -> Sequence[LogSource]:
        if self._airflow_location:
            return [open_imported_log(self._airflow_location)]
        files = {os.path.realpath(path): FileLogSource(path) for path in self._paths if os.path.isfile(path)}
        found: list[LogSource] = list(files.values())
        if self._stored.size():
            found.append(self._stored)
        if len(found) != len(self._parts):
            if len(found) > 1:  # Sort by first timestamp. An empty part has only just been opened, so it is last.
                found.sort(key=lambda part: part.read(0, _STAMP_BYTES) or b"~")
            self._parts = found
        return self._parts


class StoredLog:
    """A log in the store: an optional object in object storage, followed by chunks in the database.

    Without a `caller`, a read waits for object storage however long that takes.
    """

    def __init__(self, store: Store, name: str, caller: BoundedCaller | None = None) -> None:
        self._store, self._name, self._caller = store, name, caller
        self._buffer_start, self._buffer = 0, b""

    def size(self) -> int:
        with self._store.read() as tx:
            return logs.size(tx, self._name)

    def read(self, start: int, length: int) -> bytes:
        """Return up to `length` bytes from an offset, reading ahead when reads are consecutive."""
        end = start + length
        buffer_end = self._buffer_start + len(self._buffer)
        if not self._buffer_start <= start <= end <= buffer_end:
            ahead = min(2 * len(self._buffer), MAX_READ_AHEAD) if self._buffer_start <= start <= buffer_end else 0
            self._buffer_start, self._buffer = start, self._fetch(start, max(end, start + ahead))
        return self._buffer[start - self._buffer_start : end - self._buffer_start]

    def _fetch(self, start: int, end: int) -> bytes:
        missing = None
        while True:
            with self._store.read() as tx:
                archived = logs.get_object(tx, self._name)
                rest = logs.read_chunks(tx, self._name, max(start, archived.size if archived else 0), end)
            if not archived or start >= min(end, archived.size):
                return rest
            fetch = partial(object_storage.read_range, archived.location, start, min(end, archived.size))
            try:
                return (self._caller.call(fetch) if self._caller else fetch()) + rest
            except WindwardError as error:
                if archived == missing or not isinstance(error, object_storage.MissingFileError):
                    raise UnreadableLogError(f"The log is in object storage, but {error}.") from None
                missing = archived  # A longer object may just have replaced it.


def log_opener(store: Store, settings: Settings, timeout: float) -> Callable[[str], LogReader]:
    """Return a function that opens a log by name. Each read from object storage gives up after `timeout` seconds."""
    return partial(LogReader, store, settings, caller=BoundedCaller(timeout))
