"""Which installed libraries a warm parent may import for a file.

Only those that the file imports before it does anything else: a library may read, as it is imported, an
environment variable or a path that an earlier line has set.
"""

import ast
import sys
from collections.abc import Container, Iterator

from windward.runner.sources import is_library, search_path
from windward.runner.survey import local_files, modules_named, tree_of

#: Calls that only make a value.
_HARMLESS = frozenset(
    """
    Asset Dataset Decimal Path TypeVar ZoneInfo abspath compile dataclass date datetime days_ago dict dirname duration
    float frozenset get getLogger getenv int join list lower namedtuple now resolve set split str strip task timedelta
    timezone today tuple upper
    """.split()  # noqa: SIM905
)


def warmable(path: str, already_warm: Container[str]) -> list[str]:
    """To be called once the file has run, so that `sys.modules` shows what each name turned out to be."""
    wanted: dict[str, None] = {}
    for module in _leading_imports(path, search_path(path), set()):
        if module is None:
            break
        if module not in already_warm and is_library(getattr(sys.modules.get(module), "__file__", None) or ""):
            wanted[module] = None
    return [module for module in wanted if module.partition(".")[0] != "windward"]


def _leading_imports(path: str, roots: list[str], seen: set[str]) -> Iterator[str | None]:
    """Module names in the order of their import, and None where something else happens."""
    seen.add(path)
    for statement in _flattened(tree_of(path).body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for file in local_files(statement, path, roots):
                if file not in seen:
                    yield from _leading_imports(file, roots, seen)
            yield from () if getattr(statement, "level", 0) else modules_named(statement)
        elif not _is_inert(statement):
            yield None


def _flattened(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test):
            continue
        yield from _flattened(statement.body) if isinstance(statement, ast.Try) else [statement]


def _is_inert(node: ast.AST) -> bool:
    match node:
        case ast.FunctionDef(decorator_list=decorators) | ast.AsyncFunctionDef(decorator_list=decorators):
            return all(map(_is_inert, decorators))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _HARMLESS:
            pass
        case ast.Call() | ast.Import() | ast.ImportFrom() | ast.With() | ast.Delete():
            return False
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return False
    return all(map(_is_inert, ast.iter_child_nodes(node)))
