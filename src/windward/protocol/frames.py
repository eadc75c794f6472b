"""Messages on a stream: a version, a length, then MessagePack."""

import socket
import struct
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from windward.model.errors import WindwardError
from windward.protocol import wire

T = TypeVar("T")

#: Raised with every change that an older process could not read.
VERSION = 1
HEADER = struct.Struct("!HI")


def pack(message: object) -> bytes:
    body = wire.encode(message)
    return HEADER.pack(VERSION, len(body)) + body


def body_size(header: bytes | bytearray) -> int:
    version, size = HEADER.unpack(header)
    if version != VERSION:
        raise WindwardError(
            f"Another process speaks protocol {version} and this one speaks {VERSION}. "
            "Windward was upgraded while it ran: restart it."
        )
    return int(size)


def receive(stream: socket.socket, decoder: msgspec.msgpack.Decoder[T]) -> T:
    """Block for one message. Raises EOFError if the other end has gone."""
    return decoder.decode(_exactly(stream, body_size(_exactly(stream, HEADER.size))))


def _exactly(stream: socket.socket, size: int) -> bytearray:
    buffer = bytearray(size)
    rest = memoryview(buffer)
    while rest:
        if not (count := stream.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return buffer


def unpack_all(buffer: bytearray, decoder: msgspec.msgpack.Decoder[T]) -> Iterator[T]:
    """Take every whole message off the front of `buffer`."""
    while len(buffer) >= HEADER.size and len(buffer) >= (end := HEADER.size + body_size(buffer[: HEADER.size])):
        body = buffer[HEADER.size : end]
        del buffer[:end]
        yield decoder.decode(body)
