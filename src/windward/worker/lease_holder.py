"""Run launches under leases: send their reports and logs, renew the leases, and stop a launch whose lease runs out.

Local workers, Celery workers and pods all run their launches through this.
"""

import asyncio
import contextlib
import itertools
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NoReturn, Protocol

import msgspec
from msgspec.structs import replace

from windward.async_utils import wait_for_event
from windward.protocol import wire
from windward.protocol.commands import WriteRequest
from windward.protocol.fork_server import WATCHDOG_VARIABLE
from windward.protocol.jobs import LaunchJob, Stop
from windward.protocol.reports import Interrupted, NotStarted, Report, SensorSleeping, Started
from windward.protocol.task_api import FindTasks, GetExternalState, Query, Reply
from windward.protocol.worker_api import LAST_SERIAL, HeartbeatResponse, Progress, TaskMessage, TaskWrite
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.task_supervisor import TaskSupervisor

HEARTBEAT_SECONDS = 2.0
#: A heartbeat that takes longer counts as failed.
HEARTBEAT_TIMEOUT = 3.0
#: Seconds before a lease expires: SIGTERM, then SIGKILL, and the fork server's own SIGTERM if this process is frozen.
STOP_AHEAD, KILL_AHEAD, WATCHDOG_AHEAD = 10.0, 5.0, 6.0
#: When a worker is stopped, tasks get this long to finish, and then this long to clean up. Service managers allow 10 s.
FINISH_SECONDS, CLEAN_UP_SECONDS = 3, 5
#: Progress is held back this long, so that a quick task sends it with its result, in one request and one commit.
PROGRESS_DELAY_SECONDS = 0.05
#: How often a growing log is sent.
LOG_SECONDS = 0.4
MAX_LOG_BYTES_PER_MESSAGE = 1 << 20


class ServerClient(Protocol):
    """How a lease holder reaches the servers."""

    async def post(self, post: TaskMessage, /) -> Reply:
        """Send a message until it is answered, however long that takes. If the lease is over, the reply is an error."""

    async def heartbeat(self) -> HeartbeatResponse | None:
        """Send one heartbeat, which renews the node's leases. Return None if it fails or times out."""


def watchdog_env(lease_seconds: float) -> dict[str, str]:
    """Return the environment that makes a fork server kill its runners before their leases expire."""
    return {WATCHDOG_VARIABLE: str(lease_seconds - WATCHDOG_AHEAD)}


@dataclass
class _Launch:
    """A launch that runs here, and its lease."""

    supervisor: TaskSupervisor
    reporter: "LaunchReporter"
    #: When the lease was last known to be ours, on the monotonic clock.
    renewed_at: float
    lease_seconds: float
    #: If the lease ends, the task fails and no retry follows.
    is_last_try: bool
    extended_at: float = 0


class LeaseHolder:
    """Runs leased launches and sends heartbeats. If those fail, it stops each launch before another node may run it."""

    def __init__(
        self,
        client: ServerClient,
        spool: Path,
        group: asyncio.TaskGroup,
        on_renewal: Callable[[], None],
        *,
        is_local: bool = False,
        writes_logs: bool = False,
    ) -> None:
        """Set up a lease holder. Servers can read the `spool` of a local one, and may let it write their log files."""
        #: Called when a sensor starts or stops sleeping.
        self.on_change: Callable[[], None] = lambda: None
        self._client, self._spool, self._group, self._on_renewal = client, spool, group, on_renewal
        self._is_local, self._writes_logs = is_local, writes_logs
        self._running: dict[str, _Launch] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._claiming: list[str] = []
        self._releasing: set[str] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def sleeping_count(self) -> int:
        """How many of the launches are sensors that wait for their next poke."""
        return sum(launch.reporter.is_sleeping for launch in self._running.values())

    @contextlib.contextmanager
    def claiming(self, launch: str) -> Iterator[None]:
        """Mark a launch as being claimed, so that its lease is not mistaken for one from before a restart."""
        self._claiming.append(launch)
        try:
            yield
        finally:
            self._claiming.remove(launch)

    def has(self, launch: str) -> bool:
        """Return whether the launch is being claimed, run or released here."""
        return launch in self._running or launch in self._claiming or launch in self._releasing

    def launch(self, job: LaunchJob, supervisor: Supervisor, since: float, lease_seconds: float) -> asyncio.Task[None]:
        """Start a launch whose lease this node holds. `since` is a monotonic time from before the lease began."""
        log = None if self._writes_logs else self._spool / f"{job.id}.{uuid.uuid4().hex}"
        journal = Journal(self._spool, job.id) if self._is_local else None
        reporter = LaunchReporter(job.id, self._client.post, log, journal, self.on_change)
        if log:
            task = TaskSupervisor(supervisor.with_link(reporter, self._spool), replace(job, log=log.name))
        else:
            task = TaskSupervisor(supervisor.with_link(reporter), job)
        if job.id in self._releasing:  # A late commit confirmation: the scheduler will relaunch the task.
            task.stop("its lease has ended")
        is_last_try = job.task.try_number > job.task.max_tries
        self._running[job.id] = _Launch(task, reporter, since, lease_seconds, is_last_try)
        running = self._group.create_task(self._run(job.id))
        self._tasks.add(running)
        running.add_done_callback(self._tasks.discard)
        return running

    def stop(self, order: Stop) -> None:
        """Stop a launch, if it runs here."""
        if order.launch in self._running:
            self._running[order.launch].supervisor.stop(order.why)

    def stop_all(self, why: str, *, planned: bool = True, only_sleeping: bool = False) -> None:
        """Stop all launches, or only the sensors that wait for their next poke."""
        for launch in self._running.values():
            if launch.reporter.is_sleeping or not only_sleeping:
                launch.supervisor.stop(why, CLEAN_UP_SECONDS, planned=planned)

    def keep_last_tries_running(self) -> None:
        """Let the tasks that cannot be launched again outlast their leases, while no server is up to end those."""
        for launch in self._running.values():
            if launch.is_last_try and launch.reporter.has_started and not launch.reporter.is_sleeping:
                launch.extended_at = time.monotonic()
        self._on_renewal()

    async def shut_down(self, why: str, *, planned: bool = True) -> None:
        """Let the launches finish for a moment, stop the rest, and return when each has sent its last report."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=FINISH_SECONDS)
        while self._tasks:
            self.stop_all(why, planned=planned)
            await asyncio.wait(self._tasks)

    async def send_heartbeats(self) -> NoReturn:
        """Keep the node's leases renewed, until cancelled."""
        self._group.create_task(self._stop_before_expiry())
        while True:
            began = time.monotonic()
            await self._renew()
            await asyncio.sleep(began + HEARTBEAT_SECONDS - time.monotonic())

    async def _run(self, launch_id: str) -> None:
        launch = self._running[launch_id]
        # This process may have been frozen since it got the lease, and another node may be running the task by now.
        while time.monotonic() - launch.renewed_at > HEARTBEAT_TIMEOUT and not launch.supervisor.is_stopped:
            if not await self._renew():
                await asyncio.sleep(HEARTBEAT_SECONDS)
        sending = self._group.create_task(launch.reporter.send_periodically())
        try:
            await launch.supervisor.run()
        finally:
            sending.cancel()
            del self._running[launch_id]
        # If the worker is ending instead, whoever cleans up after it needs the files.
        launch.reporter.delete_files()

    async def _renew(self) -> bool:
        """Send a heartbeat and act on its response. Return whether it succeeded."""
        sent_at, running, claiming = time.monotonic(), dict(self._running), set(self._claiming)
        response = await self._client.heartbeat()
        if not response or time.monotonic() - sent_at > HEARTBEAT_TIMEOUT:
            return False
        self._on_renewal()
        for launch_id, launch in running.items():
            if launch_id not in response.leases:
                launch.supervisor.stop("its lease has ended", 1)
                continue
            if why := response.leases[launch_id]:
                launch.supervisor.stop(why)
            launch.renewed_at = max(sent_at, launch.renewed_at)
        for launch_id in response.leases.keys() - running.keys() - claiming:
            if not self.has(launch_id):
                self._releasing.add(launch_id)
                self._group.create_task(self._release(launch_id))
        return True

    async def _release(self, launch: str) -> None:
        """Report a launch that does not run here as interrupted. It never arrived, or is from before a restart."""
        report = Interrupted(launch, "it never reached its worker" if self._is_local else "its worker died")
        await self._client.post(TaskMessage(launch=launch, serial=LAST_SERIAL, request=report))
        self._releasing.discard(launch)

    async def _stop_before_expiry(self) -> NoReturn:
        while True:
            await asyncio.sleep(0.5)
            for launch in self._running.values():
                remaining = max(launch.renewed_at, launch.extended_at) + launch.lease_seconds - time.monotonic()
                if remaining < STOP_AHEAD:
                    why = f"no server could be reached for {launch.lease_seconds - STOP_AHEAD:g} s"
                    launch.supervisor.stop(why, max(remaining - KILL_AHEAD, 0.1))


def assume_started(launch: str) -> list[Progress]:
    """Return the reports for a launch that may have run user code, so that it is not repeated without a retry.

    A sensor that was last known to sleep may have woken since.
    """
    return [Started(launch=launch), SensorSleeping(launch, None)]


class Journal:
    """The file in a local worker's spool that says whether a launch has begun user code, in case the worker dies.

    It lets the task start without waiting for a commit, or for a server.
    """

    def __init__(self, spool: Path, launch: str) -> None:
        self._path, self._launch = spool / launch, launch
        self._reports: dict[type, Progress] = {}

    def record(self, report: Started | SensorSleeping) -> bool:
        """Keep the report in place of an earlier one of its kind. Return False if the disk is full."""
        self._reports[type(report)] = replace(report, snapshot=None) if isinstance(report, Started) else report
        try:
            self._path.write_bytes(wire.encode(list(self._reports.values())))
        except OSError:
            return False
        return True

    def read(self) -> list[Progress]:
        """Return the reports that were recorded. If the file is damaged, assume that user code was running."""
        try:
            reports: list[Progress] = wire.decode(self._path.read_bytes(), list[Progress])
        except FileNotFoundError:
            return []
        except (OSError, msgspec.DecodeError):
            return assume_started(self._launch)
        return reports

    def delete(self) -> None:
        if self._reports:
            self._path.unlink(missing_ok=True)


class LaunchReporter:
    """Sends a leased launch's reports, requests and log to the servers, as numbered messages that are applied once."""

    def __init__(
        self,
        launch: str,
        send: Callable[[TaskMessage], Awaitable[Reply]],
        log: Path | None,
        journal: Journal | None,
        on_sleep_change: Callable[[], None],
    ) -> None:
        """Set up the reporter. It reads lines from the file `log`, so an outage uses disk space and not memory."""
        self.has_started = self.is_sleeping = False
        self._launch, self._send, self._log, self._journal = launch, send, log, journal
        self._on_sleep_change = on_sleep_change
        self._serials, self._log_offset = itertools.count(1), 0
        self._progress: list[Progress] = []
        self._has_progress, self._lock = asyncio.Event(), asyncio.Lock()

    def tell(self, report: Report) -> None:
        assert isinstance(report, Progress), "all other reports wait for their reply"
        self._record(report)
        self._queue(report)

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        if isinstance(message, Progress):
            # User code follows, so a server must learn of this even if the worker dies the next moment.
            reply = Reply()
            if self._record(message):
                self._queue(message)
            else:
                reply = await self._flush(message)
            self.has_started = True
            return reply
        if isinstance(message, FindTasks | GetExternalState):  # The task's own start may not be stored yet.
            await self._flush(None)
        if isinstance(message, Query):
            return await self._send(TaskMessage(launch=self._launch, serial=0, request=message))
        if not isinstance(message, TaskWrite):
            return Reply(error="A task cannot send this request. Only an asset watcher can.")
        return await self._flush(message)

    async def send_periodically(self) -> NoReturn:
        """Send new progress and log lines, until cancelled."""
        while True:
            await wait_for_event(self._has_progress, LOG_SECONDS if self._log else None)
            await asyncio.sleep(PROGRESS_DELAY_SECONDS)
            await self._flush(None)

    def delete_files(self) -> None:
        with contextlib.suppress(OSError):
            if self._journal:
                self._journal.delete()
            if self._log:
                self._log.unlink()

    def _record(self, report: Progress) -> bool:
        """Note whether a sensor sleeps, and return whether the report has been written to the journal."""
        if isinstance(report, SensorSleeping) and self.is_sleeping != (report.interval is not None):
            self.is_sleeping = not self.is_sleeping
            self._on_sleep_change()
        elif not isinstance(report, Started):
            return False
        return bool(self._journal and self._journal.record(report))

    def _queue(self, report: Progress) -> None:
        self._progress.append(report)
        self._has_progress.set()

    async def _flush(self, last: TaskWrite | Progress | None) -> Reply:
        """Send the pending progress and log, with `last` in the last message, and return its reply."""
        async with self._lock:
            progress, self._progress = self._progress, []
            self._has_progress.clear()
            if isinstance(last, Progress):
                progress, last = [*progress, last], None
            elif isinstance(last, Interrupted | NotStarted) and self._journal:
                # No one sees the reply to a message from the outbox, so the start may not have been stored.
                progress += self._journal.read()
            # A log that grows faster than it can be sent must not keep a request waiting for ever.
            end = self._log.stat().st_size if self._log and self._log.exists() else 0
            while (lines := self._read_log(end)) and self._log_offset < end:
                await self._send_together(lines, progress, None)
                progress = []
            if not (lines or progress or last):
                return Reply()
            return await self._send_together(lines, progress, last)

    async def _send_together(self, lines: bytes, progress: list[Progress], request: TaskWrite | None) -> Reply:
        """Send one message. If it fails, send its progress again, which must not be lost for another part's fault."""
        reply = await self._send(self._next_message(lines, progress, request))
        if reply.error is not None and (request or len(progress) > 1):
            for report in progress:
                await self._send(self._next_message(b"", [report], None))
        return reply

    def _next_message(self, lines: bytes, progress: list[Progress], request: TaskWrite | None) -> TaskMessage:
        serial = next(self._serials)
        return TaskMessage(launch=self._launch, serial=serial, log=lines, progress=progress, request=request)

    def _read_log(self, end: int) -> bytes:
        if not self._log or self._log_offset >= end:
            return b""
        with self._log.open("rb") as file:
            lines = read_whole_lines(file, self._log_offset, end)
        self._log_offset += len(lines)
        return lines


def read_whole_lines(file: BinaryIO, start: int, end: int) -> bytes:
    """Return the part of a log for one message. It ends at a line's end if it can, as the server masks it too."""
    data = os.pread(file.fileno(), min(end - start, MAX_LOG_BYTES_PER_MESSAGE), start)
    return data[: data.rfind(b"\n") + 1] or data
