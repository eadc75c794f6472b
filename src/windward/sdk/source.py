"""Cuts a function out of its file, so that another interpreter can define it."""

import ast
import inspect
from types import FunctionType
from typing import Any

from windward.sdk.exceptions import AirflowException, InvalidArgumentError


def plain_function(given: Any, task_id: str) -> FunctionType:
    """The function under any decorators. Refuses what no `def` could stand for."""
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


def definition_of(function: FunctionType) -> str:
    """Its `def` without decorators, at the line and column that it has in its file, so that tracebacks are true."""
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
        node = next(each for each in ast.walk(ast.parse("".join(lines))) if _start(each) == _place(function))
    except (OSError, SyntaxError, StopIteration):
        raise AirflowException(
            f"The source of {code.co_name}() is not at line {code.co_firstlineno} of {code.co_filename}, and another "
            "interpreter needs it. Define the function in a .py file, not with exec() or at a prompt."
        ) from None
    assert isinstance(node, ast.stmt)
    # Dedenting would change the text of multi-line strings.
    opening = "if True:" if node.col_offset else ""
    return opening + "\n" * (node.lineno - 1) + "".join(lines[node.lineno - 1 : node.end_lineno])


def _place(function: FunctionType) -> tuple[str, int]:
    return function.__code__.co_name, function.__code__.co_firstlineno


def _start(node: ast.AST) -> tuple[str, int] | None:
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    return node.name, (node.decorator_list[0] if node.decorator_list else node).lineno
