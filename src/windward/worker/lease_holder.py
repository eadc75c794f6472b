"""Runs launches under leases: sends their reports and logs, renews the leases, and stops them before they expire."""

import asyncio
import contextlib
import itertools
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

from msgspec.structs import replace

from windward.protocol.commands import WriteRequest
from windward.protocol.fork_server import WATCHDOG_VARIABLE
from windward.protocol.jobs import LaunchJob
from windward.protocol.reports import Interrupted, Report
from windward.protocol.task_api import FindTasks, GetExternalState, Query, Reply
from windward.protocol.worker_api import LAST_SERIAL, HeartbeatResponse, Progress, TaskMessage, TaskWrite
from windward.worker.node_dir import NodeDir
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.task_supervisor import RunningTasks, TaskSupervisor

#: Nothing waits for progress, and a quick task's result saves it a request and a commit.
PROGRESS_DELAY_SECONDS = 0.1
LOG_SECONDS = 0.4
LOG_BYTES_PER_POST = 1 << 20


class LaunchReporter:
    def __init__(self, launch: str, log: Path, deliver: Callable[[TaskMessage], Awaitable[Reply]]) -> None:
        """`log` is where the supervisor writes, so an outage costs disk and no memory."""
        self.on_progress: Callable[[Progress], None] = lambda _: None
        self._launch, self._log, self._deliver = launch, log, deliver
        self._serials, self._shipped = itertools.count(1), 0
        self._told: list[Progress] = []
        self._has_told, self._turn = asyncio.Event(), asyncio.Lock()

    def tell(self, report: Report) -> None:
        assert isinstance(report, Progress), "all other reports wait for their answer"
        self._told.append(report)
        self._has_told.set()
        self.on_progress(report)

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        if isinstance(message, FindTasks | GetExternalState):  # The asker's own start may not be stored yet.
            await self._flush(None)
        if isinstance(message, Query):
            return await self._deliver(TaskMessage(launch=self._launch, serial=0, request=message))
        if not isinstance(message, TaskWrite):
            return Reply(error="Only a watcher may do that.")
        return await self._flush(message)

    async def keep_posting(self) -> NoReturn:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOG_SECONDS):
                    await self._has_told.wait()
            await asyncio.sleep(PROGRESS_DELAY_SECONDS)
            await self._flush(None)

    async def _flush(self, asked: TaskWrite | None) -> Reply:
        async with self._turn:
            told, self._told = self._told, []
            self._has_told.clear()
            # A log that grows faster than it can be sent must not keep a question waiting for ever.
            end = self._log.stat().st_size if self._log.exists() else 0
            while (lines := self._next_lines(end)) and self._shipped < end:
                await self._deliver(
                    TaskMessage(launch=self._launch, serial=next(self._serials), log=lines, progress=told)
                )
                told = []
            if not (lines or told or asked):
                return Reply()
            return await self._deliver(
                TaskMessage(launch=self._launch, serial=next(self._serials), log=lines, progress=told, request=asked)
            )

    def _next_lines(self, end: int) -> bytes:
        """Whole ones, since the server masks them too."""
        if self._shipped >= end:
            return b""
        with self._log.open("rb") as file:
            file.seek(self._shipped)
            data = file.read(min(end - self._shipped, LOG_BYTES_PER_POST))
        data = data[: data.rfind(b"\n") + 1] or data
        self._shipped += len(data)
        return data


HEARTBEAT_SECONDS = 2.0
#: A renewal that takes longer counts as failed.
HEARTBEAT_TIMEOUT = 3.0
#: Before a lease ends: TERM, then KILL, and in case this process is frozen, the warm parent's own TERM.
STOP_AHEAD, KILL_AHEAD, WATCHDOG_AHEAD = 10.0, 5.0, 6.0


class ServerClient(Protocol):
    """The servers, as a holder of leases sees them."""

    async def post(self, post: TaskMessage) -> Reply:
        """Returns once it is answered, however long that takes. If the lease is over, the reply is a refusal."""

    async def renew(self) -> HeartbeatResponse | None:
        """One try, of at most `RENEWAL_PATIENCE`."""


def watchdog_env(lease_seconds: float) -> dict[str, str]:
    """For the environment of a crew's runners."""
    return {WATCHDOG_VARIABLE: str(lease_seconds - WATCHDOG_AHEAD)}


@dataclass
class _Lease:
    #: When it was last known to be ours, on the monotonic clock.
    since: float
    seconds: float


class LeaseHolder(RunningTasks):
    def __init__(
        self, office: ServerClient, seat: NodeDir, group: asyncio.TaskGroup, on_renewal: Callable[[], None]
    ) -> None:
        super().__init__(group)
        self._office, self._seat, self._on_renewal = office, seat, on_renewal
        self._leases: dict[str, _Lease] = {}
        self._claiming: list[str] = []
        self._disowning: set[str] = set()

    @contextlib.contextmanager
    def claiming(self, launch: str) -> Iterator[None]:
        """Meanwhile its lease may be ours without a process, and must not be taken for one of a former life."""
        self._claiming.append(launch)
        try:
            yield
        finally:
            self._claiming.remove(launch)

    def has(self, launch: str) -> bool:
        return launch in self._watches or launch in self._claiming or launch in self._disowning

    def launch(
        self,
        job: LaunchJob,
        supervisor: Supervisor,
        since: float,
        lease_seconds: float,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> asyncio.Task[None]:
        """`since` is a time, on the monotonic clock, at which the lease had not begun yet."""
        log = f"{job.id}/{uuid.uuid4().hex}.log"
        link = LaunchReporter(job.id, self._seat.spool / log, self._office.post)
        link.on_progress = on_progress
        watch = TaskSupervisor(supervisor.with_link(link, self._seat.spool), replace(job, log=log))
        if job.id in self._disowning:  # Its commit was confirmed late, and the scheduler is about to start another.
            watch.stop("its lease has ended")
        self._leases[job.id] = _Lease(since, lease_seconds)
        return self._begin(job.id, watch, self._see_through(job.id, watch, link))

    async def send_heartbeats(self) -> NoReturn:
        self._group.create_task(self._stop_in_time())
        while True:
            began = time.monotonic()
            await self._renew()
            await asyncio.sleep(began + HEARTBEAT_SECONDS - time.monotonic())

    async def _see_through(self, launch: str, watch: TaskSupervisor, link: LaunchReporter) -> None:
        # This process may have been frozen since it got the lease, and another may be running the task by now.
        while time.monotonic() - self._leases[launch].since > HEARTBEAT_TIMEOUT and not watch.is_stopped:
            if not await self._renew():
                await asyncio.sleep(HEARTBEAT_SECONDS)
        posting = self._group.create_task(link.keep_posting())
        try:
            await watch.run()
        finally:
            posting.cancel()
            del self._leases[launch]
            shutil.rmtree(self._seat.spool / launch, ignore_errors=True)

    async def _renew(self) -> bool:
        asked_at, running, claiming = time.monotonic(), dict(self._watches), set(self._claiming)
        if not (renewal := await self._office.renew()) or time.monotonic() - asked_at > HEARTBEAT_TIMEOUT:
            return False
        self._on_renewal()
        for launch, (watch, _) in running.items():
            if why := renewal.leases.get(launch, "its lease has ended"):
                watch.stop(why, None if launch in renewal.leases else 1)
            if launch in renewal.leases and (lease := self._leases.get(launch)):
                lease.since = max(asked_at, lease.since)
        for launch in renewal.leases.keys() - running.keys() - claiming:
            if not self.has(launch):
                self._disowning.add(launch)
                self._group.create_task(self._disown(launch))
        return True

    async def _disown(self, launch: str) -> None:
        """It is from before a restart. Taking the seat has ended its process."""
        await self._office.post(
            TaskMessage(launch=launch, serial=LAST_SERIAL, request=Interrupted(launch, "its supervisor died"))
        )
        self._disowning.discard(launch)

    async def _stop_in_time(self) -> NoReturn:
        while True:
            await asyncio.sleep(0.5)
            for launch, lease in self._leases.items():
                if (left := lease.since + lease.seconds - time.monotonic()) < STOP_AHEAD:
                    why = f"no server could be reached for {lease.seconds - STOP_AHEAD:g} s"
                    self._watches[launch][0].stop(why, max(left - KILL_AHEAD, 0.1))
