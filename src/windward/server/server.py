"""The server: it serves workers and the web UI, watches its disks, and runs the scheduler while it is the leader."""

import asyncio
import contextlib
import logging
import os
import socket
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto
from pathlib import Path
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from windward import client
from windward.async_utils import service_group, to_daemon_thread
from windward.dag_processor import discovery
from windward.executors import load_executors
from windward.executors.local import LocalExecutor
from windward.model.nodes import Node, NodeKind
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Run, TaskInstance
from windward.protocol.commands import WriteRequest
from windward.protocol.reports import Report
from windward.protocol.task_api import ClaimScratch, PushXCom, Query, Reply, SetState, SetVariable
from windward.protocol.worker_api import Claim, TaskMessage
from windward.queries import lookups
from windward.scheduler.messages import (
    Barrier,
    CallbackFailed,
    Message,
    Notice,
    RunEnded,
    Stopping,
    TaskEnded,
    WorkerMessage,
)
from windward.scheduler.step import SERVER, SchedulerMode
from windward.server import heartbeats
from windward.server.leader_election import LeaderElection, OnReady
from windward.server.leader_loop import ServerResources
from windward.server.local_api import LocalWorkerApi
from windward.server.log_storage import LogWriter
from windward.server.message_batcher import MessageBatcher
from windward.server.worker_api import LeaderProxy, WorkerApi
from windward.server.xcom_storage import XComStorage
from windward.settings import Settings, lookup
from windward.store import cluster
from windward.store.cluster import LeadershipLostError
from windward.store.db.backends import Sqlite
from windward.store.db.database import Store, StoreUnavailableError
from windward.store.objects import blobs
from windward.worker.node_dir import acquire_node_dir
from windward.worker.supervisor.short_jobs import ShortJobs
from windward.worker.supervisor.supervisor import ServerLink

log = logging.getLogger(__name__)

T = TypeVar("T")

PEER_POLL_SECONDS = 0.5
#: A stopping server waits this long for the database, and for the tasks that it stops. No result is lost after that.
LAST_COMMIT_TIMEOUT, STOP_TASKS_TIMEOUT = 3.0, 10.0

DISK_CHECK_INTERVAL = 1.0
#: How long start-up waits for the first disk check. A network mount can hang.
FIRST_DISK_CHECK_TIMEOUT = 5.0
#: A disk with fewer free inodes counts as full.
MIN_FREE_INODES = 16


class StopMode(Enum):
    """What a server that stops does with the tasks on its machine. Tasks on other machines always keep running."""

    #: Exit at once. The tasks keep running, and the next server adopts them.
    LEAVE_TASKS = auto()
    #: Start no more tasks, and exit when the last has ended.
    DRAIN = auto()
    #: Stop the tasks, which uses a try of each.
    STOP_TASKS = auto()


#: Told how the server stops, and what is running on its machine.
OnStopping = Callable[[StopMode, list[cluster.LocalLaunch]], None]


class Server:
    """A running server, whether leader or standby. On SQLite, the caller must hold the leader lock."""

    def __init__(
        self, settings: Settings, store: Store, on_notice: Callable[[Notice], None], mode: SchedulerMode = SERVER
    ) -> None:
        store.cipher.ensure_key()
        self.metrics = Metrics()
        #: The event loop, once the server runs.
        self.loop: asyncio.AbstractEventLoop | None = None
        self._settings, self._store, self._on_notice, self._mode = settings, store, on_notice, mode
        self._executors = load_executors(settings) if mode.uses_executors else {}
        with store.read() as tx:
            #: Masks every secret that this server knows.
            self.masker = lookups.load_masker(tx, settings)
            self._secrets_version = cluster.secrets_version(tx)
        if not store.backend.is_shared:
            # The server that was writing them has died. Do this before an adopted task can send its value again.
            blobs.abandon_all(store)
        self._xcom_storage = XComStorage(store, settings, self.masker)
        self.leader_proxy = LeaderProxy(store)
        log_writer = LogWriter(store, settings, self.masker)
        web_storage = XComStorage(store, settings, self.masker, reads_in_loop=False)
        batcher = MessageBatcher(self._submit_from_web)
        #: For remote workers. It runs on the web server's event loop, so only their commits reach the scheduler's.
        self.worker_api = WorkerApi(settings, store, self.masker, web_storage, log_writer, batcher.submit)
        local_worker_api = WorkerApi(settings, store, self.masker, self._xcom_storage, log_writer, self._submit)
        self.local_api = LocalWorkerApi(
            settings, store, self.masker, local_worker_api, self._xcom_storage, log_writer, self._submit, self._commit
        )
        self._local_executor = LocalExecutor(self.local_api)
        self.disks = DiskMonitor(settings, store)
        self._election = LeaderElection(mode, on_elected=self._report_disk_shortage)
        self._has_launches = False
        self._loop_ran_at = time.monotonic()

    @property
    def is_leader(self) -> bool:
        return self._election.leader is not None

    @property
    def heartbeat(self) -> float:
        """The monotonic time at which a scheduler, here or on another server, was last known to be running."""
        leader = self._election.leader
        return leader.heartbeat if leader else self._election.leader_seen_at

    @property
    def scheduler_error(self) -> str | None:
        """The error that currently blocks this server's scheduler, if any."""
        leader = self._election.leader
        return leader.scheduler_error if leader else None

    @property
    def loaded_at(self) -> dict[str, datetime]:
        """When this server last parsed each file."""
        leader = self._election.leader
        return leader.scheduler.parsed_at if leader else {}

    def scanned_at(self) -> datetime | None:
        """Return when this server last scanned the DAG folder."""
        leader = self._election.leader
        return leader.dag_processor.scanned_at if leader else None

    async def run(self, stops: asyncio.Queue[StopMode], on_ready: OnReady, on_stopping: OnStopping) -> None:
        """Serve until `stops` has a request, and then stop in that way. `on_ready` is called once."""
        async with contextlib.AsyncExitStack() as stack:
            node = self._register_node(stack) if self._store.backend.is_shared else None
            group = await stack.enter_async_context(service_group())
            group.create_task(self.leader_proxy.poll_replies())
            await stack.enter_async_context(self._local_executor.running())
            try:
                if node:
                    group.create_task(self._poll_peers(node))
                if self._mode == SERVER:
                    await self._check_user_settings()
                group.create_task(self.disks.run(self._report_disk_shortage))
                await self.disks.has_checked.wait()
                group.create_task(self._election.run(node, self._resources(), on_ready))
                self.loop = asyncio.get_running_loop()
                await self._stop(stops, on_stopping)
                if self._election.leader:
                    await self._election.leader.listener_feed.stop()
            finally:
                self._election.close()
                await self._local_executor.close(has_launches=self._has_launches)

    async def run_read_only(self, job: Callable[[ShortJobs], Awaitable[T]]) -> T:
        """Run user code that may read what a task can, and changes nothing. It must be awaited on `loop`."""
        with tempfile.TemporaryDirectory(prefix="windward-preview-", ignore_cleanup_errors=True) as scratch:
            return await job(self._jobs(ReadOnlyLink(self._xcom_storage, scratch)))

    async def _check_user_settings(self) -> None:
        """Raise if the cluster policies do not load, and warn if the XCom backend or a DAG importer does not."""
        for notice in discovery.importer_notices(lambda section, key: lookup(self._settings, section, key)).values():
            log.warning("%s", notice)
        jobs = self._jobs(client.OfflineLink(self._store, self._settings))
        await jobs.check_policies()
        if failure := await jobs.check_xcom_backend():
            log.warning("Tasks that use XComs will fail. %s", failure.with_location)

    def _jobs(self, link: ServerLink) -> ShortJobs:
        return ShortJobs(self._settings, self.masker, self._local_executor.run_short_job, link)

    def _register_node(self, stack: contextlib.AsyncExitStack) -> Node:
        """Register this server as a node: lock a node folder and send heartbeats, until `stack` is closed."""
        directory = stack.enter_context(acquire_node_dir(self._settings.home, NodeKind.SERVER))
        name = f"{socket.gethostname()}:{os.getpid()}"
        node = Node(id=directory.node_id, kind=NodeKind.SERVER, name=name, started_at=datetime.now(UTC))
        if self._mode == SERVER:
            node = replace(node, url=self._settings.base_url, dags_folder=str(self._settings.dags_folder))

        def current() -> Node:
            return replace(node, draining=self._election.is_stopping)

        stack.enter_context(heartbeats.send_heartbeats(self._store, self._settings, current, lambda: self._loop_ran_at))
        return node

    def _resources(self) -> ServerResources:
        return ServerResources(
            settings=self._settings,
            store=self._store,
            masker=self.masker,
            local_executor=self._local_executor,
            xcom_storage=self._xcom_storage,
            executors=self._executors,
            on_notice=self._handle_notice,
        )

    async def _poll_peers(self, node: Node) -> NoReturn:
        while True:
            self._loop_ran_at = time.monotonic()
            with contextlib.suppress(StoreUnavailableError):
                servers = await asyncio.to_thread(self._read_peers)
                # A server that only runs a backfill has no URL.
                successors = [other for other in servers if other.id != node.id and other.url and not other.draining]
                self._election.set_has_successor(bool(successors))
            await asyncio.sleep(PEER_POLL_SECONDS)

    def _read_peers(self) -> list[Node]:
        """Return the live servers, after reading their URLs and, on a standby, any secrets that have changed."""
        with self._store.read() as tx:
            self._store.check_schema(tx)  # A newer version may have migrated it while this server was frozen.
            servers = cluster.live_servers(tx, self._settings.scheduler.lease_timeout)
            version = cluster.secrets_version(tx)
            if version != self._secrets_version and not self.is_leader:
                lookups.load_masker(tx, self._settings, self.masker)
                self._secrets_version = version
        self.worker_api.servers = [server.node.url for server in servers if server.node.url]
        return [server.node for server in servers]

    def _report_disk_shortage(self) -> None:
        leader = self._election.leader
        if leader and leader.scheduler.disk_shortage != self.disks.shortage:
            leader.scheduler.disk_shortage = self.disks.shortage
            leader.tell(Barrier())

    async def _submit(self, message: WorkerMessage) -> Reply:
        """Have the leader, here or on another server, commit a worker's message."""
        if leader := self._election.leader:
            with contextlib.suppress(LeadershipLostError):
                return await leader.commit(message)
        return await self.leader_proxy.send(message)

    async def _commit(self, message: Message) -> Reply:
        """Commit a message that must not be repeated, and so cannot be forwarded to another server."""
        if not self._election.leader:
            raise LeadershipLostError("This server is not the leader.")
        return await self._election.leader.commit(message)

    async def _submit_from_web(self, messages: list[Claim | TaskMessage]) -> list[Reply | BaseException]:
        """Have `loop` submit messages together, from the web server's loop. Return the reply or the error for each."""

        async def submit_all() -> list[Reply | BaseException]:
            return await asyncio.gather(*map(self._submit, messages), return_exceptions=True)

        if not self.loop or self.loop.is_closed():
            raise StoreUnavailableError("The server is starting or stopping.")
        future = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(submit_all(), self.loop))
        await asyncio.wait([future])
        if future.cancelled():
            raise StoreUnavailableError("The server is stopping.")
        return future.result()

    def _handle_notice(self, notice: Notice) -> None:
        self.metrics.count(notice)
        self._on_notice(notice)

    async def _stop(self, stops: asyncio.Queue[StopMode], on_stopping: OnStopping) -> None:
        """Wait for a request to stop, and follow it. A later request replaces one that is still being followed."""
        mode = await stops.get()
        self._election.stop()
        while True:
            launches = await self._last_launches()
            self._has_launches = launches is None or bool(launches)
            on_stopping(mode, launches or [])
            if mode is StopMode.LEAVE_TASKS:
                return
            stop_tasks = mode is StopMode.STOP_TASKS
            async with service_group() as group:
                # A server that only runs a backfill must not wait for the tasks that it has adopted from another.
                drain = self._local_executor.drain(stop_tasks=stop_tasks, only_own=self._mode != SERVER)
                waits = group.create_task(drain), group.create_task(stops.get())
                timeout = STOP_TASKS_TIMEOUT if stop_tasks else None
                await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if waits[1].cancelled():
                self._has_launches = waits[0].cancelled()
                return
            mode = waits[1].result()

    async def _last_launches(self) -> list[cluster.LocalLaunch] | None:
        """Return what the local workers run, once the scheduler adds no more. None if the database does not answer."""

        def read() -> list[cluster.LocalLaunch]:
            with self._store.read() as tx:
                return cluster.local_launches(tx, holders)

        with contextlib.suppress(TimeoutError, LeadershipLostError, StoreUnavailableError):
            async with asyncio.timeout(LAST_COMMIT_TIMEOUT):
                if self._election.leader:
                    await self._election.leader.commit(Stopping())
                holders = self._local_executor.worker_ids
                return await to_daemon_thread(read)
        return None


@dataclass
class ReadOnlyLink:
    """Answers the requests of user code that runs for a preview in the web UI. It allows reads and stores nothing."""

    xcom_storage: XComStorage
    #: A temporary folder that replaces the run's scratch folder.
    scratch: str

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        if isinstance(message, Query):
            try:
                return await self.xcom_storage.answer(message)
            except StoreUnavailableError as error:
                return Reply.from_error(error)
        if isinstance(message, ClaimScratch):
            return Reply.of(self.scratch)
        if isinstance(message, SetVariable | PushXCom | SetState):
            return Reply()  # Ignored and not rejected, so that a file which sets a Variable can still be parsed.
        return Reply(error="A preview cannot change anything.")

    def tell(self, report: Report) -> None:
        raise AssertionError("a preview has no launch")


class DiskMonitor:
    """Watches the free space of the disks that the server writes to, so that no task starts if its result won't fit."""

    def __init__(self, settings: Settings, store: Store) -> None:
        #: The reason why no task may start, or None if there is enough space.
        self.shortage: Reason | None = None
        self.has_checked = asyncio.Event()
        self._min_free_mib = settings.storage.min_free_mib
        folders = [settings.home, settings.log_folder]
        if isinstance(store.backend, Sqlite):
            folders.append(store.backend.path.parent)
        if "://" not in settings.xcom_root:
            folders.append(settings.home / settings.xcom_root)
        self._folders = list(dict.fromkeys(folders)) if self._min_free_mib else []

    async def run(self, on_change: Callable[[], None]) -> NoReturn:
        """Check the disks every second, and call `on_change` when `shortage` changes."""
        asyncio.get_running_loop().call_later(FIRST_DISK_CHECK_TIMEOUT, self.has_checked.set)
        while True:
            shortage = await to_daemon_thread(self._find_shortage)
            if shortage != self.shortage:
                message = f"No task starts: {shortage}." if shortage else "The disk has enough free space again."
                log.warning("%s", message)
                self.shortage = shortage
                on_change()
            self.has_checked.set()
            await asyncio.sleep(DISK_CHECK_INTERVAL)

    def _find_shortage(self) -> Reason | None:
        for folder in self._folders:
            if _is_low_on_space(folder, self._min_free_mib << 20):
                return Reason(ReasonCode.LOW_DISK, str(folder), limit=self._min_free_mib)
        return None


@dataclass
class DurationTotals:
    """A count of finished runs or tasks, and the sum of their durations."""

    count: int = 0
    seconds: float = 0

    def add(self, ended: Run | TaskInstance) -> None:
        self.count += 1
        if ended.started_at and ended.ended_at:
            self.seconds += max((ended.ended_at - ended.started_at).total_seconds(), 0)


class Metrics:
    """Counts the runs, tasks and failed callbacks that have ended since the server started."""

    def __init__(self) -> None:
        #: By DAG id and state.
        self.runs = defaultdict[tuple[str, str], DurationTotals](DurationTotals)
        self.tasks = defaultdict[tuple[str, str], DurationTotals](DurationTotals)
        self.failed_callbacks = Counter[str]()

    def count(self, notice: Notice) -> None:
        """Add the event that a scheduler notice describes to the counts."""
        match notice:
            case RunEnded(run):
                self.runs[run.dag_id, run.state].add(run)
            case TaskEnded(run, task):
                self.tasks[run.dag_id, task.state].add(task)
            case CallbackFailed(dag_id):
                self.failed_callbacks[dag_id] += 1


def _is_low_on_space(folder: Path, min_bytes: int) -> bool:
    # A folder that does not exist yet will be on its parent's disk.
    for path in (folder, *folder.parents):
        try:
            disk = os.statvfs(path)
        except OSError:
            continue
        # Some file systems report a total of zero blocks or inodes.
        lacks_bytes = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < min_bytes
        return lacks_bytes or (disk.f_files > 0 and disk.f_favail < MIN_FREE_INODES)
    return False
