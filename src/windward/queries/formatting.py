"""How runs, tasks and schedules are put into words, the same in the terminal and on pages."""

from datetime import datetime, timedelta
from typing import Protocol
from urllib.parse import unquote

from windward import timetables
from windward.model.assets import format_expression
from windward.model.i18n import Phrase
from windward.model.records import UNMAPPED
from windward.model.schedules import Timing


class HasTaskKey(Protocol):
    @property
    def task_id(self) -> str: ...

    @property
    def map_index(self) -> int: ...


def task_name(task: HasTaskKey) -> str:
    return task.task_id if task.map_index == UNMAPPED else f"{task.task_id}[{task.map_index}]"


def duration(start: datetime | None, end: datetime | None) -> str:
    return time_span(end - start) if start and end else ""


def time_span(time: timedelta) -> str:
    seconds = max(time.total_seconds(), 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def schedule(timing: Timing) -> str:
    on = "on partitions of" if timing.mappers else "on"
    parts = (timetables.summary(timing.schedule), f"{on} {format_expression(timing.assets)}" if timing.assets else None)
    return ", or ".join(filter(None, parts)) or "manual"


def asset_progress(wanted: int, missing: list[str]) -> Phrase:
    """How far a DAG that is scheduled on assets is from its next run."""
    return Phrase(
        "{met} of {all}, waiting for {missing}",
        met=wanted - len(missing),
        all=wanted,
        missing=unquote(", ".join(missing)),
    )


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
