"""Start and replace fork servers: interpreters that have imported what a DAG file needs, and fork a runner per job."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from windward.code_copy import python_command
from windward.model.errors import WindwardError
from windward.protocol import fork_server as protocol, wire
from windward.worker.supervisor import process_tree
from windward.worker.supervisor.tree_signaller import TreeSignaller

log = logging.getLogger(__name__)

IDLE_SECONDS = 300
MAX_FORK_SERVERS = 8
#: The fork servers of DAG files end sooner. Those used longest ago also end when there are too many, or too large.
FILE_IDLE_SECONDS = 30
MAX_PRELOADED_FILES, MAX_PRELOADED_BYTES = 32, 512 << 20
#: Libraries that a job can do without get a fork server once this many jobs have wanted them in this time.
MIN_DEMAND, DEMAND_SECONDS = 3, 60
#: Libraries are imported again after this long, since files that their compiled code reads cannot all be tracked.
MAX_AGE_SECONDS = 600
#: How many times a failed preload is retried with the libraries' dependencies, before nothing is preloaded.
MAX_REPLACEMENTS = 3
#: A fork server that is in use is checked this often, and is replaced once it has been silent for this many checks.
#: Counting checks leaves out any time for which this process was itself stalled.
CHECK_SECONDS, MAX_SILENT_CHECKS = 1.0, 10

_DECODER = wire.decoder(protocol.FromForkServer)
_UNRESPONSIVE = "the fork server does not answer"


class Child(NamedTuple):
    """A runner that a fork server has started."""

    pid: int
    #: Its exit status. None if the fork server dies first, kills it, or is unresponsive when it ends.
    exited: asyncio.Future[int | None]
    fork_server: "ForkServerClient"


class ForkServerGoneError(WindwardError):
    """The fork server has exited, is outdated or is unresponsive. The next request gets another."""


class ForkServerClient:
    """Sends requests to one fork server process."""

    def __init__(
        self, control: socket.socket, process: psutil.Process, inputs: protocol.ImportInputs, expires_at: float
    ) -> None:
        self.used_at, self.expires_at = time.monotonic(), expires_at
        #: How many fork servers before this one have failed to preload its libraries.
        self.replacements = 0
        self._control, self._process = control, process
        self.is_gone = self.was_ready = self.is_outdated = False
        self.cannot_preload: protocol.CannotPreload | None = None
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._in_flight = asyncio.Semaphore(16)  # Few enough to fit in the socket buffer, so sends never block.
        self._status: int | None = None
        self._callers = self._silent_checks = 0
        #: An unresponsive fork server is killed only once it is idle, so that the tasks which are running can finish.
        self._is_unresponsive = False
        self._check_timer: asyncio.TimerHandle | None = None
        self._spawns: deque[asyncio.Future[Child]] = deque()
        self._pings: deque[asyncio.Event] = deque()
        self._children: dict[int, asyncio.Future[int | None]] = {}
        self._buffer = bytearray()
        self._control.setblocking(False)
        self._loop.add_reader(self._control, self._read)
        self._sending_inputs = self._loop.create_task(self._send_inputs(inputs))

    @classmethod
    def start(
        cls, libraries: Sequence[str], environment: Mapping[str, str], replaced: "ForkServerClient | None" = None
    ) -> "ForkServerClient":
        """Start a fork server process. `replaced` is an earlier one whose preload failed and chose `libraries`."""
        # The choice of these libraries holds only while the files that led to it are unchanged.
        inputs = replaced.cannot_preload.inputs if replaced and replaced.cannot_preload else site_packages()
        control, theirs = socket.socketpair()
        with theirs:
            # In its own session, the fork server survives a kill of our process group and can kill its runners.
            process = psutil.Popen(
                python_command("windward.runner", "parent", str(theirs.fileno()), *libraries),
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        server = cls(control, process, inputs, time.monotonic() + MAX_AGE_SECONDS if libraries else math.inf)
        server.replacements = replaced.replacements + 1 if replaced else 0
        return server

    @property
    def is_usable(self) -> bool:
        return not (self.is_gone or self.is_outdated) and time.monotonic() < self.expires_at

    @property
    def is_idle(self) -> bool:
        return not self._children and not self._callers

    async def spawn(self, job: str | None, channel: int, output: int, start_timeout: float) -> Child:
        """Start a runner for a job, with the descriptors of its socket and its output pipe.

        If `job` is None, the process is to preload a DAG file.
        """
        request = protocol.PRELOAD + b"\0" if job is None else protocol.SPAWN + bytes([len(job)]) + job.encode()
        self.used_at = time.monotonic()
        self._callers += 1
        try:
            if not self._ready.is_set():
                async with asyncio.timeout(start_timeout):
                    await self._ready.wait()
            async with self._in_flight:
                if self.is_gone:
                    raise ForkServerGoneError(f"the fork server exited with status {self._status}")
                if self._is_unresponsive:
                    raise ForkServerGoneError(_UNRESPONSIVE)
                socket.send_fds(self._control, [request], [channel, output])
                self._spawns.append(self._loop.create_future())
                self._schedule_check()
                return await self._spawns[-1]
        except (TimeoutError, ConnectionError) as error:
            self.close()
            raise ForkServerGoneError(str(error) or "the fork server did not start in time") from None
        finally:
            self._callers -= 1

    async def ping(self) -> None:
        """Return once the fork server has answered, has exited, or is found to be unresponsive."""
        async with self._in_flight:
            if not self.is_gone:
                await self._send_ping().wait()

    def retire(self) -> None:
        """Give it no more jobs. The pool closes it after its last runner."""
        self.is_outdated = True

    def reset_watchdog(self) -> None:
        """Tell the fork server that the leases of its runners have been renewed."""
        with contextlib.suppress(OSError):  # The fork server has exited, or already has unread renewals.
            if self._children:
                self._control.send(protocol.RENEWED)

    def close(self) -> None:
        """Kill the fork server, and wake everything that waits for it."""
        if self.is_gone:
            return
        self.is_gone = True
        self._sending_inputs.cancel()
        if self._check_timer:
            self._check_timer.cancel()
        self._loop.remove_reader(self._control)
        self._loop.remove_writer(self._control)
        self._control.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        if isinstance(self._process, psutil.Popen):  # A file's fork server is reaped by the one that forked it.
            self._status = self._process.wait()
        for event in (self._ready, *self._pings):
            event.set()
        while self._spawns:
            self._answer_spawn(ForkServerGoneError("the fork server exited while it was starting a process"))
        for exited in self._children.values():
            exited.set_result(None)
        self._children.clear()

    async def _send_inputs(self, inputs: protocol.ImportInputs) -> None:
        with contextlib.suppress(OSError):  # `_read` notices that the fork server is gone.
            await self._loop.sock_sendall(self._control, wire.pack_frame(inputs))

    def _send_ping(self) -> asyncio.Event:
        answered = asyncio.Event()
        self._pings.append(answered)
        # `_read` handles a lost connection, and a full buffer means that the fork server is about to be replaced.
        with contextlib.suppress(ConnectionError, BlockingIOError):
            self._control.send(protocol.PING)
        self._schedule_check()
        return answered

    def _schedule_check(self) -> None:
        self._check_timer = self._check_timer or self._loop.call_later(CHECK_SECONDS, self._check_responsive)

    def _check_responsive(self) -> None:
        """Count one more check without an answer, and stop waiting for the fork server after too many."""
        self._check_timer = None
        if not (self._children or self._spawns or self._pings):
            return
        self._silent_checks += 1
        if self._silent_checks > MAX_SILENT_CHECKS:
            self._stop_waiting()
        elif not self._pings:
            self._send_ping()
        self._schedule_check()

    def _stop_waiting(self) -> None:
        """Answer for an unresponsive fork server: fail its requests, and report the runners that have ended."""
        if not self._is_unresponsive:
            log.warning("Fork server %d does not answer. Another one will start the next tasks.", self._process.pid)
        self._is_unresponsive = self.is_outdated = True
        for request in self._spawns:
            # If the fork server does start this runner later, the runner finds its socket closed, and gets no job.
            if not request.done():
                request.set_exception(ForkServerGoneError(_UNRESPONSIVE))
        for answered in self._pings:
            answered.set()
        for pid in [pid for pid in self._children if process_tree.has_exited(pid)]:
            self._children.pop(pid).set_result(None)

    def _read(self) -> None:
        self._silent_checks = 0
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._control.recv(1 << 16)
        self._buffer += data
        for message in wire.unpack_frames(self._buffer, _DECODER):
            self._handle(message)
        if not data:
            self.close()

    def _handle(self, message: protocol.FromForkServer) -> None:
        match message:
            case protocol.Ready():
                self.was_ready = True
                self._ready.set()
            case protocol.Pong():
                self._pings.popleft().set()
            case protocol.CannotPreload():
                self.cannot_preload = message
            case protocol.Exited(pid, status) if pid in self._children:
                self._children.pop(pid).set_result(status)
            case protocol.Spawned(pid):
                self._children[pid] = self._loop.create_future()
                self._answer_spawn(Child(pid, self._children[pid], self))
            case protocol.NotSpawned(why):
                self._answer_spawn(OSError(why))
            case protocol.Outdated():
                self.is_outdated = True
                self._answer_spawn(ForkServerGoneError("installed packages, or files that they read, keep changing"))

    def _answer_spawn(self, answer: Child | Exception) -> None:
        request = self._spawns.popleft()
        if request.done():  # The request was cancelled or has failed. Its runner sees a closed socket, and exits.
            return
        if isinstance(answer, Exception):
            request.set_exception(answer)
        else:
            request.set_result(answer)


class ForkServerPool:
    """Keeps one fork server for each set of libraries in use, one with no libraries, and those of DAG files."""

    def __init__(self, environment: Mapping[str, str], import_timeout: float) -> None:
        self.signaller = TreeSignaller()
        self._environment = environment
        self._import_timeout = import_timeout
        #: The fork server for each set of libraries. A server whose preload failed is kept until it expires.
        self._current: dict[tuple[str, ...], ForkServerClient] = {}
        #: The fork servers of DAG files, each with the bytes of memory that it does not share.
        self._preloaded_files: dict[ForkServerClient, int] = {}
        #: Fork servers that get no more jobs, but may still have runners.
        self._retired: list[ForkServerClient] = []
        self._logged_modules: set[str] = set()
        #: The tasks that are preloading DAG files. `close` cancels them.
        self.preloads: set[asyncio.Task[None]] = set()
        #: How many jobs have wanted each set of libraries that they can do without, since the given time.
        self._demand: Counter[tuple[str, ...]] = Counter()
        self._demand_since = time.monotonic()

    def warm_up(self) -> None:
        """Start the fork server that has no libraries, ahead of the first job."""
        self._server_for(())

    def is_ready_for(self, libraries: Sequence[str]) -> bool:
        """Return whether a fork server has libraries that a job can do without. If they are in demand, start one.

        The job does not wait for that, since it can import them faster than a new fork server.
        """
        key, now = tuple(libraries), time.monotonic()
        if now - self._demand_since > DEMAND_SECONDS:
            self._demand, self._demand_since = Counter(), now
        self._demand[key] += 1
        current = self._current.get(key)
        if self._demand[key] < MIN_DEMAND and not (current and current.is_usable):
            return False
        server = self._server_for(key)
        return server.was_ready and server is not self._current.get(())

    async def spawn(self, libraries: Sequence[str], job: str | None, channel: int, output: int) -> Child:
        """Start a runner. After a ForkServerGoneError, the next call uses fewer libraries if they were the cause."""
        server = self._server_for(tuple(libraries))
        is_plain = server is self._current.get(())
        return await server.spawn(job, channel, output, max(self._import_timeout, 60 if is_plain else 0))

    def add_preloaded_file(self, child: Child, control: socket.socket) -> ForkServerClient:
        """Return a client for a process that has preloaded a DAG file."""
        expires_at = min(child.fork_server.expires_at, time.monotonic() + MAX_AGE_SECONDS)
        try:
            process = psutil.Process(child.pid)
            size = process.memory_full_info().uss
        except psutil.Error as error:
            control.close()
            raise ForkServerGoneError(str(error)) from None
        server = ForkServerClient(control, process, protocol.ImportInputs({}, {}), expires_at)
        # This also happens if its parent is lost, after which it would be outside the worker's process tree.
        child.exited.add_done_callback(lambda _: server.retire())
        self._preloaded_files[server] = size
        self._retire_preloaded_files()
        return server

    def reset_watchdogs(self) -> None:
        """Tell the fork servers that the leases of their runners have been renewed."""
        for server in (*self._current.values(), *self._preloaded_files, *self._retired):
            server.reset_watchdog()

    def close_idle(self) -> None:
        """Free the memory of fork servers that are no longer needed."""
        now = time.monotonic()
        running = [libraries for libraries, server in self._current.items() if libraries and not server.is_gone]
        running.sort(key=lambda libraries: self._current[libraries].used_at, reverse=True)
        surplus = running[MAX_FORK_SERVERS:]
        for libraries, server in list(self._current.items()):
            if libraries and server.is_idle and (libraries in surplus or now - server.used_at > IDLE_SECONDS):
                self._retired.append(self._current.pop(libraries))
        self._retire_preloaded_files()
        for server in self._retired:
            if server.is_idle:
                server.close()
        self._retired = [server for server in self._retired if not server.is_gone]

    def close(self) -> None:
        for task in self.preloads:
            task.cancel()
        for server in (*self._current.values(), *self._preloaded_files, *self._retired):
            server.close()

    def _retire_preloaded_files(self) -> None:
        now, total_bytes = time.monotonic(), 0
        for position, server in enumerate(sorted(self._preloaded_files, key=lambda server: -server.used_at)):
            total_bytes += self._preloaded_files[server]
            is_surplus = position >= MAX_PRELOADED_FILES or (position > 0 and total_bytes > MAX_PRELOADED_BYTES)
            if is_surplus or not server.is_usable or now - server.used_at > FILE_IDLE_SECONDS:
                server.retire()
                total_bytes -= self._preloaded_files.pop(server)
                self._retired.append(server)

    def _server_for(self, libraries: tuple[str, ...]) -> ForkServerClient:
        """Return the fork server that has as many of the libraries as can be preloaded, starting it if needed."""
        server = self._current.get(libraries)
        if server and not server.is_outdated and time.monotonic() < server.expires_at:
            if not server.is_gone:
                return server
            if libraries and not server.was_ready:
                return self._replacement_for(libraries, server)
        if server:
            self._retired.append(self._current.pop(libraries))
        self.close_idle()
        self._current[libraries] = ForkServerClient.start(libraries, self._environment)
        return self._current[libraries]

    def _replacement_for(self, libraries: tuple[str, ...], failed: ForkServerClient) -> ForkServerClient:
        report = failed.cannot_preload
        if report is None:  # The fork server died or hung without naming a module, so preload nothing.
            return self._server_for(())
        for module, why in report.volatile.items():
            if module not in self._logged_modules:
                self._logged_modules.add(module)
                log.info("Each task imports %s for itself, because it %s when it is imported.", module, why)
        if not report.instead or failed.replacements == MAX_REPLACEMENTS:
            return self._server_for(())
        self._current[libraries] = ForkServerClient.start(report.instead, self._environment, failed)
        return self._current[libraries]


def site_packages() -> protocol.ImportInputs:
    """Return the folders of installed packages, which change whenever a package is installed or removed."""
    folders = [entry for entry in sys.path if os.path.basename(entry) in ("site-packages", "dist-packages")]
    return protocol.ImportInputs({folder: protocol.file_stamp(folder) for folder in folders}, {})
