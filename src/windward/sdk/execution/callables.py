"""Calls a user's function with the part of the context that it asks for."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from windward.sdk import scratch
from windward.sdk.assets import Metadata
from windward.sdk.context import Context


def determine_kwargs(func: Callable[..., Any], args: Collection[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `kwargs` that `func` names, or all of them if it takes `**`."""
    parameters = list(inspect.signature(func).parameters.values())
    if isinstance(kwargs.get(scratch.NAME), scratch.Scratch) and _has_own_scratch(parameters, len(args)):
        kwargs = {name: value for name, value in kwargs.items() if name != scratch.NAME}
    for parameter in parameters[: len(args)]:
        if parameter.name in kwargs and parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            raise ValueError(
                f"{getattr(func, '__name__', func)}() gets {parameter.name!r} by position, but that name is also in "
                "the context or in op_kwargs. Rename the parameter."
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return dict(kwargs)
    return {parameter.name: kwargs[parameter.name] for parameter in parameters if parameter.name in kwargs}


def _has_own_scratch(parameters: list[inspect.Parameter], by_position: int) -> bool:
    """Airflow has no such name in its context, so a function may give it a value or a default of its own."""
    for index, each in enumerate(parameters):
        if each.name == scratch.NAME:
            given = index < by_position and each.kind is not each.KEYWORD_ONLY
            return given or not (each.default is None or each.default is each.empty)
    return False


def call_with_context(func: Callable[..., Any], args: Collection[Any], context: Context) -> Any:
    return completed(func(*args, **determine_kwargs(func, args, context)), context, func)


def completed(result: Any, context: Context, func: Callable[..., Any] | None = None) -> Any:
    """Run a coroutine or a generator of Metadata to its end, and give what it returns."""
    if inspect.iscoroutine(result):
        return asyncio.run(result)
    if not inspect.isgenerator(result) or (func and not inspect.isgeneratorfunction(inspect.unwrap(func))):
        return result
    while True:
        try:
            item = next(result)
        except StopIteration as end:
            return end.value
        if not isinstance(item, Metadata):
            raise TypeError(
                f"A task may yield only Metadata, and this one yielded a {type(item).__name__}. Return a list."
            )
        context["outlet_events"].take(item)
