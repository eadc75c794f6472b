"""The triggerer: keep triggers running, in one process for each DAG file's tasks or each DAG's watchers."""

import asyncio
import json

from windward.model.errors import WindwardError
from windward.protocol.jobs import RunWatcher, StartTriggerer, Stop, TriggerJob
from windward.protocol.reports import TriggerFired, TriggerOutput
from windward.worker.supervisor.process import ProcessOutput, RunnerProcess
from windward.worker.supervisor.supervisor import Supervisor

#: Each trigger takes a thread and three descriptors.
MAX_PER_PROCESS = 200
#: A trigger whose process has died this often is taken to be the cause.
MAX_DEATHS = 3


class Triggerer:
    """Starts and stops triggers, and restarts those whose process has died."""

    def __init__(self, supervisor: Supervisor, group: asyncio.TaskGroup) -> None:
        self._supervisor, self._group = supervisor, group
        self._processes: dict[_TriggerProcess, asyncio.Task[None]] = {}

    @property
    def job_ids(self) -> list[str]:
        """The ids of the triggers that are running."""
        return [job_id for host in self._processes for job_id in host.jobs]

    def start(self, job: TriggerJob, deaths: int = 0) -> None:
        """Start a trigger, unless it is running. `deaths` is how often its process has died."""
        if any(job.id in host.jobs for host in self._processes):
            return
        # On its last try a trigger gets its own process, so that another trigger's crash cannot fail it.
        alone = deaths == MAX_DEATHS - 1
        wanted = job.host if isinstance(job, RunWatcher) else StartTriggerer(job.code, job.run.dialect)
        host = next((host for host in self._processes if not alone and host.has_room_for(wanted)), None)
        if not host:
            host = _TriggerProcess(self._supervisor, wanted, 1 if alone else MAX_PER_PROCESS)
            self._processes[host] = self._group.create_task(self._run_process(host))
        host.add(job, deaths)

    def stop(self, order: Stop) -> None:
        """Stop a trigger, if it runs here."""
        for host in self._processes:
            if order.launch in host.jobs:
                host.stop(order)

    def kill_all(self) -> None:
        """Kill all triggers without a report. They run again wherever the scheduler next starts them."""
        while self._processes:
            self._processes.popitem()[1].cancel()

    async def _run_process(self, host: "_TriggerProcess") -> None:
        """Run a trigger process until it ends, and restart or fail the triggers that it still had."""
        try:
            why = await host.run()
        finally:
            self._processes.pop(host, None)
        for job in host.jobs.values():
            # If we terminated the process to stop one trigger, that does not count against the others.
            deaths = host.deaths[job.id] if host.stopped else host.deaths[job.id] + 1
            if deaths >= MAX_DEATHS:
                error = json.dumps({"error": f"its process keeps dying ({why})"}).encode()
                self._supervisor.link.tell(TriggerFired(job.id, error))
            elif job.id not in host.stopped:
                self.start(job, deaths)
            elif isinstance(job, RunWatcher):
                self._supervisor.link.tell(TriggerFired(job.id, b""))


class _TriggerProcess:
    """One runner that hosts triggers. It ends with the last of them."""

    def __init__(self, supervisor: Supervisor, job: StartTriggerer, capacity: int) -> None:
        self.jobs: dict[str, TriggerJob] = {}
        self.stopped: set[str] = set()
        self.deaths: dict[str, int] = {}
        self._supervisor, self._job, self._capacity = supervisor, job, capacity
        self._outbox: asyncio.Queue[TriggerJob | Stop] = asyncio.Queue()
        self._logs: dict[str, ProcessOutput] = {}

    def has_room_for(self, wanted: StartTriggerer) -> bool:
        return self._job == wanted and 0 < len(self.jobs) < self._capacity

    def add(self, job: TriggerJob, deaths: int) -> None:
        self.jobs[job.id], self.deaths[job.id] = job, deaths
        self._outbox.put_nowait(job)

    def stop(self, order: Stop) -> None:
        self.stopped.add(order.launch)
        self._outbox.put_nowait(order)

    async def run(self) -> str:
        """Run the process until it has no triggers left or dies, and return how it ended."""
        output = self._supervisor.new_output(None)
        try:
            async with self._supervisor.runner(self._job, self._job.code.libraries, output) as process:
                sending = asyncio.create_task(self._send_messages(process))
                try:
                    await self._handle_reports(process, output)
                finally:
                    sending.cancel()
                await process.kill_tree()
                return str(output.failure_from_exit(process.status))
        except (OSError, WindwardError) as error:
            return str(error)
        finally:
            for log in self._logs.values():
                log.close()

    async def _send_messages(self, process: RunnerProcess) -> None:
        while True:
            order = await self._outbox.get()
            await process.send(order)
            if isinstance(order, Stop):
                grace = self._supervisor.settings.core.killed_task_cleanup_time
                asyncio.get_running_loop().call_later(grace, self._terminate_if_running, order.launch, process)

    def _terminate_if_running(self, job_id: str, process: RunnerProcess) -> None:
        """Terminate the process if a stopped trigger is still running, as one that blocks its event loop would be."""
        if job_id in self.jobs:
            process.terminate(1)

    async def _handle_reports(self, process: RunnerProcess, output: ProcessOutput) -> None:
        while self.jobs and (report := await self._supervisor.next_report(process, output)):
            if isinstance(report, TriggerOutput) and report.wait in self.jobs:
                self._output_of(report.wait, output).feed(report.text)
            elif isinstance(report, TriggerFired):
                if log := self._logs.pop(report.wait, None):
                    log.close()
                    await self._supervisor.logs.stored(self.jobs[report.wait].log)  # Before the task resumes.
                job = self.jobs.pop(report.wait)
                del self.deaths[report.wait]
                # Report a stopped watcher too: the scheduler cannot restart it until the old one has ended.
                if report.wait not in self.stopped or isinstance(job, RunWatcher):
                    self._supervisor.link.tell(report)
                self.stopped.discard(report.wait)

    def _output_of(self, job_id: str, shared: ProcessOutput) -> ProcessOutput:
        if job_id not in self._logs:
            job = self.jobs[job_id]
            log = self._supervisor.logs.open(job.log)
            secrets = [] if isinstance(job, RunWatcher) else job.secrets
            self._logs[job_id] = self._supervisor.new_output(log, secrets, within=shared)
        return self._logs[job_id]
