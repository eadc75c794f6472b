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
#: What editors, rsync, browsers, Spark and the like call a file until it is whole.
_DRAFT_ENDINGS = (".tmp", ".part", ".partial", ".crdownload", ".filepart", "~", "._COPYING_")
_VERSION_FIELDS = ("ETag", "etag", "generation", "Last-Modified", "Content-MD5", "ino")


@dataclass(frozen=True)
class File:
    path: str
    #: Below the place.
    name: str
    #: In seconds since 1970, or 0 if its store does not say.
    modified: float
    #: Changes when it is written. Empty if only its content can tell.
    version: str


class FileLocation:
    def __init__(self, location: str, conn_id: str | None) -> None:
        path = ObjectStoragePath(location, conn_id=conn_id)
        self.is_local, self._is_http = path.protocol in LOCAL_PROTOCOLS, path.protocol in ("http", "https")
        self._bucket = path.bucket
        self._fs, self._path = path.fs, path.path

    def files(self) -> list[File]:
        """By name. Within a folder, hidden and half-written files are left out."""
        self._fs.invalidate_cache()
        root = self._path.partition("*")[0].rpartition("/")[0] if "*" in self._path else self._path.rstrip("/")
        try:
            if "*" in self._path:
                found = self._fs.glob(self._path, detail=True)
                for folder in [path for path, info in found.items() if info["type"] == "directory"]:
                    found |= self._below(folder)
            elif (info := self._fs.info(self._path))["type"] == "directory":
                found = self._below(self._path)
            else:
                return [_file(self._path, "", info)]
        except FileNotFoundError as error:
            self._check_absence(error.__cause__)
            return []
        if len(found) > MAX_FILES:
            raise WindwardError(f"It has {len(found):,} files, and the limit is {MAX_FILES:,}. Name a smaller folder.")
        named = (
            (path, path.removeprefix(root).lstrip("/"), self._followed(info)) for path, info in sorted(found.items())
        )
        return [_file(path, name, info) for path, name, info in named if info["type"] == "file" and not _is_draft(name)]

    def digest_of(self, file: File) -> str:
        digest = hashlib.sha256()
        with self._fs.open(file.path, "rb") as stream:
            while chunk := stream.read(1 << 22):
                digest.update(chunk)
        return digest.hexdigest()

    def fingerprint(self) -> str | None:
        """Of names and content. None if there is no file."""
        parts = [(file.name, self.digest_of(file)) for file in self.files()]
        return hashlib.sha256(ascii(parts).encode()).hexdigest() if parts else None

    def _below(self, folder: str) -> dict[str, dict[str, Any]]:
        # fsspec's own walk takes an error for an empty folder. Object stores list by themselves, and raise.
        return dict(self._fs.find(folder, detail=True, **({} if self._fs.async_impl else {"on_error": "raise"})))

    def _check_absence(self, cause: BaseException | None) -> None:
        """fsspec calls any failure over HTTP a missing file, and a missing bucket too."""
        if self._is_http:
            if getattr(cause, "status", None) not in (404, 410):
                raise ConnectionError(f"{self._path} cannot be read: {str(cause or '') or 'no answer'}") from None
        elif self._fs.async_impl and not self._fs.exists(self._bucket):
            raise WindwardError(f"There is no bucket {self._bucket!r} that this login can see.") from None

    def _followed(self, info: dict[str, Any]) -> dict[str, Any]:
        """A listing describes a link itself, which stays the same when its target changes."""
        return self._fs.info(info["name"]) if info.get("islink") and self._fs.exists(info["name"]) else info


def _file(path: str, name: str, info: dict[str, Any]) -> File:
    modified = float(StatResult(info).st_mtime)
    marks = [info[field] for field in _VERSION_FIELDS if info.get(field)]
    return File(path, name, modified, repr((info.get("size"), modified, marks)) if modified or marks else "")


def _is_draft(name: str) -> bool:
    return name.endswith(_DRAFT_ENDINGS) or any(part.startswith((".", "_temporary")) for part in name.split("/"))


#: A file counts as finished when it has stayed the same for this long, and nothing here has it open for writing.
SETTLE_SECONDS = 2.0
#: Files that come together make one event. In a folder that never rests, the finished ones wait only this long.
MAX_BATCH_SECONDS = 60.0
MAX_NAMED = 100


class FilePoller:
    """Its position is a mark for each file that is no news. A file that goes is no event, and one that returns is."""

    def __init__(self, location: str, conn_id: str | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._location, self._conn_id, self._clock = location, conn_id, clock
        self._first_seen: dict[str, float] = {}

    def __call__(self, position: str | None, since: datetime) -> PollResult:
        place, now = FileLocation(self._location, self._conn_id), self._clock()
        files = {_mark(place, file): file for file in place.files()}
        if position is None:
            known = {mark for mark, file in files.items() if file.modified < since.timestamp()}
        else:
            known = files.keys() & position.split()
        self._first_seen = {mark: self._first_seen.get(mark, now) for mark in files.keys() - known}
        if not self._first_seen:
            return PollResult(_position(known))

        settled = {mark for mark, seen in self._first_seen.items() if now - seen >= SETTLE_SECONDS}
        writers = _writers([files[mark].path for mark in settled]) if place.is_local and settled else {}
        finished = {mark for mark in settled if files[mark].path not in writers}
        overdue = now - min(self._first_seen.values()) >= MAX_BATCH_SECONDS
        if finished and (overdue or finished == self._first_seen.keys()):
            names = sorted(files[mark].name or files[mark].path.rpartition("/")[2] for mark in finished)
            return PollResult(_position(known | finished), [Update({"files": list(map(_text, names[:MAX_NAMED]))})])
        stuck = (
            f"{_text(path)} has changed, but process {pid} keeps it open for writing" for path, pid in writers.items()
        )
        return PollResult(_position(known), soon=SETTLE_SECONDS, problem=next(stuck, None) if overdue else None)


def _mark(place: FileLocation, file: File) -> str:
    return hashlib.blake2b(
        ascii((file.name, file.version or place.digest_of(file))).encode(), digest_size=8
    ).hexdigest()


def _position(marks: Iterable[str]) -> str:
    return " ".join(sorted(marks))


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()


def _writers(paths: list[str]) -> dict[str, int]:
    """Only Linux says how a file is open, and only of processes that this user may see."""
    wanted, found = {os.path.realpath(path): path for path in paths}, {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            for each in process.open_files():
                if each.path in wanted and getattr(each, "mode", "r") != "r":
                    found[wanted[each.path]] = process.pid
    return found
