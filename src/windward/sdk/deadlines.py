"""Deadlines: a callback for when a run is not done in time."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal

from windward.model.spec import Alert
from windward.sdk import dates


@dataclass(frozen=True)
class Reference:
    since: Literal["queued_at", "logical_date", "average_end", "moment"]
    moment: datetime | None = None
    runs: tuple[int, int] = (0, 0)


class DeadlineReference:
    """What a deadline's interval is counted from."""

    DAGRUN_QUEUED_AT = Reference("queued_at")
    DAGRUN_LOGICAL_DATE = Reference("logical_date")

    @staticmethod
    def FIXED_DATETIME(datetime: datetime) -> Reference:
        return Reference("moment", dates.plain(datetime))

    @staticmethod
    def AVERAGE_RUNTIME(max_runs: int = 10, min_runs: int | None = None) -> Reference:
        """When the run would end if it took as long as the latest ones. With too few of those, no deadline."""
        return Reference("average_end", runs=(min_runs or max_runs or 10, max_runs or 10))


@dataclass
class SyncCallback:
    """A function, a notifier class or the dotted path of one. It gets `kwargs`, and `context` if it takes that."""

    callback_callable: Callable[..., Any] | str
    kwargs: dict[str, Any] | None = field(default_factory=dict)
    executor: str | None = None

    @property
    def function(self) -> Callable[..., Any]:
        given = self.callback_callable
        return pkgutil.resolve_name(given) if isinstance(given, str) else given


class AsyncCallback(SyncCallback):
    pass


@dataclass
class DeadlineAlert:
    reference: Reference
    interval: timedelta
    callback: SyncCallback
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.reference, Reference):
            raise TypeError(f"{self.reference!r} cannot start a deadline. Use one of those of DeadlineReference.")
        if not isinstance(self.callback, SyncCallback):
            raise TypeError(
                "A deadline's callback must be wrapped, as in SyncCallback(function) or AsyncCallback(...)."
            )

    def spec(self, position: int) -> Alert:
        reference = self.reference
        return Alert(
            name=f"{self.name or 'deadline'} #{position + 1}",
            since=reference.since,
            after=dates.duration(self.interval, "A deadline's interval"),
            moment=reference.moment,
            runs=reference.runs,
        )
