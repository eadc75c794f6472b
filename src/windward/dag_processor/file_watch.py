"""Tells the folder when to look again. File events are hints, with slow polls behind them."""

import asyncio
import contextlib
import logging
import os
import time
from pathlib import Path

import watchfiles

from windward.dag_processor.processor import DagProcessor
from windward.model.errors import WindwardError
from windward.settings import Settings

log = logging.getLogger(__name__)

POLL_SECONDS = 1
FULL_SCAN_SECONDS = 20


async def watch_dag_folder(folder: DagProcessor, settings: Settings) -> None:
    hint = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        group.create_task(_listen(settings.dags_folder, hint))
        group.create_task(_refresh(folder, settings))
        scanned_at, complaint = time.monotonic(), ""
        while True:
            with contextlib.suppress(TimeoutError):
                # Not `wait_for`, which on Python 3.11 loses a cancellation that comes together with the hint.
                async with asyncio.timeout(POLL_SECONDS):
                    await hint.wait()
            folder.retry_failed()
            if hint.is_set() or folder.changed_unwatched() or time.monotonic() - scanned_at > FULL_SCAN_SECONDS:
                hint.clear()
                scanned_at = time.monotonic()
                try:
                    await folder.scan()
                    complaint = ""
                except WindwardError as error:
                    if complaint != (complaint := str(error)):
                        log.error("%s", error)


async def _listen(path: Path, hint: asyncio.Event) -> None:
    recursive = True
    while True:
        try:
            await _pass_on_events(path, hint, recursive=recursive)
        except* PermissionError:
            # A recursive watch stops at the first subfolder that it cannot read, such as lost+found.
            if not recursive:
                await asyncio.sleep(POLL_SECONDS)
            recursive = False
        # The folder is away, the system has no watches left, or a file's name is not text.
        except* (OSError, RuntimeError):
            await asyncio.sleep(POLL_SECONDS)
        hint.set()


async def _pass_on_events(path: Path, hint: asyncio.Event, *, recursive: bool) -> None:
    """Set `hint` at each change, and return when the watch has to be set up again."""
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
            if changes or first:  # The first time, for what was saved before the watch began.
                hint.set()
            first = False
            has_new_folder = not recursive and any(os.path.isdir(changed) for _, changed in changes)
            if has_new_folder or _identity(path) != watched:
                return


def _readable_subfolders(path: Path) -> list[str]:
    return [folder for folder, _, _ in os.walk(path)][1:]


async def _refresh(folder: DagProcessor, settings: Settings) -> None:
    """A file can depend on more than we see, such as the time or a network, so each is loaded again now and then."""
    every = settings.scheduler.dag_dir_list_interval
    while True:
        await asyncio.sleep(min(every, 30) / 6)
        for path in list(folder.files):
            if folder.is_older_than(path, every) and (load := folder.load(path)):
                await asyncio.wait([load], timeout=1)  # One at a time, leaving room for a file that was just saved.


def _identity(path: Path) -> tuple[str, int, int] | None:
    with contextlib.suppress(OSError):
        return os.path.realpath(path), path.stat().st_dev, path.stat().st_ino
    return None
