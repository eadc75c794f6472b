"""One runner process, as its supervisor sees it: a socket, an output stream and an exit."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence

import msgspec
import psutil

from windward.model.errors import WindwardError
from windward.protocol import frames, wire
from windward.protocol.commands import Write
from windward.protocol.jobs import SLOW_REPLY_SECONDS, Consulted, Deadline, Examined, Loaded, Surveyed, Vetted
from windward.protocol.parents import Kin
from windward.protocol.reports import (
    Closed,
    ConnectionTried,
    Dozing,
    Finished,
    Fired,
    NotStarted,
    Previewed,
    Rendered,
    Said,
    Started,
    Suspended,
)
from windward.protocol.requests import Mask, Query, Redact
from windward.supervisor import families
from windward.supervisor.parents import MAX_REPLACEMENTS, Child, ParentGoneError, Parents
from windward.supervisor.timeouts import Timeout

Inspected = Surveyed | Vetted | Loaded | Consulted | Examined | Previewed | ConnectionTried
News = Started | Rendered | Deadline | Dozing | Finished | Suspended | NotStarted | Closed | Fired | Said
FromRunner = Inspected | News | Mask | Redact | Query | Write

_DECODER: msgspec.msgpack.Decoder[FromRunner] = wire.decoder(FromRunner)
_CHUNK = 1 << 16


class Process:
    def __init__(
        self, child: Child, job: str, channel: socket.socket, output: int, on_output: Callable[[bytes], None]
    ) -> None:
        self.pid, self._exited, self._parent = child
        self._kin = Kin(self.pid, job, os.fstat(output).st_ino)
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
        cls, parents: Parents, libraries: Sequence[str], job: str, on_output: Callable[[bytes], None]
    ) -> "Process":
        # Each try has a socket of its own, since a parent that died may have left a child that holds the last.
        for _ in range(MAX_REPLACEMENTS + 1 if libraries else 1):
            with contextlib.suppress(ParentGoneError):
                return await cls._try_to_start(parents, libraries, job, on_output)
        return await cls._try_to_start(parents, (), job, on_output)

    @classmethod
    async def _try_to_start(
        cls, parents: Parents, libraries: Sequence[str], job: str, on_output: Callable[[bytes], None]
    ) -> "Process":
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
                await self._loop.sock_sendall(self._channel, frames.pack(message))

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
            self._family = families.send(families.family_of([self._kin]), signal.SIGTERM)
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
        families.kill_group(self.pid)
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
        self._family = families.living(self._family) | families.family_of([self._kin])
        return bool(families.send(self._family, signal.SIGKILL))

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
            for message in frames.unpack_all(self._buffer, _DECODER):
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
