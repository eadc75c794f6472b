"""What the imports and exports of Variables, connections and pools share."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from windward.cli import home, output
from windward.model.errors import WindwardError
from windward.protocol.commands import SetConnection, SetMany, SetPool
from windward.protocol.task_api import SetVariable
from windward.queries import formatting

MAX_NAMED = 10

without_secrets = click.option("--without-secrets", is_flag=True, help="Leave the secrets out, and list them.")


def apply(
    here: home.Home, file: Path, changes: Sequence[SetVariable | SetConnection | SetPool], noun: str, kept: list[str]
) -> None:
    try:
        here.send(SetMany(list(changes)))
    except WindwardError as error:
        raise WindwardError(f"Nothing was imported from {file}. {error}") from None
    print(f"Imported {formatting.pluralize(len(changes), noun)}.")
    if kept:
        output.note(f"These exist already, and were kept: {named(kept)}.")


def write(file: Path, text: str, count: int, noun: str) -> None:
    if str(file) == "-":
        sys.stdout.write(text)
        return
    try:
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as stream:
            if file.is_file():  # One that was there before keeps its mode otherwise.
                os.fchmod(stream.fileno(), 0o600)
            stream.write(text)
    except OSError as error:
        raise WindwardError(f"{file} cannot be written: {error.strerror}. Choose another place.") from None
    output.note(f"Exported {formatting.pluralize(count, noun)} to {file}.")


def note_left_out(names: Sequence[str]) -> None:
    if names:
        output.note(f"Left out, as secret or unreadable: {', '.join(names)}.")


def named(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_NAMED]) + f" and {len(names) - MAX_NAMED:,} more" * (len(names) > MAX_NAMED)
