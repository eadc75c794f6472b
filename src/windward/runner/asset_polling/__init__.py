"""Poll the data behind an asset (files, a SQL query or another installation) to find its events."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class Update:
    """A change that a poll found, which becomes an asset event."""

    extra: dict[str, Any]
    partition_key: str | None = None


@dataclass(frozen=True)
class PollResult:
    """What one poll of a source found."""

    #: How far the source has been read. It is stored, and given to the next poll.
    position: str | None
    updates: list[Update] = field(default_factory=list)
    #: If more is expected shortly, the most seconds until the next poll.
    soon: float | None = None
    problem: str | None = None


#: Takes the stored position, and the time from which updates are wanted. Raises if the source cannot be reached.
Poller = Callable[[str | None, datetime], PollResult]
