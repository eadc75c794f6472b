"""Watch the DAG folder, and have the DAG processor scan it. File events are hints, with slow polls behind them."""

import asyncio
import contextlib
import logging
import os
import time
from pathlib import Path

import watchfiles

from windward.async_utils import wait_for_event
from windward.dag_processor.processor import DagProcessor
from windward.model.errors import WindwardError
from windward.settings import Settings

log = logging.getLogger(__name__)

POLL_SECONDS = 1
FULL_SCAN_SECONDS = 20


async def watch_dag_folder(processor: DagProcessor, settings: Settings) -> None:
    """Scan the DAG folder whenever it may have changed, and retry failed parses, until cancelled."""
    changed = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        group.create_task(_listen(settings.dags_folder, changed))
        group.create_task(_reparse_periodically(processor, settings))
        scanned_at, last_error = time.monotonic(), ""
        while True:
            await wait_for_event(changed, POLL_SECONDS)
            processor.retry_failed()
            is_overdue = time.monotonic() - scanned_at > FULL_SCAN_SECONDS
            if changed.is_set() or is_overdue or processor.has_unwatched_changes():
                changed.clear()
                scanned_at = time.monotonic()
                try:
                    await processor.scan()
                    last_error = ""
                except WindwardError as error:
                    if str(error) != last_error:
                        log.error("%s", error)
                    last_error = str(error)


async def _listen(path: Path, changed: asyncio.Event) -> None:
    """Set `changed` at each file event under `path`, and set the watch up again whenever it fails."""
    recursive = True
    while True:
        try:
            await _forward_events(path, changed, recursive=recursive)
        except* PermissionError:
            # A recursive watch stops at the first subfolder that it cannot read, such as lost+found.
            if not recursive:
                await asyncio.sleep(POLL_SECONDS)
            recursive = False
        # The folder is missing, the system has no watches left, or a file's name is not UTF-8.
        except* (OSError, RuntimeError):
            await asyncio.sleep(POLL_SECONDS)
        changed.set()


async def _forward_events(path: Path, changed: asyncio.Event, *, recursive: bool) -> None:
    """Set `changed` at each file event, and return when the watch has to be set up again."""
    # A deploy may swap the whole folder, or the link to it, and a watch stays with the old one.
    watched = _identity(path)
    subfolders = [] if recursive else await asyncio.to_thread(_readable_subfolders, path)
    events = watchfiles.awatch(
        path,
        *subfolders,
        recursive=recursive,
        debounce=500,
        step=50,
        rust_timeout=1000 * POLL_SECONDS,
        yield_on_timeout=True,
        watch_filter=None,
    )
    async with contextlib.aclosing(events):
        first = True
        async for changes in events:
            if changes or first:  # Scan once at first, for files saved before the watch began.
                changed.set()
            first = False
            has_new_folder = not recursive and any(os.path.isdir(name) for _, name in changes)
            if has_new_folder or _identity(path) != watched:
                return


def _readable_subfolders(path: Path) -> list[str]:
    return [folder for folder, _, _ in os.walk(path)][1:]


async def _reparse_periodically(processor: DagProcessor, settings: Settings) -> None:
    """Parse each file again now and then, since it can depend on what we cannot see, such as the time or a network."""
    interval = settings.scheduler.dag_dir_list_interval
    while True:
        await asyncio.sleep(min(interval, 30) / 6)
        for path in list(processor.files):
            if processor.is_older_than(path, interval) and (task := processor.parse(path)):
                await asyncio.wait([task], timeout=1)  # One at a time, leaving room for a file that was just saved.


def _identity(path: Path) -> tuple[str, int, int] | None:
    """Return a value that changes when a folder is replaced, or a link to it is redirected."""
    with contextlib.suppress(OSError):
        return os.path.realpath(path), path.stat().st_dev, path.stat().st_ino
    return None
