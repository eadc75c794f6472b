"""Follows a backfill with a progress bar, and stands in for the server if there is none."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

from rich import progress as bars
from rich.console import Console

from windward.cli import home
from windward.model.records import Backfill, Progress
from windward.scheduler.lease import server_lease
from windward.scheduler.server import Server
from windward.scheduler.step import Role

POLL_SECONDS = 0.2

Look = Callable[[], tuple[Backfill, Progress]]


def to_its_end(here: home.Home, look: Look) -> None:
    """Or until Ctrl-C, which leaves the backfill stored."""
    asyncio.run(_follow(here, look))


async def _follow(here: home.Home, look: Look) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    watcher = asyncio.create_task(_watch(look, stop))
    watcher.add_done_callback(lambda _: stop.set())
    while not stop.is_set() and here.server_is_up:
        await asyncio.sleep(POLL_SECONDS)
    if not stop.is_set():
        with server_lease(here.settings.home, f"for backfill {look()[0].id}"):
            await Server(here.settings, here.store, lambda _: None, Role.ERRAND).run(stop, lambda _: None)
    await watcher


async def _watch(look: Look, stop: asyncio.Event) -> None:
    console = Console(stderr=True)
    columns = bars.BarColumn(), bars.TimeElapsedColumn(), bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        line = bar.add_task("")
        while not stop.is_set() and not (seen := look())[0].ended_at:
            backfill, progress = seen
            done = progress.total - progress.waiting - progress.running
            bar.update(
                line, completed=done, total=progress.total, description=f"{progress}{' (paused)' * backfill.paused}"
            )
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), POLL_SECONDS)
