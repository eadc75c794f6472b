"""Finds the files that are new or have been written to, once their writer has finished."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from datetime import datetime

import psutil

from windward.runner.observing.looks import Look, Update
from windward.runner.observing.places import File, Place

#: A file counts as finished when it has stayed the same for this long, and nothing here has it open for writing.
SETTLE_SECONDS = 2.0
#: Files that come together make one event. In a folder that never rests, the finished ones wait only this long.
PATIENCE_SECONDS = 60.0
MAX_NAMED = 100


class FileLooker:
    """Its position is a mark for each file that is no news. A file that goes is no event, and one that returns is."""

    def __init__(self, location: str, conn_id: str | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._location, self._conn_id, self._clock = location, conn_id, clock
        self._first_seen: dict[str, float] = {}

    def __call__(self, position: str | None, since: datetime) -> Look:
        place, now = Place(self._location, self._conn_id), self._clock()
        files = {_mark(place, file): file for file in place.files()}
        if position is None:
            known = {mark for mark, file in files.items() if file.modified < since.timestamp()}
        else:
            known = files.keys() & position.split()
        self._first_seen = {mark: self._first_seen.get(mark, now) for mark in files.keys() - known}
        if not self._first_seen:
            return Look(_position(known))

        settled = {mark for mark, seen in self._first_seen.items() if now - seen >= SETTLE_SECONDS}
        writers = _writers([files[mark].path for mark in settled]) if place.is_local and settled else {}
        finished = {mark for mark in settled if files[mark].path not in writers}
        overdue = now - min(self._first_seen.values()) >= PATIENCE_SECONDS
        if finished and (overdue or finished == self._first_seen.keys()):
            names = sorted(files[mark].name or files[mark].path.rpartition("/")[2] for mark in finished)
            return Look(_position(known | finished), [Update({"files": list(map(_text, names[:MAX_NAMED]))})])
        stuck = (
            f"{_text(path)} has changed, but process {pid} keeps it open for writing" for path, pid in writers.items()
        )
        return Look(_position(known), soon=SETTLE_SECONDS, problem=next(stuck, None) if overdue else None)


def _mark(place: Place, file: File) -> str:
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
