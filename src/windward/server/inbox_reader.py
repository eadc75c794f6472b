"""Read the leader's inbox in a thread. With a standby it is polled hundreds of times a second."""

import asyncio
import contextlib
import os
import selectors
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from windward.async_utils import call_in_loop, to_daemon_thread
from windward.client import WAKEUP_PIPE, wake_leader
from windward.scheduler.messages import InboxMessage
from windward.store import cluster, inbox
from windward.store.db.database import Store, StoreUnavailableError

POLL_SECONDS = 2.0
#: Another machine cannot wake the leader, so a shared inbox is polled often, and more often just after a message.
SHARED_POLL_SECONDS, BUSY_POLL_SECONDS, BUSY_FOR_SECONDS = 0.25, 0.005, 2.0


class InboxReader:
    """Passes each command in the inbox to a handler in the event loop, once."""

    def __init__(self, store: Store, epoch: int, handle: Callable[[InboxMessage], Awaitable[object]]) -> None:
        """`handle` must not return before the command's reply has been committed."""
        self._store, self._epoch, self._handle = store, epoch, handle
        self._rows_in_progress: set[str] = set()
        self._stopped = threading.Event()
        self._epoch_checked_at = -SHARED_POLL_SECONDS

    async def run(self, group: asyncio.TaskGroup) -> None:
        """Handle commands in tasks of `group` until cancelled, or raise LeadershipLostError."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()

        def start(messages: list[InboxMessage]) -> None:
            if task and not task.cancelling():  # A group that is ending takes no more tasks.
                for message in messages:
                    group.create_task(self._handle_once(message))

        try:
            await to_daemon_thread(lambda: self._poll(lambda messages: call_in_loop(loop, start, messages)))
        finally:
            self._stopped.set()
            wake_leader(self._store.home)

    async def _handle_once(self, message: InboxMessage) -> None:
        await self._handle(message)
        self._rows_in_progress.discard(message.row)

    def _poll(self, on_messages: Callable[[list[InboxMessage]], None]) -> None:
        last_message_at = -BUSY_FOR_SECONDS
        with _listen_for_wakeups(self._store.home) as wait:
            while not self._stopped.is_set():
                with contextlib.suppress(StoreUnavailableError):
                    if messages := self._read():
                        last_message_at = time.monotonic()
                        on_messages(messages)
                if not self._store.backend.is_shared:
                    wait(POLL_SECONDS)
                elif time.monotonic() - last_message_at < BUSY_FOR_SECONDS:
                    wait(BUSY_POLL_SECONDS)
                else:
                    wait(SHARED_POLL_SECONDS)

    def _read(self) -> list[InboxMessage]:
        """Return the commands that are new, and count them as in progress."""
        # Copied before the read, which may not yet see the reply to a command that is finished meanwhile.
        taken = self._rows_in_progress.copy()
        with self._store.read_statements() as tx:
            if time.monotonic() - self._epoch_checked_at >= SHARED_POLL_SECONDS:
                cluster.last_commit(tx, self._epoch)  # Raises, so that an idle leader notices its replacement.
                self._epoch_checked_at = time.monotonic()
            commands = inbox.unanswered_commands(tx, taken)
        self._rows_in_progress.update(row for row, _, _ in commands)
        return [InboxMessage.decode(*command) for command in commands]


@contextlib.contextmanager
def _listen_for_wakeups(home: Path) -> Iterator[Callable[[float], None]]:
    """Yield a function that sleeps, but only until a `client.wake_leader` if the file system has named pipes."""
    descriptor = _open_pipe(home / WAKEUP_PIPE)
    if descriptor is None:
        yield time.sleep
        return

    def wait(seconds: float) -> None:
        if selector.select(seconds):
            with contextlib.suppress(BlockingIOError):  # A former leader emptied the pipe first.
                os.read(descriptor, 4096)

    try:
        with selectors.DefaultSelector() as selector:
            selector.register(descriptor, selectors.EVENT_READ)
            yield wait
    finally:
        os.close(descriptor)


def _open_pipe(path: Path) -> int | None:
    try:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        # Open the pipe for writing too, or reads would return end-of-file whenever it has no other writer.
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)
    except OSError:
        return None
