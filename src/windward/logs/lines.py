"""Turns a process's output into masked lines, in bounded memory."""

import codecs
import re
from typing import Protocol

MAX_LINE = 64 * 1024

#: Colours and cursor moves, titles and links, and changes of the character set.
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-~])")
_RETURNS = re.compile(r"\r+\n?")


class Masks(Protocol):
    def mask(self, text: str) -> str: ...

    def mask_start(self, text: str) -> tuple[str, str]: ...


def without_terminal_codes(text: str) -> str:
    return _TERMINAL_CODE.sub("", text) if "\x1b" in text else text


class LineSplitter:
    """Masks a stream and splits it into lines. A carriage return ends a line too, as progress bars use it."""

    def __init__(self, masker: Masks) -> None:
        self._masker = masker
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        #: The masked text after the last line.
        self._masked = ""
        #: What follows that, held back because it may be the start of a secret.
        self._held = ""

    @property
    def unfinished(self) -> str:
        """The start of the next line, masked. The next line that `feed` or `finish` returns begins with it."""
        return self._masked.rstrip("\r")

    def feed(self, data: bytes) -> list[str]:
        """Return the lines that `data` completes."""
        text = self._held + self._decoder.decode(data)
        if text.endswith("\n"):
            masked, self._held = self._masker.mask(text), ""
        else:
            masked, self._held = self._masker.mask_start(text)
        return self._split(masked)

    def finish(self) -> list[str]:
        """Return whatever is left, as lines."""
        rest, self._held = self._held + self._decoder.decode(b"", final=True), ""
        lines = self._split(self._masker.mask(rest)) if rest else []
        if self.unfinished:
            lines.append(self.unfinished)
        self._masked = ""
        return lines

    def _split(self, masked: str) -> list[str]:
        text = self._masked + self._without_coloured_secrets(masked)
        # A carriage return at the very end is kept, since a line feed may follow it.
        last_return = "\r" if text.endswith("\r") else ""
        if "\r" in text:
            text = _RETURNS.sub(_line_end, text.rstrip("\r"))
        *lines, unfinished = text.split("\n")
        *full_parts, unfinished = _cut(unfinished)
        self._masked = unfinished + last_return
        if max(map(len, lines), default=0) > MAX_LINE:
            lines = [part for line in lines for part in _cut(line)]
        return lines + full_parts

    def _without_coloured_secrets(self, masked: str) -> str:
        """Drop the colours if they hide a secret from the masker, as `grep --color` can. Pages drop them too."""
        if "\x1b" not in masked:
            return masked
        plain = without_terminal_codes(masked)
        masked_plain = self._masker.mask(plain)
        return masked if masked_plain == plain else masked_plain


def _line_end(returns: re.Match[str]) -> str:
    """Return what stands for carriage returns: a line feed, or nothing if they only go to an empty line's start."""
    at_line_start = returns.start() == 0 or returns.string[returns.start() - 1] == "\n"
    return "" if at_line_start and not returns[0].endswith("\n") else "\n"


def _cut(line: str) -> list[str]:
    return [line[at : at + MAX_LINE] for at in range(0, len(line) or 1, MAX_LINE)]
