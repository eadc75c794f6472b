"""The consumer of the event stream that feeds listeners. One runner calls them, and asks for each event in turn."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn, TypeVar

from windward.async_utils import to_daemon_thread, wait_for_event
from windward.model.plugins import LISTENERS
from windward.protocol.commands import WriteRequest
from windward.protocol.reports import Report
from windward.protocol.task_api import EventInfo, NextEvent, NextEventReply, Query, Reply
from windward.queries.task_api import read_events
from windward.store import events
from windward.store.db.database import Store, StoreUnavailableError
from windward.worker.supervisor.short_jobs import ShortJobs
from windward.worker.supervisor.supervisor import ServerLink

log = logging.getLogger(__name__)

T = TypeVar("T")

EVENTS_PER_READ = 100
#: The cursor is stored at most this often, so a server's crash repeats the events of about this time.
SAVE_SECONDS = 1.0
#: An event is skipped once the listeners' process has died this often while handling it.
MAX_DEATHS = 2
RETRY_SECONDS, MAX_RETRY_SECONDS = 0.5, 60.0
#: How long the listeners get to finish, before a restart or when the server stops.
STOP_SECONDS = 5.0
EXPIRY_CHECK_SECONDS = 3600.0


class ListenerFeed:
    """Runs the listeners' process and answers its requests. Each event is delivered in order, at least once."""

    def __init__(self, store: Store, link: ServerLink, new_jobs: Callable[[ServerLink], ShortJobs]) -> None:
        self._store, self._link, self._jobs = store, link, new_jobs(self)
        #: The sources of plugins to load. None while they are being inspected.
        self._sources: list[str] | None = None
        self._must_restart, self._has_ended = asyncio.Event(), asyncio.Event()
        self._has_ended.set()
        self._is_stopping = self._has_events = False
        self._pending: deque[EventInfo] = deque()
        #: Whether the process has been given the first pending event, and how often it has died with that.
        self._is_handling, self._deaths = False, 0
        #: The id of the last event that has been handled, and the one that is stored.
        self._position = self._saved_position = 0
        self._saved_at = time.monotonic()

    def restart(self, sources: list[str] | None) -> None:
        """Have a new process load these sources of plugins. If there are none, events are dropped; with None, kept."""
        self._sources = sources
        self._must_restart.set()
        self.wake()

    def wake(self) -> None:
        """Note that events have been committed."""
        self._has_events = True

    async def stop(self) -> None:
        """Let the listeners handle the pending events and stop, within a time limit. The next leader does the rest."""
        self._is_stopping = True
        self.wake()
        await wait_for_event(self._has_ended, STOP_SECONDS)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._save_position(), STOP_SECONDS)

    async def run(self) -> NoReturn:
        """Keep the listeners' process running, until cancelled."""
        await self._must_restart.wait()
        self._position = self._saved_position = await self._in_thread(self._stored_position)
        delay = RETRY_SECONDS
        while True:
            self._must_restart.clear()
            if self._is_stopping or not self._sources:
                if self._sources is not None:
                    await self._drop_events()
                await self._must_restart.wait()
                continue
            position = self._position
            if not await self._run_process(self._sources):
                delay = RETRY_SECONDS if self._position > position else min(2 * delay, MAX_RETRY_SECONDS)
                await wait_for_event(self._must_restart, delay)

    async def drop_expired_events(self) -> NoReturn:
        """Keep the stream from growing for ever behind listeners that are too slow, until cancelled."""
        while True:
            await asyncio.sleep(EXPIRY_CHECK_SECONDS)
            if expired := await self._in_thread(lambda: events.delete_expired(self._store)):
                log.error("%d events were not given to listeners within %d days.", expired, events.MAX_AGE.days)

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        if isinstance(message, NextEvent):
            return Reply.of(await self._next_event(message.handled))
        return await self._link.ask(message)

    def tell(self, report: Report) -> None:
        raise AssertionError("listeners have no launch")

    async def _run_process(self, sources: list[str]) -> bool:
        """Run the process until it ends, and return whether it has ended because it was told to."""
        self._has_ended.clear()
        self._is_handling = False
        async with asyncio.TaskGroup() as group:
            process = group.create_task(self._jobs.run_listeners(sources))
            restart = group.create_task(self._must_restart.wait())
            await asyncio.wait([process, restart], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([process], timeout=STOP_SECONDS)
            process.cancel()
            restart.cancel()
        self._has_ended.set()
        if process.cancelled() or not (failure := process.result()):
            return True
        self._deaths += self._is_handling
        if self._deaths < MAX_DEATHS:
            log.error("The listeners' process has ended, and is started again. %s", failure.with_location)
        else:
            log.error("The listeners keep dying on %s, which is skipped. %s", self._pending[0], failure.with_location)
            self._advance()
        return False

    async def _next_event(self, handled: int | None) -> NextEventReply:
        """Note the event that the process has handled, and return the next if there is one."""
        if self._pending and self._pending[0].id == handled:
            self._advance()
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            await self._save_position()
        if self._must_restart.is_set():
            return NextEventReply(stop=True)
        if not self._pending and self._has_events:
            await self._read_events()
        if not self._pending:
            return NextEventReply(stop=self._is_stopping)
        self._is_handling = True
        return NextEventReply(self._pending[0])

    async def _read_events(self) -> None:
        self._has_events = False
        read = functools.partial(read_events, self._store, self._position, EVENTS_PER_READ)
        try:
            self._pending = deque(await self._in_thread(read))
        except asyncio.CancelledError:  # The process has ended, and the next one must read again.
            self.wake()
            raise
        if len(self._pending) == EVENTS_PER_READ or self._is_stopping:
            self.wake()

    def _advance(self) -> None:
        self._position = self._pending.popleft().id
        self._is_handling, self._deaths = False, 0

    async def _drop_events(self) -> None:
        """Delete the events that were stored for listeners which turned out not to exist, or are gone."""

        def last_id() -> int:
            with self._store.read() as tx:
                return events.last_id(tx)

        if not self._is_stopping:
            self._pending.clear()
            self._position = await self._in_thread(last_id) or self._position
            await self._save_position()

    async def _save_position(self) -> None:
        if self._position != self._saved_position:
            position = self._position
            await self._in_thread(lambda: events.set_position(self._store, LISTENERS, position))
            self._saved_position, self._saved_at = position, time.monotonic()

    def _stored_position(self) -> int:
        with self._store.read() as tx:
            return events.position_of(tx, LISTENERS)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Use the store beside the scheduler's loop, and try again for as long as it is unreachable."""
        while True:
            with contextlib.suppress(StoreUnavailableError):
                return await to_daemon_thread(work)
            await asyncio.sleep(RETRY_SECONDS)
