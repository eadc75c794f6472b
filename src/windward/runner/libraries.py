"""Which installed libraries a warm parent may import for a file.

Only those that the file imports before it does anything else: a library may read, as it is imported, an
environment variable or a path that an earlier line has set. The syntax gives the candidates, and `ImportOrder` rules
out what the syntax cannot show. The parent then observes the imports themselves.
"""

import ast
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from windward.runner.survey import local_files, modules_named, tree_of
from windward.runner.user_files import is_library, is_user_file, search_path

#: Calls that only make a value.
_HARMLESS = frozenset(
    """
    Asset Dataset Decimal Path TypeVar ZoneInfo abspath compile dataclass date datetime days_ago dict dirname duration
    float frozenset get getLogger getenv int join list lower namedtuple now resolve set split str strip task timedelta
    timezone today tuple upper
    """.split()  # noqa: SIM905
)


class ImportOrder:
    """Watches a load for the first moment at which the user's own code could affect the import of a library."""

    def __init__(self) -> None:
        self._already_warm = set(sys.modules)
        self._imported_before: set[str] | None = None

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._imported_before is not None:
            return
        if event in ("os.putenv", "os.unsetenv", "os.chdir"):
            # A cluster policy can do this, or any function that the file calls. A library's own import may.
            if not _libraries_being_imported():
                self._imported_before = set(sys.modules)
        elif event == "exec" and is_user_file(getattr(arguments[0], "co_filename", "")):
            # A library that imports the user's module, such as optional settings, would not find it in a parent.
            unfinished = _libraries_being_imported()
            if unfinished:
                self._imported_before = set(sys.modules) - unfinished

    def is_unaffected(self, module: str) -> bool:
        return self._imported_before is None or module in self._imported_before

    def is_new(self, module: str) -> bool:
        return module not in self._already_warm


def _libraries_being_imported() -> set[str]:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code.co_name == "<module>"]
    names = {frame.f_globals.get("__name__", "") for frame in frames if is_library(frame.f_code.co_filename)}
    return names - {"__main__"}  # Windward's own, where that is installed.


def warmable(path: str, order: ImportOrder) -> list[str]:
    """To be called once the file has run, so that `sys.modules` shows what each name turned out to be."""
    wanted: dict[str, None] = {}
    for module in _leading_imports(path, search_path(path), set()):
        if module is None:
            break
        if order.is_new(module) and is_library(getattr(sys.modules.get(module), "__file__", None) or ""):
            if not order.is_unaffected(module):
                break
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
        if isinstance(statement, ast.Try):
            yield from _flattened([*statement.body, *statement.orelse, *statement.finalbody])
        else:
            yield statement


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
