"""The leader's background jobs: delete orphaned files and folders, and start the archiving of finished logs."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NoReturn

import tenacity

from windward.async_utils import to_daemon_thread
from windward.model.errors import WindwardError
from windward.secrets.masking import Masker
from windward.server.log_storage import archive_finished_logs, delete_old_receipts
from windward.server.worker_api import MESSAGE_TTL
from windward.settings import Settings
from windward.store import logs, retention
from windward.store.db.database import Store, StoreUnavailableError
from windward.store.objects import blobs

log = logging.getLogger(__name__)

#: How often each job runs. After a failure the interval doubles, up to the job's maximum.
INTERVAL = 2.0
MAX_DELETE_INTERVAL, MAX_ARCHIVE_INTERVAL = 300.0, 60.0
_BATCH_SIZE = 200
#: Unreachable storage is slow to fail, so stop after a few failures. One undeletable file must not block the rest.
_MAX_FAILURES_PER_FOLDER = 3


async def run_maintenance(store: Store, settings: Settings, masker: Masker) -> None:
    """Delete orphans and archive logs until cancelled."""
    collect = partial(_collect_garbage, store, settings)
    async with asyncio.TaskGroup() as group:
        group.create_task(_repeat(partial(to_daemon_thread, collect), MAX_DELETE_INTERVAL, masker))
        if url := settings.log_url:
            group.create_task(_repeat(partial(archive_finished_logs, store, url), MAX_ARCHIVE_INTERVAL, masker))


def delete_orphans(store: Store, log_folders: Sequence[Path]) -> str | None:
    """Delete the files that no row refers to, and return an error message if some remain. Safe to run concurrently."""
    logs.purge(store, log_folders)
    with store.read() as tx:
        orphans = retention.list_orphans(tx)
    failures: dict[str, list[WindwardError]] = {}
    remaining = len(orphans)
    for start in range(0, len(orphans), _BATCH_SIZE):
        batch = orphans[start : start + _BATCH_SIZE]
        if deleted := [orphan.id for orphan in batch if _try_delete(store, orphan.location, failures)]:
            with store.write() as tx:
                retention.delete_orphan_rows(tx, deleted)
            remaining -= len(deleted)
    if error := next(itertools.chain(*failures.values()), None):
        return f"{error}. The server and `windward db clean` will try again; {remaining:,} left to delete."
    return None


async def _repeat(job: Callable[[], Awaitable[str | None]], max_interval: float, masker: Masker) -> NoReturn:
    """Run a job periodically. While it returns an error message, log that and back off."""

    async def succeeds() -> bool:
        if error := await job():
            log.warning("%s", masker.mask(error))
        return not error

    backoff = tenacity.wait_exponential(multiplier=2 * INTERVAL, max=max_interval)
    retrying = tenacity.AsyncRetrying(retry=tenacity.retry_if_not_result(bool), wait=backoff)
    while True:
        with contextlib.suppress(StoreUnavailableError):
            await retrying(succeeds)
        await asyncio.sleep(INTERVAL)


def _collect_garbage(store: Store, settings: Settings) -> str | None:
    # By this age, a blob's write has timed out and any inbox message about it has expired.
    blobs.abandon_older_than(store, timedelta(seconds=settings.storage.timeout) + MESSAGE_TTL)
    with contextlib.suppress(OSError):
        delete_old_receipts(store, settings.log_folder)
    with store.read() as tx:
        has_orphans = retention.has_orphans(tx)
    return delete_orphans(store, settings.log_folders) if has_orphans else None


def _try_delete(store: Store, location: str, failures: dict[str, list[WindwardError]]) -> bool:
    """Delete one file or folder and return True, or record the error in `failures` under its parent folder."""
    errors = failures.setdefault(location.rpartition("/")[0], [])
    if len(errors) >= _MAX_FAILURES_PER_FOLDER:
        return False
    try:
        blobs.remove(store, location)
    except StoreUnavailableError:
        raise
    except WindwardError as error:
        errors.append(error)
        return False
    return True
