"""How the task instances of a loop are numbered.

A task instance's key has one index. For a task in a loop, that stored index holds both its iteration and its map index,
so attempts, XComs, logs and waits need nothing of their own for loops, and sort by iteration and then by map index.
"""

from typing import NamedTuple

from windward.model.records import UNMAPPED

#: More than a task can have map indexes. It is part of the stored format.
_INDEXES_PER_ITERATION = 200_000
#: With this many, a stored index still fits in 32 bits.
MAX_ITERATIONS = 10_000


class Position(NamedTuple):
    """The iteration and the map index that identify one of a task's instances."""

    #: From 1, or 0 for a task that is in no loop.
    iteration: int
    map_index: int = UNMAPPED

    @classmethod
    def of(cls, stored_index: int) -> "Position":
        """Split a stored index into its iteration and its map index."""
        if stored_index < _INDEXES_PER_ITERATION:
            return cls(0, stored_index)
        iteration, offset = divmod(stored_index, _INDEXES_PER_ITERATION)
        return cls(iteration, offset + UNMAPPED)

    @property
    def stored_index(self) -> int:
        """The `map_index` of the instance's records and messages."""
        if not self.iteration:
            return self.map_index
        return self.iteration * _INDEXES_PER_ITERATION + self.map_index - UNMAPPED

    @property
    def is_valid(self) -> bool:
        """Whether the map index is in range. Otherwise its stored index would be that of another iteration."""
        return Position.of(self.stored_index) == self

    @property
    def suffix(self) -> str:
        """What follows the task id in the instance's name: `#2` for an iteration, and `[0]` for a map index."""
        iteration = f"#{self.iteration}" if self.iteration else ""
        return iteration if self.map_index == UNMAPPED else f"{iteration}[{self.map_index}]"


def stored_indexes(iteration: int) -> range:
    """Return all the stored indexes of one iteration."""
    return range(Position(iteration).stored_index, Position(iteration + 1).stored_index)
