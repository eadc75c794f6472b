"""Index the files that a worker needs to run this server's DAGs, and send the ones that it lacks."""

import contextlib
import os
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from windward.dag_processor import discovery
from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.protocol.worker_api import RequiredFiles, SyncedFile, SyncResponse
from windward.settings import Settings

MAX_BYTES, MAX_FILES = 256 << 20, 50_000
#: How often all files are scanned. A launch's DAG file, and the files that it reads when parsed, are always checked.
RESCAN_SECONDS = 1.0
#: Folders beside a folder named `dags` that are sent too.
_PROJECT_FOLDERS = ("config", "include")
#: Files and folders of the home that are never sent.
_PRIVATE_NAMES = ("fernet.key", "windward.cfg", "windward.db", "logs", "xcoms", "scratch", "cache", "nodes")


class _Entry(NamedTuple):
    fingerprint: object
    digest: str
    executable: bool


class FileIndex:
    """The files that workers copy from this server, with a digest of each. It is thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._project = settings.dags_folder.parent if settings.dags_folder.name == "dags" else settings.dags_folder
        #: Files and folders that DAGs use, which may be outside the DAG folder.
        self._extra_paths: set[str] = set()
        self._entries: dict[str, _Entry] = {}
        self._digest = self._error = ""
        self._scanned_at = -RESCAN_SECONDS
        self._lock = threading.Lock()

    def digest_for(self, required: RequiredFiles) -> str:
        """Return the digest of all files. It is empty if there are too many, so that the worker asks and learns why."""
        files = set(filter(os.path.isfile, self._allowed_paths(required.files)))
        folders = set(self._allowed_paths(required.folders))
        with self._lock:
            is_stale = time.monotonic() - self._scanned_at > RESCAN_SECONDS or not folders <= self._extra_paths
            if is_stale or any(map(self._has_changed, files)):
                self._extra_paths |= files | folders
                self._scan()
                self._scanned_at = time.monotonic()
            return self._digest

    def sync(self, worker_digests: dict[str, str], required: RequiredFiles) -> SyncResponse:
        """List all files, with the content of those that the worker lacks or has in another version."""
        self.digest_for(required)
        with self._lock:
            index_digest, entries, error = self._digest, self._entries, self._error
        if error:
            raise WindwardError(error)
        files = {}
        for path, entry in entries.items():
            if worker_digests.get(path) == entry.digest:
                files[path] = SyncedFile(entry.digest, entry.executable, None)
                continue
            with contextlib.suppress(OSError):  # It was deleted after the scan.
                content = Path(path).read_bytes()
                files[path] = SyncedFile(_digest(content, entry.executable), entry.executable, content)
        return SyncResponse(index_digest, files)

    def _allowed_paths(self, paths: Iterable[str]) -> Iterator[str]:
        """Yield the paths under the DAG folder's parent, except hidden ones: it may be a home with credentials."""
        parent = os.path.join(self._settings.dags_folder.parent, "")
        for path in map(os.path.normpath, paths):
            if path.startswith(parent) and "/." not in path[len(parent) - 1 :]:
                yield path

    def _has_changed(self, path: str) -> bool:
        return path not in self._entries or self._entries[path].fingerprint != discovery.fingerprint(path)

    def _scan(self) -> None:
        found, size = {}, 0
        for path, status in self._walk():
            found[path] = status
            size += status.st_size
            if size > MAX_BYTES or len(found) > MAX_FILES:
                self._digest = ""
                self._error = (
                    f"{self._project} has over {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files for workers to fetch, "
                    f"counting {path}. Move data out of the DAG folder"
                )
                return
        self._entries = {path: entry for path, status in found.items() if (entry := self._make_entry(path, status))}
        self._digest = digest(repr(sorted((path, entry.digest) for path, entry in self._entries.items())))
        self._error = ""

    def _make_entry(self, path: str, status: os.stat_result) -> _Entry | None:
        """Return a file's index entry, or None if it is unreadable or its path is not UTF-8."""
        fingerprint = discovery.stat_fingerprint(status)
        if (known := self._entries.get(path)) and known.fingerprint == fingerprint:
            return known
        executable = bool(status.st_mode & stat.S_IXUSR)
        with contextlib.suppress(OSError, UnicodeError):
            path.encode()
            return _Entry(fingerprint, _digest(Path(path).read_bytes(), executable), executable)
        return None

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield every file to send. Symbolic links are followed, except in a cycle or to the home's private files."""
        settings = self._settings
        private = {os.path.realpath(settings.home / name) for name in _PRIVATE_NAMES}
        private.add(os.path.realpath(settings.log_folder))
        roots = [settings.dags_folder, settings.plugins_folder, settings.config_folder]
        roots += [self._project / name for name in _PROJECT_FOLDERS]
        pending: list[tuple[str, tuple[str, ...]]] = [(str(root), ()) for root in (*roots, *self._extra_paths)]
        visited = set()
        while pending:
            path, ancestors = pending.pop()
            with contextlib.suppress(OSError):
                if not ancestors or os.path.islink(path):
                    real = os.path.realpath(path)
                else:
                    real = os.path.join(ancestors[-1], os.path.basename(path))
                if path in visited or real in ancestors or real.removesuffix("-wal").removesuffix("-shm") in private:
                    continue
                visited.add(path)
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    yield path, status
                elif stat.S_ISDIR(status.st_mode) and not (ancestors and _is_excluded(path)):
                    pending += [(os.path.join(path, name), (*ancestors, real)) for name in os.listdir(path)]


def _is_excluded(folder: str) -> bool:
    name = os.path.basename(folder)
    return name.startswith(".") or name in ("__pycache__", "node_modules") or os.path.exists(f"{folder}/pyvenv.cfg")


def _digest(content: bytes, executable: bool) -> str:
    return digest(content) + ("x" if executable else "")
