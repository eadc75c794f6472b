"""A local worker from its server's side: serve it while it runs, and store what it has left when it ends."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import psutil

from windward.async_utils import wait_for_event
from windward.model.errors import WindwardError
from windward.protocol import local_worker, wire
from windward.protocol.local_worker import Ask, FromWorker
from windward.protocol.reports import Interrupted, TriggerFired
from windward.protocol.wire import Secrets
from windward.protocol.worker_api import LAST_SERIAL, Progress, TaskMessage, protocol_problem
from windward.secrets.cipher import Cipher
from windward.secrets.masking import SharedMasker
from windward.settings import Settings
from windward.worker.connection import Connection, UnavailableError
from windward.worker.lease_holder import Journal, assume_started
from windward.worker.node_dir import LocalWorkerDir, Outbox
from windward.worker.supervisor.process_tree import kill_orphans
from windward.worker.supervisor.supervisor import ServerLink

log = logging.getLogger(__name__)

WORKER_MODULE = "windward.worker.local"
POLL_SECONDS = 0.05
RETRY_SECONDS = 0.5

_DECODER = wire.decoder(FromWorker)


class LocalWorkerHost(Protocol):
    """A server or a relay, as its local workers see it. Both methods raise UnavailableError during an outage."""

    settings: Settings
    masker: SharedMasker
    cipher: Cipher
    database_is_shared: bool

    async def handle(self, holder: str, message: FromWorker) -> object:
        """Answer a message from the worker with this node id."""

    async def leases_of(self, holder: str) -> Iterable[str]:
        """Return the launches whose leases the worker with this node id holds."""


class AttachedWorker:
    """One local worker, from its server's side. When it has ended, this stores what it left and deletes its folder."""

    def __init__(self, host: LocalWorkerHost, folder: LocalWorkerDir, links: dict[int, ServerLink]) -> None:
        self.folder, self.id = folder, folder.info.node_id
        self.connection: Connection | None = None
        #: The ids of the deferred tasks' triggers that it runs for this server.
        self.triggers: set[str] = set()
        #: Whether its process has ended, and whether all that it left has been stored since.
        self.has_ended = self.is_done = False
        self._host, self._links = host, links
        self._secrets: frozenset[str] = frozenset()
        self._secrets_version = -1
        self._silent_seconds = 0
        self._cause = "its local worker died"

    def connect(self, stream: socket.socket, on_close: Callable[[Connection], object] = lambda _: None) -> None:
        self.connection = Connection(stream, _DECODER, self._handle, on_close)
        self._secrets, self._secrets_version = frozenset(), -1

    def notify(self, message: local_worker.ToWorker) -> None:
        if self.connection:
            self.update_secrets()
            self.connection.notify(message)

    async def request(self, message: local_worker.ToWorker, reply_type: object = None) -> Any:
        """Return the worker's reply, once it is connected. Return None if it ends first."""
        while not self.is_done:
            if self.connection:
                self.update_secrets()
                with contextlib.suppress(UnavailableError):
                    return await self.connection.request(message, reply_type)
            await asyncio.sleep(POLL_SECONDS)
        return None

    def update_secrets(self) -> None:
        """Send the worker any change to the secrets that the server masks."""
        masker = self._host.masker
        if self.connection and masker.version != self._secrets_version:
            self._secrets_version, known = masker.version, self._secrets
            self._secrets = masker.all_secrets()
            changes = Secrets(self._secrets - known), Secrets(known - self._secrets)
            self.connection.notify(local_worker.UpdateSecrets(*changes))

    async def run(self, *, as_relay: bool = False) -> None:
        """Serve the worker for as long as it runs, and then store what it left."""
        try:
            while True:
                if self.connection:
                    await self._watch(self.connection)
                    self.connection = None
                if lock := self.folder.try_lock():
                    with lock:
                        await self._clean_up()
                    break
                self._try_to_connect(as_relay)
                if not self.connection:
                    await asyncio.sleep(POLL_SECONDS)
        except FileNotFoundError:
            pass  # Another server of this home has cleaned up after it.
        finally:
            if self.connection:
                self.connection.close()
        self.has_ended = self.is_done = True

    def _try_to_connect(self, as_relay: bool) -> None:
        if stream := self.folder.connect():
            self.connect(stream)
            self.notify(local_worker.Attach(as_relay))

    async def _watch(self, connection: Connection) -> None:
        """Return when the connection closes. Kill a worker that has stopped sending heartbeats."""
        limit, self._silent_seconds = self._host.settings.scheduler.launch_lease_timeout, 0
        while not connection.closed.is_set():
            # Count the waits and not the time, which also passes while this process is frozen.
            await wait_for_event(connection.closed, 1)
            self._log_output()
            self._silent_seconds += 1
            if self._silent_seconds > limit:
                self._cause = f"its local worker was killed after {limit:g} s without a heartbeat"
                log.error("The local worker has sent no heartbeat for %g s, and is killed.", limit)
                await asyncio.to_thread(_kill_worker, self.folder)
                self._silent_seconds = 0

    async def _handle(self, _: Connection | None, message: FromWorker) -> object:
        self._silent_seconds = 0
        if isinstance(message, Ask) and message.job is not None:
            if message.job not in self._links:
                raise WindwardError("The job has been cancelled.")
            reply: object = await self._links[message.job].ask(message.request)
        else:
            reply = await self._host.handle(self.id, message)
        if isinstance(message, TriggerFired):
            self.triggers.discard(message.wait)
        self.update_secrets()
        return reply

    async def _clean_up(self) -> None:
        """Deliver the outbox of a worker that has ended, and report the launches that it has no result for."""
        self.has_ended = True
        if not (self.folder.folder / "info").exists():
            return
        # The worker of a copied home may still be running, and have the leases in a shared database.
        if not (self.folder.is_copy and self._host.database_is_shared):
            while True:
                with contextlib.suppress(UnavailableError):
                    await self._interrupt_launches(is_complete=await self._deliver_outbox())
                    break
                await asyncio.sleep(RETRY_SECONDS)
        self._log_output()
        self.folder.delete()

    def _log_output(self) -> None:
        """Move what the worker and its fork servers have written to standard error into this server's output."""
        with contextlib.suppress(OSError):
            if output := self.folder.output.read_text("utf-8", "replace"):
                os.truncate(self.folder.output, 0)
                log.warning("The local worker wrote:\n%s", self._host.masker.mask(output).rstrip())

    async def _deliver_outbox(self) -> bool:
        """Deliver the outbox, and return whether all that the worker wrote could be read."""
        try:
            if protocol_problem(self.folder.info.protocol):
                raise WindwardError(f"It is from a release with worker protocol {self.folder.info.protocol}.")
            outbox = Outbox(self.folder, self.folder.outbox_key(self._host.cipher))
            while outbox:
                await self._handle(None, outbox.first())
                outbox.remove_first()
        except UnavailableError:
            raise
        except (WindwardError, OSError) as error:
            log.error("The results that a local worker left in %s cannot be read. %s", self.folder.folder, error)
            return False
        return self.folder.is_complete

    async def _interrupt_launches(self, *, is_complete: bool) -> None:
        launches = set(await self._host.leases_of(self.id))
        await asyncio.to_thread(kill_orphans, str(self.folder.folder), launches, 2)
        cause = self._cause if self.folder.is_complete else "its machine was restarted or replaced"
        messages = []
        for launch in launches:
            journal = Journal(self.folder.spool, launch).read()
            messages.append(lost_launch_message(launch, cause, journal, is_complete=is_complete))
        await asyncio.gather(*(self._handle(None, message) for message in messages))


def lost_launch_message(launch: str, cause: str, journal: list[Progress], *, is_complete: bool) -> TaskMessage:
    """Return the last message of a launch whose worker has ended. Its journal says how far it got, if complete."""
    progress = journal if is_complete else journal + assume_started(launch)
    return TaskMessage(launch=launch, serial=LAST_SERIAL, progress=progress, request=Interrupted(launch, cause))


def _kill_worker(folder: LocalWorkerDir) -> None:
    """Kill the worker that listens in a folder. Its fork servers then stop its tasks."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            if WORKER_MODULE in words and words[-1] == str(folder.folder):
                process.kill()
