"""Reads a log by byte ranges, wherever it was written: in a folder, in the database or in an object store."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from windward.logs import airflow
from windward.logs.reader import FileLogSource, LogSource
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.settings import Settings
from windward.store import airflow_imports, logs
from windward.store.db.database import Store
from windward.store.objects import object_storage
from windward.store.objects.object_storage import BoundedCaller

#: While a log is read from front to back, each request asks for twice as much, up to this.
MAX_READ_AHEAD = 8 << 20
_STAMP_BYTES = 24


class UnreadableLogError(WindwardError):
    pass


class LogReader:
    """It has several parts if the settings changed while its task was waiting."""

    def __init__(self, store: Store, settings: Settings, name: str, caller: BoundedCaller | None = None) -> None:
        with store.read() as tx:
            self._paths = [folder / name for folder in (*settings.log_folders, *logs.folders(tx))]
            self._in_airflow = airflow_imports.log_location(tx, name)
        self._stored = StoredLog(store, name, caller)
        self._parts: Sequence[LogSource] = []
        is_local = settings.executors.names == [ExecutorName.LOCAL]
        #: Otherwise a task that writes nothing leaves no log.
        self.must_exist = is_local and not (store.backend.is_shared or settings.log_url)

    def exists(self) -> bool:
        return bool(self._find())

    def size(self) -> int:
        return sum(part.size() for part in self._find())

    def read(self, start: int, length: int) -> bytes:
        *earlier, last = self._parts or self._find() or [self._stored]
        data = b""
        for part in earlier:
            data += part.read(start, length - len(data))
            start = max(start - part.size(), 0)
        return data + last.read(start, length - len(data))

    def _find(self) -> Sequence[LogSource]:
        if self._in_airflow:
            return [airflow.open_log(self._in_airflow)]
        files = {os.path.realpath(path): FileLogSource(path) for path in self._paths if os.path.isfile(path)}
        found: list[LogSource] = [*files.values(), *[self._stored] * bool(self._stored.size())]
        if len(found) != len(self._parts):
            if len(found) > 1:  # An empty one has only just been opened.
                found.sort(key=lambda part: part.read(0, _STAMP_BYTES) or b"~")
            self._parts = found
        return self._parts


def log_opener(store: Store, settings: Settings, timeout: float) -> Callable[[str], LogReader]:
    """Return a function that opens a log by name. Each read from object storage gives up after `timeout` seconds."""
    return partial(LogReader, store, settings, caller=BoundedCaller(timeout))


class StoredLog:
    """An object, and the pieces after it. Without `caller` it waits for the store however long that takes."""

    def __init__(self, store: Store, name: str, caller: BoundedCaller | None = None) -> None:
        self._store, self._name, self._caller = store, name, caller
        self._held_from, self._held = 0, b""

    def size(self) -> int:
        with self._store.read() as tx:
            return logs.size(tx, self._name)

    def read(self, start: int, length: int) -> bytes:
        end, held_to = start + length, self._held_from + len(self._held)
        if not self._held_from <= start <= end <= held_to:
            ahead = min(2 * len(self._held), MAX_READ_AHEAD) if self._held_from <= start <= held_to else 0
            self._held_from, self._held = start, self._fetch(start, max(end, start + ahead))
        return self._held[start - self._held_from : end - self._held_from]

    def _fetch(self, start: int, end: int) -> bytes:
        missed = None
        while True:
            with self._store.read() as tx:
                moved = logs.get_object(tx, self._name)
                rest = logs.read_chunks(tx, self._name, max(start, moved.size if moved else 0), end)
            if not moved or start >= min(end, moved.size):
                return rest
            fetch = partial(object_storage.read_range, moved.location, start, min(end, moved.size))
            try:
                return (self._caller.call(fetch) if self._caller else fetch()) + rest
            except WindwardError as error:
                if moved == missed or not isinstance(error, object_storage.MissingFileError):
                    raise UnreadableLogError(f"The log is in object storage, but {error}.") from None
                missed = moved  # A longer one may just have taken its place.
