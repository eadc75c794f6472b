"""Follows a backfill with a progress bar, and stands in for the server if there is none."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

from rich import progress as bars
from rich.console import Console

from windward.cli import home, output
from windward.model.records import Backfill, BackfillProgress
from windward.model.states import TaskState
from windward.queries import formatting, why
from windward.scheduler.step import Policy
from windward.server.leader_lock import hold_leader_lock
from windward.server.server import Server

POLL_SECONDS = 0.2
#: After this many polls with no progress, it says what the backfill waits for.
QUIET_POLLS = 25

Look = Callable[[], tuple[Backfill, BackfillProgress]]


def to_its_end(here: home.Home, look: Look) -> None:
    """Or until Ctrl-C, which leaves the backfill stored."""
    asyncio.run(_follow(here, look))


async def _follow(here: home.Home, look: Look) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    watcher = asyncio.create_task(_watch(here, look, stop))
    watcher.add_done_callback(lambda _: stop.set())
    while not stop.is_set() and here.server_is_up:
        await asyncio.sleep(POLL_SECONDS)
    if not stop.is_set():
        with hold_leader_lock(here.store, f"for backfill {look()[0].id}"):
            await Server(
                here.settings,
                here.store,
                lambda _: None,
                Policy(backfills_only=True, creates_runs=False, uses_executors=False),
            ).run(stop, lambda _: None)
    await watcher


async def _watch(here: home.Home, look: Look, stop: asyncio.Event) -> None:
    console = Console(stderr=True)
    columns = bars.BarColumn(), bars.TimeElapsedColumn(), bars.TextColumn("{task.description}", markup=False)
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        line, quiet, last, told = bar.add_task(""), 0, BackfillProgress(), ""
        while not stop.is_set() and not (seen := look())[0].ended_at:
            backfill, progress = seen
            quiet, last = quiet + 1 if progress == last else 1, progress
            if quiet % QUIET_POLLS == 0:
                hold_up = _hold_up(here, backfill)
                if hold_up and hold_up != told:
                    output.note(hold_up)
                told = hold_up
            done = progress.total - progress.waiting - progress.running
            bar.update(
                line, completed=done, total=progress.total, description=f"{progress}{' (paused)' * backfill.paused}"
            )
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), POLL_SECONDS)


def _hold_up(here: home.Home, backfill: Backfill) -> str:
    """Empty while a task is at work."""
    with here.read() as tx:
        root = why.explain_dag(tx, backfill.dag_id, server_is_up=True)[-1]
    if root.state == TaskState.RUNNING and not root.reason:
        return ""
    subject = " ".join(filter(None, (root.dag_id, root.run_id, formatting.task_name(root.task) if root.task else "")))
    return f"Waiting on {subject} ({root.state}): {root.failure or root.text}"
