"""Reads a log a page at a time, from either end, so that its size does not matter. A place is a byte offset."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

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
    #: Of the whole file.
    size: int


def page_from(path: Path, start: int, most: int | None = None) -> LogPage:
    """`start` is where a line starts. A line that is still being written is left for the next page."""
    data, size = _read(path, start, PAGE_BYTES)
    whole = data.split(b"\n")[:-1] or [data] * (len(data) == PAGE_BYTES)
    return _page(whole[:most], min(start, size), size)


def page_before(path: Path, end: int | None, most: int) -> LogPage:
    """With no `end`, the last lines."""
    end = min(_read(path, 0, 0)[1], 2**62 if end is None else end)
    start = max(end - PAGE_BYTES, 0)
    data, size = _read(path, start, end - start)
    *whole, unfinished = data.split(b"\n")
    kept = whole[bool(start) :][-most:]  # The first may have lost its beginning.
    return _page(kept, end - len(unfinished) - sum(len(line) + 1 for line in kept), size)


def pages_from(path: Path, start: int) -> Iterator[LogPage]:
    while (page := page_from(path, start)).lines:
        yield page
        start = page.end


def _read(path: Path, start: int, length: int) -> tuple[bytes, int]:
    try:
        with path.open("rb") as file:
            size = file.seek(0, 2)
            file.seek(min(start, size))
            return file.read(length), size
    except FileNotFoundError:
        return b"", 0


def _page(raw: list[bytes], start: int, size: int) -> LogPage:
    lines, at = [], start
    for each in raw:
        text = each.decode(errors="replace")
        stamped = _STAMPED.fullmatch(text)
        lines.append(Line(at, *stamped.groups()) if stamped else Line(at, "", text))
        at += len(each) + 1
    return LogPage(lines, start, at, size)
