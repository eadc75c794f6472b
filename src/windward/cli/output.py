"""Terminal output: tables, JSON and YAML on stdout, and notes and confirmation prompts on stderr."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from windward.model.errors import WindwardError

if TYPE_CHECKING:
    from rich.console import Console

    from windward.model.reasons import Failure

Row = Mapping[str, Any]

STATE_COLOURS = {
    "success": "green",
    "failed": "red",
    "upstream_failed": "dark_orange",
    "running": "cyan",
    "up_for_retry": "yellow",
    "retrying": "yellow",
    "paused": "yellow",
    "skipped": "magenta",
}
MAX_CELL_LENGTH = 500
MAX_FAILURE_LINES = 10
MAX_FAILURE_LENGTH = 1000

#: Columns that contain sentences. If the table is too wide for the terminal, they are printed below their row.
_PROSE_COLUMNS = ("note", "reason", "description", "cause")
_GAP, _INDENT = "  ", "    "
_UNLIMITED_WIDTH = 10**6
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_rows(
    rows: Sequence[Row],
    fmt: str,
    columns: Sequence[str] = (),
    *,
    optional: Sequence[str] = (),
    if_empty: str = "Nothing to show.",
) -> None:
    """Print rows in an output format.

    JSON and YAML have every field. A table has `columns`, less those that are empty in every row, and less those in
    `optional` that do not fit the terminal.
    """
    if fmt in ("json", "yaml"):
        text = json.dumps(rows, ensure_ascii=False, indent=2, default=_json_default)
        if fmt == "yaml":
            import yaml

            text = yaml.safe_dump(json.loads(text), allow_unicode=True, sort_keys=False).rstrip()
        print(text)
    elif not rows:
        note(if_empty)
    elif fmt == "plain":
        _print_table(rows, columns or list(rows[0]), (), _UNLIMITED_WIDTH)
    else:
        filled = [name for name in columns or rows[0] if any(_cell_text(row[name]) for row in rows)]
        _print_table(rows, filled, optional, _console().width)


def print_line(*parts: str | tuple[str, str]) -> None:
    """Print one line. Each part is a string, or a pair of a string and a Rich style."""
    from rich.text import Text

    line = Text()
    for part in parts:
        text, style = (part, "") if isinstance(part, str) else part
        line.append(escape(text), style)
    _console().print(line, soft_wrap=True)


def print_failure(failure: Failure, indent: str) -> None:
    """Print the start of a failure's message, its innermost stack frames, and its fix."""
    message = f"{failure.kind}: {failure.message}".removesuffix(": ").rstrip()
    head = "\n".join(message[:MAX_FAILURE_LENGTH].split("\n")[:MAX_FAILURE_LINES])
    print_line(indent, head.replace("\n", f"\n{indent}"), "" if head == message else " ...")
    for frame in failure.frames[:3]:
        print_line(indent, (f"{frame.path}, line {frame.line}", "dim"), f": {frame.source}" if frame.source else "")
    if failure.fix:
        print_line(indent, (failure.fix, "cyan"))


def print_import_error(path: str, error: Failure | None) -> None:
    """Print the path of a DAG file that failed to import, and the error."""
    assert error
    print_line((path, "bold red"))
    print_failure(error, "  ")


def note(text: str) -> None:
    """Print a message on stderr, so that it does not mix with output that a script reads."""
    print(escape(text), file=sys.stderr)


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[float | None], None]]:
    """Yield a function that shows on a terminal what part of a command is done. The line is erased afterwards."""
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        if text != shown and sys.stderr.isatty():
            print(f"\r{' ' * len(shown)}\r{text}", end="", file=sys.stderr, flush=True)
            shown = text

    try:
        yield lambda fraction: show("Preparing..." if fraction is None else f"Applying: {int(100 * fraction)}%")
    finally:
        show("")


def confirm(verb: str, what: str, *, yes: bool) -> None:
    """Ask "<verb> <what>?" unless `--yes` was given, and abort if the user declines or there is no terminal."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise WindwardError(f"Nothing was changed, since there is no terminal to confirm. Add --yes to {verb} {what}.")
    click.confirm(f"{verb.capitalize()} {what}?", abort=True, err=True)


def escape(text: str) -> str:
    """Escape control characters, so that users' text cannot send commands to the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def join_names(names: Sequence[str], limit: int = 10) -> str:
    """Join the first `limit` names with commas, and count the rest."""
    text = ", ".join(names[:limit])
    return f"{text} and {len(names) - limit:,} more" if len(names) > limit else text


def stdout_to_stderr() -> contextlib.AbstractContextManager[object]:
    """Redirect stdout to stderr, so that what user code prints does not mix with the command's result."""
    return contextlib.redirect_stdout(sys.stderr)


@functools.cache
def _console() -> Console:
    from rich.console import Console

    class RaisingConsole(Console):
        def on_broken_pipe(self) -> None:
            """Raise instead of exiting, since a server must keep running when its output is closed."""
            raise BrokenPipeError

    # Lines are not wrapped in a pipe, so that each row stays on one line for grep.
    return RaisingConsole(highlight=False, width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)


def _print_table(rows: Sequence[Row], columns: Sequence[str], optional: Sequence[str], max_width: int) -> None:
    """Print a table, dropping columns to fit. Cells never wrap, since a wrapped id is hard to read or copy."""
    from rich.cells import cell_len

    cells = [{name: _one_line(_cell_text(row[name])) for name in columns} for row in rows]
    widths = {name: max(len(name), *(cell_len(row[name]) for row in cells)) for name in columns}
    for name in (*_PROSE_COLUMNS, *optional):
        if sum(widths.values()) + len(_GAP) * (len(widths) - 1) > max_width:
            widths.pop(name, None)

    def aligned(row: Mapping[str, str]) -> list[str]:
        padded = [row[name] + " " * (width - cell_len(row[name])) + _GAP for name, width in widths.items()]
        while padded and padded[-1].isspace():
            padded.pop()
        if padded:
            padded[-1] = padded[-1].rstrip()
        return padded

    print_line(("".join(aligned({name: name for name in widths})), "bold"))
    for row in cells:
        styles = [STATE_COLOURS.get(row[name], "") if name == "state" else "" for name in widths]
        print_line(*zip(aligned(row), styles, strict=False))
        for name in _PROSE_COLUMNS:
            if name not in widths and row.get(name):
                wrapped = textwrap.fill(row[name], max_width, initial_indent=_INDENT, subsequent_indent=_INDENT)
                print_line((wrapped, "dim"))


def _one_line(text: str) -> str:
    line = escape(" ".join(text.split()))
    return line if len(line) <= MAX_CELL_LENGTH else f"{line[:MAX_CELL_LENGTH]} ..."


def _cell_text(value: object) -> str:
    match value:
        case None:
            return ""
        case datetime():
            return value.isoformat(timespec="seconds")
        case list() | tuple():
            return ", ".join(map(str, value))
    return str(value)


def _json_default(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)
