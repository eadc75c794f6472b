"""Log files. Each line is a UTC time, a space, then what the task wrote."""

import codecs
import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

MAX_BYTES = 1 << 30
TAIL_BYTES = 1 << 20
FOLLOW_SECONDS = 0.2
#: The folder of the logs that never end.
WATCHERS = "watchers"

_READ_BYTES = 1 << 20


class LogFile:
    """Appends to one attempt's log. Past the limit it keeps the head, and the tail for when it closes."""

    def __init__(self, path: Path, max_bytes: int = MAX_BYTES, tail_bytes: int = TAIL_BYTES) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._room = max_bytes - tail_bytes - os.fstat(self._descriptor).st_size
        self._tail_bytes = tail_bytes
        self._tail: deque[bytes] = deque()
        self._held = self._dropped = 0

    def write(self, lines: list[str]) -> None:
        if not lines:
            return
        stamp = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z ")
        data = (stamp + f"\n{stamp}".join(lines) + "\n").encode(errors="replace")
        self._room -= len(data)
        if self._room >= 0:
            self._append(data)
            return
        self._tail.append(data)
        self._held += len(data)
        while self._held > self._tail_bytes and len(self._tail) > 1:
            size = len(self._tail.popleft())
            self._held -= size
            self._dropped += size

    def close(self) -> None:
        if self._dropped:
            self._append(f"[{self._dropped:,} bytes left out: this log passed its size limit]\n".encode())
        self._append(b"".join(self._tail))
        os.close(self._descriptor)

    def _append(self, data: bytes) -> None:
        # A full log disk loses lines, but must not fail the task that wrote them.
        with contextlib.suppress(OSError):
            os.write(self._descriptor, data)


def append_to(path: Path, lines: bytes) -> None:
    """Lines that a `LogFile` elsewhere has stamped. A full log disk loses them, but must not fail their task."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            file.write(lines)


class LogFolder:
    """Where a supervisor writes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, name: str) -> LogFile:
        return LogFile(self.path / name)

    async def stored(self, name: str) -> None:
        """Return once readers can find all that has been written to it so far."""


class Source(Protocol):
    """A log, wherever it is kept. One that is not there is empty."""

    def size(self) -> int: ...

    def read(self, start: int, length: int) -> bytes: ...


class FileSource:
    def __init__(self, path: Path) -> None:
        self._path = path

    def size(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return self._path.stat().st_size
        return 0

    def read(self, start: int, length: int) -> bytes:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(min(start, file.seek(0, os.SEEK_END)))
            return file.read(length)
        return b""


def read_log(source: Source, is_over: Callable[[], bool] = lambda: True) -> Iterator[str]:
    """Its text as it is written, until `is_over`."""
    decoder, position, over = codecs.getincrementaldecoder("utf-8")("replace"), 0, False
    while not over:
        over = is_over()  # Asked before reading, so that the last lines are not missed.
        while position < source.size() and (chunk := source.read(position, _READ_BYTES)):
            position += len(chunk)
            yield decoder.decode(chunk)
        time.sleep(0 if over else FOLLOW_SECONDS)
    yield decoder.decode(b"", final=True)


def remove_logs(folders: Sequence[Path], names: Iterable[str]) -> None:
    for path in (folder / name for name in names for folder in folders):
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()  # It fails unless that was the day's last.
