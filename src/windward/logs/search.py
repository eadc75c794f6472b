"""Finds the lines of a log that hold some text, or that belong to a warning or an error."""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterator

from windward.logs import reader
from windward.logs.reader import LogLine, LogPage, LogSource
from windward.logs.writer import strip_terminal_codes

_LEVELS = logging.getLevelNamesMapping()
_NAMES = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
#: Our format, which may follow progress output or a program's own time; Python's default; and Airflow 3's JSON.
_RECORD = re.compile(rf'({_NAMES}) - |^({_NAMES}):|^\{{.*?"level": ?"((?i:{_NAMES}))"')
#: What a runner writes for an exception, and what a supervisor writes for a process that ended without a result.
_FAILURE = re.compile(
    r"(?:Failed|The DAG file does not load|(?:Handling that|The trigger|on_\w+_callback) failed(?: too)?"
    r"|(?:Sending email|A deadline's \w+|Reporting a missed SLA) failed): [^\W\d]\w*(?:[:.]|$)"
    r"|.*Failed: \w*(?:Error|Exception|Timeout)\b"
    r"|(?:Killed|Exited): the process |Lost: its parent |AirflowTaskTimeout: it was |No process could be started: "
)
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)|Fatal Python error: ")
#: The lines of a traceback that are neither indented nor its exception.
_TRACEBACK_TEXT = (
    *("During handling of the above exception", "The above exception was the direct cause"),
    *("Stack (most recent call ", "Current thread 0x", "Thread 0x"),
)
#: Every line that starts a warning or an error has one of these. Lines with none are not parsed.
_HINTS = (
    *(b"WARNING", b"ERROR", b"CRITICAL", b'"warning"', b'"error"', b'"critical"'),
    *(b"Failed: ", b" failed: ", b" failed too: ", b"does not load: ", b"Traceback ", b"Fatal Python"),
    *(b"Killed: ", b"Exited: ", b"Lost: ", b"TaskTimeout: ", b"No process "),
)
_ANY_HINT = re.compile(b"|".join(_HINTS))
#: A search that starts in the middle of an error looks this far back for its first line.
_LINES_LOOKED_BACK = 500


def level_of(text: str) -> int | None:
    """Return the logging level of the entry that a line starts, or None if it starts none."""
    if _FAILURE.match(text) and not _RECORD.match(text):
        return logging.ERROR
    if record := _RECORD.search(text):
        return _LEVELS[(record[1] or record[2] or record[3]).upper()]
    return logging.ERROR if _TRACEBACK.search(text) else None


def search(log: LogSource, start: int, most: int, *, text: str, level: int, mask: Callable[[str], str]) -> LogPage:
    """Return the first lines from `start` that hold `text` and belong to an entry of at least `level`.

    Case and colour codes are ignored. Lines are masked before they are matched, so that a search cannot spell out
    a secret.
    """
    wanted, room = _folded(text), reader.PAGE_BYTES
    found: list[LogLine] = []
    for line, end in _of_level(log, start, level) if level else _holding(log, start, wanted):
        if wanted in _folded(mask(strip_terminal_codes(line.text))):
            found.append(line)
            room -= end - line.at
            if len(found) == most or room < 0:
                size = log.size()
                return LogPage(found, start, min(end, size), size)
    size = log.size()
    return LogPage(found, start, size, size)


class _Entries:
    """Tells the level of each line in turn. A traceback and other indented lines have that of the line before."""

    def __init__(self) -> None:
        self.level = logging.NOTSET
        self._awaits_exception = False
        #: A failure is written at once, so all its lines have its time, whatever its message looks like.
        self._failure_stamp: str | None = None

    def take(self, line: LogLine) -> None:
        text = strip_terminal_codes(line.text)
        is_indented = not text or text[0].isspace()
        # A runner puts a tab before every later line of a record, a traceback's exception too.
        is_continuation = text.startswith("\t")
        if is_continuation:
            self._awaits_exception = False
        if self.level >= logging.ERROR and (is_indented or text.startswith(_TRACEBACK_TEXT)):
            return
        level = level_of(text)
        if level is not None:
            self.level = level
            self._awaits_exception = bool(_TRACEBACK.search(text)) and not is_continuation
            if not self._awaits_exception:
                self._failure_stamp = line.stamp if _FAILURE.match(text) else None
        elif self._awaits_exception and not is_indented:
            self._awaits_exception = False
        elif not is_indented and line.stamp != self._failure_stamp:
            self.level = logging.NOTSET


def _of_level(log: LogSource, start: int, level: int) -> Iterator[tuple[LogLine, int]]:
    """Yield the lines of the entries of at least that level, each with its end."""
    entries = _Entries()
    for line in reader.page_before(log, start, _LINES_LOOKED_BACK).lines:
        entries.take(line)
    for at, block in _blocks(log, start):
        if entries.level < level and not any(hint in block for hint in _HINTS):
            continue
        for raw in block.split(b"\n"):
            end = at + len(raw) + 1
            if entries.level >= level or _ANY_HINT.search(raw):
                line = LogLine.parse(at, raw)
                entries.take(line)
                if entries.level >= level:
                    yield line, end
            at = end


def _holding(log: LogSource, start: int, wanted: str) -> Iterator[tuple[LogLine, int]]:
    """Yield the lines that hold the folded text, each with its end."""
    for at, block in _blocks(log, start):
        folded = _folded(strip_terminal_codes(block.decode(errors="replace")))
        if wanted not in folded:
            continue
        for raw, text in zip(block.split(b"\n"), folded.split("\n"), strict=True):
            end = at + len(raw) + 1
            if wanted in text:
                yield LogLine.parse(at, raw), end
            at = end


def _blocks(log: LogSource, start: int) -> Iterator[tuple[int, bytes]]:
    """Yield the log in large blocks of whole lines, each with its offset and without its last line end."""
    while data := reader.read_bytes(log, start, reader.PAGE_BYTES)[0]:
        whole, line_end, rest = data.rpartition(b"\n")
        yield start, whole if line_end else rest
        start += len(whole) + 1 if line_end else len(rest)


def _folded(text: str) -> str:
    """Return text in the form in which it is compared: in one case, and with accents and Hangul composed."""
    if text.isascii():
        return text.lower()
    folded = unicodedata.normalize("NFC", text).casefold()
    # Turkish pairs a dotted and a dotless I in each case, which Unicode's folding keeps apart.
    return folded.replace("i\N{COMBINING DOT ABOVE}", "i").replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")
