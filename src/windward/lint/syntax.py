"""Finds things in the syntax trees of users' files."""

import ast
import contextlib
import functools
import inspect
import linecache
from collections.abc import Iterable

from windward.runner.survey import tree_of
from windward.runner.user_files import is_user_file
from windward.sdk.authoring import Place

Function = ast.FunctionDef | ast.AsyncFunctionDef


def dotted(node: ast.AST) -> str:
    """Of `a.b(...).c`, `a.b.c`."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(value, name):
            return f"{dotted(value)}.{name}"
        case ast.Call(function):
            return dotted(function)
    return ""


def last_name(node: ast.AST) -> str:
    return dotted(node).rpartition(".")[2]


@functools.cache
def functions_in(path: str) -> dict[int, Function]:
    """By their first line, which is that of a decorator if they have any."""
    found = (node for node in ast.walk(tree_of(path)) if isinstance(node, Function))
    return {(node.decorator_list[0] if node.decorator_list else node).lineno: node for node in found}


def definition(function: object) -> tuple[str, Function] | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    node = functions_in(code.co_filename).get(code.co_firstlineno) if code and is_user_file(code.co_filename) else None
    return (code.co_filename, node) if code and node and node.name == code.co_name else None


def results(function: object) -> list[ast.expr | None]:
    """What a function or a lambda returns. Empty if its source cannot be found."""
    if found := definition(function):
        return returned_by(found[1])
    code = getattr(function, "__code__", None)
    calls = calls_by_line(code.co_filename).values() if code and is_user_file(code.co_filename) else ()
    given = (each.value for some in calls for call in some for each in call.keywords)
    lambdas = [each for each in given if isinstance(each, ast.Lambda) and code and each.lineno == code.co_firstlineno]
    return [lambdas[0].body] if len(lambdas) == 1 else []


def returned_by(function: Function) -> list[ast.expr | None]:
    return [node.value for node in own_nodes(function) if isinstance(node, ast.Return)]


def outer_value(function: object, name: str) -> object:
    """What a name from around a function holds. None for one of its own, which has no value yet."""
    function = inspect.unwrap(getattr(function, "__func__", function))  # type: ignore[arg-type]
    if not inspect.isfunction(function) or name in (*function.__code__.co_varnames, *function.__code__.co_cellvars):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    with contextlib.suppress(ValueError):  # The cell is empty.
        return cells[name].cell_contents if name in cells else function.__globals__.get(name)
    return None


def own_nodes(function: Function | ast.Module) -> Iterable[ast.AST]:
    """Not those of the functions inside it."""
    stack: list[ast.AST] = list(function.body)
    while stack:
        if not isinstance(node := stack.pop(), Function | ast.Lambda):
            yield node
            stack += ast.iter_child_nodes(node)


def narrowed(call: Place, argument: str, word: str = "") -> Place:
    """The line of a call on which an argument has a word, or else the nearest that can be found."""
    ends = (each.end_lineno or call.line for each in calls_by_line(call.path).get(call.line, ()))
    last, line = max(ends, default=call.line), call.line
    for text in (f"{argument}=", word):
        line = next((each for each in range(line, last + 1) if text in linecache.getline(call.path, each)), line)
    return Place(call.path, line)


@functools.cache
def first_arguments(path: str, of: tuple[str, ...]) -> set[object]:
    """The constants with which a file calls some functions."""
    calls = (call for some in calls_by_line(path).values() for call in some if dotted(call.func).endswith(of))
    firsts = (each for call in calls for each in [*call.args, *(named.value for named in call.keywords)][:1])
    return {each.value for each in firsts if isinstance(each, ast.Constant)}


@functools.cache
def calls_by_line(path: str) -> dict[int, list[ast.Call]]:
    found: dict[int, list[ast.Call]] = {}
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.Call):
            found.setdefault(node.lineno, []).append(node)
    return found
