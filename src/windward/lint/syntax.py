"""Read the syntax trees of the user's files without running them: local imports, dialect signs, functions and calls."""

import ast
import contextlib
import functools
import inspect
import linecache
import os
import sys
import warnings
from collections.abc import Iterable, Iterator

from windward.compat.dialect_detection import Clue, MixedDialectsError, combine_clues, find_clues
from windward.model.dialects import DialectEvidence
from windward.sdk.parse_context import SourceLine
from windward.sdk.user_files import is_user_file, search_path


def dialect_evidence(path: str, also: Iterable[str] = ()) -> DialectEvidence:
    """Raises MixedDialectsError. `also` are files that it turned out to import."""
    return combine_clues(clue for file in file_and_local_imports(path, also) for clue in _clues(file))


def file_and_local_imports(path: str, also: Iterable[str] = ()) -> list[str]:
    """The file, and the user's own that it imports."""
    roots, files = search_path(path), dict.fromkeys((path, *also))
    pending = list(files)
    while pending:
        importer = pending.pop()
        for node in _imports(importer):
            for file in local_files(node, importer, roots):
                if file not in files:
                    files[file] = None
                    pending.append(file)
    return list(files)


def dialect_evidence_if_consistent(path: str) -> DialectEvidence:
    try:
        return dialect_evidence(path)
    except MixedDialectsError:
        return DialectEvidence()


@functools.cache
def syntax_tree(path: str) -> ast.Module:
    """Empty for a file that cannot be parsed: running it will say why."""
    unreadable = contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError)
    with unreadable, warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
        return ast.parse(file.read())
    return ast.Module([], [])


def modules_named(node: ast.Import | ast.ImportFrom) -> list[str]:
    """The modules that the statement may import. In `from a import b`, b may be one."""
    if isinstance(node, ast.Import):
        return [each.name for each in node.names]
    return [node.module or "", *(f"{node.module or ''}.{each.name}".lstrip(".") for each in node.names)]


def local_files(node: ast.Import | ast.ImportFrom, importer: str, roots: list[str]) -> Iterator[str]:
    level = node.level if isinstance(node, ast.ImportFrom) else 0
    if level:
        roots = [os.path.normpath(os.path.join(importer, *[os.pardir] * level))]
    for parts in (module.split(".") for module in modules_named(node)):
        if not level and (parts[0] in sys.stdlib_module_names or parts[0] in ("airflow", "windward")):
            continue
        for depth in range(1, len(parts) + 1):
            stems = (os.path.join(root, *parts[:depth]) for root in roots)
            candidates = (file for stem in stems for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"))
            if file := next(filter(os.path.isfile, candidates), None):
                yield file


@functools.cache
def _imports(path: str) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(syntax_tree(path)) if isinstance(node, ast.Import | ast.ImportFrom)]


@functools.cache
def _clues(path: str) -> list[Clue]:
    return list(find_clues(syntax_tree(path), path))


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
    found = (node for node in ast.walk(syntax_tree(path)) if isinstance(node, Function))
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


def narrowed(call: SourceLine, argument: str, word: str = "") -> SourceLine:
    """The line of a call on which an argument has a word, or else the nearest that can be found."""
    ends = (each.end_lineno or call.line for each in calls_by_line(call.path).get(call.line, ()))
    last, line = max(ends, default=call.line), call.line
    for text in (f"{argument}=", word):
        line = next((each for each in range(line, last + 1) if text in linecache.getline(call.path, each)), line)
    return SourceLine(call.path, line)


@functools.cache
def first_arguments(path: str, of: tuple[str, ...]) -> set[object]:
    """The constants with which a file calls some functions."""
    calls = (call for some in calls_by_line(path).values() for call in some if dotted(call.func).endswith(of))
    firsts = (each for call in calls for each in [*call.args, *(named.value for named in call.keywords)][:1])
    return {each.value for each in firsts if isinstance(each, ast.Constant)}


@functools.cache
def calls_by_line(path: str) -> dict[int, list[ast.Call]]:
    found: dict[int, list[ast.Call]] = {}
    for node in ast.walk(syntax_tree(path)):
        if isinstance(node, ast.Call):
            found.setdefault(node.lineno, []).append(node)
    return found
