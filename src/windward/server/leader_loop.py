"""What the leader runs: the scheduler's loop, the DAG processor, the inbox and the executors."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NoReturn

from windward.async_utils import service_group
from windward.dag_processor import file_watch
from windward.dag_processor.processor import DagProcessor
from windward.executors.loader import ExecutorFactory
from windward.executors.local import LocalExecutor
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.records import Lease
from windward.protocol.commands import SetPaused, TriggerDagRun
from windward.protocol.jobs import EvaluateTimetable, LaunchJob, Stop
from windward.protocol.reports import Interrupted, Rendered, Report, Started
from windward.protocol.task_api import FindTasks, GetExternalState, Query, Reply
from windward.protocol.worker_api import TaskMessage, WorkerHeartbeat
from windward.queries import lookups
from windward.scheduler.messages import Actions, Barrier, InboxMessage, Message, Notice, RunnerCall
from windward.scheduler.recovery import launches_without_lease
from windward.scheduler.scheduler import Scheduler
from windward.secrets.masking import Masker
from windward.server import leader_inbox
from windward.server.garbage_collection import run_maintenance
from windward.server.heartbeats import HeartbeatMonitor
from windward.server.xcom_storage import XComStorage
from windward.settings import Settings
from windward.store import cluster, inbox
from windward.store.cluster import LeadershipLostError
from windward.store.db import records
from windward.store.db.database import DamagedRowError, Store, StoreUnavailableError
from windward.worker.supervisor.process import CATCH_UP_SECONDS
from windward.worker.supervisor.process_tree import kill_orphans
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.triggerer import Triggerer

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
#: No bell rings from another machine, so a shared inbox is looked at often, and more so while it is in use.
SHARED_POLL_SECONDS, BUSY_POLL_SECONDS, BUSY_FOR_SECONDS = 0.25, 0.005, 2.0
RETRY_SECONDS = 1.0
UNHURRIED_SECONDS = 0.05
STALL_SECONDS = 0.5
#: How long a command waits for its DAG's file to load, and start-up for the folder, before going on without.
PARSE_WAIT_SECONDS = 5.0


@dataclass(frozen=True)
class ServerResources:
    """What a term borrows from its server."""

    settings: Settings
    store: Store
    masker: Masker
    supervisor: Supervisor
    transfers: XComStorage
    executors: Mapping[ExecutorName, ExecutorFactory]
    on_notice: Callable[[Notice], None]
    #: These run launches under leases, which outlast the term. `launch` also gets a time before the lease began.
    launch: Callable[[LaunchJob, float], object] | None
    stop: Callable[[Stop], None]


class LeaderLoop:
    def __init__(self, scheduler: Scheduler, parts: ServerResources) -> None:
        #: When the loop last came round with nothing wrong, on the monotonic clock.
        self.heartbeat = time.monotonic()
        self.scheduler_error: str | None = None
        self.scheduler, self._parts, self._settings, self._store = scheduler, parts, parts.settings, parts.store
        self.installation, self.epoch = scheduler.installation, scheduler.epoch
        self._supervisor = parts.supervisor.with_link(self)
        self._lease_monitor = HeartbeatMonitor(parts.store, parts.settings, self.tell)
        self._executors = {name: make(self) for name, make in parts.executors.items()}
        self._wake, self._bell, self._has_stepped = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._asking: set[asyncio.Future[Reply]] = set()
        self._taken_from_inbox: set[str] = set()
        self._timetable_slots = asyncio.Semaphore(2 * self._settings.scheduler.parsing_processes)
        # Apart, since a check can take minutes, and no timetable should wait for that.
        self._filter_slots = asyncio.Semaphore(self._settings.core.parallelism)

    async def run(self, on_start: Callable[["LeaderLoop"], None], on_ready: Callable[[DagProcessor], None]) -> None:
        """Until it is cancelled, or raises LeaseLostError. `on_ready` is called when the folder has loaded."""
        while True:
            try:
                with self._store.read() as tx:
                    stored, leased, lost = (
                        lookups.stored_files(tx),
                        records.fetch(tx, Lease),
                        launches_without_lease(tx),
                    )
                break
            except DamagedRowError as error:
                self.scheduler.quarantine(error)
        self._recover(lost)
        self._supervisor.fork_servers.warm_up()
        try:
            async with service_group() as self._group:
                self.folder = DagProcessor(self._supervisor, self._group, self.ask, stored)
                self.local = LocalExecutor(self._supervisor, self._group)
                self._triggers = Triggerer(self._supervisor, self._group.create_task)
                self._group.create_task(self._keep_folder(on_ready))
                self._group.create_task(self._serve_inbox())
                self._group.create_task(run_maintenance(self._store, self._settings, self._parts.masker))
                if leased or self._executors or self._store.backend.is_shared:
                    self._group.create_task(self._keep_leases())
                on_start(self)
                await self._schedule()
        finally:
            for reply in self._asking:
                if not reply.done():
                    reply.set_exception(LeadershipLostError("This server no longer schedules."))

    def tell(self, report: Report | Message) -> None:
        self.scheduler.submit(report)
        # Nothing waits for these, and a quick task's result saves their commit.
        if isinstance(report, Started | Rendered):
            asyncio.get_running_loop().call_later(UNHURRIED_SECONDS, self._wake.set)
        else:
            self._wake.set()

    def on_worker_heartbeat(self, presence: WorkerHeartbeat) -> None:
        self._lease_monitor.on_worker_heartbeat(presence)

    async def ask(self, message: Query | Message) -> Reply:
        if isinstance(message, FindTasks | GetExternalState):  # The asker's own start may not be stored yet.
            await self.commit(Barrier())
        while True:
            with contextlib.suppress(StoreUnavailableError):
                transfers = self._parts.transfers
                return await (
                    transfers.answer(message) if isinstance(message, Query) else transfers.deliver(message, self.commit)
                )
            await asyncio.sleep(RETRY_SECONDS)

    async def commit(self, message: Message) -> Reply:
        """Raises LeaseLostError if the term ends first."""
        wanted = message.request if isinstance(message, TaskMessage) else message
        if isinstance(wanted, TriggerDagRun):  # Its file may still be loading.
            await self.folder.settle(PARSE_WAIT_SECONDS, until=lambda: self._path_of(wanted.dag_id) is not None)
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._asking.add(reply)
        self.scheduler.submit(message, lambda value: None if reply.done() else reply.set_result(value))
        self._wake.set()
        try:
            return await reply
        finally:
            self._asking.discard(reply)

    def _recover(self, lost: list[str]) -> None:
        """What ran without a lease when the last server died is made dead for certain, and only then offered again."""
        if not self._store.backend.is_shared:
            kill_orphans(str(self._settings.home), lost, grace=2)
        for launch in lost:
            self.scheduler.submit(Interrupted(launch, "the server died"))

    async def _schedule(self) -> NoReturn:
        while True:
            self._wake.clear()
            now, began = datetime.now(UTC), time.monotonic()
            try:
                if self.scheduler.has_work(now):
                    self._act(self.scheduler.step(now), self.heartbeat if self.scheduler_error else began)
            except LeadershipLostError:
                raise
            except Exception as error:
                if self.scheduler_error != str(error):
                    log.error("Scheduling waits: %s", error, exc_info=not isinstance(error, StoreUnavailableError))
                self.scheduler_error = str(error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self.heartbeat, self.scheduler_error = time.monotonic(), None
            if self.scheduler.state:
                self._has_stepped.set()
            await self._rest(began)

    async def _rest(self, step_began: float) -> None:
        # No timer between messages: a chain would pay it once per task. Under load they pile up during
        # the commit, so batches grow just when that is needed.
        now, alarm = datetime.now(UTC), self.scheduler.next_timer()
        seconds = min((alarm - now).total_seconds(), POLL_SECONDS) if alarm else POLL_SECONDS
        seconds = 0 if self.scheduler.has_work(now) else seconds
        timer = asyncio.get_running_loop().call_later(seconds, self._wake.set)
        await asyncio.sleep(0)
        await self._wake.wait()
        timer.cancel()
        # After a long step or a freeze, results that came in time are read before a timer can overrule them.
        is_late = time.monotonic() - step_began > max(seconds, 0) + STALL_SECONDS
        if is_late and alarm and alarm <= datetime.now(UTC):
            await asyncio.sleep(CATCH_UP_SECONDS)

    def _act(self, actions: Actions, began: float) -> None:
        for job in actions.launches:
            if self._parts.launch:
                self._parts.launch(job, began)
            else:
                self.local.launch(job)
        for offer in actions.offers:
            if executor := self._executors.get(offer.executor):
                executor.offer(offer)
            elif not offer.taken:
                self.tell(Interrupted(offer.id, f"{offer.executor} is no longer in use", planned=True))
        for lease in actions.released:
            if executor := self._executors.get(lease.executor):
                executor.release(lease.id)
        for trigger in actions.triggers:
            self._triggers.start(trigger)
        for order in actions.stops:
            for stop in (self.local.stop, self._parts.stop, self._triggers.stop):
                stop(order)
        for call in actions.runner_calls:
            self._group.create_task(self._call_runner(call))
        for path in actions.files_to_parse:
            self.folder.request(path)
        if actions.secrets_changed:
            self.folder.secrets_changed()
        for notice in actions.notices:
            self._parts.on_notice(notice)

    async def _call_runner(self, call: RunnerCall) -> None:
        if isinstance(call, EvaluateTimetable):
            async with self._timetable_slots:
                self.tell(await self._supervisor.evaluate_timetable(call))
        else:
            async with self._filter_slots:
                self.tell(await self._supervisor.filter_events(call))

    async def _keep_leases(self) -> None:
        await self._has_stepped.wait()
        for executor in self._executors.values():
            self._group.create_task(executor.run())
        await self._lease_monitor.keep_watch()

    async def _keep_folder(self, on_ready: Callable[[DagProcessor], None]) -> None:
        await self.folder.scan()
        self._group.create_task(file_watch.watch_dag_folder(self.folder, self._settings))
        await self.folder.settle(PARSE_WAIT_SECONDS / 2)
        on_ready(self.folder)

    async def _serve_inbox(self) -> NoReturn:
        used_at = -BUSY_FOR_SECONDS
        with leader_inbox.listen_for_wakeups(self._settings.home, self._bell.set):
            while True:
                self._bell.clear()
                with contextlib.suppress(StoreUnavailableError):
                    used_at = time.monotonic() if self._take_from_inbox() else used_at
                is_busy = time.monotonic() - used_at < BUSY_FOR_SECONDS
                shared = BUSY_POLL_SECONDS if is_busy else SHARED_POLL_SECONDS
                if not is_busy:
                    self._supervisor.fork_servers.close_idle()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(shared if self._store.backend.is_shared else POLL_SECONDS):
                        await self._bell.wait()

    def _take_from_inbox(self) -> bool:
        with self._store.read() as tx:
            cluster.last_commit(tx, self.scheduler.epoch)  # An idle scheduler would not notice otherwise.
            found = inbox.unanswered_commands(tx, self._taken_from_inbox)
        for row, body, actor in found:
            self._taken_from_inbox.add(row)
            self._group.create_task(self._obey(InboxMessage.decode(row, body, actor)))
        return bool(found)

    async def _obey(self, message: InboxMessage) -> None:
        match message.command:
            case TriggerDagRun(dag_id=dag_id) | SetPaused(dag_ids=[dag_id]):
                with contextlib.suppress(WindwardError):
                    await self._freshen(dag_id)
        await self.commit(message)
        self._taken_from_inbox.discard(message.row)

    async def _freshen(self, dag_id: str) -> None:
        """People save a file and trigger it in one breath, and mean the file as they saved it."""
        await self.folder.scan()
        await self.folder.settle(PARSE_WAIT_SECONDS, until=lambda: self._path_of(dag_id) is not None)
        if (known := self._path_of(dag_id)) and (file := self.folder.files.get(known)):
            stale = self.folder.is_older_than(known, self._settings.scheduler.min_file_process_interval)
            if load := self.folder.load(known) if stale else file.loading:
                await asyncio.wait([load], timeout=PARSE_WAIT_SECONDS)

    def _path_of(self, dag_id: str) -> str | None:
        dag = self.scheduler.state.dags.get(dag_id) if self.scheduler.state else None
        return dag.path if dag and not dag.removed_at else None
