"""Format tasks, durations, schedules and users' values as text, the same way in the CLI and the web UI."""

import math
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, Protocol
from urllib.parse import unquote

from windward import timetables
from windward.model.assets import format_expression
from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.model.loops import Position
from windward.model.records import UNMAPPED
from windward.model.schedules import Timing
from windward.secrets.masking import Masker

#: Deeper nesting is cut off, since JSON libraries fail not far beyond this.
MAX_DEPTH = 100


class HasTaskKey(Protocol):
    """Any record that belongs to one task instance."""

    @property
    def task_id(self) -> str: ...

    @property
    def map_index(self) -> int: ...


def task_name(task: HasTaskKey) -> str:
    """Return the task id, followed by the iteration and the map index if it has them, as in `load#2[0]`."""
    return task.task_id + Position.of(task.map_index).suffix


def duration(start: datetime | None, end: datetime | None) -> str:
    """Return the time between two moments as text, or an empty string if either is missing."""
    return time_span(end - start) if start and end else ""


def time_span(time: timedelta) -> str:
    """Return a length of time as text, such as `12 ms` or `3 min 5 s`."""
    seconds = max(time.total_seconds(), 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def schedule(timing: Timing) -> str:
    """Return a summary of a DAG's schedule, by time, by assets or both."""
    on = "on partitions of" if timing.mappers else "on"
    parts = (timetables.summary(timing.schedule), f"{on} {format_expression(timing.assets)}" if timing.assets else None)
    return (", and " if timing.waits_for_assets else ", or ").join(filter(None, parts)) or "manual"


def asset_progress(wanted: int, missing: list[str]) -> Phrase:
    """Describe how many of a DAG's assets have been updated, and which are missing."""
    names = unquote(", ".join(missing))
    return Phrase("{met} of {all}, waiting for {missing}", met=wanted - len(missing), all=wanted, missing=names)


def pluralize(number: int, noun: str) -> str:
    """Return a number with its noun, such as `1 run` or `1,200 runs`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def json_safe(value: Any, transform: Callable[[str], str] = str, depth: int = 0) -> Any:
    """Return the value without lone surrogates, NaN or very deep nesting. Each string passes through `transform`."""
    match value:
        case str():
            return transform(value).encode(errors="backslashreplace").decode()
        case float() if not math.isfinite(value):
            return str(value)
        case dict() | list() | tuple() if depth > MAX_DEPTH:
            return "..."
        case dict():
            return {json_safe(str(key), transform): json_safe(value[key], transform, depth + 1) for key in value}
        case list() | tuple():
            return [json_safe(item, transform, depth + 1) for item in value]
    return value


def mask_text(masker: Masker, text: str) -> str:
    """Return the text with its secrets masked. A `Phrase` with no secret is returned as it is, to stay translatable."""
    masked: str = json_safe(text, masker.mask)
    return text if masked == text else masked


def error_message(masker: Masker, error: WindwardError) -> str:
    """Return an error's message with its secrets masked, as a `Phrase` if it is one."""
    is_phrase = error.args and isinstance(error.args[0], Phrase)
    return mask_text(masker, error.args[0] if is_phrase else str(error))


def instance_suffix(task: HasTaskKey, label: str | None) -> str:
    """Return what follows the task id in an instance's name, with its label in place of its map index if it has one."""
    position = Position.of(task.map_index)
    return f"{Position(position.iteration).suffix}[{label}]" if label else position.suffix


def position_fields(task: HasTaskKey | None) -> dict[str, int | None]:
    """Return an instance's `iteration` and `map_index` for a listing. Each is None if the instance has none."""
    iteration, map_index = Position.of(task.map_index) if task else Position(0)
    return {"iteration": iteration or None, "map_index": None if map_index == UNMAPPED else map_index}


def position_options(task: HasTaskKey) -> tuple[str, ...]:
    """Return the command-line options that choose one instance of a task."""
    options: list[str] = []
    for name, value in position_fields(task).items():
        if value is not None:
            options += ["--" + name.replace("_", "-"), str(value)]
    return tuple(options)
