"""Read and search a log in any storage. Positions in a log are byte offsets, so its size does not matter.

The log of an attempt that was imported from Airflow stays where Airflow wrote it, and is only read.
"""

import codecs
import contextlib
import logging
import os
import re
import time
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import NamedTuple, Protocol

from windward.logs.writer import strip_terminal_codes
from windward.model.loops import Position
from windward.model.records import UNMAPPED, Attempt, Run

FOLLOW_SECONDS = 0.2
PAGE_BYTES = 1 << 20

_TIMESTAMPED = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+Z) (.*)", re.DOTALL)
_LEVELS = logging.getLevelNamesMapping()
_LEVEL_NAMES = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
#: The start of a record: in our format, which may follow other text; in Python's default; or in Airflow 3's JSON.
_RECORD = re.compile(rf'({_LEVEL_NAMES}) - |^({_LEVEL_NAMES}):|^\{{.*?"level": ?"((?i:{_LEVEL_NAMES}))"')
#: What a runner writes for an exception, and what a supervisor writes for a process that ended without a result.
_FAILURE = re.compile(
    r"(?:Failed|The DAG file does not load|(?:The trigger|on_\w+_callback) failed"
    r"|(?:on_kill or the retry policy|Handling that) failed too"
    r"|(?:Sending email|A deadline's \w+|Reporting a missed SLA) failed): [^\W\d]\w*(?:[:.]|$)"
    r"|.*Failed: \w*(?:Error|Exception|Timeout)\b"
    r"|(?:Killed|Exited): the process |Lost: its parent |AirflowTaskTimeout: it was |No process could be started: "
)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)|Fatal Python error: ")
_EXCEPTION = re.compile(r"[\w.<>]+(?:: |$)")
#: The lines of a traceback that are neither indented nor its exception.
_TRACEBACK_TEXT = (
    *("During handling of the above exception", "The above exception was the direct cause"),
    *("Stack (most recent call ", "Current thread 0x", "Thread 0x"),
)
#: The first line of every warning or error contains one of these. For speed, other lines are not parsed.
_LEVEL_MARKERS = (
    *(b"WARNING", b"ERROR", b"CRITICAL", b'"warning"', b'"error"', b'"critical"'),
    *(b"Failed: ", b" failed: ", b" failed too: ", b"does not load: ", b"Traceback ", b"Fatal Python"),
    *(b"Killed: ", b"Exited: ", b"Lost: ", b"TaskTimeout: ", b"No process "),
)
_ANY_LEVEL_MARKER = re.compile(b"|".join(_LEVEL_MARKERS))
#: A search that starts in the middle of an error looks this far back for its first line.
_LINES_LOOKED_BACK = 500

#: The start of the stored name of a log that was imported from Airflow.
IMPORTED_PREFIX = "airflow/"
_IMPORTED_NAME = re.compile(rf"{IMPORTED_PREFIX}(\d{{1,18}})/\d+")
_IF_MAPPED = re.compile(r"{%-? *if ti\.map_index *>= *0 *-?%}(.*?){%-? *endif *-?%}")
_TEMPLATE_FIELD = re.compile(r"{{ *(?:ti\.)?(\w+)(?: *\| *default\([\w.]*\))? *}}|{(\w+)}")


class LogSource(Protocol):
    """The bytes of a log, in any storage. A missing log is empty."""

    def size(self) -> int: ...

    def read(self, start: int, length: int) -> bytes: ...


class FileLogSource:
    """A log in a local file."""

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


class _TextSource:
    def __init__(self, text: str) -> None:
        self._data = text.encode(errors="replace")

    def size(self) -> int:
        return len(self._data)

    def read(self, start: int, length: int) -> bytes:
        return self._data[start : start + length]


class LogLine(NamedTuple):
    """One line of a log: its offset, its timestamp if it has one, and its text."""

    at: int
    stamp: str
    text: str

    @classmethod
    def parse(cls, at: int, raw: bytes) -> "LogLine":
        text = raw.decode(errors="replace")
        stamped = _TIMESTAMPED.fullmatch(text)
        return cls(at, *stamped.groups()) if stamped else cls(at, "", text)


class LogPage(NamedTuple):
    """Some lines of a log, and the offsets between which they were read."""

    lines: list[LogLine]
    start: int
    end: int
    #: The size of the whole log.
    size: int
    #: The log's last line, from `end` to `size`, if the page reaches it and it has no line end yet.
    unfinished: LogLine | None = None

    def with_unfinished(self) -> "LogPage":
        """Return the page with the unfinished line added to `lines`, for a reader that cannot update it later."""
        return LogPage([*self.lines, self.unfinished], self.start, self.size, self.size) if self.unfinished else self


class _LevelTracker:
    """Tracks the logging level of the current line. Tracebacks and indented lines inherit the level before them."""

    def __init__(self) -> None:
        self.level = logging.NOTSET
        self._awaits_exception = False
        #: A failure or an exception is written in one piece, so all its lines have this timestamp, indented or not.
        #: In a log from Airflow it is empty, like that of every line, so an entry lasts until the next one.
        self._entry_stamp: str | None = None

    def advance(self, line: LogLine) -> None:
        text = strip_terminal_codes(line.text)
        is_indented = not text or text[0].isspace()
        # A runner puts a tab before every later line of a record, a traceback's exception too.
        is_continuation = text.startswith("\t")
        if is_continuation:
            self._awaits_exception = False
        if self.level >= logging.ERROR and (is_indented or text.startswith(_TRACEBACK_TEXT)):
            return
        # An exception's message can quote a record.
        is_exception = self._awaits_exception and self.level >= logging.ERROR and _EXCEPTION.match(text)
        level = None if is_exception else level_of(text)
        if level is not None:
            self.level = level
            self._awaits_exception = bool(_TRACEBACK.search(text)) and not is_continuation
            if not self._awaits_exception:
                self._entry_stamp = line.stamp if _FAILURE.match(text) or not line.stamp else None
        elif self._awaits_exception and not is_indented:
            self._awaits_exception, self._entry_stamp = False, line.stamp
        elif not is_indented and line.stamp != self._entry_stamp:
            self.level = logging.NOTSET


def read_log(source: LogSource, is_over: Callable[[], bool] = lambda: True) -> Iterator[str]:
    """Yield a log's text, and keep following it until `is_over` returns True."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    position, over = 0, False
    while not over:
        over = is_over()  # Checked before reading, so that the last lines are not missed.
        while position < source.size() and (chunk := source.read(position, PAGE_BYTES)):
            position += len(chunk)
            yield decoder.decode(chunk)
        time.sleep(0 if over else FOLLOW_SECONDS)
    yield decoder.decode(b"", final=True)


def page_from(log: LogSource, start: int, max_lines: int | None = None) -> LogPage:
    """Return a page of lines from an offset. An unfinished last line is read again by the next page."""
    data, size = read_bytes(log, start, PAGE_BYTES)
    *complete, rest = data.split(b"\n")
    if not complete and len(data) == PAGE_BYTES:
        complete = [rest]
    return _make_page(complete[:max_lines], rest, min(start, size), size)


def page_before(log: LogSource, end: int | None, max_lines: int) -> LogPage:
    """Return the page of lines that ends at an offset, or at the end of the log if `end` is None."""
    end = log.size() if end is None else min(log.size(), end)
    start = max(end - PAGE_BYTES, 0)
    data, size = read_bytes(log, start, end - start)
    *complete, rest = data.split(b"\n")
    if start:
        complete = complete[1:]  # The read may have started in the middle of this line.
    kept = complete[-max_lines:]
    return _make_page(kept, rest, end - len(rest) - sum(len(line) + 1 for line in kept), size)


def pages_from(log: LogSource, start: int) -> Iterator[LogPage]:
    """Yield every page from an offset to the end of the log, including an unfinished last line."""
    while (page := page_from(log, start)).lines or page.unfinished:
        yield page.with_unfinished()
        if page.unfinished:
            return
        start = page.end


def read_bytes(log: LogSource, start: int, length: int) -> tuple[bytes, int]:
    """Return some bytes of a log, and its size."""
    size = log.size()
    return log.read(start, min(length, size - start)) if start < size else b"", size


def level_of(text: str) -> int | None:
    """Return the logging level of the entry that a line starts, or None if it starts none."""
    if _FAILURE.match(text) and not _RECORD.match(text):
        return logging.ERROR
    if record := _RECORD.search(text):
        return _LEVELS[(record[1] or record[2] or record[3]).upper()]
    return logging.ERROR if _TRACEBACK.search(text) else None


def search(log: LogSource, start: int, max_lines: int, *, text: str, level: int, mask: Callable[[str], str]) -> LogPage:
    """Return the first lines from `start` that contain `text` and belong to an entry of at least `level`.

    Case and colour codes are ignored. Lines are masked before matching, so that searches cannot reveal a secret.
    """
    wanted, bytes_left = _normalize(text), PAGE_BYTES
    candidates = _lines_at_level(log, start, level) if level else _lines_containing(log, start, wanted)
    found: list[LogLine] = []
    for line, end in candidates:
        if wanted in _normalize(mask(strip_terminal_codes(line.text))):
            found.append(line)
            bytes_left -= end - line.at
            if len(found) == max_lines or bytes_left < 0:
                size = log.size()
                return LogPage(found, start, min(end, size), size)
    size = log.size()
    return LogPage(found, start, size, size)


def imported_log_name(run: int, position: int) -> str:
    """Return the name to store for an imported log. It holds no path, so deleting it cannot delete Airflow's file."""
    return f"{IMPORTED_PREFIX}{run}/{position}"


def imported_run_key(name: str) -> int | None:
    """Return the key of the run that an imported log belongs to, or None for any other log."""
    found = _IMPORTED_NAME.fullmatch(name)
    return int(found[1]) if found else None


def imported_log_path(template: str, run: Run, attempt: Attempt) -> str:
    """Fill in Airflow's log filename template for an attempt.

    The template is user code, so it is not rendered. Common fields are replaced, and others are left as written.
    """
    date = (run.logical_date or run.run_after).isoformat()
    iteration, map_index = Position.of(attempt.map_index)
    fields = {
        **dict.fromkeys(("ts", "execution_date", "logical_date"), date),
        "ds": date[:10],
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "task_id": attempt.task_id,
        "map_index": map_index,
        "try_number": attempt.try_number,
    }
    template = _IF_MAPPED.sub("" if map_index == UNMAPPED else r"\1", template)
    path = _TEMPLATE_FIELD.sub(lambda found: str(fields.get(found[1] or found[2], found[0])), template)
    if not iteration:
        return path
    folder, name = os.path.split(path)
    folder = _latest_folder(folder, f"pass={iteration}")
    return os.path.join(folder if map_index == UNMAPPED else _latest_folder(folder, f"map={map_index}"), name)


def _latest_folder(parent: str, name: str) -> str:
    """Return Airflow's log folder for an iteration or a map index in it. After a clear, it adds `.2` to the name."""
    numbers = []
    with contextlib.suppress(OSError, ValueError):
        suffixes = [entry.removeprefix(f"{name}.") for entry in os.listdir(parent) if entry.startswith(f"{name}.")]
        numbers = [int(suffix) for suffix in suffixes]
    return os.path.join(parent, f"{name}.{max(numbers)}" if numbers else name)


def open_imported_log(path: str) -> LogSource:
    """Return the log file at a path, or a one-line notice if it cannot be read."""
    # The path contains a run id, which must not lead out of the log folder.
    stays_inside = os.path.isabs(path) and ".." not in PurePath(path).parts
    if stays_inside and os.path.isfile(path) and os.access(path, os.R_OK):
        return FileLogSource(Path(path))
    return _TextSource(f"Airflow ran this attempt. Its log is not readable from here: look for it at {path}\n")


def _make_page(complete: list[bytes], rest: bytes, start: int, size: int) -> LogPage:
    lines, at = [], start
    for raw in complete:
        lines.append(LogLine.parse(at, raw))
        at += len(raw) + 1
    unfinished = LogLine.parse(at, rest) if rest and at + len(rest) == size else None
    return LogPage(lines, start, at, size, unfinished)


def _lines_at_level(log: LogSource, start: int, level: int) -> Iterator[tuple[LogLine, int]]:
    """Yield every line that belongs to an entry of at least `level`, with the offset of its end."""
    tracker = _LevelTracker()
    for line in page_before(log, start, _LINES_LOOKED_BACK).lines:
        tracker.advance(line)
    for at, block in _blocks(log, start):
        if tracker.level < level and not any(marker in block for marker in _LEVEL_MARKERS):
            continue
        for raw in block.split(b"\n"):
            end = at + len(raw) + 1
            if tracker.level >= level or _ANY_LEVEL_MARKER.search(raw):
                line = LogLine.parse(at, raw)
                tracker.advance(line)
                if tracker.level >= level:
                    yield line, end
            at = end


def _lines_containing(log: LogSource, start: int, wanted: str) -> Iterator[tuple[LogLine, int]]:
    """Yield every line that contains the normalized text, with the offset of its end."""
    for at, block in _blocks(log, start):
        folded = _normalize(strip_terminal_codes(block.decode(errors="replace")))
        if wanted not in folded:
            continue
        for raw, text in zip(block.split(b"\n"), folded.split("\n"), strict=True):
            end = at + len(raw) + 1
            if wanted in text:
                yield LogLine.parse(at, raw), end
            at = end


def _blocks(log: LogSource, start: int) -> Iterator[tuple[int, bytes]]:
    """Yield the log in large blocks of whole lines, as pairs of an offset and bytes without the last line end."""
    while data := read_bytes(log, start, PAGE_BYTES)[0]:
        complete, line_end, rest = data.rpartition(b"\n")
        yield start, complete if line_end else rest
        start += len(complete) + 1 if line_end else len(rest)


def _normalize(text: str) -> str:
    """Return text in the form used for comparison: case-folded, with accents and Hangul composed."""
    if text.isascii():
        return text.lower()
    folded = unicodedata.normalize("NFC", text).casefold()
    # Turkish pairs a dotted and a dotless I in each case, which Unicode's folding keeps apart.
    return folded.replace("i\N{COMBINING DOT ABOVE}", "i").replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
