"""Decode and validate the values in Airflow's columns."""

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


class UnreadableRowError(Exception):
    """It says what is wrong with a row. Whoever catches it knows which row that is."""


def timestamp(value: object, column: str) -> datetime:
    try:
        found = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(found, datetime):
            return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        pass
    raise UnreadableRowError(f"its {column} is not a time")


def optional_timestamp(value: object, column: str) -> datetime | None:
    return None if value is None else timestamp(value, column)


def integer(value: object, column: str) -> int:
    if not isinstance(value, int) or abs(value) >= 2**31:
        raise UnreadableRowError(f"its {column} is not a whole number of the usual size")
    return value


def text(value: object, column: str) -> str:
    """SQLite gives a number for text that looks like one, if the column's type is JSON."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value).encode().decode()
    except UnicodeError:
        raise UnreadableRowError(f"its {column} is not UTF-8") from None


def optional_text(value: object, column: str) -> str | None:
    return None if value is None else text(value, column)


def identifier(value: object, column: str, longest: int = MAX_ID_LENGTH) -> str:
    if value is None or len(found := text(value, column)) > longest:
        raise UnreadableRowError(f"its {column} is missing, or has over {longest} characters")
    return found


def label(value: object, column: str) -> str | None:
    """Text that is only shown, and may be cut."""
    return text(value, column)[:MAX_ID_LENGTH] if value else None


def choice(value: Any, column: str, known: Mapping[Any, T]) -> T:
    if value not in known:
        raise UnreadableRowError(f"its {column} is {value!r:.40}, which Airflow does not have")
    return known[value]


def json_value(value: object, column: str) -> Any:
    try:
        return None if value is None else json.loads(text(value, column))
    except (ValueError, RecursionError):
        raise UnreadableRowError(f"its {column} is not JSON") from None


def json_object(value: Any, column: str) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise UnreadableRowError(f"its {column} is not a JSON object")
    return value or {}


_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class NotPlainDataError(Exception):
    """It is a sound pickle, of something that JSON cannot hold."""


def is_pickle(data: object) -> bool:
    if not isinstance(data, bytes) or not data.endswith(b"."):  # No JSON ends so.
        return False
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        return data.startswith(b"\x80") or max(at or 0 for _, _, at in pickletools.genops(data)) == len(data) - 1 > 0
    return False


def read_plain_pickle(data: bytes) -> Any:
    """As JSON would give it back. Raises ValueError if the pickle is damaged."""
    machine = _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(data):
            machine.follow(opcode.name, argument)
        [value] = machine.stack
    except (LookupError, TypeError, AttributeError):
        raise ValueError("its instructions do not fit together") from None
    # Piece by piece, since a few bytes of references can stand for gigabytes.
    pieces, room = [], 10 * len(data) + MAX_CONF_BYTES
    try:
        for piece in json.JSONEncoder().iterencode(value):
            pieces.append(piece)
            if (room := room - len(piece)) < 0:
                raise NotPlainDataError
    except (ValueError, TypeError, RecursionError):
        raise NotPlainDataError from None
    return json.loads("".join(pieces))


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def follow(self, name: str, argument: Any) -> None:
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
                stack.append([] if name == "EMPTY_LIST" else self._taken())
            case "EMPTY_DICT" | "DICT":
                stack.append({} if name == "EMPTY_DICT" else _paired(self._taken()))
            case "APPEND" | "APPENDS":
                items = self._taken(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._taken(2 if name == "SETITEM" else None)
                stack[-1].update(_paired(items))
            case _ if name in _TUPLES:
                stack.append(self._taken(_TUPLES[name]))
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise NotPlainDataError

    def _taken(self, count: int | None = None) -> list[Any]:
        """With no count, all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        items, self.stack[start:] = self.stack[start:], []
        return items


def _paired(items: list[Any]) -> dict[Any, Any]:
    if any(isinstance(key, list) for key in items[::2]):
        raise NotPlainDataError
    return dict(zip(items[::2], items[1::2], strict=True))
