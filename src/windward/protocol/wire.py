"""Encodes and decodes the messages that are sent to the server, which may carry secrets."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from windward.model.records import SealedText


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
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_decode_custom)


def decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_decode_custom)


def _encode_custom(value: object) -> object:
    if isinstance(value, Secrets):
        return list(value)
    if isinstance(value, SealedText):
        return str(value)
    raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")


def _decode_custom(kind: type, value: object) -> object:
    if kind is Secrets:
        return Secrets(msgspec.convert(value, list[str]))
    raise NotImplementedError(kind)
