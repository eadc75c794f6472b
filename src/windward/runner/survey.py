"""Follows a file's local imports without running anything, to read their dialect marks."""

import ast
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator

from windward.compat.marks import Clue, MixedDialectsError, clues_in, weigh
from windward.model.dialects import Marks
from windward.runner.user_files import search_path


def marks_of(path: str, also: Iterable[str] = ()) -> Marks:
    """Raises MixedDialectsError. `also` are files that it turned out to import."""
    return weigh(clue for file in files_behind(path, also) for clue in _clues(file))


def files_behind(path: str, also: Iterable[str] = ()) -> list[str]:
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


def marks_if_clear(path: str) -> Marks:
    try:
        return marks_of(path)
    except MixedDialectsError:
        return Marks()


@functools.cache
def tree_of(path: str) -> ast.Module:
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
    return [node for node in ast.walk(tree_of(path)) if isinstance(node, ast.Import | ast.ImportFrom)]


@functools.cache
def _clues(path: str) -> list[Clue]:
    return list(clues_in(tree_of(path), path))
