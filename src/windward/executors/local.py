"""The local executor: it starts this server's local worker, sends it all user code, and adopts those of others."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import NoReturn

from cryptography.fernet import Fernet

from windward.async_utils import service_group, to_daemon_thread
from windward.executors.attached_worker import POLL_SECONDS, WORKER_MODULE, AttachedWorker, LocalWorkerHost
from windward.model.errors import WindwardError
from windward.model.reasons import Failure
from windward.protocol import local_worker
from windward.protocol.jobs import LaunchJob, RunTrigger, Stop, TriggerJob
from windward.protocol.local_worker import JobOutcome, ShortJob
from windward.protocol.wire import Secrets
from windward.settings import runner_environment
from windward.worker.connection import Connection
from windward.worker.local_client import WorkerSetup, start_process
from windward.worker.node_dir import LocalWorkerDir
from windward.worker.supervisor.supervisor import ServerLink

log = logging.getLogger(__name__)

#: A worker is started at most this often, so that one which cannot run does not take all of the CPU.
RESTART_SECONDS = 1.0
#: On a shared database, another server of this home may leave a worker at any time.
SCAN_SECONDS = 2.0
#: How long a new leader waits to learn which triggers are running. After that, some may run twice.
ADOPT_SECONDS = 5.0
#: How long a stopping server waits for its idle worker to exit.
EXIT_SECONDS = 2.0


class LocalExecutor:
    """Runs user code in the server's own local worker, and serves every other local worker of the home."""

    def __init__(self, host: LocalWorkerHost) -> None:
        #: Called when a worker has ended whose triggers or watchers must be started again.
        self.on_triggers_lost: Callable[[], None] = lambda: None
        #: The node id of the worker that gets new launches. If the disk is full, that worker may not exist yet.
        self.worker_id = LocalWorkerDir.new_node_id()
        self._host = host
        self._workers: dict[str, AttachedWorker] = {}
        self._job_ids = itertools.count()
        #: What answers the requests of each short job that is running, by its id.
        self._links: dict[int, ServerLink] = {}
        self._is_closing = False

    @property
    def worker_ids(self) -> list[str]:
        """The node ids of the workers whose launches this executor will report, whatever happens to them."""
        return list({*self._workers, self.worker_id})

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start a worker and adopt the others. At the end of the block, those that still have work keep running."""
        async with service_group() as self._group:
            try:
                self._start_worker(delay=0)
                self._adopt_workers()
                if self._host.database_is_shared:
                    self._group.create_task(self._keep_adopting())
                yield
            finally:
                self._is_closing = True

    def launch(self, job: LaunchJob, holder: str, leased_since: float) -> None:
        """Send a launch to the worker that has its lease. If that is not running, the launch is reported later."""
        if worker := self._workers.get(holder):
            worker.notify(local_worker.StartLaunch(job, leased_since))

    def start_trigger(self, job: TriggerJob, epoch: int) -> None:
        """Start a trigger or a watcher, unless it is running."""
        if all(job.id not in worker.triggers for worker in self._workers.values()):
            if isinstance(job, RunTrigger):
                self._own.triggers.add(job.id)
            self._own.notify(local_worker.StartTrigger(job, epoch))

    def stop(self, order: Stop) -> None:
        """Stop a launch, a trigger or a watcher, if a local worker runs it."""
        for worker in self._workers.values():
            worker.triggers.discard(order.launch)
            worker.notify(order)

    def update_secrets(self) -> None:
        for worker in self._workers.values():
            worker.update_secrets()

    async def adopt_triggers(self, epoch: int) -> set[str]:
        """Take over the running triggers for a new leader, and return their ids."""

        async def adopt(worker: AttachedWorker) -> None:
            worker.triggers = set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ADOPT_SECONDS):
                    worker.triggers.update(await worker.request(local_worker.AdoptTriggers(epoch), list[str]) or ())

        await asyncio.gather(*map(adopt, self._workers.values()))
        return {trigger for worker in self._workers.values() for trigger in worker.triggers}

    async def run_short_job(self, job: ShortJob, secrets: Iterable[str], link: ServerLink) -> JobOutcome:
        """Run a job in the worker. If the worker dies meanwhile, try once more in the next."""
        job_id = next(self._job_ids)
        self._links[job_id] = link
        try:
            for _ in range(2):
                outcome: JobOutcome | None = await self._own.request(
                    local_worker.RunShortJob(job_id, job, Secrets(secrets)), JobOutcome
                )
                if outcome:
                    return outcome
            return JobOutcome(failure=Failure("NoProcess", "the local worker keeps dying; see the server's output"))
        except WindwardError as error:
            return JobOutcome(failure=Failure("NoProcess", str(error)))
        finally:
            del self._links[job_id]

    async def drain(self, *, stop_tasks: bool, only_own: bool) -> None:
        """Return once the workers have no launch left, and have delivered all results."""
        workers = [self._own] if only_own else self._workers.values()
        await asyncio.gather(*(worker.request(local_worker.Drain(stop_tasks)) for worker in workers))
        self._own.triggers.clear()

    async def close(self, *, has_launches: bool) -> None:
        """Tell the worker that it gets no more work, so that it exits after its last task. If it has none, wait."""
        self._is_closing = True
        if self._own.connection:
            self._own.connection.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_SECONDS):
                while not (has_launches or self._own.triggers or self._own.is_done):
                    await asyncio.sleep(POLL_SECONDS / 5)

    def _start_worker(self, delay: float) -> None:
        """Make a new worker the one that gets launches. They wait in its socket until its process has started."""
        settings, key = self._host.settings, Fernet.generate_key()
        try:
            with contextlib.ExitStack() as stack, contextlib.ExitStack() as on_error:
                folder, lock = LocalWorkerDir.create(settings.home, self.worker_id, self._host.cipher.encrypt(key))
                stack.enter_context(lock)
                on_error.callback(folder.delete)
                output = stack.enter_context(folder.output.open("ab"))
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                with folder.socket_address() as address:
                    listener.bind(address)
                listener.listen()
                ours, theirs = socket.socketpair()
                stack.enter_context(theirs)
                inherited = stack.pop_all()
                on_error.pop_all()
        except OSError as error:
            raise WindwardError(f"The local worker's folder cannot be made in {settings.home}: {error}.") from None
        setup = WorkerSetup(settings, self._host.database_is_shared, key.decode())

        async def run_process() -> None:
            try:
                with inherited:
                    if delay:
                        await asyncio.sleep(delay)
                    descriptors = theirs.fileno(), listener.fileno(), lock.fileno()
                    environment = runner_environment(settings)
                    process = start_process(WORKER_MODULE, setup, folder, descriptors, environment, output)
            except OSError as error:
                log.error("The local worker cannot be started: %s", error)
            else:
                await to_daemon_thread(process.wait)

        self._own = self._attach(folder)
        self._own.connect(ours, on_close=self._replace_worker)
        self._started_at = time.monotonic() + delay
        self._group.create_task(run_process())

    def _replace_worker(self, _: Connection) -> None:
        """Start another worker at once, so that no further lease goes to the one that has been lost."""
        if self._is_closing:
            return
        log.warning("The local worker has ended, or is stopping. Another one takes over.")
        self.worker_id = LocalWorkerDir.new_node_id()
        try:
            self._start_worker(delay=max(self._started_at + RESTART_SECONDS - time.monotonic(), 0))
        except WindwardError as error:
            log.error("%s No task starts until it can.", error)
            self._group.create_task(self._start_worker_later())

    async def _start_worker_later(self) -> None:
        """Try until the worker starts. It then gives back the leases that it got meanwhile, which costs no try."""
        while not self._is_closing:
            with contextlib.suppress(WindwardError):
                self._start_worker(delay=0)
                self.on_triggers_lost()
                return
            await asyncio.sleep(RESTART_SECONDS)

    def _adopt_workers(self) -> None:
        for folder in LocalWorkerDir.all_in(self._host.settings.home):
            if folder.info.node_id not in self._workers:
                self._attach(folder)

    async def _keep_adopting(self) -> NoReturn:
        while True:
            await asyncio.sleep(SCAN_SECONDS)
            self._adopt_workers()

    def _attach(self, folder: LocalWorkerDir) -> AttachedWorker:
        async def serve() -> None:
            await worker.run()
            del self._workers[worker.id]
            self.on_triggers_lost()

        worker = self._workers[folder.info.node_id] = AttachedWorker(self._host, folder, self._links)
        self._group.create_task(serve())
        return worker
