"""Reads single values of Airflow's, which each database gives in its own way, and SQLite gives unchecked."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

from windward.model.ids import MAX_ID_LENGTH

T = TypeVar("T")


class UnreadableError(Exception):
    """It says what is wrong with a row. Whoever catches it knows which row that is."""


def moment(value: object, column: str) -> datetime:
    try:
        found = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(found, datetime):
            return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        pass
    raise UnreadableError(f"its {column} is not a time")


def maybe_moment(value: object, column: str) -> datetime | None:
    return None if value is None else moment(value, column)


def number(value: object, column: str) -> int:
    if not isinstance(value, int) or abs(value) >= 2**31:
        raise UnreadableError(f"its {column} is not a whole number of the usual size")
    return value


def text(value: object, column: str) -> str:
    """SQLite gives a number for text that looks like one, if the column's type is JSON."""
    try:
        return value.decode() if isinstance(value, bytes) else str(value).encode().decode()
    except UnicodeError:
        raise UnreadableError(f"its {column} is not UTF-8") from None


def maybe_text(value: object, column: str) -> str | None:
    return None if value is None else text(value, column)


def name(value: object, column: str, longest: int = MAX_ID_LENGTH) -> str:
    if value is None or len(found := text(value, column)) > longest:
        raise UnreadableError(f"its {column} is missing, or has over {longest} characters")
    return found


def label(value: object, column: str) -> str | None:
    """Text that is only shown, and may be cut."""
    return text(value, column)[:MAX_ID_LENGTH] if value else None


def choice(value: Any, column: str, known: Mapping[Any, T]) -> T:
    if value not in known:
        raise UnreadableError(f"its {column} is {value!r:.40}, which Airflow does not have")
    return known[value]


def document(value: object, column: str) -> Any:
    try:
        return None if value is None else json.loads(text(value, column))
    except (ValueError, RecursionError):
        raise UnreadableError(f"its {column} is not JSON") from None


def fields(value: Any, column: str) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise UnreadableError(f"its {column} is not a JSON object")
    return value or {}
