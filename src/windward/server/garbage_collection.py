"""Delete the files and folders that no row refers to any more."""

import asyncio
import contextlib
import itertools
import logging
from datetime import timedelta

from windward.model.errors import WindwardError
from windward.secrets.masking import Masker
from windward.server import log_storage
from windward.server.leader_inbox import MESSAGE_TTL
from windward.settings import Settings
from windward.store import logs, retention
from windward.store.db.database import Store, StoreUnavailableError
from windward.store.objects import blobs
from windward.store.objects.object_storage import run_in_daemon_thread

_PER_COMMIT = 200
#: A store that is away takes long to say so. One stubborn file, though, should not shield the others.
_FAILURES_PER_ROOT = 3


def delete_orphans(store: Store) -> str | None:
    """Returns what went wrong, if anything did. Several processes may sweep at once."""
    logs.purge(store)
    with store.read() as tx:
        found = retention.list_orphans(tx)
    failures: dict[str, list[WindwardError]] = {}
    left, rest = len(found), iter(found)
    while batch := list(itertools.islice(rest, _PER_COMMIT)):
        if gone := [each.id for each in batch if _removed(store, each.place, failures)]:
            with store.write() as tx:
                retention.delete_orphan_rows(tx, gone)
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


log = logging.getLogger(__name__)

SWEEP_SECONDS, SWEEP_SECONDS_AT_MOST = 2.0, 300.0


async def run_maintenance(store: Store, settings: Settings, masker: Masker) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(_keep_sweeping(store, settings, masker))
        if url := settings.log_url:
            group.create_task(log_storage.run_log_archiver(store, url, masker))


async def _keep_sweeping(store: Store, settings: Settings, masker: Masker) -> None:
    pause = SWEEP_SECONDS
    while True:
        problem = None
        with contextlib.suppress(StoreUnavailableError):
            if problem := await asyncio.wrap_future(run_in_daemon_thread(lambda: _sweep(store, settings))):
                log.warning("%s", masker.mask(problem))
        pause = min(2 * pause, SWEEP_SECONDS_AT_MOST) if problem else SWEEP_SECONDS
        await asyncio.sleep(pause)


def _sweep(store: Store, settings: Settings) -> str | None:
    # By then its write has timed out, and a message about it in the inbox has expired.
    blobs.abandon_older_than(store, timedelta(seconds=settings.storage.timeout) + MESSAGE_TTL)
    with store.read() as tx:
        due = retention.has_orphans(tx)
    return delete_orphans(store) if due else None
