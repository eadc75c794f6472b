"""Normalize arguments that DAG files may give in several forms."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from windward.sdk import runtime

NAMED_PARAMETER_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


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


def declare_arguments(function: Callable[..., Any], parameters: Iterable[inspect.Parameter]) -> None:
    """Add to a function's signature the arguments that it takes through `**kwargs`.

    DAG generators such as gusty pass only the arguments that a signature names, and silently drop the others.
    """
    signature = inspect.signature(function)
    *own, last = signature.parameters.values()
    if last.kind is not last.VAR_KEYWORD:
        return
    added: dict[str, inspect.Parameter] = {}
    for parameter in parameters:
        if parameter.kind in NAMED_PARAMETER_KINDS and parameter.name not in signature.parameters:
            added.setdefault(parameter.name, parameter.replace(kind=parameter.KEYWORD_ONLY))
    if added:
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *added.values(), last])
