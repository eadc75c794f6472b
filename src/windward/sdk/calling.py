"""Calls a user's function with the part of the context that it asks for."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from windward.sdk.assets import Metadata
from windward.sdk.context import Context


def determine_kwargs(func: Callable[..., Any], args: Collection[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `kwargs` that `func` names, or all of them if it takes `**`."""
    parameters = list(inspect.signature(func).parameters.values())
    for parameter in parameters[: len(args)]:
        if parameter.name in kwargs and parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            raise ValueError(
                f"{getattr(func, '__name__', func)}() gets {parameter.name!r} by position, but that name is also in "
                "the context or in op_kwargs. Rename the parameter."
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return dict(kwargs)
    return {parameter.name: kwargs[parameter.name] for parameter in parameters if parameter.name in kwargs}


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
