"""Turn a process's output into masked lines, and write them to log files."""

import codecs
import contextlib
import errno
import logging
import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

MAX_LINE = 64 * 1024

#: Colours and cursor moves, titles and links, and changes of the character set.
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-~])")
_RETURNS = re.compile(r"\r+\n?")


class StreamMasker(Protocol):
    def mask(self, text: str) -> str: ...

    def mask_start(self, text: str) -> tuple[str, str]: ...


def strip_terminal_codes(text: str) -> str:
    return _TERMINAL_CODE.sub("", text) if "\x1b" in text else text


class LineSplitter:
    """Masks a stream and splits it into lines. A carriage return ends a line too, as progress bars use it."""

    def __init__(self, masker: StreamMasker) -> None:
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
        plain = strip_terminal_codes(masked)
        masked_plain = self._masker.mask(plain)
        return masked if masked_plain == plain else masked_plain


def _line_end(returns: re.Match[str]) -> str:
    """Return what stands for carriage returns: a line feed, or nothing if they only go to an empty line's start."""
    at_line_start = returns.start() == 0 or returns.string[returns.start() - 1] == "\n"
    return "" if at_line_start and not returns[0].endswith("\n") else "\n"


def _cut(line: str) -> list[str]:
    return [line[at : at + MAX_LINE] for at in range(0, len(line) or 1, MAX_LINE)]


log = logging.getLogger(__name__)

MAX_BYTES = 1 << 30
TAIL_BYTES = 1 << 20
#: The folder of the logs that never end.
WATCHER_LOG_FOLDER = "watchers"
DISK_WAS_FULL = "the disk was full"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class LogFile:
    """Appends to one attempt's log. Past the limit it keeps the head, and the tail for when it closes.

    A full disk must not fail the task. The tail is kept then too, for when there is room again.
    """

    def __init__(self, path: Path, max_bytes: int = MAX_BYTES, tail_bytes: int = TAIL_BYTES) -> None:
        self._path, self._room, self._tail_bytes = path, max_bytes - tail_bytes, tail_bytes
        self._descriptor: int | None = None
        try:
            self._descriptor = _open(path)
            self._room -= os.fstat(self._descriptor).st_size
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
        self._tail: deque[bytes] = deque()
        self._held = self._dropped = 0
        #: What the disk did not take of the last write.
        self._unwritten = b""
        #: How many characters it has been given of a line that has not ended.
        self._begun = 0
        self._ends_in_a_line = False

    def write(self, lines: list[str], unfinished: str = "") -> None:
        """Append lines, and the start of the next one. The text of the next call must begin with that start."""
        stamp = _stamp()
        text = stamp + f"\n{stamp}".join([*lines, unfinished])
        end = len(text) if unfinished else len(text) - len(stamp)
        start = len(stamp) + self._begun if self._begun else 0
        self._begun = len(unfinished)
        if start >= end:
            return
        data = text[start:end].encode(errors="replace")
        self._room -= len(data)
        self._tail.append(data)
        self._held += len(data)
        if self._room >= 0:
            self._catch_up()
        while self._held > self._tail_bytes and len(self._tail) > 1:
            size = len(self._tail.popleft())
            self._held -= size
            self._dropped += size

    def close(self) -> None:
        self._catch_up()
        if lost := len(self._unwritten) + self._held + self._dropped:
            log.warning("The disk did not take the last %s bytes of the log %s.", f"{lost:,}", self._path)
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _catch_up(self) -> None:
        if self._unwritten:
            self._append(self._unwritten)
        if not self._unwritten:
            why = DISK_WAS_FULL if self._room >= 0 else "this log passed its size limit of 1 GiB"
            line_end = b"\n" if self._dropped and self._ends_in_a_line else b""
            data = b"".join([line_end, gap_notice(self._dropped, why), *self._tail])
            self._append(data)
            self._ends_in_a_line = not data.endswith(b"\n")
            self._tail.clear()
            self._held = self._dropped = 0

    def _append(self, data: bytes) -> None:
        self._unwritten = data
        with contextlib.suppress(OSError):
            while self._unwritten:
                if self._descriptor is None:
                    self._descriptor = _open(self._path)
                self._unwritten = self._unwritten[os.write(self._descriptor, self._unwritten) :]


def gap_notice(size: int, why: str) -> bytes:
    """The line that stands for what was left out."""
    return f"{_stamp()}[{size:,} bytes left out: {why}]\n".encode() if size else b""


def append_lines(path: Path, lines: bytes) -> bool:
    """Lines that a `LogFile` elsewhere has stamped: all of them, or none if the disk does not take them."""
    with contextlib.suppress(OSError), open(_open(path), "ab", buffering=0) as file:
        if (written := file.write(lines)) == len(lines):
            return True
        file.truncate(file.tell() - written)
    return False


def _open(path: Path) -> int:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _stamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z ")


class LogFolder:
    """Where a supervisor writes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, name: str) -> LogFile:
        return LogFile(self.path / name)

    async def stored(self, name: str) -> None:
        """Return once readers can find all that has been written to it so far."""


def remove_logs(folders: Sequence[Path], names: Iterable[str]) -> None:
    for path in (folder / name for name in names for folder in folders):
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()  # It fails unless that was the day's last.
