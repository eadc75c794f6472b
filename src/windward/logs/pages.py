"""Reads a log a page at a time, from either end, so that its size does not matter. A place is a byte offset."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from windward.logs.sources import Source

PAGE_BYTES = 1 << 20

_STAMPED = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+Z) (.*)", re.DOTALL)


class Line(NamedTuple):
    at: int
    stamp: str
    text: str


class LogPage(NamedTuple):
    lines: list[Line]
    start: int
    end: int
    #: Of the whole log.
    size: int


def page_from(log: Source, start: int, most: int | None = None) -> LogPage:
    """`start` is where a line starts. A line that is still being written is left for the next page."""
    data, size = _read(log, start, PAGE_BYTES)
    whole = data.split(b"\n")[:-1] or [data] * (len(data) == PAGE_BYTES)
    return _page(whole[:most], min(start, size), size)


def page_before(log: Source, end: int | None, most: int) -> LogPage:
    """With no `end`, the last lines."""
    end = min(log.size(), 2**62 if end is None else end)
    start = max(end - PAGE_BYTES, 0)
    data, size = _read(log, start, end - start)
    *whole, unfinished = data.split(b"\n")
    kept = whole[bool(start) :][-most:]  # The first may have lost its beginning.
    return _page(kept, end - len(unfinished) - sum(len(line) + 1 for line in kept), size)


def pages_from(log: Source, start: int) -> Iterator[LogPage]:
    while (page := page_from(log, start)).lines:
        yield page
        start = page.end


def search(log: Source, start: int, wanted: Callable[[str], bool], needles: Sequence[str], most: int) -> LogPage:
    """The first lines from `start` that are wanted. Each has one of the needles, in either case of ASCII."""
    found: list[Line] = []
    plain, room, at = [each.encode(errors="replace").lower() for each in needles], PAGE_BYTES, start
    while True:
        data, size = _read(log, at, PAGE_BYTES)
        data = data[: data.rfind(b"\n") + 1] or data * (len(data) == PAGE_BYTES)
        if not data:
            return LogPage(found, start, size, size)
        for begin, end in _lines_with(data.lower(), plain):
            [line] = _page([data[begin:end]], at + begin, size).lines
            if wanted(line.text):
                found.append(line)
                if len(found) == most or (room := room - (end - begin)) < 0:
                    return LogPage(found, start, min(at + end + 1, size), size)
        at += len(data)


def _lines_with(data: bytes, needles: Sequence[bytes]) -> list[tuple[int, int]]:
    spans = set()
    for needle in needles:
        end = -1
        while (hit := data.find(needle, end + 1)) >= 0:
            end = end if (end := data.find(b"\n", hit)) >= 0 else len(data)
            spans.add((data.rfind(b"\n", 0, hit) + 1, end))
    return sorted(spans)


def _read(log: Source, start: int, length: int) -> tuple[bytes, int]:
    size = log.size()
    return log.read(start, min(length, size - start)) if start < size else b"", size


def _page(raw: list[bytes], start: int, size: int) -> LogPage:
    lines, at = [], start
    for each in raw:
        text = each.decode(errors="replace")
        stamped = _STAMPED.fullmatch(text)
        lines.append(Line(at, *stamped.groups()) if stamped else Line(at, "", text))
        at += len(each) + 1
    return LogPage(lines, start, at, size)
