"""Run launches under leases: send their reports and logs, renew the leases, and stop a launch whose lease runs out."""

import asyncio
import contextlib
import fcntl
import itertools
import os
import secrets
import shutil
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

from msgspec.structs import replace

from windward.async_utils import wait_for_event
from windward.model.ids import digest
from windward.model.nodes import NodeKind
from windward.protocol.commands import WriteRequest
from windward.protocol.fork_server import WATCHDOG_VARIABLE
from windward.protocol.jobs import LaunchJob
from windward.protocol.reports import Interrupted, Report
from windward.protocol.task_api import FindTasks, GetExternalState, Query, Reply
from windward.protocol.worker_api import LAST_SERIAL, HeartbeatResponse, Progress, TaskMessage, TaskWrite
from windward.worker.supervisor.process_tree import kill_orphans
from windward.worker.supervisor.supervisor import Supervisor
from windward.worker.supervisor.task_supervisor import RunningTasks, TaskSupervisor

HEARTBEAT_SECONDS = 2.0
#: A heartbeat that takes longer counts as failed.
HEARTBEAT_TIMEOUT = 3.0
#: Seconds before a lease expires: SIGTERM, then SIGKILL, and the fork server's own SIGTERM if this process is frozen.
STOP_AHEAD, KILL_AHEAD, WATCHDOG_AHEAD = 10.0, 5.0, 6.0
#: Progress is held back this long, so that a quick task sends it with its result, in one request and one commit.
PROGRESS_DELAY_SECONDS = 0.1
#: How often a growing log is sent.
LOG_SECONDS = 0.4
MAX_LOG_BYTES_PER_MESSAGE = 1 << 20


@dataclass(frozen=True)
class NodeDir:
    """A node's credential and its folder in the Windward home, which is used to clean up after a restart."""

    folder: Path
    #: The credential with which the node holds leases. Servers store only its hash, `node_id`.
    secret: str

    @property
    def node_id(self) -> str:
        return digest(self.secret)

    @property
    def spool(self) -> Path:
        """The folder for the logs of running launches, with one subfolder for each launch."""
        return self.folder / "spool"


@contextlib.contextmanager
def acquire_node_dir(home: Path, kind: NodeKind) -> Iterator[NodeDir]:
    """Lock the first free node folder, after killing whatever its previous node left running."""
    for number in itertools.count():
        with _try_lock(home / "nodes" / f"{kind}-{number}") as node_dir:
            if node_dir:
                yield node_dir
                return


def stopped_node_ids(home: Path, kind: NodeKind) -> set[str]:
    """Return the ids of this home's nodes that have ended, after killing whatever they left running."""
    found = set()
    for folder in (home / "nodes").glob(f"{kind}-*"):
        with _try_lock(folder) as node_dir:
            if node_dir:
                found.add(node_dir.node_id)
    return found


@contextlib.contextmanager
def _try_lock(folder: Path) -> Iterator[NodeDir | None]:
    """Lock a node folder and clean up after its previous node. Yield None if a running node has it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(folder / "seat", os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="ascii") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
            return
        stored = file.read()
        if not stored:
            stored = secrets.token_hex()
            file.write(stored)
            file.flush()
        # A home that is copied to another machine, or mounted there, must not give two nodes the same id.
        node_dir = NodeDir(folder, digest(f"{stored} {socket.gethostname()} {os.fstat(file.fileno()).st_ino}"))
        kill_orphans(str(folder), {launch.name for launch in node_dir.spool.glob("*")}, grace=2)
        shutil.rmtree(node_dir.spool, ignore_errors=True)
        yield node_dir


class ServerClient(Protocol):
    """How a lease holder reaches the servers."""

    async def post(self, post: TaskMessage) -> Reply:
        """Send a message until it is answered, however long that takes. If the lease is over, the reply is an error."""

    async def heartbeat(self) -> HeartbeatResponse | None:
        """Send one heartbeat, which renews the node's leases. Return None if it fails or times out."""


def watchdog_env(lease_seconds: float) -> dict[str, str]:
    """Return the environment that makes a fork server kill its runners before their leases expire."""
    return {WATCHDOG_VARIABLE: str(lease_seconds - WATCHDOG_AHEAD)}


@dataclass
class _Lease:
    #: When the lease was last known to be ours, on the monotonic clock.
    renewed_at: float
    seconds: float


class LeaseHolder(RunningTasks):
    """Runs leased launches and sends heartbeats. If those fail, it stops each launch before another node may run it."""

    def __init__(
        self, client: ServerClient, node_dir: NodeDir, group: asyncio.TaskGroup, on_renewal: Callable[[], None]
    ) -> None:
        super().__init__(group)
        self._client, self._spool, self._on_renewal = client, node_dir.spool, on_renewal
        self._leases: dict[str, _Lease] = {}
        self._claiming: list[str] = []
        self._releasing: set[str] = set()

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

    def launch(
        self,
        job: LaunchJob,
        supervisor: Supervisor,
        since: float,
        lease_seconds: float,
        on_progress: Callable[[Progress], None] = lambda _: None,
    ) -> asyncio.Task[None]:
        """Start a launch whose lease this node holds. `since` is a monotonic time from before the lease began."""
        log = f"{job.id}/{uuid.uuid4().hex}.log"
        reporter = LaunchReporter(job.id, self._spool / log, self._client.post, on_progress)
        task = TaskSupervisor(supervisor.with_link(reporter, self._spool), replace(job, log=log))
        if job.id in self._releasing:  # A late commit confirmation: the scheduler will relaunch the task.
            task.stop("its lease has ended")
        self._leases[job.id] = _Lease(since, lease_seconds)
        return self._start(job.id, task, self._run(job.id, task, reporter))

    async def send_heartbeats(self) -> NoReturn:
        """Keep the node's leases renewed, until cancelled."""
        self._group.create_task(self._stop_before_expiry())
        while True:
            began = time.monotonic()
            await self._renew()
            await asyncio.sleep(began + HEARTBEAT_SECONDS - time.monotonic())

    async def _run(self, launch: str, task: TaskSupervisor, reporter: "LaunchReporter") -> None:
        # This process may have been frozen since it got the lease, and another node may be running the task by now.
        while time.monotonic() - self._leases[launch].renewed_at > HEARTBEAT_TIMEOUT and not task.is_stopped:
            if not await self._renew():
                await asyncio.sleep(HEARTBEAT_SECONDS)
        sending = self._group.create_task(reporter.send_periodically())
        try:
            await task.run()
        finally:
            sending.cancel()
            del self._leases[launch]
            shutil.rmtree(self._spool / launch, ignore_errors=True)

    async def _renew(self) -> bool:
        """Send a heartbeat and act on its response. Return whether it succeeded."""
        sent_at, running, claiming = time.monotonic(), dict(self._running), set(self._claiming)
        response = await self._client.heartbeat()
        if not response or time.monotonic() - sent_at > HEARTBEAT_TIMEOUT:
            return False
        self._on_renewal()
        for launch, task in running.items():
            if launch not in response.leases:
                task.stop("its lease has ended", 1)
                continue
            if why := response.leases[launch]:
                task.stop(why)
            if lease := self._leases.get(launch):
                lease.renewed_at = max(sent_at, lease.renewed_at)
        for launch in response.leases.keys() - running.keys() - claiming:
            if not self.has(launch):
                self._releasing.add(launch)
                self._group.create_task(self._release(launch))
        return True

    async def _release(self, launch: str) -> None:
        """Report a launch left from before a restart as interrupted. Its process was killed at start-up."""
        report = Interrupted(launch, "its supervisor died")
        await self._client.post(TaskMessage(launch=launch, serial=LAST_SERIAL, request=report))
        self._releasing.discard(launch)

    async def _stop_before_expiry(self) -> NoReturn:
        while True:
            await asyncio.sleep(0.5)
            for launch, lease in self._leases.items():
                remaining = lease.renewed_at + lease.seconds - time.monotonic()
                if remaining < STOP_AHEAD:
                    why = f"no server could be reached for {lease.seconds - STOP_AHEAD:g} s"
                    self._running[launch].stop(why, max(remaining - KILL_AHEAD, 0.1))


class LaunchReporter:
    """Sends a leased launch's reports, requests and log to the servers, as numbered messages that are applied once."""

    def __init__(
        self,
        launch: str,
        log: Path,
        send: Callable[[TaskMessage], Awaitable[Reply]],
        on_progress: Callable[[Progress], None],
    ) -> None:
        """Set up the reporter. It reads lines from the file `log`, so an outage uses disk space and not memory."""
        self._launch, self._log, self._send, self._on_progress = launch, log, send, on_progress
        self._serials, self._log_offset = itertools.count(1), 0
        self._progress: list[Progress] = []
        self._has_progress, self._lock = asyncio.Event(), asyncio.Lock()

    def tell(self, report: Report) -> None:
        assert isinstance(report, Progress), "all other reports wait for their reply"
        self._progress.append(report)
        self._has_progress.set()
        self._on_progress(report)

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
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
            await wait_for_event(self._has_progress, LOG_SECONDS)
            await asyncio.sleep(PROGRESS_DELAY_SECONDS)
            await self._flush(None)

    async def _flush(self, request: TaskWrite | None) -> Reply:
        """Send the pending progress and log, with the request in the last message, and return its reply."""
        async with self._lock:
            progress, self._progress = self._progress, []
            self._has_progress.clear()
            # A log that grows faster than it can be sent must not keep a request waiting for ever.
            end = self._log.stat().st_size if self._log.exists() else 0
            while (lines := self._read_log(end)) and self._log_offset < end:
                await self._send(self._next_message(lines, progress, None))
                progress = []
            if not (lines or progress or request):
                return Reply()
            return await self._send(self._next_message(lines, progress, request))

    def _next_message(self, lines: bytes, progress: list[Progress], request: TaskWrite | None) -> TaskMessage:
        serial = next(self._serials)
        return TaskMessage(launch=self._launch, serial=serial, log=lines, progress=progress, request=request)

    def _read_log(self, end: int) -> bytes:
        """Return the next part of the log, as whole lines, since the server masks them too."""
        if self._log_offset >= end:
            return b""
        with self._log.open("rb") as file:
            file.seek(self._log_offset)
            data = file.read(min(end - self._log_offset, MAX_LOG_BYTES_PER_MESSAGE))
        data = data[: data.rfind(b"\n") + 1] or data
        self._log_offset += len(data)
        return data
