"""Drives the scheduler in a running server: real time, real processes, and the inbox."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from datetime import UTC, datetime

from windward.executors.base import Executor
from windward.executors.local import LocalExecutor
from windward.model.errors import WindwardError
from windward.model.records import Callback, Launch
from windward.protocol.commands import SetPaused, Trigger
from windward.protocol.jobs import Consult, Examine
from windward.protocol.reports import Interrupted, Rendered, Report, Started
from windward.protocol.requests import FindTasks, Look, PushXCom, Query, Reply
from windward.scheduler import bell, offloading, queries, watching
from windward.scheduler.answers import answer
from windward.scheduler.courier import Courier
from windward.scheduler.folder import Folder
from windward.scheduler.messages import Actions, FromInbox, Message, Notice, Stopping
from windward.scheduler.owner import Scheduler
from windward.scheduler.step import Role
from windward.scheduler.tally import Tally
from windward.settings import Settings
from windward.store import inbox, records
from windward.store.database import Store, StoreUnavailableError
from windward.store.ownership import LeaseLostError
from windward.store.xcoms import InAFileError
from windward.supervisor.families import end_survivors
from windward.supervisor.supervisor import Supervisor
from windward.supervisor.triggers import Triggers

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
RETRY_SECONDS = 1.0
UNHURRIED_SECONDS = 0.05
#: How long a command waits for its DAG's file to load, and start-up for the folder, before going on without.
LOAD_PATIENCE = 5.0
STOP_PATIENCE = 12.0


class Server:
    """Whoever runs one must hold the lease."""

    def __init__(
        self, settings: Settings, store: Store, on_notice: Callable[[Notice], None], role: Role = Role.SERVER
    ) -> None:
        #: When the loop last came round with nothing wrong, on the monotonic clock.
        self.heartbeat = time.monotonic()
        self.trouble: str | None = None
        self.tally = Tally()
        self.scanned_at: Callable[[], datetime | None] = lambda: None
        self._settings, self._store, self._on_notice = settings, store, on_notice
        self._scheduler = Scheduler(store, settings, role)
        #: Every secret that is known here.
        self.masker = self._scheduler.masker
        #: When each file was last loaded.
        self.loaded_at = self._scheduler.loaded_at
        self._supervisor = Supervisor(settings, self, owner=str(settings.home), masker=self.masker)
        self._courier = Courier(store, settings, self.masker)
        self._wake = asyncio.Event()
        self._bell = asyncio.Event()
        self._taken_from_inbox: set[str] = set()
        self._consulting = asyncio.Semaphore(2 * settings.scheduler.parsing_processes)
        # Apart, since a check can take minutes, and no timetable should wait for that.
        self._examining = asyncio.Semaphore(settings.core.parallelism)

    async def run(self, stop: asyncio.Event, on_ready: Callable[[Folder], None]) -> None:
        """Schedule until `stop` is set. `on_ready` is called when the folder has loaded, but for slow files."""
        self._recover()
        self._supervisor.parents.warm_up()
        try:
            async with asyncio.TaskGroup() as group:
                with self._store.read() as tx:
                    folder = Folder(self._supervisor, group, self.ask, queries.stored_files(tx))
                self._group, self._folder, self.scanned_at = group, folder, lambda: folder.scanned_at
                executor = LocalExecutor(self._supervisor, group)
                group.create_task(self._schedule(executor, folder))
                services = [
                    group.create_task(self._keep_folder(folder, on_ready)),
                    group.create_task(self._serve_inbox(folder, group)),
                    group.create_task(self._courier.keep_sweeping()),
                ]
                await stop.wait()
                for service in services:
                    service.cancel()
                self.tell(Stopping())
                # If the database is away, results cannot be stored, and the next start runs those tasks again.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(STOP_PATIENCE):
                        await executor.shut_down()
                        await self.ask(Stopping())
                raise _StoppedError  # Cancels whatever else is left in the group.
        except* _StoppedError:
            pass
        finally:
            self._supervisor.parents.close()

    def tell(self, report: Report | Message) -> None:
        self._scheduler.submit(report)
        if isinstance(
            report, Started | Rendered
        ):  # Nothing waits for these, and a quick task's result saves their commit.
            asyncio.get_running_loop().call_later(UNHURRIED_SECONDS, self._wake.set)
        else:
            self._wake.set()

    async def ask(self, message: Query | Message) -> Reply:
        if isinstance(message, FindTasks | Look):  # The asker's own start may not be stored yet.
            await self.ask(Reply())
        while isinstance(message, Query):
            with contextlib.suppress(StoreUnavailableError):
                try:
                    return answer(self._store, message, read_files=False)
                except InAFileError:
                    return await self._courier.fetch(message)
            await asyncio.sleep(RETRY_SECONDS)
        while isinstance(message, PushXCom) and offloading.is_large(message.value):
            with contextlib.suppress(StoreUnavailableError):
                return await self._courier.push(message, self.ask)
            await asyncio.sleep(RETRY_SECONDS)
        if isinstance(message, Trigger) and not self._path_of(message.dag_id):  # Its file may still be loading.
            await self._folder.settle(LOAD_PATIENCE, until=lambda: self._path_of(message.dag_id) is not None)
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._scheduler.submit(message, lambda value: None if reply.done() else reply.set_result(value))
        self._wake.set()
        return await reply

    def _recover(self) -> None:
        """Whatever was running when the last server died is made dead for certain, and only then offered again."""
        with self._store.read() as tx:
            lost = [launch.id for launch in records.fetch(tx, Launch)]
            lost += [each.id for each in records.fetch(tx, Callback) if each.launch == each.id]
        end_survivors(str(self._settings.home), lost, grace=2)
        for launch in lost:
            self._scheduler.submit(Interrupted(launch, "the server died"))

    async def _schedule(self, executor: Executor, folder: Folder) -> None:
        triggers = Triggers(self._supervisor, self._group.create_task)
        while True:
            self._wake.clear()
            now = datetime.now(UTC)
            try:
                if self._scheduler.has_work(now):
                    self._act(self._scheduler.step(now), executor, triggers, folder)
            except LeaseLostError:
                raise
            except Exception as error:
                if self.trouble != str(error):
                    log.error("Scheduling waits: %s", error, exc_info=not isinstance(error, StoreUnavailableError))
                self.trouble = str(error)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self.heartbeat, self.trouble = time.monotonic(), None
            await self._rest()

    async def _rest(self) -> None:
        # No timer between messages: a chain would pay it once per task. Under load they pile up during
        # the commit, so batches grow just when that is needed.
        now, alarm = datetime.now(UTC), self._scheduler.next_alarm()
        seconds = min((alarm - now).total_seconds(), POLL_SECONDS) if alarm else POLL_SECONDS
        timer = asyncio.get_running_loop().call_later(0 if self._scheduler.has_work(now) else seconds, self._wake.set)
        await asyncio.sleep(0)
        await self._wake.wait()
        timer.cancel()

    def _act(self, actions: Actions, executor: Executor, triggers: Triggers, folder: Folder) -> None:
        for job in actions.launches:
            executor.launch(job)
        for trigger in actions.triggers:
            triggers.start(trigger)
        for order in actions.stops:
            executor.stop(order)
            triggers.stop(order)
        for question in actions.consultations:
            self._group.create_task(self._consult(question))
        for events in actions.examinations:
            self._group.create_task(self._examine(events))
        for path in actions.loads:
            folder.request(path)
        if actions.secrets_changed:
            folder.secrets_changed()
        for notice in actions.notices:
            self.tally.count(notice)
            self._on_notice(notice)

    async def _consult(self, question: Consult) -> None:
        async with self._consulting:
            self.tell(await self._supervisor.consult(question))

    async def _examine(self, question: Examine) -> None:
        async with self._examining:
            self.tell(await self._supervisor.examine(question))

    async def _keep_folder(self, folder: Folder, on_ready: Callable[[Folder], None]) -> None:
        await folder.scan()
        async with asyncio.TaskGroup() as group:
            group.create_task(watching.watch(folder, self._settings))
            await folder.settle(LOAD_PATIENCE / 2)
            on_ready(folder)

    async def _serve_inbox(self, folder: Folder, group: asyncio.TaskGroup) -> None:
        if (rung := bell.install(self._settings.home)) is not None:
            asyncio.get_running_loop().add_reader(rung, self._on_ring, rung)
        while True:
            self._bell.clear()
            with contextlib.suppress(StoreUnavailableError), self._store.read() as tx:
                for row, body, actor in inbox.waiting(tx, datetime.now(UTC)):
                    if row not in self._taken_from_inbox:
                        self._taken_from_inbox.add(row)
                        group.create_task(self._obey(FromInbox.of(row, body, actor), folder))
            self._supervisor.parents.tidy()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._bell.wait()

    def _on_ring(self, descriptor: int) -> None:
        os.read(descriptor, 4096)
        self._bell.set()

    async def _obey(self, message: FromInbox, folder: Folder) -> None:
        match message.command:
            case Trigger(dag_id=dag_id) | SetPaused(dag_ids=[dag_id]):
                with contextlib.suppress(WindwardError):
                    await self._freshen(dag_id, folder)
        await self.ask(message)
        self._taken_from_inbox.discard(message.row)

    async def _freshen(self, dag_id: str, folder: Folder) -> None:
        """People save a file and trigger it in one breath, and mean the file as they saved it."""
        await folder.scan()
        await folder.settle(LOAD_PATIENCE, until=lambda: self._path_of(dag_id) is not None)
        if (known := self._path_of(dag_id)) and (file := folder.files.get(known)):
            stale = folder.is_older_than(known, self._settings.scheduler.min_file_process_interval)
            if load := folder.load(known) if stale else file.loading:
                await asyncio.wait([load], timeout=LOAD_PATIENCE)

    def _path_of(self, dag_id: str) -> str | None:
        dag = self._scheduler.state.dags.get(dag_id) if self._scheduler.state else None
        return dag.path if dag and not dag.removed_at else None


class _StoppedError(Exception):
    pass
