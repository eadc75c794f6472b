"""A local worker's side of its connections to the servers of its home. What it cannot deliver waits in its outbox."""

import asyncio
import contextlib
import json
import logging
import subprocess
import sys
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, NoReturn

import msgspec
from msgspec.structs import replace

from windward.async_utils import wait_for_event
from windward.code_copy import python_command
from windward.model.errors import WindwardError
from windward.protocol import reports
from windward.protocol.local_worker import Durable, FromWorker, Heartbeat
from windward.protocol.task_api import Reply
from windward.protocol.worker_api import LAST_SERIAL, HeartbeatResponse, TaskMessage
from windward.settings import Settings
from windward.worker.connection import Connection, UnavailableError
from windward.worker.lease_holder import HEARTBEAT_TIMEOUT
from windward.worker.node_dir import LocalWorkerDir, Outbox

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
#: A result that a server has not confirmed in this time goes to the outbox, so that it outlasts this process.
CONFIRM_SECONDS = 5.0

_LAST_REPORTS = (reports.Finished, reports.Suspended, reports.NotStarted, reports.Interrupted, reports.CallbacksDone)


class WorkerSetup(msgspec.Struct, frozen=True):
    """What a local worker or its relay gets on standard input, since tasks could read its environment's secrets."""

    settings: Settings
    #: If true, a server on another machine can end the worker's leases, so the worker must keep renewing them.
    database_is_shared: bool
    outbox_key: str


class LocalClient:
    """Sends a local worker's messages to the first server that answers heartbeats, in order."""

    def __init__(self, outbox: Outbox, relay: "Relay | None") -> None:
        #: The epoch of the leader, as of the last heartbeat. None if there is no leader, or the database is not shared.
        self.leader_epoch: int | None = None
        self._outbox, self._relay = outbox, relay
        #: The connections to servers, and then those to relays, each oldest first.
        self._servers: list[Connection] = []
        self._relays: list[Connection] = []
        self._current: Connection | None = None
        #: The senders that wait for the reply to a message in the outbox, by its number.
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._may_deliver, self.is_delivered = asyncio.Event(), asyncio.Event()
        self.is_delivered.set()

    @property
    def is_connected(self) -> bool:
        return self._current is not None

    def add(self, connection: Connection, *, is_relay: bool) -> None:
        (self._relays if is_relay else self._servers).append(connection)
        if not self._current:
            self._use(connection)

    def remove(self, connection: Connection) -> None:
        for connections in (self._servers, self._relays):
            if connection in connections:
                connections.remove(connection)
        if connection is self._current:
            self._use(next(iter(self._servers + self._relays), None))

    def notify(self, message: FromWorker) -> bool:
        """Send a message that needs no reply. Return False if no server is connected."""
        if self._current:
            self._current.notify(message)
        return self.is_connected

    async def post(self, message: TaskMessage) -> Reply:
        """Send a launch's message. Only one whose reply the launch needs waits for a server."""
        request = message.request
        # A lease that is being given up must stay reserved until a server knows that: see `LeaseHolder.launch`.
        if message.serial != LAST_SERIAL and (request is None or isinstance(request, _LAST_REPORTS)):
            if not isinstance(request, reports.Finished):
                return await self.deliver(message)
            return await self.deliver(message, needs_reply=request.runs_callbacks)
        return await self.request(message)

    async def request(self, message: FromWorker) -> Reply:
        """Send a message after all that is in the outbox, and return its reply, however long that takes."""
        while True:
            await self.is_delivered.wait()
            with contextlib.suppress(UnavailableError):
                return await self._send(message)
            await asyncio.sleep(RETRY_SECONDS)

    async def deliver(self, message: Durable, *, needs_reply: bool = False) -> Reply:
        """Send a message, or else leave it in the outbox. Without `needs_reply`, return once it is there."""
        sent_at = datetime.now(UTC)
        if not self._outbox:
            with contextlib.suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(CONFIRM_SECONDS):
                    return await self._send(message)
        if isinstance(message, TaskMessage) and isinstance(message.request, reports.Finished):
            message = replace(message, request=replace(message.request, at=sent_at))
        try:
            number = self._outbox.append(message)
        except OSError:  # The disk is full, so the message waits in memory.
            return await self.request(message)
        self.is_delivered.clear()
        self._may_deliver.set()
        if not needs_reply:
            return Reply()
        self._waiting[number] = asyncio.get_running_loop().create_future()
        return await self._waiting[number]

    async def empty_outbox(self) -> NoReturn:
        """Send the messages in the outbox whenever a server is connected, until cancelled."""
        while True:
            await wait_for_event(self._may_deliver, RETRY_SECONDS if self._outbox and self._current else None)
            self._may_deliver.clear()
            with contextlib.suppress(UnavailableError):
                while self._outbox and self._current:
                    reply = await self._send(self._outbox.first())
                    waiting = self._waiting.pop(self._outbox.remove_first(), None)
                    if waiting and not waiting.done():
                        waiting.set_result(reply)
            if not self._outbox:
                self.is_delivered.set()

    async def heartbeat(self) -> HeartbeatResponse | None:
        """Send a heartbeat on every connection, and use the first that answers. Start a relay if no server does."""
        connections = self._servers + self._relays
        responses = await asyncio.gather(*map(_send_heartbeat, connections))
        answered = [connection for connection, response in zip(connections, responses, strict=True) if response]
        if answered and not answered[0].closed.is_set():
            self._use(answered[0])
        if self._relay and any(connection in self._servers for connection in answered):
            self._relay.stop()
        elif self._relay:
            self._relay.start()
        response = next((response for response in responses if isinstance(response, HeartbeatResponse)), None)
        self.leader_epoch = response.leader_epoch if response else None
        return response

    def leave(self) -> None:
        """Before the worker exits: if no server will find the outbox, leave a relay to pass it on."""
        if self._relay and self._outbox and not self._servers:
            self._relay.start()

    def _use(self, connection: Connection | None) -> None:
        if connection is not self._current:
            if self._current:
                self._current.abandon_requests()
            self._current = connection
            self._may_deliver.set()

    async def _send(self, message: FromWorker) -> Reply:
        if not self._current:
            raise UnavailableError("no server is connected")
        try:
            reply: Reply = await self._current.request(message, Reply)
        except UnavailableError:
            raise
        except WindwardError as error:
            return Reply(error=str(error))
        return reply


class Relay:
    """The process that stands in for a local worker's server on a shared database: see `server.relay`."""

    def __init__(self, setup: WorkerSetup, folder: LocalWorkerDir) -> None:
        self._setup, self._folder = setup, folder
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the relay, unless it is running."""
        if self._process and self._process.poll() is None:
            return
        try:
            self._process = start_process("windward.server.relay", self._setup, self._folder)
        except OSError as error:
            log.warning("No relay could be started to renew the leases of local tasks: %s", error)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None


def start_process(
    module: str,
    setup: WorkerSetup,
    folder: LocalWorkerDir,
    descriptors: Sequence[int] = (),
    environment: Mapping[str, str] | None = None,
    output: BinaryIO | None = None,
) -> subprocess.Popen[bytes]:
    """Start a local worker or a relay in its own session, so that it outlives this process and its terminal."""
    process = subprocess.Popen(
        python_command(module, *map(str, descriptors), str(folder.folder)),
        env=environment,
        pass_fds=descriptors,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=output,
        start_new_session=True,
    )
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(json.dumps(msgspec.to_builtins(setup, enc_hook=str)).encode())
    return process


def read_setup() -> tuple[WorkerSetup, LocalWorkerDir]:
    """Return what `start_process` has passed to this process."""
    setup = msgspec.convert(json.load(sys.stdin), WorkerSetup, dec_hook=lambda _, path: Path(path))
    return setup, LocalWorkerDir(Path(sys.argv[-1]))


async def _send_heartbeat(connection: Connection) -> HeartbeatResponse | WindwardError | None:
    """Return a server's response, or its error if its database is unreachable. None if it does not answer."""
    try:
        # Leave time to use another server's response if this one is frozen.
        async with asyncio.timeout(HEARTBEAT_TIMEOUT - 0.5):
            response: HeartbeatResponse = await connection.request(Heartbeat(), HeartbeatResponse)
    except TimeoutError:
        return None
    except WindwardError as error:
        return None if connection.closed.is_set() else error
    return response
