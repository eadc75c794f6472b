"""Read the syntax trees of the user's files without running them: imports, dialect signs, functions and calls."""

import ast
import contextlib
import functools
import inspect
import itertools
import linecache
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from windward.compat.finder import moved_modules
from windward.compat.names import AIRFLOW2_ONLY, airflow_modules
from windward.model.dialects import YAML_SUFFIXES, Dialect, DialectEvidence, DialectSign
from windward.sdk.definitions.dag import REMOVED_ARGUMENTS
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.parse_context import SourceLine, is_user_file, mixed_dialects_message, search_path

Function = ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom

_AIRFLOW2_KEYS = r"(?:(?:next_|prev_)?execution_date|(?:next|prev|yesterday|tomorrow)_ds(?:_nodash)?)"
_AIRFLOW2_KEY = re.compile(_AIRFLOW2_KEYS)
_AIRFLOW2_KEY_IN_TEMPLATE = re.compile(rf"\{{\{{[^{{}}]{{0,200}}?(?<![\w.])({_AIRFLOW2_KEYS})\b")
_VERSION_TEST = re.compile(r"version|airflow_?v?_?[23]|TYPE_CHECKING", re.IGNORECASE)

#: A sign of a dialect, and whether it is decisive and not just a hint.
WeightedSign = tuple[DialectSign, bool]


class MixedDialectsError(Exception):
    """A file uses features that only Airflow 2 has, and also ones that only Airflow 3 has."""

    def __init__(self, two: DialectSign, three: DialectSign) -> None:
        super().__init__(mixed_dialects_message(two, three))
        self.mark = two


@functools.cache
def syntax_tree(path: str) -> ast.Module:
    """Return a file's syntax tree. It is empty if the file cannot be parsed, since running the file will say why."""
    unreadable = contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError)
    with unreadable, warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
        return ast.parse(file.read())
    return ast.Module([], [])


def dialect_evidence(path: str, also: Iterable[str] = ()) -> DialectEvidence:
    """Return the signs of Airflow 2 or 3 in a file, in `also` and in their local imports. Raise if they conflict."""
    return combine_signs(sign for file in file_and_local_imports(path, also) for sign in _signs_in(file))


def dialect_evidence_if_consistent(path: str) -> DialectEvidence:
    """Return a file's signs of Airflow 2 or 3, or none if they conflict."""
    try:
        return dialect_evidence(path)
    except MixedDialectsError:
        return DialectEvidence()


@functools.cache
def _signs_in(path: str) -> list[WeightedSign]:
    if path.endswith(YAML_SUFFIXES):
        return [(DialectSign(Dialect.THREE, "the YAML format", path, 1), True)]
    return list(find_signs(syntax_tree(path), path))


def find_signs(tree: ast.AST, path: str) -> Iterator[WeightedSign]:
    """Yield each sign of a dialect in a file's syntax tree."""
    for node in walk_unguarded(tree):
        for dialect, what, is_decisive in _signs_in_node(node):
            from_airflow = not what.startswith("windward")
            yield DialectSign(dialect, what, path, getattr(node, "lineno", 1), from_airflow), is_decisive


def combine_signs(signs: Iterable[WeightedSign]) -> DialectEvidence:
    """Reduce signs to the first decisive sign and the first hint. Raise if decisive signs disagree."""
    first: dict[tuple[Dialect, bool], DialectSign] = {}
    for sign, is_decisive in signs:
        known = first.get((sign.dialect, is_decisive))
        if known is None or (sign.from_airflow and not known.from_airflow):
            first[sign.dialect, is_decisive] = sign
    two, three = first.get((Dialect.TWO, True)), first.get((Dialect.THREE, True))
    if two and three:
        raise MixedDialectsError(two, three)
    return DialectEvidence(two or three, first.get((Dialect.THREE, False)) or first.get((Dialect.TWO, False)))


def walk_unguarded(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield a tree's nodes in source order, skipping the code inside a `try` or behind a version test."""
    stack = [tree]
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, ast.Try) and node.handlers:
            continue
        if isinstance(node, ast.If | ast.IfExp) and _VERSION_TEST.search(ast.unparse(node.test)):
            continue
        stack += reversed(list(ast.iter_child_nodes(node)))


def _signs_in_node(node: ast.AST) -> Iterator[tuple[Dialect, str, bool]]:
    match node:
        case ast.Import(names):
            for alias in names:
                yield from _signs_in_name(alias.name)
        case ast.ImportFrom(str(module), names, 0):
            for alias in names:
                yield from _signs_in_name(f"{module}.{alias.name}")
        case ast.Attribute(ast.Attribute(attr="dates") | ast.Name("dates"), "days_ago"):
            yield Dialect.TWO, "airflow.utils.dates.days_ago", True
        case ast.Attribute(ast.Name("windward"), name):
            yield from _signs_in_name(f"windward.{name}")
        case ast.Call(ast.Name("DAG" | "dag") | ast.Attribute(attr="DAG" | "dag"), _, keywords):
            yield from ((Dialect.TWO, f"{kw.arg}=", True) for kw in keywords if kw.arg in REMOVED_ARGUMENTS)
        # Only hints, since a file that runs on Airflow 3 may keep these in code that it never reaches.
        case ast.Subscript(ast.Name("context" | "ctx" | "kwargs"), ast.Constant(str(key))):
            if _AIRFLOW2_KEY.fullmatch(key):
                yield Dialect.TWO, f"the context key {key}", False
        case ast.Constant(str(text)) if found := _AIRFLOW2_KEY_IN_TEMPLATE.search(text):
            yield Dialect.TWO, f"{found[1]} in a template", False


def _signs_in_name(dotted: str) -> Iterator[tuple[Dialect, str, bool]]:
    parts = dotted.split(".")
    for prefix in (".".join(parts[:length]) for length in range(2, len(parts) + 1)):
        if prefix in AIRFLOW2_ONLY or _is_airflow1_path(prefix):
            yield Dialect.TWO, prefix, True
        elif prefix in ("airflow.sdk", "windward.DAG", "windward.dag"):
            yield Dialect.THREE, prefix, True
        elif prefix == "airflow.providers.standard":
            yield Dialect.THREE, prefix, False


def _is_airflow1_path(module: str) -> bool:
    return module in moved_modules() and module not in airflow_modules() and not module.startswith("airflow.providers.")


def file_and_local_imports(path: str, also: Iterable[str] = ()) -> list[str]:
    """Return the file, those in `also`, and all user files that they import, directly or not."""
    roots, files = search_path(path), dict.fromkeys((path, *also))
    pending = list(files)
    while pending:
        importer = pending.pop()
        for statement in imports_in(importer):
            for file in local_files(statement, importer, roots):
                if file not in files:
                    files[file] = None
                    pending.append(file)
    return list(files)


@functools.cache
def imports_in(path: str) -> list[Import]:
    """Return all import statements of a file."""
    return [node for node in ast.walk(syntax_tree(path)) if isinstance(node, Import)]


def modules_named(statement: Import) -> list[str]:
    """Return the modules that the statement may import. In `from a import b`, both `a` and `a.b` may be modules."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    package = statement.module or ""
    return [package, *(f"{package}.{alias.name}".lstrip(".") for alias in statement.names)]


def local_files(statement: Import, importer: str, roots: list[str]) -> Iterator[str]:
    """Yield the user files below `roots` that an import statement in the file `importer` refers to."""
    level = statement.level if isinstance(statement, ast.ImportFrom) else 0
    if level:
        roots = [os.path.normpath(os.path.join(importer, *[os.pardir] * level))]
    for module in modules_named(statement):
        parts = module.split(".")
        if not level and (parts[0] in sys.stdlib_module_names or parts[0] in ("airflow", "windward")):
            continue
        for depth in range(1, len(parts) + 1):
            stems = (os.path.join(root, *parts[:depth]) for root in roots)
            candidates = (file for stem in stems for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"))
            if file := next(filter(os.path.isfile, candidates), None):
                yield file


@functools.cache
def functions_in(path: str) -> dict[int, Function]:
    """Return a file's functions by their first line, which is that of a decorator if they have any."""
    functions = (node for node in ast.walk(syntax_tree(path)) if isinstance(node, Function))
    return {(node.decorator_list[0] if node.decorator_list else node).lineno: node for node in functions}


@functools.cache
def calls_by_line(path: str) -> dict[int, list[ast.Call]]:
    """Return a file's calls by the line on which they begin."""
    calls: dict[int, list[ast.Call]] = {}
    for node in ast.walk(syntax_tree(path)):
        if isinstance(node, ast.Call):
            calls.setdefault(node.lineno, []).append(node)
    return calls


def calls_in(path: str) -> Iterator[ast.Call]:
    """Return all calls in a file."""
    return itertools.chain.from_iterable(calls_by_line(path).values())


def dotted_name(node: ast.AST) -> str:
    """Return an expression's names without its calls, such as `a.b.c` for `a.b(...).c`."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(value, name):
            return f"{dotted_name(value)}.{name}"
        case ast.Call(function):
            return dotted_name(function)
    return ""


def last_name(node: ast.AST) -> str:
    """Return the last part of an expression's dotted name."""
    return dotted_name(node).rpartition(".")[2]


def find_definition(function: object) -> tuple[str, Function] | None:
    """Return the file and the syntax of a function, if the user's own code defines it with `def`."""
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    if not code or not is_user_file(code.co_filename):
        return None
    node = functions_in(code.co_filename).get(code.co_firstlineno)
    return (code.co_filename, node) if node and node.name == code.co_name else None


def arguments_of(task: BaseOperator) -> Mapping[str, Any]:
    """Return the arguments that a task was given, whether or not it is mapped."""
    return task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)


def callable_of(task: BaseOperator) -> object:
    """Return a task's `python_callable`, if it has one."""
    return arguments_of(task).get("python_callable")


def task_functions(tasks: Iterable[BaseOperator]) -> Iterator[tuple[BaseOperator, str, Function]]:
    """Yield each of the tasks' functions once: its first task, its file and its syntax."""
    seen = set[int]()
    for task in tasks:
        function = callable_of(task)
        if id(function) not in seen and (definition := find_definition(function)):
            seen.add(id(function))
            yield task, *definition


def results_of_callable(function: object) -> list[ast.expr | None]:
    """Return the expressions that a function or a lambda returns. Empty if its source cannot be found."""
    if definition := find_definition(function):
        return returned_by(definition[1])
    code = getattr(function, "__code__", None)
    if not code or not is_user_file(code.co_filename):
        return []
    arguments = (keyword.value for call in calls_in(code.co_filename) for keyword in call.keywords)
    lambdas = [node for node in arguments if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    return [lambdas[0].body] if len(lambdas) == 1 else []


def returned_by(function: Function) -> list[ast.expr | None]:
    """Return the values of a function's `return` statements, without those of functions inside it."""
    return [node.value for node in scope_nodes(function) if isinstance(node, ast.Return)]


def scope_nodes(scope: ast.Module | Function) -> Iterator[ast.AST]:
    """Yield a scope's nodes, including the functions inside it but not their contents."""
    stack = list(ast.iter_child_nodes(scope))
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, Function):
            stack += ast.iter_child_nodes(node)


def outer_value(function: object, name: str) -> object:
    """Return the value of a global or an enclosing variable, as a function sees it. None for a local variable."""
    function = inspect.unwrap(getattr(function, "__func__", function))  # type: ignore[arg-type]
    if not inspect.isfunction(function) or name in (*function.__code__.co_varnames, *function.__code__.co_cellvars):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    with contextlib.suppress(ValueError):  # The cell is empty.
        return cells[name].cell_contents if name in cells else function.__globals__.get(name)
    return None


def argument_line(call: SourceLine, argument: str, word: str = "") -> SourceLine:
    """Return the line of a call on which an argument contains a word, or else the nearest that can be found."""
    ends = (node.end_lineno or call.line for node in calls_by_line(call.path).get(call.line, ()))
    last, line = max(ends, default=call.line), call.line
    for text in (f"{argument}=", word):
        line = next((number for number in range(line, last + 1) if text in linecache.getline(call.path, number)), line)
    return SourceLine(call.path, line)
