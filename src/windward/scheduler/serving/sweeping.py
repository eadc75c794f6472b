"""Removes files and folders after the commit that deleted their owner. What cannot be removed stays on the list."""

import itertools

from windward.model.errors import WindwardError
from windward.store import blobs, leftovers, logs
from windward.store.database import Store, StoreUnavailableError

_PER_COMMIT = 200
#: A store that is away takes long to say so. One stubborn file, though, should not shield the others.
_FAILURES_PER_ROOT = 3


def sweep(store: Store) -> str | None:
    """Returns what went wrong, if anything did. Several processes may sweep at once."""
    logs.purge(store)
    with store.read() as tx:
        found = leftovers.listed(tx)
    failures: dict[str, list[WindwardError]] = {}
    left, rest = len(found), iter(found)
    while batch := list(itertools.islice(rest, _PER_COMMIT)):
        if gone := [each.id for each in batch if _removed(store, each.place, failures)]:
            with store.write() as tx:
                leftovers.forget(tx, gone)
            left -= len(gone)
    if not (first := next(itertools.chain(*failures.values()), None)):
        return None
    return f"{first}. The server and `windward db clean` will try again; {left:,} left to delete."


def _removed(store: Store, place: str, failures: dict[str, list[WindwardError]]) -> bool:
    nearby = failures.setdefault(place.rpartition("/")[0], [])
    if len(nearby) >= _FAILURES_PER_ROOT:
        return False
    try:
        blobs.remove(store, place)
    except StoreUnavailableError:
        raise
    except WindwardError as error:
        nearby.append(error)
        return False
    return True
