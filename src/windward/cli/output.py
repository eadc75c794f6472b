"""Prints rows: as a table for people, or whole for programs."""

from __future__ import annotations

import functools
import json
import re
import sys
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
    "paused": "yellow",
    "skipped": "magenta",
}

#: Users' text must not be able to drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(rows: Sequence[Row], form: str, columns: Sequence[str] = (), *, if_empty: str = "Nothing to show.") -> None:
    """A table has only `columns`, less any that is empty throughout."""
    if form in ("json", "yaml"):
        text = json.dumps(rows, ensure_ascii=False, indent=2, default=_plain)
        if form == "yaml":
            import yaml

            text = yaml.safe_dump(json.loads(text), allow_unicode=True, sort_keys=False).rstrip()
        print(text)
    elif not rows:
        note(if_empty)
    elif form == "plain":
        _table(rows, columns or list(rows[0]), width=10**6)
    else:
        _table(rows, [name for name in columns or rows[0] if any(_cell(row[name]) for row in rows)])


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

    # In a pipe nothing is folded, so that each row stays one line for grep.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 10**6)


def _table(rows: Sequence[Row], columns: Sequence[str], width: int | None = None) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in columns:
        table.add_column(name, overflow="fold", no_wrap=name.endswith(("_id", "state")))
    for row in rows:
        table.add_row(
            *(_text(_cell(row[name]), COLOURS.get(str(row[name]), "") * (name == "state")) for name in columns)
        )
    with console().capture() as capture:
        console().print(table, width=width, crop=False)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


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
