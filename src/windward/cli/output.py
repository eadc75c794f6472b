"""Prints rows: as a table for people, or whole for programs."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

Row = Mapping[str, Any]

COLOURS = {
    "success": "green",
    "failed": "red",
    "upstream_failed": "dark_orange",
    "running": "cyan",
    "up_for_retry": "yellow",
    "retrying": "yellow",
    "paused": "yellow",
    "skipped": "magenta",
}

MAX_CELL = 500
#: Columns of sentences. Where a row is too wide for the terminal, they go below it.
_PROSE = ("note", "reason", "description", "cause")
_GAP, _BELOW = "  ", "    "
_UNLIMITED = 10**6

#: Users' text must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(
    rows: Sequence[Row],
    form: str,
    columns: Sequence[str] = (),
    *,
    spare: Sequence[str] = (),
    if_empty: str = "Nothing to show.",
) -> None:
    """A table has only `columns`, less any that is empty throughout, and any of `spare` that there is no room for."""
    if form in ("json", "yaml"):
        text = json.dumps(rows, ensure_ascii=False, indent=2, default=_plain)
        if form == "yaml":
            import yaml

            text = yaml.safe_dump(json.loads(text), allow_unicode=True, sort_keys=False).rstrip()
        print(text)
    elif not rows:
        note(if_empty)
    elif form == "plain":
        _table(rows, columns or list(rows[0]), (), _UNLIMITED)
    else:
        filled = [name for name in columns or rows[0] if any(_cell(row[name]) for row in rows)]
        _table(rows, filled, spare, console().width)


def say(*parts: str | tuple[str, str]) -> None:
    """One line, in which a part may come with its style."""
    from rich.text import Text

    console().print(
        Text.assemble(*(_text(part) if isinstance(part, str) else _text(*part) for part in parts)), soft_wrap=True
    )


def note(text: str) -> None:
    """For people only, so it stays out of what a program reads."""
    print(safe(text), file=sys.stderr)


def safe(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


@functools.cache
def console() -> Console:
    from rich.console import Console

    class Raising(Console):
        def on_broken_pipe(self) -> None:
            """Rich would exit, and a server must outlive whoever reads its output."""
            raise BrokenPipeError

    # In a pipe nothing is folded, so that each row stays one line for grep.
    return Raising(highlight=False, width=None if sys.stdout.isatty() else _UNLIMITED)


def _table(rows: Sequence[Row], columns: Sequence[str], spare: Sequence[str], room: int) -> None:
    """No cell is folded, since a folded id or date cannot be read or copied."""
    from rich.cells import cell_len

    cells = [{name: _line(_cell(row[name])) for name in columns} for row in rows]
    widths = {name: max(len(name), *(cell_len(row[name]) for row in cells)) for name in columns}
    for name in (*_PROSE, *spare):
        if sum(widths.values()) + len(_GAP) * (len(widths) - 1) > room:
            widths.pop(name, None)

    def aligned(row: Mapping[str, str]) -> list[str]:
        padded = [row[name] + " " * (width - cell_len(row[name])) + _GAP for name, width in widths.items()]
        while padded and padded[-1].isspace():
            padded.pop()
        return padded[:-1] + [last.rstrip() for last in padded[-1:]]

    say(("".join(aligned({name: name for name in widths})), "bold"))
    for row in cells:
        styles = (COLOURS.get(row[name], "") * (name == "state") for name in widths)
        say(*zip(aligned(row), styles, strict=False))
        for name in _PROSE:
            if name not in widths and row.get(name):
                say((textwrap.fill(row[name], room, initial_indent=_BELOW, subsequent_indent=_BELOW), "dim"))


def _line(text: str) -> str:
    line = safe(" ".join(text.split()))
    return line if len(line) <= MAX_CELL else f"{line[:MAX_CELL]} ..."


def _text(text: str, style: str = "") -> Text:
    from rich.text import Text

    return Text(safe(text), style)


def _cell(value: object) -> str:
    match value:
        case None:
            return ""
        case datetime():
            return value.isoformat(timespec="seconds")
        case list() | tuple():
            return ", ".join(map(str, value))
    return str(value)


def _plain(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)


def aside() -> contextlib.AbstractContextManager[object]:
    """What users' code prints goes to stderr, which leaves stdout to the result."""
    return contextlib.redirect_stdout(sys.stderr)
