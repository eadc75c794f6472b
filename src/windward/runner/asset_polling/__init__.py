"""Poll the data behind an asset (files, a SQL query or another installation) to find its events."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class Update:
    extra: dict[str, Any]
    partition_key: str | None = None


@dataclass(frozen=True)
class PollResult:
    position: str | None
    updates: list[Update] = field(default_factory=list)
    #: There may be more very shortly, so the next look comes within this many seconds.
    soon: float | None = None
    problem: str | None = None


#: Takes the stored position, and since when updates have been wanted. Raises if the source cannot be reached.
Poller = Callable[[str | None, datetime], PollResult]
