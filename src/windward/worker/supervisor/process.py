"""A runner process as its supervisor sees it: its socket, output, timeout and exit status."""

import asyncio
import contextlib
import linecache
import os
import re
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence

import msgspec
import psutil

from windward.logs.writer import LineSplitter, LogFile
from windward.model.errors import WindwardError
from windward.model.reasons import Failure, StackFrame
from windward.protocol import wire
from windward.protocol.commands import WriteRequest
from windward.protocol.fork_server import ProcessTags
from windward.protocol.jobs import (
    SLOW_REPLY_SECONDS,
    DetectedDialects,
    FilterResult,
    ParseResult,
    PolicyCheckResult,
    SetTimeout,
    TimetableResult,
)
from windward.protocol.reports import (
    MAX_FIELD_KEPT,
    MAX_FIELD_SENT,
    CallbacksDone,
    ConnectionTestResult,
    Finished,
    NotStarted,
    Rendered,
    RenderedField,
    Rendering,
    RenderResult,
    SensorSleeping,
    Started,
    Suspended,
    TriggerFired,
    TriggerOutput,
)
from windward.protocol.task_api import MaskSecrets, MaskText, Query
from windward.secrets.masking import Masker
from windward.worker.supervisor import process_tree
from windward.worker.supervisor.fork_servers import MAX_REPLACEMENTS, Child, ForkServerGoneError, ForkServerPool

#: How `faulthandler` prints a frame, which is all that a crashed or stuck interpreter can tell us.
_DUMPED_FRAME = re.compile(r'\s+File "(.+)", line (\d+) in (.+)')
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")


class ProcessOutput:
    def __init__(self, masker: Masker, log: LogFile | None, user_folders: Sequence[str]) -> None:
        self._masker = masker
        self._splitter = LineSplitter(masker)
        self._log = log
        self._user_folders = tuple(user_folders)
        self._recent: deque[str] = deque(maxlen=200)

    @property
    def masker(self) -> Masker:
        return self._masker

    def feed(self, data: bytes) -> None:
        self._write(self._splitter.feed(data))

    def say(self, text: str) -> None:
        self._write([*self._splitter.finish(), *self._masker.mask(text).splitlines()])

    def close(self) -> None:
        self._write(self._splitter.finish())
        if self._log:
            self._log.close()

    def masked(self, failure: Failure) -> Failure:
        return failure.masked(lambda text: self._masker.mask(text)[:4096])

    def shown(self, text: str, limit: int, sent: int | None = None) -> str:
        """Masked first and cut second. If it was cut at `sent` already, its very end may be part of a secret."""
        was_cut = sent is not None and len(text) >= sent
        masked = f"{self._masker.mask_start(text)[0]} ..." if was_cut else self._masker.mask(text)
        return masked if len(masked) <= limit else f"{masked[: limit - 4]} ..."

    def masked_rendering(self, given: Rendering) -> Rendering:
        def kept(text: str) -> str:
            return self.shown(text, MAX_FIELD_KEPT, MAX_FIELD_SENT)

        fields = {name: RenderedField(kept(each.template), kept(each.rendered)) for name, each in given.fields.items()}
        links = {kept(name): kept(url) for name, url in given.links.items()}
        return Rendering(fields, links, {name: kept(template) for name, template in given.unrendered.items()})

    def post_mortem(self, kind: str, message: str, fix: str = "") -> Failure:
        """A failure that points at the user's code, if the process dumped its stack as it went."""
        frames = []
        for found in filter(None, map(_DUMPED_FRAME.fullmatch, self._recent)):
            path, line = _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), found[1]), int(found[2])
            if path.startswith(self._user_folders):
                linecache.checkcache(path)
                frames.append(StackFrame(path, line, found[3], linecache.getline(path, line).strip()))
        return self.masked(Failure(kind, message, tuple(frames[:10]), fix))

    def death(self, status: int | None) -> Failure:
        """Why a process ended without a result."""
        if status is None:
            return self.post_mortem("Lost", "its parent process died")
        if status >= 0:
            message = f"the process exited with status {status} before it had a result"
            return self.post_mortem("Exited", message, "Look for os._exit() or exit() in a library.")
        fix = "It may have run out of memory." if status == -signal.SIGKILL else ""
        return self.post_mortem("Killed", f"the process got signal {-status} ({signal.strsignal(-status)})", fix)

    def _write(self, lines: list[str]) -> None:
        self._recent.extend(lines)
        if self._log:
            self._log.write(lines, self._splitter.unfinished)


#: Time is counted in steps of this length. A step that ends late, as this process was busy or frozen, counts no more.
STEP_SECONDS = 0.5
CATCH_UP_SECONDS = 0.1


class Timeout:
    def __init__(self, seconds: float, is_held_up: Callable[[], bool], on_expiry: Callable[[], None]) -> None:
        """A step does not count if `is_held_up` says, at its end, that the process has long waited for a reply."""
        self._is_held_up, self._on_expiry = is_held_up, on_expiry
        self._left = seconds
        self._start_step()

    def cancel(self) -> None:
        self._timer.cancel()

    def _start_step(self) -> None:
        step = min(self._left, STEP_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(step, self._end_step, step)

    def _end_step(self, step: float) -> None:
        if not self._is_held_up():
            self._left -= step
        if self._left > 0:
            self._start_step()
        else:
            # The loop may have been stalled. A result that arrived meanwhile is read first, and cancels this.
            self._timer = asyncio.get_running_loop().call_later(CATCH_UP_SECONDS, self._on_expiry)


JobResult = (
    DetectedDialects
    | PolicyCheckResult
    | ParseResult
    | TimetableResult
    | FilterResult
    | RenderResult
    | ConnectionTestResult
)
RunnerReport = (
    Started
    | Rendered
    | SetTimeout
    | SensorSleeping
    | Finished
    | Suspended
    | NotStarted
    | CallbacksDone
    | TriggerFired
    | TriggerOutput
)
FromRunner = JobResult | RunnerReport | MaskSecrets | MaskText | Query | WriteRequest

_DECODER: msgspec.msgpack.Decoder[FromRunner] = wire.decoder(FromRunner)
_CHUNK = 1 << 16


class RunnerProcess:
    def __init__(
        self, child: Child, job: str, channel: socket.socket, output: int, on_output: Callable[[bytes], None]
    ) -> None:
        self.pid, self._exited, self._parent = child
        self._kin = ProcessTags(self.pid, job, os.fstat(output).st_ino)
        self._loop = asyncio.get_running_loop()
        self._channel, self._output, self._on_output = channel, output, on_output
        self._buffer = bytearray()
        self._inbox: asyncio.Queue[FromRunner | None] = asyncio.Queue()
        self._family: set[psutil.Process] = set()
        self._kill_timer: asyncio.TimerHandle | None = None
        self._timeout: Timeout | None = None
        #: Since when its last message has been waiting for us to deal with it.
        self._handling_since: float | None = None
        self._received = 0
        #: How many messages it had sent when it was told to stop.
        self._sent_before_stop: int | None = None
        self._closed = False
        self._sending = asyncio.Lock()
        channel.setblocking(False)
        os.set_blocking(output, False)
        self._loop.add_reader(channel, self._read_channel)
        self._loop.add_reader(output, self._read_output)
        self._exited.add_done_callback(self._on_exit)

    @classmethod
    async def start(
        cls, parents: ForkServerPool, libraries: Sequence[str], job: str, on_output: Callable[[bytes], None]
    ) -> "RunnerProcess":
        # Each try has a socket of its own, since a parent that died may have left a child that holds the last.
        for _ in range(MAX_REPLACEMENTS + 1 if libraries else 1):
            with contextlib.suppress(ForkServerGoneError):
                return await cls._try_to_start(parents, libraries, job, on_output)
        return await cls._try_to_start(parents, (), job, on_output)

    @classmethod
    async def _try_to_start(
        cls, parents: ForkServerPool, libraries: Sequence[str], job: str, on_output: Callable[[bytes], None]
    ) -> "RunnerProcess":
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            channel, their_channel = socket.socketpair()
            ours.enter_context(channel)
            theirs.enter_context(their_channel)
            output, their_output = os.pipe()
            ours.callback(os.close, output)
            theirs.callback(os.close, their_output)
            child = await parents.spawn(libraries, job, their_channel.fileno(), their_output)
            ours.pop_all()
        return cls(child, job, channel, output, on_output)

    @property
    def status(self) -> int | None:
        """Once it has ended: negative for a signal, and None if its parent died first."""
        return self._exited.result()

    @property
    def was_told_to_stop(self) -> bool:
        """Whether `terminate` came before the message that was last received."""
        return self._sent_before_stop is not None and self._received > self._sent_before_stop

    def set_timeout(self, seconds: float | None, on_expiry: Callable[[], None]) -> None:
        """Replace its time limit. None lifts it."""
        if self._timeout:
            self._timeout.cancel()
        self._timeout = None if seconds is None else Timeout(seconds, self._is_held_up, on_expiry)

    async def has_lost_its_parent(self) -> bool:
        """A parent ends its children as it goes, and what they then report is not their own doing."""
        if not self._exited.done():
            await self._parent.roll_call()
        return self._exited.done() and self.status is None

    async def send(self, message: object) -> None:
        self._handling_since = None
        # If it has died, `receive` says so.
        with contextlib.suppress(OSError):
            async with self._sending:
                await self._loop.sock_sendall(self._channel, wire.pack_frame(message))

    async def receive(self) -> FromRunner | None:
        """The next message, or None once the process has ended and all that it sent has been read."""
        self._handling_since = None
        message = await self._inbox.get()
        self._handling_since = time.monotonic()
        self._received += 1
        return message

    def terminate(self, grace: float) -> None:
        """TERM now and KILL later, to the process and all that it started."""
        if self._exited.done() or self._closed:
            return
        if not self._kill_timer:
            self._read_channel()
            self._sent_before_stop = self._received + self._inbox.qsize()
            self._family = process_tree.send_signal(process_tree.find_tree([self._kin]), signal.SIGTERM)
        elif self._kill_timer.when() > self._loop.time() + grace:
            self._kill_timer.cancel()
        else:
            return
        self._kill_timer = self._loop.call_later(grace, self._kill)

    async def eradicate(self) -> None:
        """Return only when nothing that the process started is left."""
        while self._kill():
            await asyncio.sleep(0.002)
        await asyncio.shield(self._exited)

    def drain_output(self) -> None:
        # Bounded, because a child left in the background may never stop writing.
        for _ in range(32):
            if not self._read_output():
                return

    def close(self) -> None:
        """Kill its own process group. A command that it ran has a group of its own, and may leave a daemon."""
        self.drain_output()
        self._closed = True
        process_tree.kill_group(self.pid)
        for timer in (self._kill_timer, self._timeout):
            if timer:
                timer.cancel()
        for descriptor in (self._channel.fileno(), self._output):
            self._loop.remove_reader(descriptor)
        self._channel.close()
        os.close(self._output)

    def _is_held_up(self) -> bool:
        return self._handling_since is not None and time.monotonic() - self._handling_since > SLOW_REPLY_SECONDS

    def _kill(self) -> bool:
        self._family = process_tree.living(self._family) | process_tree.find_tree([self._kin])
        return bool(process_tree.send_signal(self._family, signal.SIGKILL))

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
            self._kill()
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
        # The exit is the signal, not the end of a stream, which a child in the background may hold open.
        if not self._closed:
            while self._read_channel():
                pass
            self._inbox.put_nowait(None)
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)  # Ends a send that nobody will read.
