"""Detect from a file's source, without running it, whether it was written for Airflow 2 or Airflow 3."""

import ast
import re
from collections.abc import Iterable, Iterator

from windward.compat.finder import moved_modules
from windward.compat.names import AIRFLOW2_ONLY, airflow_modules
from windward.model.dialects import Dialect, DialectEvidence, DialectSign
from windward.sdk.definitions.dag import REMOVED_ARGUMENTS
from windward.sdk.parse_context import mixed_dialects_message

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
