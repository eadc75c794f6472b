"""Find the `airflow.*` names that a folder of packages uses, by reading its source. None of its code is run."""

import ast
import functools
import operator
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

_VERSION_FLAG = re.compile(r"AIRFLOW_V_(\d+(?:_\d+)*)_PLUS")
_VERSION_VALUE = re.compile(r"(?<![\w.])_?(airflow_version|airflow\.__version__|get_base_airflow_version_tuple)", re.I)
_COMPARISONS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_DYNAMIC_IMPORTS = {"import_module", "import_string", "__import__"}
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError"}


class Use(NamedTuple):
    """A place where a module imports a name, reads an attribute of one, or calls one with a keyword argument."""

    #: A keyword argument is written as in `airflow.sdk.Variable.get.default=`.
    name: str
    module: str
    line: int
    #: When it is needed: at "import" of the module, at a "call" of a function, at a "request" for a name of a lazy
    #: table, or for "typing" only.
    needed_at: str
    #: Whether the module catches the error if the name is missing.
    is_optional: bool = False


@dataclass
class ScannedModule:
    """What a module uses, and where its own top-level names come from."""

    uses: list[Use] = field(default_factory=list)
    #: The dotted paths that each imported name stands for. A name from a lazy table has several, tried in order.
    imports: dict[str, list[str]] = field(default_factory=dict)


class Scanner:
    """Reads the modules in a folder such as `site-packages`, taking the branches that they would take here."""

    def __init__(self, folder: Path, version: str, is_supplied: Callable[[str], bool]):
        self.version = Version(version)
        self._is_supplied = functools.cache(is_supplied)
        self.files = {}
        for file in sorted(folder.rglob("*.py")):
            parts = file.relative_to(folder).with_suffix("").parts
            self.files[".".join(parts).removesuffix(".__init__")] = file
        self._scanned = {}

    def scan(self, module: str) -> ScannedModule:
        if module not in self._scanned:
            # Stored first, so that modules which import each other end.
            self._scanned[module] = scanned = ScannedModule()
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.files[module].read_bytes(), self.files[module])
            _ModuleReader(self, module, scanned).read(tree)
        return self._scanned[module]

    def module_of(self, name: str) -> str | None:
        """Return the module of the folder that a dotted name is in, or None if the name is from elsewhere."""
        while name and name not in self.files:
            name = name.rpartition(".")[0]
        return name or None

    def origin(self, name: str) -> str:
        """Follow a name through the modules of the folder that only pass it on, such as common.compat's."""
        seen = set()
        while name not in seen and (module := self.module_of(name)) and module != name:
            seen.add(name)
            member, dot, attributes = name.removeprefix(f"{module}.").partition(".")
            candidates = self.scan(module).imports.get(member)
            if not candidates:
                break
            name = next(filter(self._is_found, candidates), candidates[0]) + dot + attributes
        return name

    def is_missing(self, name: str) -> bool:
        """Return whether a name leads to one under `airflow` that neither the folder nor Windward has."""
        return not self._is_found(self.origin(name))

    def _is_found(self, name: str) -> bool:
        return not _is_airflow(name) or bool(self.module_of(name)) or self._is_supplied(name)


@dataclass
class _Scope:
    imports: dict[str, list[str]]
    #: The variables that hold the result of a version test.
    flags: dict[str, bool]
    needed_at: str


class _ModuleReader:
    def __init__(self, scanner: Scanner, module: str, scanned: ScannedModule):
        self.scanner, self.module, self.scanned = scanner, module, scanned
        self.uses = scanned.uses
        self.functions = []

    def read(self, tree: ast.Module):
        self.block(tree.body, _Scope(self.scanned.imports, {}, "import"))
        self.lazy_tables(tree)
        # Functions come last, since they see all of the names around them.
        while self.functions:
            function, outer = self.functions.pop()
            parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
            imports = {name: paths for name, paths in outer.imports.items() if name not in parameters}
            needed_at = "typing" if outer.needed_at == "typing" else "call"
            self.block(function.body, _Scope(imports, dict(outer.flags), needed_at))

    def block(self, statements: Iterable[ast.stmt], scope: _Scope) -> bool:
        """Read statements until one is sure to leave the block, and return whether one does."""
        return any(self.statement(statement, scope) for statement in statements)

    def statement(self, node: ast.stmt, scope: _Scope) -> bool:
        match node:
            case ast.Import(aliases):
                for alias in aliases:
                    top = alias.name.partition(".")[0]
                    scope.imports[alias.asname or top] = [alias.name if alias.asname else top]
                    self.record(alias.name, node, scope)
            case ast.ImportFrom(names=aliases):
                source = self.source_of(node)
                for alias in aliases:
                    name = f"{source}.{alias.name}".removesuffix(".*")
                    scope.imports[alias.asname or alias.name] = [name]
                    self.record(name, node, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                for part in (*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)):
                    self.node(part, scope)
                self.functions.append((node, scope))
            case ast.If():
                return self.branches(node, scope)
            case ast.Try() if fallback := _import_fallback(node):
                self.try_import(node, fallback, scope)
            case ast.With([ast.withitem(ast.Call(function, errors))], body) if _last_name(function) == "suppress":
                self.attempt(body, scope, is_optional=any(map(_catches_import_error, errors)))
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self.node(value, scope)
                scope.imports.pop(name, None)
                if (result := self.decide(value, scope)) is not None:
                    scope.flags[name] = result
            case _:
                self.children(node, scope)
        return isinstance(node, ast.Return | ast.Raise | ast.Continue | ast.Break)

    def branches(self, node: ast.If, scope: _Scope) -> bool:
        self.node(node.test, scope)
        result = self.decide(node.test, scope)
        if result is False and "TYPE_CHECKING" in ast.unparse(node.test):
            self.block(node.body, _Scope(dict(scope.imports), dict(scope.flags), "typing"))
        if result is None:
            leaves = [self.block(node.body, scope), self.block(node.orelse, scope)]
            return all(leaves)
        return self.block(node.body if result else node.orelse, scope)

    def try_import(self, node: ast.Try, fallback: ast.ExceptHandler, scope: _Scope):
        """Read a `try` block, and its fallback only if a name in the block is missing."""
        only_raises = isinstance(fallback.body[-1], ast.Raise)
        if self.attempt(node.body, scope, is_optional=not only_raises):
            self.block(node.orelse, scope)
        else:
            self.block(fallback.body, scope)
        for handler in node.handlers:
            if handler is not fallback:
                self.node(handler, scope)
        self.block(node.finalbody, scope)

    def attempt(self, statements: list[ast.stmt], scope: _Scope, *, is_optional: bool) -> bool:
        """Read statements whose errors are caught, and return whether all of their names are found."""
        start = len(self.uses)
        self.block(statements, scope)
        is_complete = not any(self.scanner.is_missing(use.name) for use in self.uses[start:] if not use.is_optional)
        if is_optional:
            self.uses[start:] = [use._replace(is_optional=True) for use in self.uses[start:]]
        return is_complete

    def node(self, node: ast.AST, scope: _Scope):
        match node:
            case ast.Attribute(ctx=ast.Load()) if (parts := _dotted_parts(node)) and parts[0] in scope.imports:
                self.record(".".join([scope.imports[parts[0]][0], *parts[1:]]), node, scope)
            case ast.IfExp(test, body, orelse) if (result := self.decide(test, scope)) is not None:
                self.node(body if result else orelse, scope)
            case ast.BoolOp(op, values):
                for value in values:
                    self.node(value, scope)
                    if self.decide(value, scope) is isinstance(op, ast.Or):
                        break
            case ast.Call(function, [ast.Constant(str(name))]) if _last_name(function) in _DYNAMIC_IMPORTS:
                self.record(name, node, scope)
            case ast.Call(function, _, keywords) if (parts := _dotted_parts(function)) and parts[0] in scope.imports:
                called = ".".join([scope.imports[parts[0]][0], *parts[1:]])
                for keyword in keywords:
                    if keyword.arg:
                        self.record(f"{called}.{keyword.arg}=", node, scope)
                self.children(node, scope)
            case _:
                self.children(node, scope)

    def children(self, node: ast.AST, scope: _Scope):
        for name, value in ast.iter_fields(node):
            children = value if isinstance(value, list) else [value]
            if children and isinstance(children[0], ast.stmt):
                self.block(children, scope)
            elif name != "annotation":
                for child in children:
                    if isinstance(child, ast.AST):
                        self.node(child, scope)

    def decide(self, test: ast.expr, scope: _Scope) -> bool | None:
        """Return the result of a test of Airflow's version or of TYPE_CHECKING. None for any other test."""
        match test:
            case ast.Name(name) if name in scope.flags:
                return scope.flags[name]
            case ast.Name(name) | ast.Attribute(attr=name):
                if flag := _VERSION_FLAG.fullmatch(name):
                    return self.scanner.version >= Version(flag[1].replace("_", "."))
                return False if name == "TYPE_CHECKING" else None
            case ast.UnaryOp(ast.Not(), operand):
                result = self.decide(operand, scope)
                return None if result is None else not result
            case ast.BoolOp(op, values):
                results, decisive = {self.decide(value, scope) for value in values}, isinstance(op, ast.Or)
                if decisive in results:
                    return decisive
                return None if None in results else not decisive
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                versions = [_literal_version(left), _literal_version(right)]
                if versions.count(None) == 1 and _VERSION_VALUE.search(ast.unparse(test)):
                    return _COMPARISONS[type(op)](*(version or self.scanner.version for version in versions))
        return None

    def lazy_tables(self, tree: ast.Module):
        """Read the tables from which a module of common.compat makes its `__getattr__`."""
        if "create_module_getattr" not in self.scanned.imports:
            return
        for statement in tree.body:
            match statement:
                case ast.Assign([ast.Name(table)], ast.Dict() as rows) | ast.AnnAssign(
                    ast.Name(table), _, ast.Dict() as rows
                ):
                    for key, value in zip(rows.keys, rows.values, strict=True):
                        name = ast.literal_eval(key)
                        self.scanned.imports[name] = _lazy_candidates(table, name, ast.literal_eval(value))
                        self.uses.append(Use(f"{self.module}.{name}", self.module, key.lineno, "request"))

    def record(self, name: str, node: ast.AST, scope: _Scope):
        if _is_airflow(name) or self.scanner.module_of(name):
            self.uses.append(Use(name, self.module, node.lineno, scope.needed_at))

    def source_of(self, node: ast.ImportFrom) -> str:
        if not node.level:
            return node.module
        parts = self.module.split(".")
        if self.scanner.files[self.module].name == "__init__.py":
            parts.append("__init__")
        return ".".join(filter(None, [*parts[: -node.level], node.module]))


def _lazy_candidates(table: str, name: str, entry: str | tuple[str, ...]) -> list[str]:
    paths = [entry] if isinstance(entry, str) else list(entry)
    if "RENAME" in table:
        new_module, old_module, old_name = paths
        return [f"{new_module}.{name}", f"{old_module}.{old_name}"]
    return paths if "MODULE" in table else [f"{path}.{name}" for path in paths]


def _is_airflow(name: str) -> bool:
    return name.partition(".")[0] == "airflow"


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _dotted_parts(node: ast.expr) -> list[str]:
    """Return the parts of `a.b.c`, or nothing if the expression has anything but names."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    return [node.id, *parts] if isinstance(node, ast.Name) else []


def _catches_import_error(caught: ast.expr | None) -> bool:
    return any(_last_name(error) in _IMPORT_ERRORS for error in getattr(caught, "elts", [caught]))


def _import_fallback(node: ast.Try) -> ast.ExceptHandler | None:
    """Return the handler that is meant for a missing name. `except Exception` is, only around nothing but imports."""
    only_imports = all(isinstance(statement, ast.Import | ast.ImportFrom) for statement in node.body)
    for handler in node.handlers:
        catches_all = handler.type is None or _last_name(handler.type) == "Exception"
        if _catches_import_error(handler.type) or (catches_all and only_imports):
            return handler
    return None


def _literal_version(node: ast.expr) -> Version | None:
    """Return the version in `3`, `(2, 10)`, `"2.10"` or `parse("2.10")`."""
    if isinstance(node, ast.Call) and len(node.args) == 1:
        node = node.args[0]
    try:
        value = ast.literal_eval(node)
        return Version(".".join(map(str, value)) if isinstance(value, tuple) else str(value))
    except (ValueError, InvalidVersion):
        return None
