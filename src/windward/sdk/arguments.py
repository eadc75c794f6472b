"""Reads the arguments that DAG files may give in several forms."""

from collections.abc import Iterable
from typing import Any

from windward.sdk import runtime


def iterable_to_list(given: Any) -> list[Any]:
    """Nothing, one thing or several. Whatever can be looped over is several, except text."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def as_list(given: Any) -> list[Any]:
    """Like `listed`, where one thing may itself be iterable, as a user's inlet or callback may."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | set) else [given]


def plain_str(value: Any) -> str:
    """Plain text, also for a member of an enum, whose `str()` may be its name."""
    return str.__str__(value) if isinstance(value, str) else str(value)


def is_deferrable(given: bool | None) -> bool:
    return runtime.settings().operators.default_deferrable if given is None else given
