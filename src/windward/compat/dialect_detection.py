"""Finds, without running it, what a file's source says about its dialect."""

import ast
import re
from collections.abc import Iterable, Iterator

from windward.compat.finder import moved_modules
from windward.compat.index import airflow_modules
from windward.compat.names import ONLY_IN_TWO
from windward.model.dialects import Dialect, DialectEvidence, DialectSign
from windward.sdk.definitions.dag import REMOVED_ARGUMENTS
from windward.sdk.parse_context import mixed_dialects_message

_OLD_KEYS = r"(?:(?:next_|prev_)?execution_date|(?:next|prev|yesterday|tomorrow)_ds(?:_nodash)?)"
_OLD_KEY = re.compile(_OLD_KEYS)
_OLD_KEY_IN_TEMPLATE = re.compile(rf"\{{\{{[^{{}}]{{0,200}}?(?<![\w.])({_OLD_KEYS})\b")
_ABOUT_VERSIONS = re.compile(r"version|airflow_?v?_?[23]|TYPE_CHECKING", re.IGNORECASE)

#: A mark, and whether it decides rather than hints.
Clue = tuple[DialectSign, bool]


class MixedDialectsError(Exception):
    def __init__(self, two: DialectSign, three: DialectSign) -> None:
        super().__init__(mixed_dialects_message(two, three))
        self.mark = two


def find_clues(tree: ast.AST, path: str) -> Iterator[Clue]:
    for node in walk_unguarded(tree):
        for dialect, what, decides in _of_node(node):
            yield DialectSign(dialect, what, path, getattr(node, "lineno", 1), not what.startswith("windward")), decides


def combine_clues(clues: Iterable[Clue]) -> DialectEvidence:
    first: dict[tuple[Dialect, bool], DialectSign] = {}
    for mark, decides in clues:
        if (known := first.get((mark.dialect, decides))) is None or (mark.from_airflow and not known.from_airflow):
            first[mark.dialect, decides] = mark
    two, three = first.get((Dialect.TWO, True)), first.get((Dialect.THREE, True))
    if two and three:
        raise MixedDialectsError(two, three)
    return DialectEvidence(two or three, first.get((Dialect.THREE, False)) or first.get((Dialect.TWO, False)))


def walk_unguarded(tree: ast.AST) -> Iterator[ast.AST]:
    """Every node in source order, but for what a file for both versions keeps behind `try` or a version test."""
    stack = [tree]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, ast.Try) and node.handlers:
            continue
        if isinstance(node, ast.If | ast.IfExp) and _ABOUT_VERSIONS.search(ast.unparse(node.test)):
            continue
        stack += reversed(list(ast.iter_child_nodes(node)))


def _of_node(node: ast.AST) -> Iterator[tuple[Dialect, str, bool]]:
    match node:
        case ast.Import(names):
            for each in names:
                yield from _of_name(each.name)
        case ast.ImportFrom(str(module), names, 0):
            for each in names:
                yield from _of_name(f"{module}.{each.name}")
        case ast.Attribute(ast.Attribute(attr="dates") | ast.Name("dates"), "days_ago"):
            yield Dialect.TWO, "airflow.utils.dates.days_ago", True
        case ast.Attribute(ast.Name("windward"), name):
            yield from _of_name(f"windward.{name}")
        case ast.Call(ast.Name("DAG" | "dag") | ast.Attribute(attr="DAG" | "dag"), _, keywords):
            yield from ((Dialect.TWO, f"{each.arg}=", True) for each in keywords if each.arg in REMOVED_ARGUMENTS)
        # Only hints, since a file that runs on Airflow 3 may keep these in code that it never reaches.
        case ast.Subscript(ast.Name("context" | "ctx" | "kwargs"), ast.Constant(str(key))) if _OLD_KEY.fullmatch(key):
            yield Dialect.TWO, f"the context key {key}", False
        case ast.Constant(str(text)) if found := _OLD_KEY_IN_TEMPLATE.search(text):
            yield Dialect.TWO, f"{found[1]} in a template", False


def _of_name(dotted: str) -> Iterator[tuple[Dialect, str, bool]]:
    parts = dotted.split(".")
    for prefix in (".".join(parts[:length]) for length in range(2, len(parts) + 1)):
        if prefix in ONLY_IN_TWO or _is_from_before_providers(prefix):
            yield Dialect.TWO, prefix, True
        elif prefix in ("airflow.sdk", "windward.DAG", "windward.dag"):
            yield Dialect.THREE, prefix, True
        elif prefix == "airflow.providers.standard":
            yield Dialect.THREE, prefix, False


def _is_from_before_providers(module: str) -> bool:
    return module in moved_modules() and module not in airflow_modules() and not module.startswith("airflow.providers.")
