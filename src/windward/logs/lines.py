"""Turns a process's output into masked lines, in bounded memory."""

import codecs
from typing import Protocol

MAX_LINE = 64 * 1024


class Masks(Protocol):
    @property
    def longest(self) -> int: ...

    def mask(self, text: str) -> str: ...

    def mask_start(self, text: str) -> tuple[str, str]: ...


class LineSplitter:
    def __init__(self, masker: Masks) -> None:
        self._masker = masker
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        #: The line that has yet to end: what has been masked of it, and then the rest.
        self._masked = self._unfinished = ""

    def feed(self, data: bytes) -> list[str]:
        whole, newline, self._unfinished = (self._unfinished + self._decoder.decode(data)).rpartition("\n")
        lines = self._ended(whole).split("\n") if newline else []
        # Mask first and cut second, keeping back enough that a secret still arriving is not cut.
        if len(self._masked) + len(self._unfinished) > MAX_LINE + self._masker.longest:
            start, self._unfinished = self._masker.mask_start(self._unfinished)
            self._masked += start
            if (cut := (len(self._masked) - 1) // MAX_LINE * MAX_LINE) > 0:
                lines.append(self._masked[:cut])
                self._masked = self._masked[cut:]
        return _cut(lines)

    def finish(self) -> list[str]:
        rest, self._unfinished = self._unfinished + self._decoder.decode(b"", final=True), ""
        return _cut([self._ended(rest)]) if rest or self._masked else []

    def _ended(self, rest: str) -> str:
        start, self._masked = self._masked, ""
        return start + self._masker.mask(rest)


def _cut(lines: list[str]) -> list[str]:
    return [line[at : at + MAX_LINE].removesuffix("\r") for line in lines for at in range(0, len(line) or 1, MAX_LINE)]
