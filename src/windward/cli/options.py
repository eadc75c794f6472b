"""Arguments and options that several verbs share."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from windward.model.errors import WindwardError
from windward.settings import load_settings


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except WindwardError as error:
            raise WindwardError(f"{param.opts[-1] if param else self.name}: {error}") from None


def moment(text: str) -> datetime:
    """A date without an offset is in `[core] default_timezone`."""
    from windward.timetables.datetimes import parse_datetime  # Slow to import, and most commands take no date.

    return parse_datetime(text, load_settings().zone)


def as_date(run: str | None) -> datetime | None:
    """Of a word that may be a run id instead."""
    with contextlib.suppress(WindwardError):
        return moment(run) if run else None
    return None


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text.removeprefix("\ufeff") or "{}")
    except (ValueError, RecursionError) as error:
        raise WindwardError(f"""it is not JSON ({error}). Write it as '{{"key": "value"}}'.""") from None
    if not isinstance(value, dict):
        raise WindwardError("""it must be a JSON object, as in '{"key": "value"}'.""")
    return value


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise WindwardError(f"{text!r} is not a regular expression ({error}). For anything, write '.*'.") from None


DATE = _Parsed("date", moment)
JSON = _Parsed("json", _json_object)
REGEX = _Parsed("regex", pattern)
PATH = click.Path(path_type=Path)


def without_effect(*names: str, is_flag: bool = True) -> Callable[[Any], Any]:
    """An option that scripts written for Airflow pass, and that asks for what Windward does anyway."""
    return click.option(*names, is_flag=is_flag, hidden=True, expose_value=False)


def together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda verb: functools.reduce(lambda done, each: each(done), reversed(decorators), verb)


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(click.Option(["-v", "--verbose"], is_flag=True, hidden=True, expose_value=False))


class Group(click.Group):
    command_class = Command


dag_id = click.argument("dag_id", metavar="DAG")
task_id = click.argument("task_id", metavar="TASK")
FORMS = click.Choice(["table", "json", "yaml", "plain"])
form = click.option("-o", "--output", "form", type=FORMS, default="table", help="How to print the result.")
yes = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
dry_run = click.option("-n", "--dry-run", is_flag=True, help="Only show what it would touch.")
map_index = click.option("--map-index", default=-1, help="Which instance of a mapped task.")
conf = click.option("-c", "--conf", type=JSON, default="{}", help="A JSON object. It overrides the DAG's params.")
subdir = click.option("-S", "--subdir", "-f", "--dagfile-path", type=PATH, help="Read this file or folder instead.")
bundle = without_effect("-B", "--bundle-name", is_flag=False)
