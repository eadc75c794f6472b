"""A runner process as its supervisor sees it: its socket, output, timeout and exit status."""

import asyncio
import contextlib
import functools
import linecache
import os
import re
import signal
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

import msgspec
import psutil

from windward.logs.writer import LineSplitter
from windward.model.errors import WindwardError
from windward.model.reasons import Failure, StackFrame
from windward.protocol import jobs, reports, wire
from windward.protocol.commands import WriteRequest
from windward.protocol.fork_server import FilePreloaded, ProcessTags
from windward.protocol.jobs import SetTimeout
from windward.protocol.local_worker import JobResult
from windward.protocol.reports import CallbacksDone, Finished, NotStarted, Rendered, SensorSleeping, Started, Suspended
from windward.protocol.task_api import BeginPolicyImport, EndPolicyImport, MaskSecrets, MaskText, Query
from windward.secrets.masking import Masker
from windward.worker.supervisor import process_tree
from windward.worker.supervisor.fork_servers import (
    MAX_REPLACEMENTS,
    Child,
    ForkServerClient,
    ForkServerGoneError,
    ForkServerPool,
)
from windward.worker.supervisor.tree_signaller import TreeSignaller

RunnerReport = Started | Rendered | SetTimeout | SensorSleeping | Finished | Suspended | NotStarted | CallbacksDone
TriggerReport = reports.TriggerFired | reports.TriggerOutput
ForSupervisor = MaskSecrets | MaskText | BeginPolicyImport | EndPolicyImport
FromRunner = JobResult | FilePreloaded | RunnerReport | TriggerReport | ForSupervisor | Query | WriteRequest

#: A timeout is counted in steps of this length. If this process stalls, the late step still counts as only one.
STEP_SECONDS = 0.5
#: After a timer expires, messages that have already arrived get this long to be read.
CATCH_UP_SECONDS = 0.1
#: Once it has executed its file, a fork server has next to nothing left to do before it is ready.
PRELOADED_START_SECONDS = 10.0

_DECODER: msgspec.msgpack.Decoder[FromRunner] = wire.decoder(FromRunner)
_CHUNK = 1 << 16
#: How `faulthandler` prints a frame, which is all that a crashed or stuck interpreter can tell us.
_DUMPED_FRAME = re.compile(r'\s+File "(.+)", line (\d+) in (.+)')
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")


class RunnerProcess:
    """Exchanges messages with one runner, reads its output, and stops it with all that it started."""

    def __init__(
        self,
        child: Child,
        job: str,
        channel: socket.socket,
        output: int,
        on_output: Callable[[bytes], None],
        signaller: TreeSignaller,
    ) -> None:
        self._child = child
        self.pid, self._exited, self._fork_server = child
        #: The package whose cluster policies it is importing.
        self.importing_policies: str | None = None
        self._tags = ProcessTags(self.pid, job, os.fstat(output).st_ino)
        self._signaller = signaller
        self._loop = asyncio.get_running_loop()
        self._channel, self._output, self._on_output = channel, output, on_output
        self._buffer = bytearray()
        self._inbox: asyncio.Queue[FromRunner | None] = asyncio.Queue()
        #: The processes that the last signal reached.
        self._tree: set[psutil.Process] = set()
        self._sigterm: asyncio.Future[None] | None = None
        self._kill_timer: asyncio.TimerHandle | None = None
        self._timeout: Timeout | None = None
        #: When the supervisor began to handle the runner's last message. None once it has finished.
        self._handling_since: float | None = None
        self._received = 0
        #: How many messages the runner had sent when it was told to stop.
        self._sent_before_stop: int | None = None
        self._closed = False
        self._send_lock = asyncio.Lock()
        channel.setblocking(False)
        os.set_blocking(output, False)
        self._loop.add_reader(channel, self._read_channel)
        self._loop.add_reader(output, self._read_output)
        self._exited.add_done_callback(self._on_exit)

    @classmethod
    async def start(
        cls, pool: ForkServerPool, libraries: Sequence[str], job: str | None, on_output: Callable[[bytes], None]
    ) -> "RunnerProcess":
        """Start a runner with the libraries preloaded, or with none if that keeps failing.

        If `job` is None, the process is to preload a DAG file.
        """
        # Allow one extra try for an outdated fork server, and one for each replacement of the libraries.
        tries = [libraries] * (MAX_REPLACEMENTS + 2) if libraries else [libraries]
        for preloaded in [*tries, ()]:
            with contextlib.suppress(ForkServerGoneError):
                return await cls._try_to_start(functools.partial(pool.spawn, preloaded, job), pool, job, on_output)
        return await cls._try_to_start(functools.partial(pool.spawn, (), job), pool, job, on_output)

    @classmethod
    async def start_from(
        cls, server: ForkServerClient, pool: ForkServerPool, job: str, on_output: Callable[[bytes], None]
    ) -> "RunnerProcess":
        """Start a runner from the fork server of a DAG file, or raise ForkServerGoneError."""
        spawn = functools.partial(server.spawn, job, start_timeout=PRELOADED_START_SECONDS)
        return await cls._try_to_start(spawn, pool, job, on_output)

    @classmethod
    async def _try_to_start(
        cls,
        spawn: Callable[[int, int], Awaitable[Child]],
        pool: ForkServerPool,
        job: str | None,
        on_output: Callable[[bytes], None],
    ) -> "RunnerProcess":
        # Use a new socket for each try, since a dead fork server may have left a runner that holds the previous one.
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            channel, their_channel = socket.socketpair()
            ours.enter_context(channel)
            theirs.enter_context(their_channel)
            output, their_output = os.pipe()
            ours.callback(os.close, output)
            theirs.callback(os.close, their_output)
            child = await spawn(their_channel.fileno(), their_output)
            ours.pop_all()
        return cls(child, job or "", channel, output, on_output, pool.signaller)

    @property
    def status(self) -> int | None:
        """The exit status, once the runner has ended: negative for a signal, and None if its fork server was lost."""
        return self._exited.result()

    @property
    def was_told_to_stop(self) -> bool:
        """Whether `terminate` was called before the runner sent the message that was last received."""
        return self._sent_before_stop is not None and self._received > self._sent_before_stop

    @property
    def has_timeout(self) -> bool:
        return self._timeout is not None

    def set_timeout(self, seconds: float | None, on_expiry: Callable[[], None]) -> None:
        """Replace the runner's timeout. None removes it."""
        if self._timeout:
            self._timeout.cancel()
        self._timeout = None if seconds is None else Timeout(seconds, self._awaits_slow_reply, on_expiry)

    async def has_lost_fork_server(self) -> bool:
        """Return whether the fork server has ended. It stops its runners first, so their results do not count."""
        if not self._exited.done():
            await self._fork_server.ping()
        return self._exited.done() and self.status is None and self._fork_server.is_gone

    async def send(self, message: object) -> None:
        """Send a message to the runner. If it has died, `receive` reports that."""
        self._handling_since = None
        with contextlib.suppress(OSError):
            async with self._send_lock:
                await self._loop.sock_sendall(self._channel, wire.pack_frame(message))

    async def receive(self) -> FromRunner | None:
        """Return the next message, or None once the runner has ended and all that it sent has been read."""
        self._handling_since = None
        message = await self._inbox.get()
        self._handling_since = time.monotonic()
        self._received += 1
        return message

    def terminate(self, grace: float) -> None:
        """Send SIGTERM to the runner and all that it started, and SIGKILL after `grace` seconds."""
        if self._exited.done() or self._closed:
            return
        if not self._sigterm:
            self._read_channel()
            self._sent_before_stop = self._received + self._inbox.qsize()
            self._sigterm = self._signal(signal.SIGTERM)
        self._sigterm.add_done_callback(lambda _: self._kill_within(grace))

    async def kill_tree(self) -> None:
        """Kill the runner and all that it started, and return once they are dead."""
        await self._signal(signal.SIGKILL)
        while self._tree:
            await asyncio.sleep(0.002)
            await self._signal(signal.SIGKILL)
        await asyncio.shield(self._exited)

    def drain_output(self) -> None:
        """Read the output that is waiting, up to a limit, since a background process may never stop writing."""
        for _ in range(32):
            if not self._read_output():
                return

    def close(self) -> None:
        """Kill the runner's process group. A command that it ran has its own group, and may leave a daemon."""
        if not self._closed:
            self.drain_output()
            process_tree.kill_group(self.pid)
            self.detach()[1].close()

    def detach(self) -> tuple[Child, socket.socket]:
        """Stop supervising the process without ending it, and return it with its socket."""
        self._closed = True
        for timer in (self._kill_timer, self._timeout):
            if timer:
                timer.cancel()
        for descriptor in (self._channel.fileno(), self._output):
            self._loop.remove_reader(descriptor)
        os.close(self._output)
        return self._child, self._channel

    def _awaits_slow_reply(self) -> bool:
        return self._handling_since is not None and time.monotonic() - self._handling_since > jobs.SLOW_REPLY_SECONDS

    def _signal(self, number: signal.Signals) -> asyncio.Future[None]:
        return self._signaller.send(self._tags, number, self._tree)

    def _kill_within(self, seconds: float) -> None:
        """Have SIGKILL sent after that long, unless it is already due sooner."""
        if self._closed or (self._kill_timer and self._kill_timer.when() <= self._loop.time() + seconds):
            return
        if self._kill_timer:
            self._kill_timer.cancel()
        self._kill_timer = self._loop.call_later(seconds, self._signal, signal.SIGKILL)

    def _read_channel(self) -> bool:
        try:
            data = self._channel.recv(_CHUNK * 4)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._loop.remove_reader(self._channel)
        self._buffer += data
        try:
            for message in wire.unpack_frames(self._buffer, _DECODER):
                self._inbox.put_nowait(message)
        except (msgspec.DecodeError, WindwardError) as error:
            self._on_output(f"The process sent a message that cannot be read: {error}\n".encode())
            self._buffer.clear()
            self._signal(signal.SIGKILL)
        return bool(data)

    def _read_output(self) -> bool:
        try:
            data = os.read(self._output, _CHUNK)
        except BlockingIOError:
            return False
        if data:
            self._on_output(data)
        else:
            self._loop.remove_reader(self._output)
        return bool(data)

    def _on_exit(self, _: object) -> None:
        # Do not wait for end-of-file, since a background process may hold the stream open.
        if not self._closed:
            while self._read_channel():
                pass
            self._inbox.put_nowait(None)
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)  # Unblocks a send that nobody will read.


class Timeout:
    """A timeout for a runner that does not count time in which the supervisor was stalled or slow to reply."""

    def __init__(self, seconds: float, is_paused: Callable[[], bool], on_expiry: Callable[[], None]) -> None:
        self._is_paused, self._on_expiry = is_paused, on_expiry
        self._remaining = seconds
        self._start_step()

    def cancel(self) -> None:
        self._timer.cancel()

    def _start_step(self) -> None:
        step = min(self._remaining, STEP_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(step, self._end_step, step)

    def _end_step(self, step: float) -> None:
        if not self._is_paused():
            self._remaining -= step
        if self._remaining > 0:
            self._start_step()
        else:
            # The event loop may have stalled. Read any result that arrived meanwhile, which cancels the timer.
            self._timer = asyncio.get_running_loop().call_later(CATCH_UP_SECONDS, self._on_expiry)


class LineWriter(Protocol):
    """Where a runner's masked output goes, such as a `LogFile`."""

    def write(self, lines: list[str], unfinished: str = "") -> None: ...

    def close(self) -> None: ...


class ProcessOutput:
    """Masks a runner's output, writes it to the log, and keeps the last lines to explain a crash."""

    def __init__(self, masker: Masker, log: LineWriter | None, user_folders: Sequence[str]) -> None:
        self.masker = masker
        self._splitter = LineSplitter(masker)
        self._log = log
        self._user_folders = tuple(user_folders)
        self._recent: deque[str] = deque(maxlen=200)

    def feed(self, data: bytes) -> None:
        """Add a piece of the runner's output."""
        self._write(self._splitter.feed(data))

    def write_line(self, text: str) -> None:
        """Add a line from the supervisor."""
        self._write([*self._splitter.finish(), *self.masker.mask(text).splitlines()])

    def close(self) -> None:
        self._write(self._splitter.finish())
        if self._log:
            self._log.close()

    def last_lines(self) -> str:
        """Return the end of the output, with long lines truncated."""
        return "\n".join(self.masked_text(line, 1000) for line in self._recent).strip("\n")

    def masked(self, failure: Failure) -> Failure:
        """Return the failure with secrets masked and long texts truncated."""
        return failure.masked(lambda text: self.masker.mask(text)[:4096])

    def masked_text(self, text: str, limit: int, sent_limit: int | None = None) -> str:
        """Mask the text and truncate it to `limit`. If the runner cut it at `sent_limit`, mask a cut secret too."""
        was_truncated = sent_limit is not None and len(text) >= sent_limit
        masked = f"{self.masker.mask_start(text)[0]} ..." if was_truncated else self.masker.mask(text)
        return masked if len(masked) <= limit else f"{masked[: limit - 4]} ..."

    def masked_rendering(self, rendering: reports.Rendering) -> reports.Rendering:
        """Return the rendered fields and links with secrets masked and long texts truncated."""
        mask = functools.partial(self.masked_text, limit=reports.MAX_FIELD_KEPT, sent_limit=reports.MAX_FIELD_SENT)
        return reports.Rendering(
            {
                name: reports.RenderedField(mask(field.template), mask(field.rendered))
                for name, field in rendering.fields.items()
            },
            {mask(name): mask(url) for name, url in rendering.links.items()},
            {name: mask(template) for name, template in rendering.unrendered.items()},
        )

    def failure_with_stack(self, kind: str, message: str, fix: str = "") -> Failure:
        """Return a failure that points at the user's code, if the runner dumped its stack as it ended."""
        frames = []
        for match in filter(None, map(_DUMPED_FRAME.fullmatch, self._recent)):
            path = _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), match[1])
            if path.startswith(self._user_folders):
                linecache.checkcache(path)
                line = int(match[2])
                frames.append(StackFrame(path, line, match[3], linecache.getline(path, line).strip()))
        return self.masked(Failure(kind, message, tuple(frames[:10]), fix))

    def failure_from_exit(self, status: int | None) -> Failure:
        """Return the failure of a runner that ended without a result."""
        if status is None:
            return self.failure_with_stack("Lost", "its fork server died")
        if status >= 0:
            message = f"the process exited with status {status} before it had a result"
            return self.failure_with_stack("Exited", message, "Look for os._exit() or exit() in a library.")
        fix = "It may have run out of memory." if status == -signal.SIGKILL else ""
        return self.failure_with_stack("Killed", f"the process got signal {-status} ({signal.strsignal(-status)})", fix)

    def _write(self, lines: list[str]) -> None:
        self._recent.extend(lines)
        if self._log:
            self._log.write(lines, self._splitter.unfinished)
