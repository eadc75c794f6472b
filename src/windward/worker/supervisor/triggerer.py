"""Keeps triggers running, in processes that end with their last: one for a file's tasks, or a DAG's watchers."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from windward.model.errors import WindwardError
from windward.protocol import values
from windward.protocol.jobs import RunWatcher, StartTriggerer, Stop, TriggerJob
from windward.protocol.reports import TriggerFired, TriggerOutput
from windward.worker.supervisor.process import ProcessOutput, RunnerProcess
from windward.worker.supervisor.supervisor import Supervisor

#: Each takes a thread and three descriptors there.
MAX_PER_PROCESS = 200
#: A trigger whose process has died this often is taken to be the cause.
MAX_DEATHS = 3


class Triggerer:
    def __init__(self, supervisor: Supervisor, spawn: Callable[[Coroutine[Any, Any, None]], object]) -> None:
        self._supervisor, self._spawn = supervisor, spawn
        self._hosts: list[_Host] = []

    def start(self, job: TriggerJob, deaths: int = 0) -> None:
        """Starting one that is running already does nothing."""
        if any(job.id in host.jobs for host in self._hosts):
            return
        # Its last chance it gets alone, so that it cannot take the blame for a neighbour.
        alone = deaths == MAX_DEATHS - 1
        wanted = job.host if isinstance(job, RunWatcher) else StartTriggerer(job.code, job.run.dialect)
        host = next((each for each in self._hosts if not alone and each.takes(wanted)), None)
        if not host:
            self._hosts.append(host := _Host(self._supervisor, wanted, 1 if alone else MAX_PER_PROCESS))
            self._spawn(self._keep(host))
        host.add(job, deaths)

    def stop(self, order: Stop) -> None:
        for host in self._hosts:
            if order.launch in host.jobs:
                host.stop(order)

    async def _keep(self, host: "_Host") -> None:
        try:
            why = await host.run()
        finally:
            self._hosts.remove(host)
        for job in host.jobs.values():
            # If we ended the process ourselves, the others are not to blame.
            if (deaths := host.deaths[job.id] + (not host.stopped)) < MAX_DEATHS:
                if job.id not in host.stopped:
                    self.start(job, deaths)
                elif isinstance(job, RunWatcher):
                    self._supervisor.link.tell(TriggerFired(job.id, b""))
                continue
            self._supervisor.link.tell(
                TriggerFired(job.id, values.encode({"error": f"its process keeps dying ({why})"}))
            )


class _Host:
    def __init__(self, supervisor: Supervisor, job: StartTriggerer, room: int) -> None:
        self.jobs: dict[str, TriggerJob] = {}
        self.stopped: set[str] = set()
        self.deaths: dict[str, int] = {}
        self._supervisor, self._job, self._room = supervisor, job, room
        self._orders: asyncio.Queue[TriggerJob | Stop] = asyncio.Queue()
        self._logs: dict[str, ProcessOutput] = {}

    def takes(self, wanted: StartTriggerer) -> bool:
        return self._job == wanted and 0 < len(self.jobs) < self._room

    def add(self, job: TriggerJob, deaths: int) -> None:
        self.jobs[job.id], self.deaths[job.id] = job, deaths
        self._orders.put_nowait(job)

    def stop(self, order: Stop) -> None:
        self.stopped.add(order.launch)
        self._orders.put_nowait(order)

    async def run(self) -> str:
        """Returns when it has no triggers left, or else with why it died."""
        output = self._supervisor.output_to(None)
        try:
            async with self._supervisor.started(self._job, self._job.code.libraries, output) as process:
                sending = asyncio.create_task(self._send_orders(process))
                try:
                    await self._listen(process, output)
                finally:
                    sending.cancel()
                await process.eradicate()
                return str(output.death(process.status))
        except (OSError, WindwardError) as error:
            return str(error)
        finally:
            for log in self._logs.values():
                log.close()

    async def _send_orders(self, process: RunnerProcess) -> None:
        while True:
            order = await self._orders.get()
            await process.send(order)
            if isinstance(order, Stop):
                grace = self._supervisor.settings.core.killed_task_cleanup_time
                asyncio.get_running_loop().call_later(grace, self._give_up_on, order.launch, process)

    def _give_up_on(self, wait: str, process: RunnerProcess) -> None:
        """A trigger that blocks its loop cannot be stopped. Its process is, and the others start again."""
        if wait in self.jobs:
            process.terminate(1)

    async def _listen(self, process: RunnerProcess, output: ProcessOutput) -> None:
        while self.jobs and (news := await self._supervisor.next_news(process, output)):
            if isinstance(news, TriggerOutput) and news.wait in self.jobs:
                self._log_of(news.wait, output).feed(news.text)
            elif isinstance(news, TriggerFired):
                if log := self._logs.pop(news.wait, None):
                    log.close()
                    await self._supervisor.logs.stored(self.jobs[news.wait].log)  # Before its task goes on.
                job = self.jobs.pop(news.wait)
                del self.deaths[news.wait]
                # A watcher may be wanted again by now, and could not start beside itself.
                if news.wait not in self.stopped or isinstance(job, RunWatcher):
                    self._supervisor.link.tell(news)
                self.stopped.discard(news.wait)

    def _log_of(self, wait: str, shared: ProcessOutput) -> ProcessOutput:
        if wait not in self._logs:
            job = self.jobs[wait]
            log = self._supervisor.logs.open(job.log)
            secrets = [] if isinstance(job, RunWatcher) else job.secrets
            self._logs[wait] = self._supervisor.output_to(log, secrets, within=shared)
        return self._logs[wait]
