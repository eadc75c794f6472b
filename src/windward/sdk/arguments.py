"""Normalize arguments that DAG files may give in several forms."""

from collections.abc import Iterable
from typing import Any

from windward.sdk import runtime


def iterable_to_list(given: Any) -> list[Any]:
    """Return None, one value or any iterable as a list. A string counts as one value."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def as_list(given: Any) -> list[Any]:
    """Return None, one value, or a list, tuple or set as a list. Other iterables count as one value."""
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | set) else [given]


def plain_str(value: Any) -> str:
    """Return a value as an exact `str`. For a string enum that is its value, whereas `str()` may give its name."""
    return str.__str__(value) if isinstance(value, str) else str(value)


def is_deferrable(given: bool | None) -> bool:
    """Return an operator's `deferrable` argument, or `[operators] default_deferrable` if it is None."""
    return runtime.settings().operators.default_deferrable if given is None else given
