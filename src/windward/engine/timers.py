"""Things to wake at a time."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from datetime import datetime
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Timers(Generic[T]):
    """Each sleeper has one alarm: setting another replaces it."""

    def __init__(self) -> None:
        self._heap: list[tuple[datetime, int, T]] = []
        self._set_for: dict[T, datetime] = {}
        self._order = itertools.count()

    def set(self, sleeper: T, when: datetime) -> None:
        if self._set_for.get(sleeper) != when:
            self._set_for[sleeper] = when
            heapq.heappush(self._heap, (when, next(self._order), sleeper))
            self._shed()

    def cancel(self, sleeper: T) -> None:
        if self._set_for.pop(sleeper, None):
            self._shed()

    def earliest(self) -> datetime | None:
        while self._heap and self._set_for.get(self._heap[0][2]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def due(self, now: datetime) -> Iterator[T]:
        while (when := self.earliest()) and when <= now:
            sleeper = heapq.heappop(self._heap)[2]
            del self._set_for[sleeper]
            yield sleeper

    def _shed(self) -> None:
        # A dead entry would otherwise keep its whole run in memory until its time came.
        if len(self._heap) > 2 * len(self._set_for) + 16:
            self._heap = [entry for entry in self._heap if self._set_for.get(entry[2]) == entry[0]]
            heapq.heapify(self._heap)
