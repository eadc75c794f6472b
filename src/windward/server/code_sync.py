"""The files that a worker needs to run this server's DAGs."""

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
#: A DAG file and what it reads as it loads are looked at for each launch, and any other file this often.
FRESH_SECONDS = 1.0
#: Beside a folder that is called `dags`.
_OF_THE_PROJECT = ("config", "include")
_OF_THE_HOME = ("fernet.key", "windward.cfg", "windward.db", "logs", "xcoms", "scratch", "cache", "nodes")


class _Entry(NamedTuple):
    stamp: object
    digest: str
    executable: bool


class FileIndex:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._project = settings.dags_folder.parent if settings.dags_folder.name == "dags" else settings.dags_folder
        #: What DAGs use beside the DAG folder.
        self._beside: set[str] = set()
        self._entries: dict[str, _Entry] = {}
        self._digest, self._problem, self._made_at = "", "", -FRESH_SECONDS
        self._lock = threading.Lock()

    def digest_for(self, needs: RequiredFiles) -> str:
        """Empty if there is too much to send, so that the worker asks, and learns why."""
        files, folders = set(filter(os.path.isfile, self._near(needs.files))), set(self._near(needs.folders))
        with self._lock:
            stamps = {path: entry.stamp if (entry := self._entries.get(path)) else None for path in files}
            is_stale = time.monotonic() - self._made_at > FRESH_SECONDS or not folders <= self._beside
            if is_stale or any(discovery.fingerprint(path) != stamps[path] for path in files):
                self._beside |= files | folders
                self._take_stock()
            return self._digest

    def shipment(self, have: dict[str, str], needs: RequiredFiles) -> SyncResponse:
        self.digest_for(needs)
        with self._lock:
            whole, entries, problem = self._digest, self._entries, self._problem
        if problem:
            raise WindwardError(problem)
        files = {}
        for path, entry in entries.items():
            with contextlib.suppress(OSError):  # It has just gone.
                content = None if have.get(path) == entry.digest else Path(path).read_bytes()
                files[path] = SyncedFile(
                    entry.digest if content is None else _digest(content, entry.executable), entry.executable, content
                )
        return SyncResponse(whole, files)

    def _near(self, paths: Iterable[str]) -> Iterator[str]:
        """The DAG folder may lie in someone's home, where hidden files hold their own logins."""
        around = os.path.join(self._settings.dags_folder.parent, "")
        for path in map(os.path.normpath, paths):
            if path.startswith(around) and "/." not in path[len(around) - 1 :]:
                yield path

    def _take_stock(self) -> None:
        found, size = {}, 0
        for path, status in self._files():
            found[path], size = status, size + status.st_size
            if size > MAX_BYTES or len(found) > MAX_FILES:
                self._digest, self._made_at = "", time.monotonic()
                self._problem = (
                    f"{self._project} has over {MAX_BYTES >> 20} MiB or {MAX_FILES:,} files for workers to fetch, "
                    f"counting {path}. Move data out of the DAG folder"
                )
                return
        self._entries = {path: entry for path, status in found.items() if (entry := self._entry(path, status))}
        self._digest = digest(repr(sorted((path, entry.digest) for path, entry in self._entries.items())))
        self._problem, self._made_at = "", time.monotonic()

    def _entry(self, path: str, status: os.stat_result) -> _Entry | None:
        stamp, executable = discovery.stat_fingerprint(status), bool(status.st_mode & stat.S_IXUSR)
        if (known := self._entries.get(path)) and known.stamp == stamp:
            return known
        with contextlib.suppress(OSError, UnicodeError):
            path.encode()
            return _Entry(stamp, _digest(Path(path).read_bytes(), executable), executable)
        return None

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        settings = self._settings
        private = (
            *(os.path.realpath(settings.home / name) for name in _OF_THE_HOME),
            os.path.realpath(settings.log_folder),
        )
        roots = [settings.dags_folder, settings.plugins_folder, settings.config_folder]
        roots += [self._project / name for name in _OF_THE_PROJECT]
        pending: list[tuple[str, tuple[str, ...]]] = [(str(each), ()) for each in (*roots, *self._beside)]
        done = set()
        while pending:
            path, above = pending.pop()
            with contextlib.suppress(OSError):
                real = (
                    os.path.realpath(path)
                    if not above or os.path.islink(path)
                    else os.path.join(above[-1], os.path.basename(path))
                )
                if path in done or real in above or real.removesuffix("-wal").removesuffix("-shm") in private:
                    continue
                done.add(path)
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    yield path, status
                elif stat.S_ISDIR(status.st_mode) and not (above and _is_clutter(path)):
                    pending += [(os.path.join(path, name), (*above, real)) for name in os.listdir(path)]


def _is_clutter(folder: str) -> bool:
    name = os.path.basename(folder)
    return name.startswith(".") or name in ("__pycache__", "node_modules") or os.path.exists(f"{folder}/pyvenv.cfg")


def _digest(content: bytes, executable: bool) -> str:
    return digest(content) + "x" * executable
