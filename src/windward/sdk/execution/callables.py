"""Run a user's function: pass it the context, limit its time, or extract its source."""

import ast
import asyncio
import contextlib
import inspect
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from windward.sdk.assets import Metadata
from windward.sdk.exceptions import AirflowException, AirflowTaskTimeout, InvalidArgumentError
from windward.sdk.execution.context import SCRATCH_KEY, Context, Scratch


def determine_kwargs(func: Callable[..., Any], args: Collection[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `kwargs` that `func` has parameters for, or all of them if it takes `**kwargs`."""
    parameters = list(inspect.signature(func).parameters.values())
    if isinstance(kwargs.get(SCRATCH_KEY), Scratch) and _has_own_scratch(parameters, len(args)):
        kwargs = {name: value for name, value in kwargs.items() if name != SCRATCH_KEY}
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
    """Call a function with `args` and the context values that it has parameters for."""
    return run_to_completion(func(*args, **determine_kwargs(func, args, context)), context, func)


def run_to_completion(result: Any, context: Context, func: Callable[..., Any] | None = None) -> Any:
    """Run a coroutine, or a generator of Metadata, to its end and return its result. Return other values as is."""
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
        context["outlet_events"].add_metadata(item)


@contextlib.contextmanager
def timeout(seconds: float = 1, error_message: str = "Timeout") -> Iterator[None]:
    """Raise AirflowTaskTimeout in a `with` block that takes longer than `seconds`."""
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("timeout() works only in a task's main thread. In a trigger, use asyncio.timeout().")
    # A process has one timer, which the task's execution_timeout may be using.
    outer, began = signal.getitimer(signal.ITIMER_REAL)[0], time.monotonic()
    if not seconds or 0 < outer <= seconds:
        yield
        return

    def on_alarm(*_: object) -> None:
        raise AirflowTaskTimeout(error_message)

    before = signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        if outer:
            signal.setitimer(signal.ITIMER_REAL, max(outer - (time.monotonic() - began), 1e-3))


def unwrap_function(given: Any, task_id: str) -> FunctionType:
    """Return the function under any decorators. Raises if it cannot run in another interpreter, as a lambda cannot."""
    function = inspect.unwrap(given)
    if not isinstance(function, FunctionType):
        problem, fix = f"a {type(function).__name__}", "Pass a plain function, and its arguments in op_kwargs."
    elif function.__code__.co_name == "<lambda>":
        problem, fix = "a lambda", "Write it with def."
    elif inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        problem, fix = "a generator", "Return a list instead of yielding."
    else:
        return function
    raise InvalidArgumentError(f"Task {task_id!r} cannot run {problem} in another interpreter. {fix}")


def function_source(function: FunctionType) -> str:
    """Return a function's `def` without decorators, padded to its line and column so that tracebacks match the file."""
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
        node = next(node for node in ast.walk(ast.parse("".join(lines))) if _defines(node, code))
    except (OSError, SyntaxError, StopIteration):
        raise AirflowException(
            f"The source of {code.co_name}() is not at line {code.co_firstlineno} of {code.co_filename}, and another "
            "interpreter needs it. Define the function in a .py file, not with exec() or at a prompt."
        ) from None
    assert isinstance(node, ast.stmt)
    # Dedenting would change the text of multi-line strings.
    opening = "if True:" if node.col_offset else ""
    return opening + "\n" * (node.lineno - 1) + "".join(lines[node.lineno - 1 : node.end_lineno])


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    first = node.decorator_list[0] if node.decorator_list else node
    return node.name == code.co_name and first.lineno == code.co_firstlineno


def _has_own_scratch(parameters: list[inspect.Parameter], positional_count: int) -> bool:
    """Return whether a `scratch` parameter already has a value or a default. In Airflow the name is free to use."""
    for index, parameter in enumerate(parameters):
        if parameter.name == SCRATCH_KEY:
            is_given = index < positional_count and parameter.kind is not parameter.KEYWORD_ONLY
            return is_given or not (parameter.default is None or parameter.default is parameter.empty)
    return False
