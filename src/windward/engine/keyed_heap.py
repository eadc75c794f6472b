"""A priority queue whose items can be moved and removed."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
Priority = TypeVar("Priority", bound=Any)

_serials = itertools.count()


class KeyedHeap(Generic[Item, Priority]):
    """Items by priority, lowest first, and then in the order in which they were set. Each is in it at most once."""

    __slots__ = "_entries", "_heap"

    def __init__(self) -> None:
        #: It also holds entries that have been replaced or removed, but never as its first.
        self._heap: list[tuple[Priority, int, Item]] = []
        self._entries: dict[Item, tuple[Priority, int, Item]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def first(self) -> Item:
        return self._heap[0][2]

    @property
    def first_priority(self) -> Priority:
        return self._heap[0][0]

    def set(self, item: Item, priority: Priority) -> None:
        """Add an item, or change its priority."""
        old = self._entries.get(item)
        if old and old[0] == priority:
            return
        entry = self._entries[item] = priority, next(_serials), item
        heapq.heappush(self._heap, entry)
        if old:
            self._drop_old_entries()

    def discard(self, item: Item) -> None:
        if self._entries.pop(item, None):
            self._drop_old_entries()

    def _drop_old_entries(self) -> None:
        # An old entry would otherwise keep its item in memory for as long as others come before it.
        if len(self._heap) > 2 * len(self._entries) + 16:
            self._heap = list(self._entries.values())
            heapq.heapify(self._heap)
        while self._heap and self._entries.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
