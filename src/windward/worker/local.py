"""The local worker: the process that runs all user code for a server on that server's machine, and outlives it.

Each server starts its own, so that new work gets that server's code, settings and environment. Once its server is gone,
a worker only finishes its tasks and triggers, reports them to any later server of the home, and exits.

It is started as `python -m windward.worker.local SERVER LISTENER LOCK FOLDER`, with the descriptors of its server's
socket, of the socket that later servers connect to, and of its folder's lock.
"""

import asyncio
import contextlib
import logging
import math
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from windward.async_utils import call_in_loop, service_group
from windward.logs.writer import LogFolder
from windward.protocol import local_worker, wire
from windward.protocol.commands import WriteRequest
from windward.protocol.jobs import RunWatcher, Stop
from windward.protocol.local_worker import AppendLog, Ask, LogLine, ShareSecrets, ToWorker
from windward.protocol.reports import Report, TriggerFired
from windward.protocol.task_api import Query, Reply
from windward.protocol.wire import Secrets
from windward.secrets.masking import SharedMasker
from windward.worker.connection import Connection
from windward.worker.lease_holder import HEARTBEAT_SECONDS, LeaseHolder, watchdog_env
from windward.worker.local_client import LocalClient, Relay, WorkerSetup, read_setup
from windward.worker.log_forwarding import ForwardedLogs
from windward.worker.node_dir import LocalWorkerDir, Outbox
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.triggerer import Triggerer

#: How often a worker that has no server, or is being drained, looks for work that is left.
POLL_SECONDS = 0.02
#: After SIGTERM, the worker exits within this time even if a launch still waits for a server.
STOP_SECONDS = 12

_DECODER = wire.decoder(ToWorker)


class LocalWorker:
    """Runs the launches, triggers and short jobs that its server sends."""

    def __init__(self, setup: WorkerSetup, folder: LocalWorkerDir, group: asyncio.TaskGroup) -> None:
        settings, is_shared = setup.settings, setup.database_is_shared
        self._folder, self._group = folder, group
        self._client = LocalClient(Outbox(folder, setup.outbox_key), Relay(setup, folder) if is_shared else None)
        # On SQLite only a server of this home can end a lease, and it does so only once this process is dead.
        self._lease_seconds = settings.scheduler.launch_lease_timeout if is_shared else math.inf
        logs_are_files = not settings.stores_logs_in_chunks(is_shared)
        self._supervisor = Supervisor(
            settings,
            owner=str(folder.folder),
            masker=SharedMasker(),
            logs=LogFolder(settings.log_folder) if logs_are_files else ForwardedLogs(folder.spool, self._append_log),
            environment=watchdog_env(self._lease_seconds) if is_shared else {},
            on_shared_secrets=lambda secrets: self._client.notify(ShareSecrets(Secrets(secrets))),
        )
        self._lease_holder = LeaseHolder(
            self._client, folder.spool, group, self._on_renewal, is_local=True, writes_logs=logs_are_files
        )
        self._trigger_link = _Link(self._client, group)
        self._triggers = Triggerer(self._supervisor.with_link(self._trigger_link), group)
        #: A watcher needs the server for each event, so it ends with its leader and its end is not kept for another.
        self._watcher_link = _Link(self._client, group, keeps_reports=False)
        self._watchers = Triggerer(self._supervisor.with_link(self._watcher_link), group)
        #: The epoch of the leader that the triggers run for.
        self._epoch = 0

    async def run(self, own_server: socket.socket, listener: socket.socket, lock: int) -> None:
        """Serve until the worker's own server and all of its work are gone, or until SIGTERM."""
        self._supervisor.fork_servers.warm_up()
        self._own_server = Connection(own_server, _DECODER, self._handle, self._client.remove)
        self._client.add(self._own_server, is_relay=False)
        logging.getLogger().addHandler(_ForwardingHandler(self._client.notify))
        logging.getLogger("windward").setLevel(logging.INFO)
        self._group.create_task(self._accept(listener))
        self._group.create_task(self._client.empty_outbox())
        self._group.create_task(self._lease_holder.send_heartbeats())
        self._group.create_task(self._stop_triggers_of_former_leaders())
        terminated = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, terminated.set)
        self._group.create_task(self._terminate_if_deleted(lock, terminated))
        endings = [self._group.create_task(self._finish_work()), self._group.create_task(self._stop_work(terminated))]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            self._client.leave()
        finally:
            self._supervisor.fork_servers.close()

    async def _finish_work(self) -> None:
        await self._own_server.closed.wait()
        self._stop_watchers()
        await asyncio.sleep(0)  # The server's last messages may start launches.
        while self._lease_holder.is_busy or self._triggers.job_ids or self._trigger_link.is_busy:
            await asyncio.sleep(5 * POLL_SECONDS)

    async def _stop_work(self, terminated: asyncio.Event) -> None:
        await terminated.wait()
        self._own_server.close()  # The server starts another worker for new launches.
        self._triggers.kill_all()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                await self._lease_holder.shut_down("its local worker was stopped")

    async def _terminate_if_deleted(self, lock: int, terminated: asyncio.Event) -> None:
        """Stop as on SIGTERM once the home has been deleted, since no server can connect after that."""
        await self._own_server.closed.wait()
        # The lock file of a home that was only moved still has its link, and the next server finds the socket there.
        while self._client.is_connected or not self._folder.is_copy or os.fstat(lock).st_nlink:
            await asyncio.sleep(HEARTBEAT_SECONDS)
        terminated.set()

    async def _accept(self, listener: socket.socket) -> NoReturn:
        listener.setblocking(False)
        while True:
            stream, _ = await asyncio.get_running_loop().sock_accept(listener)
            Connection(stream, _DECODER, self._handle, self._client.remove)

    async def _handle(self, connection: Connection, message: ToWorker) -> object:
        match message:
            case local_worker.Attach(is_relay) if not connection.closed.is_set():
                self._client.add(connection, is_relay=is_relay)
                connection.notify(ShareSecrets(Secrets(self._supervisor.masker.recent)))
            case local_worker.UpdateSecrets(added, removed):
                self._supervisor.masker.mirror(added, removed)
            case local_worker.StartLaunch(job, leased_since):
                self._lease_holder.launch(job, self._supervisor, leased_since, self._lease_seconds)
            case local_worker.StartTrigger(job, epoch):
                self._epoch = epoch
                (self._watchers if isinstance(job, RunWatcher) else self._triggers).start(job)
            case Stop():
                for host in (self._lease_holder, self._triggers, self._watchers):
                    host.stop(message)
            case local_worker.AdoptTriggers(epoch):
                return await self._adopt_triggers(epoch)
            case local_worker.RunShortJob(job_id, job, secrets):
                return await self._supervisor.run_short_job(job, secrets, _Link(self._client, self._group, job_id))
            # Another server of the home must not drain a worker that its own server still uses.
            case local_worker.Drain(stop_tasks) if connection is self._own_server or self._own_server.closed.is_set():
                await self._drain(stop_tasks)
        return None

    async def _adopt_triggers(self, epoch: int) -> list[str]:
        self._epoch = epoch
        self._stop_watchers()
        # A trigger that has fired is not listed, so the leader must have its event, or it would start it again.
        while self._trigger_link.is_busy or not self._client.is_delivered.is_set():
            await asyncio.sleep(POLL_SECONDS)
        return self._triggers.job_ids

    async def _drain(self, stop_tasks: bool) -> None:
        self._stop_watchers()
        self._triggers.kill_all()
        while self._lease_holder.is_busy:
            self._lease_holder.stop_all("the server was stopped", only_sleeping=not stop_tasks)
            await asyncio.sleep(POLL_SECONDS)
        await self._client.is_delivered.wait()

    async def _stop_triggers_of_former_leaders(self) -> NoReturn:
        """Stop the triggers once a leader has not adopted them. It is on another machine, and runs them there."""
        while True:
            seen = self._client.leader_epoch
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if seen and seen > self._epoch:
                self._stop_watchers()
                self._triggers.kill_all()

    def _stop_watchers(self) -> None:
        self._watchers.kill_all()
        self._watcher_link.cancel()

    def _on_renewal(self) -> None:
        self._supervisor.fork_servers.reset_watchdogs()
        self._supervisor.fork_servers.close_idle()

    async def _append_log(self, name: str, lines: bytes, source: str) -> None:
        await self._client.deliver(AppendLog(name, lines, source))


class _Link:
    """Sends the requests and reports of user code that has no launch."""

    def __init__(
        self, client: LocalClient, group: asyncio.TaskGroup, job: int | None = None, *, keeps_reports: bool = True
    ) -> None:
        self._client, self._group, self._job, self._keeps_reports = client, group, job, keeps_reports
        self._sending: set[asyncio.Task[Reply]] = set()

    @property
    def is_busy(self) -> bool:
        """Whether a report has reached neither a server nor the outbox yet."""
        return bool(self._sending)

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        assert isinstance(message, Query | WriteRequest | TriggerFired), "only a launch sends other reports"
        return await self._client.request(Ask(message, self._job))

    def tell(self, report: Report) -> None:
        assert isinstance(report, TriggerFired), "only a launch sends other reports"
        task = self._group.create_task(self._client.deliver(report) if self._keeps_reports else self.ask(report))
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)

    def cancel(self) -> None:
        for task in self._sending:
            task.cancel()


class _ForwardingHandler(logging.Handler):
    """Sends this process's log records to the server's output, or without a server to its own."""

    def __init__(self, notify: Callable[[LogLine], bool]) -> None:
        super().__init__()
        self._notify, self._loop = notify, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="backslashreplace").decode()
        call_in_loop(self._loop, self._forward, LogLine(record.levelno, text))

    def _forward(self, line: LogLine) -> None:
        if not self._notify(line):
            with contextlib.suppress(OSError):
                sys.stderr.write(f"{line.text}\n")


async def _serve(own_server: int, listener: int, lock: int) -> None:
    async with service_group() as group:
        worker = LocalWorker(*read_setup(), group)
        await worker.run(socket.socket(fileno=own_server), socket.socket(fileno=listener), lock)


if __name__ == "__main__":
    asyncio.run(_serve(*map(int, sys.argv[1:4])))
