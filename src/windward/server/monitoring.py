"""Watches the free space of the disks that a server writes to, so that no task starts whose result would not fit."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from windward.model.reasons import Reason, Why
from windward.settings import Settings
from windward.store.backends import Sqlite
from windward.store.database import Store
from windward.store.impatience import in_thread

log = logging.getLogger(__name__)

LOOK_SECONDS = 1.0
#: How long a start waits for the first look. A network mount can hang.
FIRST_LOOK_PATIENCE = 5.0
#: A disk with fewer files left to make is as good as full.
LEAST_INODES = 16


class Disks:
    def __init__(self, settings: Settings, store: Store) -> None:
        #: Why no task may start, while that is so.
        self.shortage: Reason | None = None
        self.has_looked = asyncio.Event()
        self._least = settings.storage.min_free_mib
        folders = [settings.home, settings.log_folder]
        folders += [store.backend.path.parent] if isinstance(store.backend, Sqlite) else []
        folders += [] if "://" in settings.xcom_root else [settings.home / settings.xcom_root]
        self._folders = list(dict.fromkeys(folders)) if self._least else []

    async def keep_watch(self, on_change: Callable[[], None]) -> NoReturn:
        asyncio.get_running_loop().call_later(FIRST_LOOK_PATIENCE, self.has_looked.set)
        while True:
            if (found := await asyncio.wrap_future(in_thread(self._look))) != self.shortage:
                log.warning("%s", f"No task starts: {found}." if found else "There is room on the disk again.")
                self.shortage = found
                on_change()
            self.has_looked.set()
            await asyncio.sleep(LOOK_SECONDS)

    def _look(self) -> Reason | None:
        low = (folder for folder in self._folders if _is_low(folder, self._least << 20))
        return next((Reason(Why.LOW_DISK, str(folder), limit=self._least) for folder in low), None)


def _is_low(folder: Path, least: int) -> bool:
    """A folder that has yet to be made will be on its parent's disk."""
    for path in (folder, *folder.parents):
        try:
            disk = os.statvfs(path)
        except OSError:
            continue
        # Some file systems count no blocks, or no files.
        lacks_bytes = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < least
        return lacks_bytes or (disk.f_files > 0 and disk.f_favail < LEAST_INODES)
    return False
