"""A heap of timers."""

import heapq
import itertools
from collections.abc import Hashable, Iterator
from datetime import datetime
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Timers(Generic[Key]):
    """At most one timer for each key. Setting another replaces it."""

    def __init__(self) -> None:
        self._heap: list[tuple[datetime, int, Key]] = []
        self._due_at: dict[Key, datetime] = {}
        self._serials = itertools.count()

    def set(self, key: Key, when: datetime) -> None:
        if self._due_at.get(key) != when:
            self._due_at[key] = when
            heapq.heappush(self._heap, (when, next(self._serials), key))
            self._compact()

    def cancel(self, key: Key) -> None:
        if self._due_at.pop(key, None):
            self._compact()

    def earliest(self) -> datetime | None:
        """Return when the next timer is due."""
        while self._heap:
            when, _, key = self._heap[0]
            if self._due_at.get(key) == when:
                return when
            heapq.heappop(self._heap)
        return None

    def pop_due(self, now: datetime) -> Iterator[Key]:
        """Remove the timers that are due, and yield their keys."""
        while (when := self.earliest()) and when <= now:
            _, _, key = heapq.heappop(self._heap)
            del self._due_at[key]
            yield key

    def _compact(self) -> None:
        # A cancelled entry would otherwise keep its whole run in memory until its time came.
        if len(self._heap) > 2 * len(self._due_at) + 16:
            self._heap = [(when, serial, key) for when, serial, key in self._heap if self._due_at.get(key) == when]
            heapq.heapify(self._heap)
