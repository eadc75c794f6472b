"""List the files that an asset's URI names, and poll them for finished writes."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import psutil

from windward.model.errors import WindwardError
from windward.runner.asset_polling import PollResult, Update
from windward.sdk.storage.path import ObjectStoragePath, StatResult
from windward.sdk.storage.stores import LOCAL_PROTOCOLS

MAX_FILES = 100_000
#: A file counts as finished when it has stayed the same for this long, and nothing here has it open for writing.
SETTLE_SECONDS = 2.0
#: Files that come together make one event. If more keep arriving, the finished ones wait only this long.
MAX_BATCH_SECONDS = 60.0
#: The most file names in an event's extra.
MAX_NAMED = 100
#: What editors, rsync, browsers, Spark and the like call a file until it is complete.
_DRAFT_ENDINGS = (".tmp", ".part", ".partial", ".crdownload", ".filepart", "~", "._COPYING_")
_VERSION_FIELDS = ("ETag", "etag", "generation", "Last-Modified", "Content-MD5", "ino")


@dataclass(frozen=True)
class File:
    """One file at an asset's location."""

    path: str
    #: The path relative to the location.
    name: str
    #: In seconds since 1970, or 0 if its store does not say.
    modified: float
    #: Changes when it is written. Empty if only its content can tell.
    version: str


class FileLocation:
    """The file, folder or glob pattern that an asset's URI names."""

    def __init__(self, location: str, conn_id: str | None) -> None:
        path = ObjectStoragePath(location, conn_id=conn_id)
        self.is_local, self._is_http = path.protocol in LOCAL_PROTOCOLS, path.protocol in ("http", "https")
        self._bucket = path.bucket
        self._fs, self._path = path.fs, path.path

    def files(self) -> list[File]:
        """Return the files, sorted by name. Within a folder, hidden and half-written files are left out."""
        self._fs.invalidate_cache()
        root = self._path.partition("*")[0].rpartition("/")[0] if "*" in self._path else self._path.rstrip("/")
        try:
            if "*" in self._path:
                found = self._fs.glob(self._path, detail=True)
                for folder in [path for path, info in found.items() if info["type"] == "directory"]:
                    found |= self._list_folder(folder)
            elif (info := self._fs.info(self._path))["type"] == "directory":
                found = self._list_folder(self._path)
            else:
                return [_file(self._path, "", info)]
        except FileNotFoundError as error:
            self._check_absence(error.__cause__)
            return []
        if len(found) > MAX_FILES:
            raise WindwardError(f"It has {len(found):,} files, and the limit is {MAX_FILES:,}. Name a smaller folder.")
        named = (
            (path, path.removeprefix(root).lstrip("/"), self._link_target(info)) for path, info in sorted(found.items())
        )
        return [_file(path, name, info) for path, name, info in named if info["type"] == "file" and not _is_draft(name)]

    def digest_of(self, file: File) -> str:
        """Return a hash of the file's content."""
        digest = hashlib.sha256()
        with self._fs.open(file.path, "rb") as stream:
            while chunk := stream.read(1 << 22):
                digest.update(chunk)
        return digest.hexdigest()

    def fingerprint(self) -> str | None:
        """Return a hash of all names and contents, or None if there is no file."""
        parts = [(file.name, self.digest_of(file)) for file in self.files()]
        return hashlib.sha256(ascii(parts).encode()).hexdigest() if parts else None

    def _list_folder(self, folder: str) -> dict[str, dict[str, Any]]:
        # fsspec's own walk takes an error for an empty folder. Object stores list by themselves, and raise.
        return dict(self._fs.find(folder, detail=True, **({} if self._fs.async_impl else {"on_error": "raise"})))

    def _check_absence(self, cause: BaseException | None) -> None:
        """Raise unless the file is really missing. fsspec also reports an HTTP error or a missing bucket as that."""
        if self._is_http:
            if getattr(cause, "status", None) not in (404, 410):
                raise ConnectionError(f"{self._path} cannot be read: {str(cause or '') or 'no answer'}") from None
        elif self._fs.async_impl and not self._fs.exists(self._bucket):
            raise WindwardError(f"There is no bucket {self._bucket!r} that this login can see.") from None

    def _link_target(self, info: dict[str, Any]) -> dict[str, Any]:
        """Return the details of a link's target, since the link's own stay the same when the target changes."""
        return self._fs.info(info["name"]) if info.get("islink") and self._fs.exists(info["name"]) else info


def _file(path: str, name: str, info: dict[str, Any]) -> File:
    modified = float(StatResult(info).st_mtime)
    versions = [info[field] for field in _VERSION_FIELDS if info.get(field)]
    return File(path, name, modified, repr((info.get("size"), modified, versions)) if modified or versions else "")


def _is_draft(name: str) -> bool:
    return name.endswith(_DRAFT_ENDINGS) or any(part.startswith((".", "_temporary")) for part in name.split("/"))


class FilePoller:
    """Polls for files that are new or changed, once their writer has finished.

    Its position holds a key for each file that has been reported. Deleting a file sends no event; restoring it does.
    """

    def __init__(self, location: str, conn_id: str | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._location, self._conn_id, self._clock = location, conn_id, clock
        self._first_seen: dict[str, float] = {}

    def __call__(self, position: str | None, since: datetime) -> PollResult:
        location, now = FileLocation(self._location, self._conn_id), self._clock()
        files = {_file_key(location, file): file for file in location.files()}
        if position is None:
            known = {key for key, file in files.items() if file.modified < since.timestamp()}
        else:
            known = files.keys() & position.split()
        self._first_seen = {key: self._first_seen.get(key, now) for key in files.keys() - known}
        if not self._first_seen:
            return PollResult(_position(known))

        stable = {key for key, seen in self._first_seen.items() if now - seen >= SETTLE_SECONDS}
        writers = _writers([files[key].path for key in stable]) if location.is_local and stable else {}
        finished = {key for key in stable if files[key].path not in writers}
        overdue = now - min(self._first_seen.values()) >= MAX_BATCH_SECONDS
        if finished and (overdue or finished == self._first_seen.keys()):
            names = sorted(files[key].name or files[key].path.rpartition("/")[2] for key in finished)
            return PollResult(
                _position(known | finished), [Update({"files": list(map(_printable, names[:MAX_NAMED]))})]
            )
        problems = (
            f"{_printable(path)} has changed, but process {pid} keeps it open for writing"
            for path, pid in writers.items()
        )
        return PollResult(_position(known), soon=SETTLE_SECONDS, problem=next(problems, None) if overdue else None)


def _file_key(location: FileLocation, file: File) -> str:
    """Return a short hash of the file's name and version."""
    return hashlib.blake2b(
        ascii((file.name, file.version or location.digest_of(file))).encode(), digest_size=8
    ).hexdigest()


def _position(keys: Iterable[str]) -> str:
    return " ".join(sorted(keys))


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()


def _writers(paths: list[str]) -> dict[str, int]:
    """Return the id of a process that has each file open for writing. Only Linux tells, for processes we may see."""
    wanted, found = {os.path.realpath(path): path for path in paths}, {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            for open_file in process.open_files():
                if open_file.path in wanted and getattr(open_file, "mode", "r") != "r":
                    found[wanted[open_file.path]] = process.pid
    return found
