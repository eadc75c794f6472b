"""Watch free disk space, and count finished runs and tasks for the metrics endpoint."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from windward.async_utils import to_daemon_thread
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Run, TaskInstance
from windward.scheduler.messages import CallbackFailed, Notice, RunEnded, TaskEnded
from windward.settings import Settings
from windward.store.db.backends import Sqlite
from windward.store.db.database import Store

log = logging.getLogger(__name__)

CHECK_INTERVAL = 1.0
#: How long start-up waits for the first check. A network mount can hang.
FIRST_CHECK_TIMEOUT = 5.0
#: A disk with fewer free inodes counts as full.
MIN_FREE_INODES = 16


class DiskMonitor:
    """Watches the free space of the disks that the server writes to, so that no task starts if its result won't fit."""

    def __init__(self, settings: Settings, store: Store) -> None:
        #: The reason why no task may start, or None if there is enough space.
        self.shortage: Reason | None = None
        self.has_checked = asyncio.Event()
        self._min_free_mib = settings.storage.min_free_mib
        folders = [settings.home, settings.log_folder]
        if isinstance(store.backend, Sqlite):
            folders.append(store.backend.path.parent)
        if "://" not in settings.xcom_root:
            folders.append(settings.home / settings.xcom_root)
        self._folders = list(dict.fromkeys(folders)) if self._min_free_mib else []

    async def run(self, on_change: Callable[[], None]) -> NoReturn:
        """Check the disks every second, and call `on_change` when `shortage` changes."""
        asyncio.get_running_loop().call_later(FIRST_CHECK_TIMEOUT, self.has_checked.set)
        while True:
            shortage = await to_daemon_thread(self._find_shortage)
            if shortage != self.shortage:
                log.warning("%s", f"No task starts: {shortage}." if shortage else "There is room on the disk again.")
                self.shortage = shortage
                on_change()
            self.has_checked.set()
            await asyncio.sleep(CHECK_INTERVAL)

    def _find_shortage(self) -> Reason | None:
        for folder in self._folders:
            if _is_low_on_space(folder, self._min_free_mib << 20):
                return Reason(ReasonCode.LOW_DISK, str(folder), limit=self._min_free_mib)
        return None


@dataclass
class Total:
    """A count of finished runs or tasks, and the sum of their durations."""

    count: int = 0
    seconds: float = 0


#: By DAG id and state.
Totals = dict[tuple[str, str], Total]


class Metrics:
    """Counts the runs, tasks and failed callbacks that have ended since the server started."""

    def __init__(self) -> None:
        self.runs: Totals = {}
        self.tasks: Totals = {}
        self.failed_callbacks = Counter[str]()

    def count(self, notice: Notice) -> None:
        """Add the event that a scheduler notice describes to the counts."""
        match notice:
            case RunEnded(run):
                _add(self.runs, run.dag_id, run)
            case TaskEnded(run, task):
                _add(self.tasks, run.dag_id, task)
            case CallbackFailed(dag_id):
                self.failed_callbacks[dag_id] += 1


def _add(totals: Totals, dag_id: str, ended: Run | TaskInstance) -> None:
    total = totals.setdefault((dag_id, ended.state), Total())
    total.count += 1
    if ended.started_at and ended.ended_at:
        total.seconds += max((ended.ended_at - ended.started_at).total_seconds(), 0)


def _is_low_on_space(folder: Path, min_bytes: int) -> bool:
    # A folder that does not exist yet will be on its parent's disk.
    for path in (folder, *folder.parents):
        try:
            disk = os.statvfs(path)
        except OSError:
            continue
        # Some file systems count no blocks, or no files.
        lacks_bytes = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < min_bytes
        return lacks_bytes or (disk.f_files > 0 and disk.f_favail < MIN_FREE_INODES)
    return False
