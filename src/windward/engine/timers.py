"""A heap of timers."""

from collections.abc import Hashable, Iterator
from datetime import datetime
from typing import Generic, TypeVar

from windward.engine.keyed_heap import KeyedHeap

Key = TypeVar("Key", bound=Hashable)


class Timers(Generic[Key]):
    """At most one timer for each key. Setting another replaces it."""

    def __init__(self) -> None:
        self._heap: KeyedHeap[Key, datetime] = KeyedHeap()

    def set(self, key: Key, when: datetime) -> None:
        self._heap.set(key, when)

    def cancel(self, key: Key) -> None:
        self._heap.discard(key)

    def earliest(self) -> datetime | None:
        """Return when the next timer is due."""
        return self._heap.first_priority if self._heap else None

    def pop_due(self, now: datetime) -> Iterator[Key]:
        """Yield the keys of the timers that are due, removing each as it is yielded."""
        while self._heap and self._heap.first_priority <= now:
            key = self._heap.first
            self._heap.discard(key)
            yield key
