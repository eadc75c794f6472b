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

log = logging.getLogger(__name__)

MAX_LINE = 64 * 1024
MAX_BYTES = 1 << 30
TAIL_BYTES = 1 << 20
#: The folder for the logs of asset watchers, which never finish.
WATCHER_LOG_FOLDER = "watchers"
DISK_WAS_FULL = "the disk was full"

#: Colours and cursor moves, titles and links, and changes of the character set.
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-~])")
_RETURNS = re.compile(r"\r+\n?")
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)


class StreamMasker(Protocol):
    """The part of `secrets.masking.Masker` that a `LineSplitter` needs."""

    def mask(self, text: str) -> str: ...

    def mask_start(self, text: str) -> tuple[str, str]: ...


class LineSplitter:
    """Masks a stream and splits it into lines. A carriage return ends a line too, as progress bars use it."""

    def __init__(self, masker: StreamMasker) -> None:
        self._masker = masker
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        #: The masked text after the last line.
        self._masked = ""
        #: What follows that, unmasked and held back, because it may be the start of a secret.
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
        """Return the remaining text as lines, and start a new line."""
        rest, self._held = self._held + self._decoder.decode(b"", final=True), ""
        lines = self._split(self._masker.mask(rest)) if rest else []
        if self.unfinished:
            lines.append(self.unfinished)
        self._masked = ""
        return lines

    def _split(self, masked: str) -> list[str]:
        text = self._masked + self._mask_coloured_secrets(masked)
        # A carriage return at the very end is kept, since a line feed may follow it.
        last_return = "\r" if text.endswith("\r") else ""
        if "\r" in text:
            text = _RETURNS.sub(_replace_returns, text.rstrip("\r"))
        *lines, unfinished = text.split("\n")
        *full_parts, unfinished = _split_long_line(unfinished)
        self._masked = unfinished + last_return
        if max(map(len, lines), default=0) > MAX_LINE:
            lines = [part for line in lines for part in _split_long_line(line)]
        return lines + full_parts

    def _mask_coloured_secrets(self, masked: str) -> str:
        """Remove colour codes if they split a secret, as `grep --color` can. The web UI would join its parts."""
        if "\x1b" not in masked:
            return masked
        plain = strip_terminal_codes(masked)
        masked_plain = self._masker.mask(plain)
        return masked if masked_plain == plain else masked_plain


class LogFile:
    """Appends lines to one attempt's log file, each after a UTC timestamp and a space.

    Past the size limit only the latest lines are kept, and they are written when the log closes. The same buffer is
    used while the disk is full, which must not fail the task.
    """

    def __init__(self, path: Path, max_bytes: int = MAX_BYTES, tail_bytes: int = TAIL_BYTES) -> None:
        self._path, self._bytes_left, self._tail_bytes = path, max_bytes - tail_bytes, tail_bytes
        self._descriptor: int | None = None
        try:
            self._descriptor = _open(path)
            self._bytes_left -= os.fstat(self._descriptor).st_size
        except OSError as error:
            if error.errno not in _DISK_FULL_ERRORS:
                raise
        self._tail: deque[bytes] = deque()
        self._tail_size = self._dropped = 0
        #: The part of the last write that failed.
        self._unwritten = b""
        #: How many characters of an unfinished line have been written already.
        self._partial_length = 0
        self._ends_mid_line = False

    def write(self, lines: list[str], unfinished: str = "") -> None:
        """Append whole lines, then an unfinished one. The next call must repeat that line from its start."""
        stamp = _timestamp()
        text = stamp + f"\n{stamp}".join([*lines, unfinished])
        end = len(text) if unfinished else len(text) - len(stamp)
        start = len(stamp) + self._partial_length if self._partial_length else 0
        self._partial_length = len(unfinished)
        if start >= end:
            return
        data = text[start:end].encode(errors="replace")
        self._bytes_left -= len(data)
        self._tail.append(data)
        self._tail_size += len(data)
        if self._bytes_left >= 0:
            self._flush()
        while self._tail_size > self._tail_bytes and len(self._tail) > 1:
            size = len(self._tail.popleft())
            self._tail_size -= size
            self._dropped += size

    def close(self) -> None:
        """Write any buffered lines, and close the file."""
        self._flush()
        if lost := len(self._unwritten) + self._tail_size + self._dropped:
            log.warning("Could not write the last %s bytes of the log %s.", f"{lost:,}", self._path)
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _flush(self) -> None:
        """Write the buffered lines, after a notice if any were dropped."""
        if self._unwritten:
            self._append(self._unwritten)
        if not self._unwritten:
            cause = DISK_WAS_FULL if self._bytes_left >= 0 else "this log passed its size limit of 1 GiB"
            line_end = b"\n" if self._dropped and self._ends_mid_line else b""
            data = b"".join([line_end, gap_notice(self._dropped, cause), *self._tail])
            self._append(data)
            self._ends_mid_line = not data.endswith(b"\n")
            self._tail.clear()
            self._tail_size = self._dropped = 0

    def _append(self, data: bytes) -> None:
        self._unwritten = data
        with contextlib.suppress(OSError):
            while self._unwritten:
                if self._descriptor is None:
                    self._descriptor = _open(self._path)
                self._unwritten = self._unwritten[os.write(self._descriptor, self._unwritten) :]


class LogFolder:
    """The folder in which a supervisor opens log files."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, name: str) -> LogFile:
        return LogFile(self.path / name)

    async def stored(self, name: str) -> None:
        """Wait until readers can see everything that has been written to a log. A file needs no wait."""


def strip_terminal_codes(text: str) -> str:
    """Remove colours and other terminal escape sequences."""
    return _TERMINAL_CODE.sub("", text) if "\x1b" in text else text


def gap_notice(size: int, cause: str) -> bytes:
    """Return a log line saying that `size` bytes were dropped, or nothing if the size is 0."""
    return f"{_timestamp()}[{size:,} bytes left out: {cause}]\n".encode() if size else b""


def append_lines(path: Path, lines: bytes) -> bool:
    """Append lines that already have timestamps. Return False, having written none, if the write fails."""
    with contextlib.suppress(OSError), open(_open(path), "ab", buffering=0) as file:
        if (written := file.write(lines)) == len(lines):
            return True
        file.truncate(file.tell() - written)
    return False


def remove_logs(folders: Sequence[Path], names: Iterable[str]) -> None:
    """Delete the named logs from every folder."""
    for path in (folder / name for name in names for folder in folders):
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()  # This succeeds only if the day's folder is now empty.


def _replace_returns(returns: re.Match[str]) -> str:
    """Return the replacement for a run of carriage returns: a line feed, or nothing at the start of a line."""
    at_line_start = returns.start() == 0 or returns.string[returns.start() - 1] == "\n"
    return "" if at_line_start and not returns[0].endswith("\n") else "\n"


def _split_long_line(line: str) -> list[str]:
    return [line[at : at + MAX_LINE] for at in range(0, len(line) or 1, MAX_LINE)]


def _open(path: Path) -> int:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def _timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z ")
