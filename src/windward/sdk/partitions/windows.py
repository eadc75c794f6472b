"""Windows, which list the members of a partition, and the policies that say how many of them are enough."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, ClassVar, Self

from dateutil.relativedelta import relativedelta

from windward.model.partitions import key_problem


class Window(ABC):
    class Direction(StrEnum):
        FORWARD = "forward"
        BACKWARD = "backward"

    #: What its mapper must decode a key to.
    expected_decoded_type: ClassVar[type] = str
    direction = Direction.FORWARD

    def __init__(self, *, direction: Direction = Direction.FORWARD) -> None:
        self.direction = self.Direction(direction)

    @abstractmethod
    def to_upstream(self, decoded_downstream: Any, /) -> Iterable[Any]: ...

    def serialize(self) -> dict[str, Any]:
        return {"direction": self.direction.value}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(**data)


class _CalendarWindow(Window):
    """Forward, the period that starts at a time. Backward, the one that ends with it. Both go by the wall clock."""

    expected_decoded_type = datetime
    _period: ClassVar[relativedelta]
    _step: ClassVar[relativedelta]

    def to_upstream(self, period_start: datetime) -> list[datetime]:
        if (self._period.months or self._period.years) and period_start.day != 1:
            raise ValueError(
                f"{type(self).__name__} starts on the first of a month, and was given {period_start:%Y-%m-%d}. "
                "Pair it with the mapper for the same period."
            )
        member = period_start if self.direction == self.Direction.FORWARD else period_start - self._period + self._step
        end = period_start + (self._period if self.direction == self.Direction.FORWARD else self._step)
        members = []
        while member < end:
            members.append(member)
            member += self._step
        return members


class HourWindow(_CalendarWindow):
    _period, _step = relativedelta(hours=1), relativedelta(minutes=1)


class DayWindow(_CalendarWindow):
    _period, _step = relativedelta(days=1), relativedelta(hours=1)


class WeekWindow(_CalendarWindow):
    _period, _step = relativedelta(weeks=1), relativedelta(days=1)


class MonthWindow(_CalendarWindow):
    _period, _step = relativedelta(months=1), relativedelta(days=1)


class QuarterWindow(_CalendarWindow):
    _period, _step = relativedelta(months=3), relativedelta(months=1)


class YearWindow(_CalendarWindow):
    _period, _step = relativedelta(years=1), relativedelta(months=1)


class SegmentWindow(Window):
    """The same keys for every partition, such as regions."""

    def __init__(self, segments: Iterable[str]) -> None:
        self._segments = frozenset(segments)
        if not self._segments:
            raise ValueError("SegmentWindow has no segments. List the keys, as in SegmentWindow(['eu', 'us']).")
        for segment in self._segments:
            if problem := key_problem(segment):
                raise ValueError(f"The segment {segment!r:.60} of a SegmentWindow {problem}.")

    def to_upstream(self, decoded_downstream: Any) -> frozenset[str]:
        return self._segments

    def serialize(self) -> dict[str, Any]:
        return {"segments": sorted(self._segments)}


@dataclass(frozen=True)
class WaitForAll:
    def needed_of(self, expected: int) -> int:
        return expected

    def is_satisfied(self, matched: int, expected: int) -> bool:
        return matched >= expected


@dataclass(frozen=True)
class MinimumCount:
    """At least `n` of a window's keys; if it is negative, all but that many."""

    n: int

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or not self.n:
            raise ValueError(f"MinimumCount was given {self.n!r}. Use a whole number other than 0, or WaitForAll().")

    def needed_of(self, expected: int) -> int:
        return self.n if self.n > 0 else max(expected + self.n, 0)

    def is_satisfied(self, matched: int, expected: int) -> bool:
        return matched >= self.needed_of(expected)
