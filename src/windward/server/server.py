"""The server: it serves workers and the web UI, and runs the scheduler while it is the leader."""

import asyncio
import contextlib
import logging
import os
import socket
import tempfile
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from windward import client
from windward.async_utils import service_group
from windward.dag_processor.processor import DagProcessor
from windward.executors.loader import load_executors
from windward.model.nodes import Node, NodeKind
from windward.protocol.commands import WriteRequest
from windward.protocol.jobs import LaunchJob, Stop
from windward.protocol.reports import Report
from windward.protocol.task_api import ClaimScratch, PushXCom, Query, Reply, SetState, SetVariable
from windward.queries import lookups
from windward.scheduler.messages import Notice, Stopping, WorkerMessage
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import SERVER, Policy
from windward.server import heartbeats
from windward.server.leader_inbox import LeaderProxy
from windward.server.leader_loop import LeaderLoop, ServerResources
from windward.server.log_storage import LogWriter
from windward.server.monitoring import DiskMonitor, Metrics
from windward.server.worker_api import InProcessClient, WorkerApi
from windward.server.xcom_storage import XComStorage
from windward.settings import Settings
from windward.store import cluster
from windward.store.cluster import LeadershipLostError
from windward.store.db.database import Store, StoreUnavailableError
from windward.worker import node_dir
from windward.worker.lease_holder import LeaseHolder, watchdog_env
from windward.worker.supervisor.supervisor import Supervisor


class ReadOnlyLink:
    def __init__(self, transfers: XComStorage, scratch: str) -> None:
        """`scratch` is a temporary folder, which stands in for the run's own."""
        self._transfers, self._scratch = transfers, scratch

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        if isinstance(message, Query):
            try:
                return await self._transfers.answer(message)
            except StoreUnavailableError as error:
                return Reply.from_error(error)
        if isinstance(message, ClaimScratch):
            return Reply.of(self._scratch)
        if isinstance(message, SetVariable | PushXCom | SetState):
            return Reply()  # Dropped and not refused, since a file that sets a Variable must still load.
        return Reply(error="A preview cannot change anything.")

    def tell(self, report: Report) -> None:
        raise AssertionError("a preview has no launch")


log = logging.getLogger(__name__)

T = TypeVar("T")

STAND_BY_SECONDS = 0.5
SHUTDOWN_TIMEOUT = 12.0

#: Gets the folder once it has loaded, or None from a server that stands by.
OnReady = Callable[[DagProcessor | None], None]


class Server:
    """On SQLite, whoever runs one must hold the file lock."""

    def __init__(
        self, settings: Settings, store: Store, on_notice: Callable[[Notice], None], policy: Policy = SERVER
    ) -> None:
        self.metrics = Metrics()
        #: None until it runs.
        self.loop: asyncio.AbstractEventLoop | None = None
        self._settings, self._store, self._on_notice, self._policy = settings, store, on_notice, policy
        self._executors = load_executors(settings) if policy.uses_executors else {}
        with store.read() as tx:
            #: Every secret that is known here.
            self.masker, self._secrets = lookups.load_masker(tx, settings), cluster.secrets_version(tx)
        self._transfers, self._relay = XComStorage(store, settings, self.masker), LeaderProxy(store)
        self._log_writer = LogWriter(store, settings, self.masker)
        self.worker_api = WorkerApi(settings, store, self.masker, self._transfers, self._log_writer, self._submit)
        self.disks = DiskMonitor(settings, store)
        self._term: LeaderLoop | None = None
        self._crew: LeaseHolder | None = None
        self._stopping = self._stood_by = False
        self._came_round_at = self._leader_seen_at = time.monotonic()

    @property
    def is_leader(self) -> bool:
        return self._term is not None

    @property
    def heartbeat(self) -> float:
        """When scheduling was last known to go on, here or in another server, on the monotonic clock."""
        return term.heartbeat if (term := self._term) else self._leader_seen_at

    @property
    def scheduler_error(self) -> str | None:
        return term.scheduler_error if (term := self._term) else None

    @property
    def loaded_at(self) -> dict[str, datetime]:
        """When this server last loaded each file."""
        return term.scheduler.parsed_at if (term := self._term) else {}

    def scanned_at(self) -> datetime | None:
        return term.folder.scanned_at if (term := self._term) else None

    async def run(self, stop: asyncio.Event, on_ready: OnReady) -> None:
        """Until `stop` is set. `on_ready` is called once."""
        async with contextlib.AsyncExitStack() as stack:
            node, seat = self._join(stack) if self._store.backend.is_shared else (None, None)
            self._supervisor = Supervisor(
                self._settings,
                owner=str(seat.folder if seat else self._settings.home),
                masker=self.masker,
                logs=self._log_writer,
                environment=watchdog_env(self._settings.scheduler.launch_lease_timeout) if seat else {},
            )
            stack.callback(self._supervisor.fork_servers.close)
            if self._policy == SERVER:
                await self._supervisor.with_link(client.OfflineLink(self._store, self._settings)).check_policies()
            group = await stack.enter_async_context(service_group())
            if node and seat:
                self._crew = LeaseHolder(
                    InProcessClient(self.worker_api, node), seat, group, self._supervisor.fork_servers.reset_watchdogs
                )
                group.create_task(self._crew.send_heartbeats())
                group.create_task(self._come_round())
            group.create_task(self.disks.keep_watch(self._heed_disks))
            await self.disks.has_looked.wait()
            group.create_task(self._relay.keep_collecting())
            group.create_task(self._take_turns(node, _once(on_ready)))
            self.loop = asyncio.get_running_loop()
            await stop.wait()
            await self._wind_down()

    async def run_read_only(self, job: Callable[[Supervisor], Awaitable[T]]) -> T:
        """Run a job that may read what a task can, and changes nothing. It must be awaited on `loop`."""
        with tempfile.TemporaryDirectory(prefix="windward-preview-", ignore_cleanup_errors=True) as scratch:
            return await job(self._supervisor.with_link(ReadOnlyLink(self._transfers, scratch)))

    def _join(self, stack: contextlib.AsyncExitStack) -> tuple[Node, node_dir.NodeDir]:
        seat = stack.enter_context(node_dir.acquire_node_dir(self._settings.home, NodeKind.SERVER))
        name = f"{socket.gethostname()}:{os.getpid()}"
        node = Node(id=seat.node_id, kind=NodeKind.SERVER, name=name, started_at=datetime.now(UTC))
        if self._policy == SERVER:
            node = replace(node, url=self._settings.base_url, dags_folder=str(self._settings.dags_folder))
        stack.enter_context(heartbeats.send_heartbeats(self._store, self._settings, node, lambda: self._came_round_at))
        return node, seat

    async def _come_round(self) -> NoReturn:
        while True:
            self._came_round_at = time.monotonic()
            with contextlib.suppress(StoreUnavailableError):
                await asyncio.to_thread(self._look_around)
            await asyncio.sleep(STAND_BY_SECONDS)

    def _look_around(self) -> None:
        with self._store.read() as tx:
            servers = cluster.live_servers(tx, self._settings.scheduler.lease_timeout)
            if self._secrets != (version := cluster.secrets_version(tx)) and not self._term:
                lookups.load_masker(tx, self._settings, self.masker)
                self._secrets = version
        self.worker_api.servers = [each.node.url for each in servers if each.node.url]

    async def _take_turns(self, node: Node | None, on_ready: OnReady) -> None:
        parts = ServerResources(
            settings=self._settings,
            store=self._store,
            masker=self.masker,
            supervisor=self._supervisor,
            transfers=self._transfers,
            executors=self._executors,
            on_notice=self._notice,
            launch=self._launch if self._crew else None,
            stop=self._stop,
        )
        while not self._stopping:
            try:
                if scheduler := await asyncio.to_thread(self._try_to_lead, node):
                    await LeaderLoop(scheduler, parts).run(self._begin, on_ready)
                on_ready(None)
            except (LeadershipLostError, StoreUnavailableError) as error:
                if not node:
                    raise
                if self._term:
                    log.warning("%s This server stands by.", error)
            finally:
                self._term, self._stood_by = None, True
            await asyncio.sleep(STAND_BY_SECONDS)

    def _try_to_lead(self, node: Node | None) -> Scheduler | None:
        if node:
            with self._store.read() as tx:
                servers = cluster.live_servers(tx, self._settings.scheduler.lease_timeout)
            if any(each.is_leader and each.node.id != node.id for each in servers):
                self._leader_seen_at = time.monotonic()
                return None
            # Until its own sign of life is fresh, any other could take the lease straight back.
            if all(each.node.id != node.id for each in servers):
                return None
        return Scheduler(
            self._store, self._settings, self._policy, server=node.id if node else None, masker=self.masker
        )

    def _begin(self, term: LeaderLoop) -> None:
        if self._stood_by:
            log.info("This server schedules.")
        self._term = term
        if self._stopping:
            term.tell(Stopping())
        self._heed_disks()

    def _heed_disks(self) -> None:
        if (term := self._term) and term.scheduler.disk_shortage != self.disks.shortage:
            term.scheduler.disk_shortage = self.disks.shortage
            term.tell(Reply())

    async def _submit(self, message: WorkerMessage) -> Reply:
        if term := self._term:
            with contextlib.suppress(LeadershipLostError):
                return await term.commit(message)
        return await self._relay.send(message)

    def _launch(self, job: LaunchJob, since: float) -> None:
        assert self._crew
        self._crew.launch(job, self._supervisor, since, self._settings.scheduler.launch_lease_timeout)

    def _stop(self, order: Stop) -> None:
        if self._crew:
            self._crew.stop(order)

    def _notice(self, notice: Notice) -> None:
        self.metrics.count(notice)
        self._on_notice(notice)

    async def _wind_down(self) -> None:
        """Tasks on workers go on. If the database is away, our own cannot store their results, and run again."""
        self._stopping = True
        if term := self._term:
            term.tell(Stopping())
        with contextlib.suppress(TimeoutError, LeadershipLostError):
            async with asyncio.timeout(SHUTDOWN_TIMEOUT):
                if own := self._crew or (term and term.local):
                    await own.shut_down()
                if self._term:
                    await self._term.commit(Stopping())
                await self._log_writer.stored()


def _once(on_ready: OnReady) -> OnReady:
    calls = [on_ready]
    return lambda folder: calls.pop()(folder) if calls else None
