"""Decode and validate the values in Airflow's columns. Drivers return them in different forms, and SQLite unchecked.

Each function takes the column's name for its error message. Pickles are read without being unpickled.
"""

import contextlib
import json
import pickletools
import warnings
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

from windward.model.ids import MAX_ID_LENGTH
from windward.protocol.commands import MAX_CONF_BYTES

T = TypeVar("T")

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class UnreadableRowError(Exception):
    """A row has an invalid value. The message says what is wrong, and the code that catches it names the row."""


class NotPlainDataError(Exception):
    """A pickle is valid, but holds something that JSON cannot."""


class _PickleReader:
    """Interprets the pickle opcodes that build plain data, and rejects all others."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def apply(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "EMPTY_LIST" | "LIST" | "TUPLE":
                stack.append([] if name == "EMPTY_LIST" else self._pop())
            case "EMPTY_DICT" | "DICT":
                stack.append({} if name == "EMPTY_DICT" else _to_dict(self._pop()))
            case "APPEND" | "APPENDS":
                items = self._pop(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if name == "SETITEM" else None)
                stack[-1].update(_to_dict(items))
            case _ if name in _TUPLES:
                stack.append(self._pop(_TUPLES[name]))
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise NotPlainDataError

    def _pop(self, count: int | None = None) -> list[Any]:
        """Pop `count` items from the stack, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        items, self.stack[start:] = self.stack[start:], []
        return items


def timestamp(value: object, column: str) -> datetime:
    """Return a time in UTC. A value without a time zone is taken as UTC."""
    try:
        found = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(found, datetime):
            return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        pass
    raise UnreadableRowError(f"its {column} is not a time")


def optional_timestamp(value: object, column: str) -> datetime | None:
    """Return a time in UTC, or None for NULL."""
    return None if value is None else timestamp(value, column)


def integer(value: object, column: str) -> int:
    """Return an integer that fits into 32 bits."""
    if not isinstance(value, int) or abs(value) >= 2**31:
        raise UnreadableRowError(f"its {column} is not a 32-bit integer")
    return value


def text(value: object, column: str) -> str:
    """Return valid Unicode text. For a JSON column, SQLite returns a number if the text looks like one."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value).encode().decode()
    except UnicodeError:
        raise UnreadableRowError(f"its {column} is not UTF-8") from None


def optional_text(value: object, column: str) -> str | None:
    """Return valid Unicode text, or None for NULL."""
    return None if value is None else text(value, column)


def identifier(value: object, column: str, max_length: int = MAX_ID_LENGTH) -> str:
    """Return text that is required and must not be truncated, such as an id."""
    if value is None or len(text(value, column)) > max_length:
        raise UnreadableRowError(f"its {column} is missing, or has over {max_length} characters")
    return text(value, column)


def label(value: object, column: str) -> str | None:
    """Return text that is only displayed, truncated if it is too long, or None if it is empty."""
    return text(value, column)[:MAX_ID_LENGTH] if value else None


def choice(value: Any, column: str, known: Mapping[Any, T]) -> T:
    """Return what a value maps to in `known`."""
    if value not in known:
        raise UnreadableRowError(f"its {column} is {value!r:.40}, which Airflow does not have")
    return known[value]


def json_value(value: object, column: str) -> Any:
    """Return a decoded JSON column, or None for NULL."""
    try:
        return None if value is None else json.loads(text(value, column))
    except (ValueError, RecursionError):
        raise UnreadableRowError(f"its {column} is not JSON") from None


def json_object(value: Any, column: str) -> dict[str, Any]:
    """Return a decoded value that must be a dict. An empty value of any type becomes an empty dict."""
    if value and not isinstance(value, dict):
        raise UnreadableRowError(f"its {column} is not a JSON object")
    return value or {}


def is_pickle(data: object) -> bool:
    """Return whether a stored value is a pickle and not JSON."""
    if not isinstance(data, bytes) or not data.endswith(b"."):  # A pickle ends with a dot, and JSON never does.
        return False
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        if data.startswith(b"\x80"):  # The header of protocol 2 and later.
            return True
        last_position = max(position or 0 for _, _, position in pickletools.genops(data))
        return 0 < last_position == len(data) - 1
    return False


def read_plain_pickle(data: bytes) -> Any:
    """Return the JSON data in a pickle, without importing or calling anything. Raise ValueError if it is damaged."""
    reader = _PickleReader()
    try:
        for opcode, argument, _ in pickletools.genops(data):
            reader.apply(opcode.name, argument)
        [value] = reader.stack
    except (LookupError, TypeError, AttributeError):
        raise ValueError("its pickle opcodes are inconsistent") from None
    # Encode piece by piece, since a few bytes of references can expand to gigabytes.
    pieces, remaining = [], 10 * len(data) + MAX_CONF_BYTES
    try:
        for piece in json.JSONEncoder().iterencode(value):
            pieces.append(piece)
            remaining -= len(piece)
            if remaining < 0:
                raise NotPlainDataError
    except (ValueError, TypeError, RecursionError):
        raise NotPlainDataError from None
    return json.loads("".join(pieces))


def _to_dict(items: list[Any]) -> dict[Any, Any]:
    if any(isinstance(key, list) for key in items[::2]):
        raise NotPlainDataError
    return dict(zip(items[::2], items[1::2], strict=True))
