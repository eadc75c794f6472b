"""The connection between a server and a local worker, on which either side can send requests."""

import asyncio
import contextlib
import itertools
import logging
import socket
import struct
from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import Any

import msgspec

from windward.model.errors import WindwardError
from windward.protocol import wire

log = logging.getLogger(__name__)

#: A frame starts with its kind, the number of its request, and the length of its body.
_HEADER = struct.Struct("!BQQ")
_CHUNK = 1 << 16


class _Kind(IntEnum):
    NOTIFICATION = 0
    REQUEST = 1
    CANCEL = 2
    REPLY = 3
    #: These two answer a request with the text of an error.
    ERROR = 4
    UNAVAILABLE = 5


class UnavailableError(WindwardError):
    """The other side is gone or cannot answer now. The request may have been applied, and may succeed later."""


class Connection:
    """Sends messages on a socket, and starts a task that calls `handle` for each message that arrives, in order."""

    def __init__(
        self,
        stream: socket.socket,
        decoder: msgspec.msgpack.Decoder[Any],
        handle: Callable[["Connection", Any], Awaitable[object]],
        on_close: Callable[["Connection"], object] = lambda _: None,
    ) -> None:
        self.closed = asyncio.Event()
        self._stream, self._decoder, self._handle, self._on_close = stream, decoder, handle, on_close
        self._loop = asyncio.get_running_loop()
        self._received, self._unsent = bytearray(), bytearray()
        self._numbers = itertools.count(1)
        #: By number: our requests that wait for a reply, and the tasks that answer the other side's.
        self._waiting: dict[int, asyncio.Future[bytearray]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        stream.setblocking(False)
        self._loop.add_reader(stream, self._read)

    def notify(self, message: object) -> None:
        """Send a message that gets no reply. It is dropped if the connection is closed."""
        self._send(_Kind.NOTIFICATION, 0, wire.encode(message))

    async def request(self, message: object, reply_type: Any = None) -> Any:
        """Send a message and return its reply. Cancelling this cancels the other side's handler."""
        if self.closed.is_set():
            raise UnavailableError("the connection is closed")
        number = next(self._numbers)
        reply = self._waiting[number] = self._loop.create_future()
        try:
            self._send(_Kind.REQUEST, number, wire.encode(message))
            return wire.decode(await reply, reply_type)
        finally:
            if self._waiting.pop(number, None):
                self._send(_Kind.CANCEL, number, b"")

    def abandon_requests(self) -> None:
        """Raise UnavailableError in the requests that wait for a reply."""
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(UnavailableError("the connection was lost"))

    def close(self) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self._loop.remove_reader(self._stream)
        self._loop.remove_writer(self._stream)
        self._stream.close()
        self.abandon_requests()
        for task in self._answering.values():
            task.cancel()
        self._on_close(self)

    def _send(self, kind: _Kind, number: int, body: bytes) -> None:
        if self.closed.is_set():
            return
        was_empty = not self._unsent
        self._unsent += _HEADER.pack(kind, number, len(body))
        self._unsent += body
        if was_empty:
            self._write()
            if self._unsent:
                self._loop.add_writer(self._stream, self._write_rest)

    def _write(self) -> None:
        try:
            del self._unsent[: self._stream.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # `_read` closes the connection, after it has read what the other side sent.
            self._unsent.clear()

    def _write_rest(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._stream)

    def _read(self) -> None:
        data = b""
        try:
            with contextlib.suppress(ConnectionError):
                data = self._stream.recv(_CHUNK)
        except BlockingIOError:
            return
        if not data:
            self.close()
            return
        self._received += data
        while len(self._received) >= _HEADER.size:
            kind, number, size = _HEADER.unpack_from(self._received)
            end = _HEADER.size + size
            if len(self._received) < end:
                return
            if len(self._received) == end:  # Do not copy the body, which can be a large XCom.
                body, self._received = self._received, bytearray()
            else:
                body = self._received[:end]
                del self._received[:end]
            del body[: _HEADER.size]
            self._on_frame(kind, number, body)

    def _on_frame(self, kind: int, number: int, body: bytearray) -> None:
        if kind in (_Kind.NOTIFICATION, _Kind.REQUEST):
            task = self._loop.create_task(self._answer(number, body))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            if kind == _Kind.REQUEST:
                self._answering[number] = task
        elif kind == _Kind.CANCEL:
            if handler := self._answering.pop(number, None):
                handler.cancel()
        elif (reply := self._waiting.pop(number, None)) and not reply.done():
            if kind == _Kind.REPLY:
                reply.set_result(body)
            else:
                error_type = UnavailableError if kind == _Kind.UNAVAILABLE else WindwardError
                reply.set_exception(error_type(body.decode()))

    async def _answer(self, number: int, body: bytearray) -> None:
        try:
            message = self._decoder.decode(body)
            del body
            kind, reply = _Kind.REPLY, wire.encode(await self._handle(self, message))
        except WindwardError as error:
            kind = _Kind.UNAVAILABLE if isinstance(error, UnavailableError) else _Kind.ERROR
            reply = str(error).encode(errors="backslashreplace")
        except Exception as error:
            log.exception("A message between the server and its local worker could not be handled")
            kind, reply = _Kind.ERROR, f"The request failed ({type(error).__name__}). See the server's output.".encode()
        if self._answering.pop(number, None):
            self._send(kind, number, reply)
