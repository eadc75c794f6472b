"""Watch free disk space, and count finished runs and tasks for the metrics endpoint."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Run, TaskInstance
from windward.scheduler.messages import CallbackFailed, Notice, RunEnded, TaskEnded
from windward.settings import Settings
from windward.store.db.backends import Sqlite
from windward.store.db.database import Store
from windward.store.objects.object_storage import run_in_daemon_thread

log = logging.getLogger(__name__)

LOOK_SECONDS = 1.0
#: How long a start waits for the first look. A network mount can hang.
FIRST_LOOK_PATIENCE = 5.0
#: A disk with fewer files left to make is as good as full.
LEAST_INODES = 16


class DiskMonitor:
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
            if (found := await asyncio.wrap_future(run_in_daemon_thread(self._look))) != self.shortage:
                log.warning("%s", f"No task starts: {found}." if found else "There is room on the disk again.")
                self.shortage = found
                on_change()
            self.has_looked.set()
            await asyncio.sleep(LOOK_SECONDS)

    def _look(self) -> Reason | None:
        low = (folder for folder in self._folders if _is_low(folder, self._least << 20))
        return next((Reason(ReasonCode.LOW_DISK, str(folder), limit=self._least) for folder in low), None)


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


@dataclass
class Total:
    count: int = 0
    seconds: float = 0


#: By DAG and state.
Totals = dict[tuple[str, str], Total]


class Metrics:
    def __init__(self) -> None:
        self.runs: Totals = {}
        self.tasks: Totals = {}
        self.failed_callbacks = Counter[str]()

    def count(self, notice: Notice) -> None:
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
