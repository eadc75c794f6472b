"""Moves each finished log from the database to one object. Its pieces go only once the object is whole."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Iterator
from functools import partial

from windward.logs.files import WATCHERS
from windward.model.errors import WindwardError
from windward.secrets.masking import Masker
from windward.store import logs, places
from windward.store.database import Store, StoreUnavailableError
from windward.store.impatience import in_thread
from windward.store.log_reading import MOST_AHEAD, StoredLog

log = logging.getLogger(__name__)

LOOK_SECONDS, LOOK_SECONDS_AT_MOST = 2.0, 60.0
MOVERS = 4
#: A store that is away takes long to say so. One log that cannot be moved, though, should not hold up the others.
_FAILURES_PER_ROUND = 3


async def keep_archiving(store: Store, root: str, masker: Masker) -> None:
    pause = LOOK_SECONDS
    while True:
        await asyncio.sleep(pause)
        with contextlib.suppress(StoreUnavailableError):
            if problem := await archive(store, root):
                log.warning("%s", masker.mask(problem))
            pause = min(2 * pause, LOOK_SECONDS_AT_MOST) if problem else LOOK_SECONDS


async def archive(store: Store, root: str) -> str | None:
    """Returns what went wrong, if anything did."""
    due, failures = await asyncio.wrap_future(in_thread(lambda: _due(store))), list[WindwardError]()

    async def work() -> None:
        while due and len(failures) < _FAILURES_PER_ROUND:
            try:
                await asyncio.wrap_future(in_thread(partial(move, store, root, due.pop())))
            except WindwardError as error:
                failures.append(error)

    await asyncio.gather(*(work() for _ in range(MOVERS)))
    if not failures:
        return None
    left = len(due) + len(failures)
    return f"{str(failures[0]).rstrip('.')}. Logs stay in the database until they can be moved; {left:,} so far."


def move(store: Store, root: str, name: str) -> None:
    with store.read() as tx:
        size, moved = logs.size(tx, name), logs.moved(tx, name)
    if size > (moved.size if moved else 0):
        key, location = logs.enter_object(store, name, root, size)
        places.write_in_parts(location, _parts(StoredLog(store, name), size))
        if not logs.confirm_object(store, key):
            places.remove(location)  # It may have been swept before it was there.
            return
        moved = logs.Moved(location, size)
    if moved:
        logs.trim(store, name, moved)


def _due(store: Store) -> list[str]:
    logs.give_up_objects(store)  # Of the last round, or of a former scheduler.
    with store.read() as tx:
        due = [name for name in logs.finished(tx) if not name.startswith(f"{WATCHERS}/")]
    random.shuffle(due)
    return due


def _parts(source: StoredLog, size: int) -> Iterator[bytes]:
    for start in range(0, size, MOST_AHEAD):
        length = min(MOST_AHEAD, size - start)
        if len(part := source.read(start, length)) < length:
            raise WindwardError("its run has been deleted")
        yield part
