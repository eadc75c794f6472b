"""Reads a log a page at a time, from either end, so that its size does not matter. A place is a byte offset."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from windward.logs.sources import Source

PAGE_BYTES = 1 << 20

_STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+Z) (.*)", re.DOTALL)


class Line(NamedTuple):
    at: int
    stamp: str
    text: str

    @classmethod
    def parse(cls, at: int, raw: bytes) -> "Line":
        text = raw.decode(errors="replace")
        stamped = _STAMPED.fullmatch(text)
        return cls(at, *stamped.groups()) if stamped else cls(at, "", text)


class LogPage(NamedTuple):
    lines: list[Line]
    start: int
    end: int
    #: Of the whole log.
    size: int
    #: The log's last line, from `end` to `size`, if the page reaches it and it has no line end yet.
    unfinished: Line | None = None

    def with_unfinished(self) -> "LogPage":
        """Return the page with its unfinished line among the others, for a reader that cannot replace it later."""
        return LogPage([*self.lines, self.unfinished], self.start, self.size, self.size) if self.unfinished else self


def page_from(log: Source, start: int, most: int | None = None) -> LogPage:
    """Return the lines from `start`. The next page starts with a line that is still being written."""
    data, size = read(log, start, PAGE_BYTES)
    *whole, rest = data.split(b"\n")
    if not whole and len(data) == PAGE_BYTES:
        whole = [rest]
    return _page(whole[:most], rest, min(start, size), size)


def page_before(log: Source, end: int | None, most: int) -> LogPage:
    """With no `end`, the last lines."""
    end = min(log.size(), 2**62 if end is None else end)
    start = max(end - PAGE_BYTES, 0)
    data, size = read(log, start, end - start)
    *whole, rest = data.split(b"\n")
    kept = whole[bool(start) :][-most:]  # The first may have lost its beginning.
    return _page(kept, rest, end - len(rest) - sum(len(line) + 1 for line in kept), size)


def pages_from(log: Source, start: int) -> Iterator[LogPage]:
    """Yield all that has been written from `start`, an unfinished last line too."""
    while (page := page_from(log, start)).lines or page.unfinished:
        yield page.with_unfinished()
        if page.unfinished:
            return
        start = page.end


def read(log: Source, start: int, length: int) -> tuple[bytes, int]:
    """Return some bytes of a log, and its size."""
    size = log.size()
    return log.read(start, min(length, size - start)) if start < size else b"", size


def _page(whole: list[bytes], rest: bytes, start: int, size: int) -> LogPage:
    lines, at = [], start
    for raw in whole:
        lines.append(Line.parse(at, raw))
        at += len(raw) + 1
    unfinished = Line.parse(at, rest) if rest and at + len(rest) == size else None
    return LogPage(lines, start, at, size, unfinished)
