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
from windward.executors import ExecutorFactory
from windward.executors.local import LocalExecutor
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.records import Lease
from windward.protocol.commands import SetPaused, TriggerDagRun
from windward.protocol.jobs import EvaluateTimetable, MutateInstances, PodResult, Stop
from windward.protocol.pods import Manifest
from windward.protocol.reports import Interrupted, Report
from windward.protocol.task_api import Query, Reply
from windward.protocol.worker_api import TaskMessage, WorkerHeartbeat
from windward.queries import lookups
from windward.scheduler.messages import Actions, InboxMessage, Message, Notice, RestartTriggers, RunnerCall
from windward.scheduler.recovery import launches_without_lease
from windward.scheduler.scheduler import BULK_PAUSE_SECONDS, Scheduler
from windward.secrets.masking import SharedMasker
from windward.server.garbage_collection import run_maintenance
from windward.server.heartbeats import HeartbeatMonitor
from windward.server.inbox_reader import InboxReader
from windward.server.listener_feed import ListenerFeed
from windward.server.plugins import PluginMonitor
from windward.server.xcom_storage import XComStorage
from windward.settings import Settings
from windward.store.cluster import LeadershipLostError
from windward.store.db import records
from windward.store.db.database import DamagedRowError, Store, StoreUnavailableError
from windward.worker.supervisor.process_tree import kill_orphans
from windward.worker.supervisor.short_jobs import ShortJobs

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
RETRY_SECONDS = 1.0
#: The loop counts as stalled when it wakes up this much later than planned. While it catches up, only a long
#: stall counts, so that a loop whose every step is slow still fires timeouts.
STALL_SECONDS, LONG_STALL_SECONDS = 0.5, 5.0
#: After a stall or an error, workers get this long to deliver the results that came in time, before any timeout fires.
CATCH_UP_SECONDS = 2.0
#: How long a command waits for its DAG's file to be parsed. Start-up waits half as long for the whole folder.
PARSE_WAIT_SECONDS = 5.0


@dataclass(frozen=True)
class ServerResources:
    """The parts of a server that its leader loop uses, and that outlive its leadership."""

    settings: Settings
    store: Store
    masker: SharedMasker
    local_executor: LocalExecutor
    xcom_storage: XComStorage
    executors: Mapping[ExecutorName, ExecutorFactory]
    on_notice: Callable[[Notice], None]


class LeaderLoop:
    """Drives the scheduler for as long as this server is the leader, and carries out what each step decides."""

    def __init__(self, scheduler: Scheduler, resources: ServerResources) -> None:
        #: When the loop last ran without an error, on the monotonic clock.
        self.heartbeat = time.monotonic()
        self.scheduler_error: str | None = None
        self.scheduler = scheduler
        self.installation, self.epoch = scheduler.installation, scheduler.epoch
        self._resources, self._settings, self._store = resources, resources.settings, resources.store
        self._local = resources.local_executor
        self._jobs = ShortJobs(self._settings, resources.masker, self._local.run_short_job, self)
        self.listener_feed = ListenerFeed(self._store, self, self._jobs.with_link)
        self._plugin_monitor = PluginMonitor(self._jobs, self.listener_feed, self.commit)
        self._heartbeat_monitor = HeartbeatMonitor(self._store, self._settings, self.tell, self._local)
        self._is_stepping_down = False
        self._catch_up_until = 0.0
        scheduler.awaits_triggers = True
        self._executors = {name: factory(self) for name, factory in resources.executors.items()}
        self._wakeup = asyncio.Event()
        self._has_stepped = asyncio.Event()
        self._pending_replies: set[asyncio.Future[Reply]] = set()
        # Separate limits, because an event filter can take minutes, and timetables and tasks must not wait for it.
        self._timetable_slots = asyncio.Semaphore(2 * self._settings.scheduler.parsing_processes)
        self._filter_slots = asyncio.Semaphore(self._settings.core.parallelism)
        self._policy_slots = asyncio.Semaphore(self._settings.core.parallelism)

    async def run(self, on_start: Callable[["LeaderLoop"], None], on_ready: Callable[[DagProcessor], None]) -> None:
        """Schedule until cancelled, or raise LeadershipLostError. Call `on_ready` once the DAG folder is parsed."""
        while True:
            try:
                with self._store.read() as tx:
                    stored_files = lookups.stored_files(tx)
                    leases = records.fetch(tx, Lease)
                    lost_launches = launches_without_lease(tx)
                break
            except DamagedRowError as error:
                self.scheduler.quarantine(error)
        # Before the first step, so that no task or event misses a plugin that is new since the last start.
        self.scheduler.submit(await asyncio.to_thread(self._plugin_monitor.find_sources))
        self._interrupt_lost_launches(lost_launches)
        self._local.on_triggers_lost = lambda: self.tell(RestartTriggers())
        try:
            async with service_group() as self._group:
                self.dag_processor = DagProcessor(self._jobs, self._group, self.ask, stored_files)
                self._group.create_task(self._adopt_triggers())
                self._group.create_task(self._plugin_monitor.run())
                self._group.create_task(self.listener_feed.run())
                self._group.create_task(self.listener_feed.drop_expired_events())
                self._group.create_task(self._start_dag_processor(on_ready))
                self._group.create_task(InboxReader(self._store, self.epoch, self._handle_command).run(self._group))
                self._group.create_task(run_maintenance(self._store, self._settings, self._resources.masker))
                if leases or self._executors or self._store.backend.is_shared:
                    self._group.create_task(self._run_executors())
                on_start(self)
                await self._schedule()
        finally:
            self._local.on_triggers_lost = lambda: None
            for reply in self._pending_replies:
                if not reply.done():
                    reply.set_exception(LeadershipLostError("This server is no longer the leader."))

    def tell(self, report: Report | Message) -> None:
        """Submit a message to the scheduler without waiting for its commit."""
        self.scheduler.submit(report)
        self._wakeup.set()

    def step_down(self) -> None:
        """Have `run` raise LeadershipLostError before the next step."""
        self._is_stepping_down = True
        self._wakeup.set()

    def on_worker_heartbeat(self, heartbeat: WorkerHeartbeat) -> None:
        self._heartbeat_monitor.on_worker_heartbeat(heartbeat)

    async def mutate_pod(self, manifest: Manifest, token: str) -> PodResult:
        """Have a runner call `pod_mutation_hook` on a pod's manifest, which holds this launch token."""
        async with self._policy_slots:
            return await self._jobs.mutate_pod(manifest, token)

    async def ask(self, message: Query | Message) -> Reply:
        """Answer a short job's query or commit its message, retrying while the database is unreachable."""
        while True:
            with contextlib.suppress(StoreUnavailableError):
                if isinstance(message, Query):
                    return await self._resources.xcom_storage.answer(message)
                return await self.commit(message)
            await asyncio.sleep(RETRY_SECONDS)

    async def commit(self, message: Message) -> Reply:
        """Submit a message and return its reply after the commit, or raise LeadershipLostError."""
        command = message.request if isinstance(message, TaskMessage) else message
        if isinstance(command, TriggerDagRun):
            await self._wait_for_dag(command.dag_id)
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._pending_replies.add(reply)
        self.scheduler.submit(message, lambda value: None if reply.done() else reply.set_result(value))
        self._wakeup.set()
        try:
            return await reply
        finally:
            self._pending_replies.discard(reply)

    def _interrupt_lost_launches(self, launches: list[str]) -> None:
        """End the launches that an earlier release stored without a lease, after killing what it left running."""
        if launches and not self._store.backend.is_shared:
            kill_orphans(str(self._settings.home), launches, grace=2)
        for launch in launches:
            self.scheduler.submit(Interrupted(launch, "the server died"))

    async def _schedule(self) -> NoReturn:
        while True:
            self._wakeup.clear()
            if self._is_stepping_down:
                raise LeadershipLostError("Another server takes over while this one drains.")
            self.scheduler.local_worker = self._local.worker_id
            now, started = datetime.now(UTC), time.monotonic()
            self.scheduler.awaits_results = self.scheduler.awaits_triggers or started < self._catch_up_until
            try:
                if self.scheduler.has_work(now):
                    # After an error, the step may return the launches of an earlier commit, whose leases are older.
                    self._carry_out(self.scheduler.step(now), self.heartbeat if self.scheduler_error else started)
            except LeadershipLostError:
                raise
            except Exception as error:
                if self.scheduler_error != str(error):
                    log.error("Scheduling is blocked: %s", error, exc_info=not isinstance(error, StoreUnavailableError))
                self.scheduler_error = str(error)
                await asyncio.sleep(RETRY_SECONDS)
                self._catch_up_until = time.monotonic() + CATCH_UP_SECONDS
                continue
            self.heartbeat, self.scheduler_error = time.monotonic(), None
            if self.scheduler.state:
                self._has_stepped.set()
            await self._wait_for_work(started)

    async def _wait_for_work(self, step_started: float) -> None:
        # Do not wait to fill a batch, which would slow down every task in a chain. Under load, messages accumulate
        # during each commit, so batches grow by themselves.
        now, next_timer = datetime.now(UTC), self.scheduler.next_timer()
        seconds = min((next_timer - now).total_seconds(), POLL_SECONDS) if next_timer else POLL_SECONDS
        if self.scheduler.has_urgent_work(now):
            seconds = 0
        elif self.scheduler.has_work(now):
            seconds = min(seconds, BULK_PAUSE_SECONDS)
        timer = asyncio.get_running_loop().call_later(seconds, self._wakeup.set)
        await asyncio.sleep(0)
        await self._wakeup.wait()
        timer.cancel()
        delay = time.monotonic() - step_started - max(seconds, 0)
        if delay > (LONG_STALL_SECONDS if self.scheduler.awaits_results else STALL_SECONDS):
            self._catch_up_until = time.monotonic() + CATCH_UP_SECONDS

    def _carry_out(self, actions: Actions, leased_since: float) -> None:
        """Do what a committed step decided. `leased_since` is a monotonic time from before its leases began."""
        self._local.update_secrets()
        for job in actions.launches:
            assert actions.local_worker
            self._local.launch(job, actions.local_worker, leased_since)
        for offer in actions.offers:
            if executor := self._executors.get(offer.executor):
                executor.offer(offer)
            elif not offer.claimed:
                self.tell(Interrupted(offer.id, f"{offer.executor} is no longer in use", planned=True))
        for lease in actions.released:
            if executor := self._executors.get(lease.executor):
                executor.release(lease.id)
        if not self.scheduler.awaits_triggers:
            for trigger in actions.triggers:
                self._local.start_trigger(trigger, self.epoch)
        for stop in actions.stops:
            self._local.stop(stop)
        for call in actions.runner_calls:
            self._group.create_task(self._call_runner(call))
        for path in actions.files_to_parse:
            self.dag_processor.request_parse(path)
        if actions.changed_secrets or actions.secrets_set_by_parse:
            self.dag_processor.on_secrets_changed(actions.changed_secrets, actions.secrets_set_by_parse)
        if actions.has_events:
            self.listener_feed.wake()
        for notice in actions.notices:
            self._resources.on_notice(notice)

    async def _adopt_triggers(self) -> None:
        """Keep the triggers that local workers still run, stop those that no task waits for, and start the rest."""
        running = await self._local.adopt_triggers(self.epoch)
        self.scheduler.awaits_triggers = False
        needed = (await self.commit(RestartTriggers())).unwrap(set[str])
        if not self.scheduler.mode.backfills_only:  # Such a scheduler does not know the tasks of other runs.
            for trigger in running - needed:
                self._local.stop(Stop(trigger, "its task no longer waits for it"))

    async def _call_runner(self, call: RunnerCall) -> None:
        """Have a runner evaluate a custom timetable, an event filter or a cluster policy, and submit the result."""
        if isinstance(call, EvaluateTimetable):
            async with self._timetable_slots:
                self.tell(await self._jobs.evaluate_timetable(call))
        elif isinstance(call, MutateInstances):
            async with self._policy_slots:
                self.tell(await self._jobs.mutate_instances(call))
        else:
            async with self._filter_slots:
                self.tell(await self._jobs.filter_events(call))

    async def _run_executors(self) -> None:
        """Run the remote executors and check heartbeats, once the scheduler has loaded its state."""
        await self._has_stepped.wait()
        for executor in self._executors.values():
            self._group.create_task(executor.run())
        await self._heartbeat_monitor.run()

    async def _start_dag_processor(self, on_ready: Callable[[DagProcessor], None]) -> None:
        await self.dag_processor.scan()
        self._group.create_task(file_watch.watch_dag_folder(self.dag_processor, self._settings))
        await self.dag_processor.wait_for_parses(PARSE_WAIT_SECONDS / 2)
        on_ready(self.dag_processor)

    async def _handle_command(self, message: InboxMessage) -> None:
        match message.command:
            case TriggerDagRun(dag_id=dag_id) | SetPaused(dag_ids=[dag_id]):
                with contextlib.suppress(WindwardError):
                    await self._reparse(dag_id)
        await self.commit(message)

    async def _reparse(self, dag_id: str) -> None:
        """Bring a DAG up to date with its file, since people save a file and trigger it right away."""
        await self.dag_processor.scan()
        await self._wait_for_dag(dag_id)
        path = self._dag_path(dag_id)
        if path and (file := self.dag_processor.files.get(path)):
            if self.dag_processor.is_older_than(path, self._settings.scheduler.min_file_process_interval):
                self.dag_processor.parse(path)
            if file.parse_task:
                await asyncio.wait([file.parse_task], timeout=PARSE_WAIT_SECONDS)

    async def _wait_for_dag(self, dag_id: str) -> None:
        """If a DAG is unknown, wait briefly for the parses in progress, one of which may define it."""
        await self.dag_processor.wait_for_parses(PARSE_WAIT_SECONDS, until=lambda: self._dag_path(dag_id) is not None)

    def _dag_path(self, dag_id: str) -> str | None:
        dag = self.scheduler.state.dags.get(dag_id) if self.scheduler.state else None
        return dag.path if dag and not dag.removed_at else None
