"""Lint rules for missing imports and for DAG files that are slow to import."""

import ast
import contextlib
import importlib.util
import linecache
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterator
from pathlib import Path

from windward.compat import import_hints
from windward.compat.dialect_detection import walk_unguarded
from windward.compat.finder import moved_modules
from windward.compat.index import airflow_modules
from windward.lint import functions, syntax
from windward.model.findings import Finding, LintRule
from windward.model.providers import provider_of
from windward.operators.standard.python import PythonOperator
from windward.operators.virtualenv.operators import IsolatedOperator
from windward.sdk.definitions.dag import DAG
from windward.sdk.user_files import is_user_file

_RUN_HERE = ("task", "task.python", "task.branch", "task.short_circuit", "task.sensor", "task.bash")


def missing(path: str, dags: list[DAG] | None) -> Iterator[Finding]:
    if dags is None:
        for file in syntax.file_and_local_imports(path):
            yield from _among(syntax.syntax_tree(file).body, file, at_the_top=True)
        decorated = syntax.functions_in(path).values()
        here = [(path, each) for each in decorated if any(syntax.dotted(d) in _RUN_HERE for d in each.decorator_list)]
    else:
        tasks = (task for dag in dags for task in dag.tasks if not task.executor_config)
        plain = (task for task in tasks if _runs_here(task.operator_class))
        here = [(file, function) for _, file, function in functions.of_tasks(plain)]
    for file, function in here:
        yield from _among(list(walk_unguarded(function)), file, at_the_top=False)


def _runs_here(kind: type) -> bool:
    is_ours = kind.__module__.startswith("windward.") or issubclass(kind, PythonOperator)
    return is_ours and not issubclass(kind, IsolatedOperator)


def _among(nodes: list[ast.stmt] | list[ast.AST], path: str, *, at_the_top: bool) -> Iterator[Finding]:
    for node in nodes:
        if isinstance(node, ast.Import):
            wanted = [(each.name, "") for each in node.names]
        else:
            is_absolute = isinstance(node, ast.ImportFrom) and node.module and not node.level
            wanted = [(node.module, each.name) for each in node.names] if is_absolute else []  # type: ignore[attr-defined]
        for module, fix in dict.fromkeys(filter(None, (_lack(*each, path) for each in wanted))):
            message = f"{module} cannot be imported. {fix}"
            yield Finding(path, getattr(node, "lineno", 1), LintRule.MISSING_IMPORT, message, is_error=at_the_top)


def _lack(module: str, name: str, path: str) -> tuple[str, str] | None:
    if module.partition(".")[0] == "airflow":
        needed = _behind(module, name)
        is_there = (
            not needed or not provider_of(needed) or import_hints.is_provider_installed(provider_of(needed) or "")
        )
        return None if is_there else (module, import_hints.hint_for_provider(needed or module))
    if module in sys.modules or any("sys.path" in line for line in linecache.getlines(path)):
        return None
    parts = [*module.split("."), name] if name else module.split(".")
    for depth in range(1, len(parts) + 1):
        if not (spec := importlib.util.find_spec(".".join(parts[:depth]))):
            whole = ".".join(parts) if depth == len(parts) or module == "google.cloud" else module
            return (shown := whole if "." in module else module), import_hints.hint_for_library(shown)
        if spec.has_location or not spec.submodule_search_locations:  # To look further would run it.
            break
    return None


def _behind(module: str, name: str) -> str | None:
    """The module that has to be installed. None if it is ours."""
    if name in getattr(airflow_modules().get(module), "names", ()):
        return None
    if not provider_of(module) and (moved := moved_modules().get(module)):
        home = moved.names.get(name)
        return _behind(*home) if home else _behind(moved.whole[0], name) if moved.whole else None
    return None if module in airflow_modules() or module.startswith("airflow.providers.standard") else module


SLOW_SECONDS = 1.0
_SAMPLE_SECONDS = 0.05


class Stopwatch(contextlib.AbstractContextManager["Stopwatch"]):
    def __init__(self) -> None:
        self._spent: dict[tuple[str, int], float] = {}
        self._over, self._thread = threading.Event(), threading.get_ident()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "Stopwatch":
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._sampler.join()

    def findings(self, kept_warm: Collection[str]) -> Iterator[Finding]:
        spent = {place: seconds for place, seconds in self._spent.items() if not _only_imports(*place, kept_warm)}
        if (total := sum(spent.values())) >= SLOW_SECONDS:
            message = (
                f"The file takes about {total:.0f} s to load, most of all here, and each of its tasks loads it again. "
                "Move the work into a task; import a slow library there, or else before anything else in the file."
            )
            yield Finding(*max(spent, key=spent.__getitem__), LintRule.SLOW_IMPORT, message)

    def _sample(self) -> None:
        before = _clock()
        while not self._over.wait(_SAMPLE_SECONDS):
            stack = traceback.walk_stack(sys._current_frames()[self._thread])
            places = (
                (frame.f_code.co_filename, line) for frame, line in stack if is_user_file(frame.f_code.co_filename)
            )
            now = _clock()
            if place := next(places, None):
                self._spent[place] = self._spent.get(place, 0) + now - before
            before = now


def _clock() -> float:
    """Less the time spent waiting for a core, where that is known, so that a busy machine makes no file look slow."""
    with contextlib.suppress(OSError):
        return time.monotonic() - int(Path("/proc/self/schedstat").read_bytes().split()[1]) / 1e9
    return time.monotonic()


def _only_imports(path: str, line: int, modules: Collection[str]) -> bool:
    statements = (node for node in ast.walk(syntax.syntax_tree(path)) if isinstance(node, ast.Import | ast.ImportFrom))
    named = [name for node in statements if node.lineno == line for name in syntax.modules_named(node)]
    return any(name in modules for name in named)
