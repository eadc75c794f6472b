"""The arguments, options and parameter types that several commands share."""

import functools
import json
import os
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from windward.model.errors import WindwardError
from windward.model.loops import MAX_ITERATIONS, Position
from windward.model.records import UNMAPPED
from windward.settings import load_settings

Decorator = Callable[[Any], Any]


class Command(click.Command):
    """A command that accepts and ignores Airflow's `--verbose`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params.append(click.Option(["-v", "--verbose"], is_flag=True, hidden=True, expose_value=False))


class Group(click.Group):
    """A group whose commands accept and ignore Airflow's `--verbose`."""

    command_class = Command


class _ParsedType(click.ParamType):  # type: ignore[type-arg]
    """A parameter type that calls a parsing function, and names the parameter in its errors."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except WindwardError as error:
            raise WindwardError(f"{param.opts[-1] if param else self.name}: {error}") from None


def parse_date(text: str) -> datetime:
    """Parse a date or a time. Without a UTC offset, it is in `[core] default_timezone`."""
    from windward.timetables.datetimes import parse_datetime  # Slow to import, and most commands take no date.

    return parse_datetime(text, load_settings().zone)


def date_or_none(text: str | None) -> datetime | None:
    """Parse a RUN argument as a date. Return None if it is missing or is not a date."""
    try:
        return parse_date(text) if text else None
    except WindwardError:
        return None


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text.removeprefix("\ufeff") or "{}")
    except (ValueError, RecursionError) as error:
        raise WindwardError(f"""it is not JSON ({error}). Write it as '{{"key": "value"}}'.""") from None
    if not isinstance(value, dict):
        raise WindwardError("""it must be a JSON object, as in '{"key": "value"}'.""")
    return value


def parse_regex(text: str) -> re.Pattern[str]:
    """Compile a regular expression, or raise a `WindwardError`."""
    try:
        return re.compile(text)
    except re.error as error:
        raise WindwardError(f"{text!r} is not a regular expression ({error}). To match anything, use '.*'.") from None


def absolute(path: Path) -> Path:
    """Expand `~` and make the path absolute, without resolving symbolic links."""
    return Path(os.path.abspath(path.expanduser()))


def ignored(*names: str, is_flag: bool = True) -> Decorator:
    """Return a hidden option that is accepted for compatibility with Airflow, and has no effect."""
    return click.option(*names, is_flag=is_flag, hidden=True, expose_value=False)


def combine(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds all of these parameters, in order."""

    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


DATE = _ParsedType("date", parse_date)
JSON = _ParsedType("json", _parse_json_object)
REGEX = _ParsedType("regex", parse_regex)
PATH = click.Path(path_type=Path)
FORMATS = click.Choice(["table", "json", "yaml", "plain"])

dag_id = click.argument("dag_id", metavar="DAG")
task_id = click.argument("task_id", metavar="TASK")
run = click.argument("run_ref", metavar="[RUN]", required=False)
file = click.argument("file", type=PATH)
output = click.option("-o", "--output", "fmt", type=FORMATS, default="table", help="The output format.")
yes = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
dry_run = click.option("-n", "--dry-run", is_flag=True, help="Show what would change, without changing it.")
conf = click.option("-c", "--conf", type=JSON, default="{}", help="A JSON object that overrides the DAG's params.")
subdir = click.option("-S", "--subdir", "-f", "--dagfile-path", type=PATH, help="Read DAGs from this file or folder.")
bundle = ignored("-B", "--bundle-name", is_flag=False)
date_range = combine(
    click.option("-s", "--start-date", "start", type=DATE, help="Only runs with this logical date or later."),
    click.option("-e", "--end-date", "end", type=DATE, help="Only runs with this logical date or earlier."),
)


def instance_index(index_help: str, iteration_help: str, default: int | None = None) -> Callable[[Any], Any]:
    """Return a decorator that adds `--map-index` and `--iteration`. The command gets both as one stored index."""

    def decorate(command: Callable[..., Any]) -> Any:
        @functools.wraps(command)
        def with_stored_index(*, map_index: int | None, iteration: int | None, **arguments: Any) -> Any:
            if iteration:
                position = Position(iteration, UNMAPPED if map_index is None else map_index)
                if not position.is_valid:
                    raise click.BadParameter(f"No task has the map index {map_index}.", param_hint="--map-index")
                map_index = position.stored_index
            return command(map_index=map_index, **arguments)

        return combine(
            click.option("--map-index", type=int, default=default, help=index_help),
            click.option("--iteration", type=click.IntRange(1, MAX_ITERATIONS), help=iteration_help),
        )(with_stored_index)

    return decorate


map_index = instance_index("The index of a mapped task's instance.", "The iteration of a task in a loop.", UNMAPPED)
