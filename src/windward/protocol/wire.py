"""Encode messages as MessagePack, and frame them for a socket."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

import msgspec

from windward.model.errors import WindwardError
from windward.model.records import SecretText

T = TypeVar("T")

#: Increase this with every change that an older process could not read.
PROTOCOL_VERSION = 2
#: A frame starts with the protocol version and the length of its body.
FRAME_HEADER = struct.Struct("!HI")


class Stream(Protocol):
    """A socket, or anything else that frames can be read from."""

    def recv_into(self, buffer: memoryview, /) -> int: ...


class Secrets:
    """Secret values that travel with a message, so that the receiver can mask them.

    Only `encode` can serialize them. Any other encoder raises TypeError, and `repr` gives only their number.
    """

    __slots__ = ("_values",)

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values = tuple(values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secrets) and self._values == other._values

    def __hash__(self) -> int:
        return hash(self._values)

    def __repr__(self) -> str:
        return f"<{len(self)} secrets>"


NO_SECRETS = Secrets()


def encode(message: object) -> bytes:
    """Return the message as MessagePack, with its secrets in clear. Encrypt the result before storing it."""
    return msgspec.msgpack.encode(message, enc_hook=_encode_custom)


def decode(data: bytes | bytearray, kind: Any) -> Any:
    """Decode a message of the given type."""
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_decode_custom)


def decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    """Return a reusable decoder for messages of the given type."""
    return msgspec.msgpack.Decoder(kind, dec_hook=_decode_custom)


def _encode_custom(value: object) -> object:
    if isinstance(value, Secrets):
        return list(value)
    if isinstance(value, SecretText):
        return str(value)
    raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")


def _decode_custom(kind: type, value: object) -> object:
    if kind is Secrets:
        return Secrets(msgspec.convert(value, list[str]))
    raise NotImplementedError(kind)


def pack_frame(message: object) -> bytes:
    """Return a message as a frame, ready to be written to a socket."""
    body = encode(message)
    return FRAME_HEADER.pack(PROTOCOL_VERSION, len(body)) + body


def frame_body_size(header: bytes | bytearray) -> int:
    """Return the length of the body that follows a frame header, after checking the protocol version."""
    version, size = FRAME_HEADER.unpack(header)
    if version != PROTOCOL_VERSION:
        raise WindwardError(
            f"Another process uses protocol {version} and this one uses {PROTOCOL_VERSION}. "
            "Windward was upgraded while it was running. Restart it."
        )
    return int(size)


def receive_frame(stream: Stream, decoder: msgspec.msgpack.Decoder[T]) -> T:
    """Block until one message has arrived, and return it. Raise EOFError if the other end has closed."""
    return decoder.decode(_read_exactly(stream, frame_body_size(_read_exactly(stream, FRAME_HEADER.size))))


def _read_exactly(stream: Stream, size: int) -> bytearray:
    buffer = bytearray(size)
    rest = memoryview(buffer)
    while rest:
        count = stream.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return buffer


def unpack_frames(buffer: bytearray, decoder: msgspec.msgpack.Decoder[T]) -> Iterator[T]:
    """Remove the complete frames from the front of `buffer`, and yield their messages."""
    while len(buffer) >= FRAME_HEADER.size:
        end = FRAME_HEADER.size + frame_body_size(buffer[: FRAME_HEADER.size])
        if len(buffer) < end:
            return
        body = buffer[FRAME_HEADER.size : end]
        del buffer[:end]
        yield decoder.decode(body)
