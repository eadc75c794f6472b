"""Reads a log, wherever it is kept, and follows one that is still being written."""

import codecs
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

FOLLOW_SECONDS = 0.2
_READ_BYTES = 1 << 20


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
