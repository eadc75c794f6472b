"""The upkeep of files and logs that falls to the server that schedules."""

import asyncio
import contextlib
import logging
from datetime import timedelta

from windward.scheduler.serving import archiving, sweeping
from windward.scheduler.serving.relay import SHELF_LIFE
from windward.secrets.masking import Masker
from windward.settings import Settings
from windward.store import blobs, leftovers
from windward.store.database import Store, StoreUnavailableError
from windward.store.impatience import in_thread

log = logging.getLogger(__name__)

SWEEP_SECONDS, SWEEP_SECONDS_AT_MOST = 2.0, 300.0


async def keep_tidying(store: Store, settings: Settings, masker: Masker) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(_keep_sweeping(store, settings, masker))
        if url := settings.log_url:
            group.create_task(archiving.keep_archiving(store, url, masker))


async def _keep_sweeping(store: Store, settings: Settings, masker: Masker) -> None:
    pause = SWEEP_SECONDS
    while True:
        problem = None
        with contextlib.suppress(StoreUnavailableError):
            if problem := await asyncio.wrap_future(in_thread(lambda: _sweep(store, settings))):
                log.warning("%s", masker.mask(problem))
        pause = min(2 * pause, SWEEP_SECONDS_AT_MOST) if problem else SWEEP_SECONDS
        await asyncio.sleep(pause)


def _sweep(store: Store, settings: Settings) -> str | None:
    # By then its write has timed out, and a message about it in the inbox has expired.
    blobs.give_up_older_than(store, timedelta(seconds=settings.storage.timeout) + SHELF_LIFE)
    with store.read() as tx:
        due = leftovers.exist(tx)
    return sweeping.sweep(store) if due else None
