"""Arguments and options that several verbs share."""

import json
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from windward.model.errors import WindwardError


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    YAML = "yaml"
    PLAIN = "plain"


DagId = Annotated[str, typer.Argument(metavar="DAG", show_default=False)]
TaskId = Annotated[str, typer.Argument(metavar="TASK", show_default=False)]
Output = Annotated[Format, typer.Option("-o", "--output", help="How to print the result.")]
Yes = Annotated[bool, typer.Option("-y", "--yes", help="Do not ask first.")]
MapIndex = Annotated[int, typer.Option(help="Which instance of a mapped task.", show_default=False)]
Subdir = Annotated[
    Path | None, typer.Option("-S", "--subdir", "-f", "--dagfile-path", help="Read this file or folder instead.")
]
#: Airflow's scripts pass these. There is only ever one bundle, and nothing more to say.
Verbose = Annotated[bool, typer.Option("-v", "--verbose", hidden=True)]
Bundle = Annotated[str | None, typer.Option("-B", "--bundle-name", hidden=True)]


def moment(text: str | None) -> datetime | None:
    """A date without an offset is in `[core] default_timezone`."""
    from windward.settings import load_settings
    from windward.timetables.parsing import parse_moment

    return None if text is None else parse_moment(text, load_settings().zone)


def json_object(text: str | None, option: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise WindwardError(f"""{option} is not JSON ({error}). Write it as '{{"key": "value"}}'.""") from None
    if not isinstance(value, dict):
        raise WindwardError(f"""{option} must be a JSON object, as in '{{"key": "value"}}'.""")
    return value
