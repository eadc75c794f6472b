"""Removes files and folders after the commit that deleted their owner. What cannot be removed stays on the list."""

import itertools

from windward.model.errors import WindwardError
from windward.store import leftovers, places
from windward.store.database import Store

_PER_COMMIT = 200
#: A store that is away takes long to say so. One stubborn file, though, should not shield the others.
_FAILURES_PER_ROOT = 3


def sweep(store: Store) -> str | None:
    """Returns what went wrong, if anything did. Several processes may sweep at once."""
    with store.read() as tx:
        found = leftovers.listed(tx)
    failures: dict[str, list[WindwardError]] = {}
    left, rest = len(found), iter(found)
    while batch := list(itertools.islice(rest, _PER_COMMIT)):
        if gone := [each.id for each in batch if _removed(each.place, failures)]:
            with store.write() as tx:
                leftovers.forget(tx, gone)
            left -= len(gone)
    if not (first := next(itertools.chain(*failures.values()), None)):
        return None
    return f"{first}. The server and `windward db clean` will try again; {left:,} left to delete."


def _removed(place: str, failures: dict[str, list[WindwardError]]) -> bool:
    nearby = failures.setdefault(place.rpartition("/")[0], [])
    if len(nearby) >= _FAILURES_PER_ROOT:
        return False
    try:
        places.remove(place)
    except WindwardError as error:
        nearby.append(error)
        return False
    return True
