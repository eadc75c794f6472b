"""Read a log from any storage: whole, a page at a time, or while it is being written."""

import codecs
import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

FOLLOW_SECONDS = 0.2
_READ_BYTES = 1 << 20


class LogSource(Protocol):
    """A log, wherever it is kept. One that is not there is empty."""

    def size(self) -> int: ...

    def read(self, start: int, length: int) -> bytes: ...


class FileLogSource:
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


def read_log(source: LogSource, is_over: Callable[[], bool] = lambda: True) -> Iterator[str]:
    """Its text as it is written, until `is_over`."""
    decoder, position, over = codecs.getincrementaldecoder("utf-8")("replace"), 0, False
    while not over:
        over = is_over()  # Asked before reading, so that the last lines are not missed.
        while position < source.size() and (chunk := source.read(position, _READ_BYTES)):
            position += len(chunk)
            yield decoder.decode(chunk)
        time.sleep(0 if over else FOLLOW_SECONDS)
    yield decoder.decode(b"", final=True)


PAGE_BYTES = 1 << 20

_STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+Z) (.*)", re.DOTALL)


class LogLine(NamedTuple):
    at: int
    stamp: str
    text: str

    @classmethod
    def parse(cls, at: int, raw: bytes) -> "LogLine":
        text = raw.decode(errors="replace")
        stamped = _STAMPED.fullmatch(text)
        return cls(at, *stamped.groups()) if stamped else cls(at, "", text)


class LogPage(NamedTuple):
    lines: list[LogLine]
    start: int
    end: int
    #: Of the whole log.
    size: int
    #: The log's last line, from `end` to `size`, if the page reaches it and it has no line end yet.
    unfinished: LogLine | None = None

    def with_unfinished(self) -> "LogPage":
        """Return the page with its unfinished line among the others, for a reader that cannot replace it later."""
        return LogPage([*self.lines, self.unfinished], self.start, self.size, self.size) if self.unfinished else self


def page_from(log: LogSource, start: int, most: int | None = None) -> LogPage:
    """Return the lines from `start`. The next page starts with a line that is still being written."""
    data, size = read_bytes(log, start, PAGE_BYTES)
    *whole, rest = data.split(b"\n")
    if not whole and len(data) == PAGE_BYTES:
        whole = [rest]
    return _page(whole[:most], rest, min(start, size), size)


def page_before(log: LogSource, end: int | None, most: int) -> LogPage:
    """With no `end`, the last lines."""
    end = min(log.size(), 2**62 if end is None else end)
    start = max(end - PAGE_BYTES, 0)
    data, size = read_bytes(log, start, end - start)
    *whole, rest = data.split(b"\n")
    kept = whole[bool(start) :][-most:]  # The first may have lost its beginning.
    return _page(kept, rest, end - len(rest) - sum(len(line) + 1 for line in kept), size)


def pages_from(log: LogSource, start: int) -> Iterator[LogPage]:
    """Yield all that has been written from `start`, an unfinished last line too."""
    while (page := page_from(log, start)).lines or page.unfinished:
        yield page.with_unfinished()
        if page.unfinished:
            return
        start = page.end


def read_bytes(log: LogSource, start: int, length: int) -> tuple[bytes, int]:
    """Return some bytes of a log, and its size."""
    size = log.size()
    return log.read(start, min(length, size - start)) if start < size else b"", size


def _page(whole: list[bytes], rest: bytes, start: int, size: int) -> LogPage:
    lines, at = [], start
    for raw in whole:
        lines.append(LogLine.parse(at, raw))
        at += len(raw) + 1
    unfinished = LogLine.parse(at, rest) if rest and at + len(rest) == size else None
    return LogPage(lines, start, at, size, unfinished)
