"""Every import that is missing, where a load stops at the first. Nothing is imported to find out."""

import ast
import importlib.util
import linecache
import sys
from collections.abc import Iterator

from windward.compat import packages
from windward.compat.marks import unguarded
from windward.compat.moved import successors
from windward.compat.table import aliases
from windward.model.findings import Finding, Mistake
from windward.model.providers import provider_of
from windward.operators.isolated.base import IsolatedOperator
from windward.operators.python import PythonOperator
from windward.runner import survey
from windward.runner.checks import functions, syntax
from windward.sdk.dag import DAG

_RUN_HERE = ("task", "task.python", "task.branch", "task.short_circuit", "task.sensor", "task.bash")


def missing(path: str, dags: list[DAG] | None) -> Iterator[Finding]:
    if dags is None:
        for file in survey.files_behind(path):
            yield from _among(survey.tree_of(file).body, file, at_the_top=True)
        decorated = syntax.functions_in(path).values()
        here = [(path, each) for each in decorated if any(syntax.dotted(d) in _RUN_HERE for d in each.decorator_list)]
    else:
        tasks = (task for dag in dags for task in dag.tasks if not task.executor_config)
        plain = (task for task in tasks if _runs_here(task.operator_class))
        here = [(file, function) for _, file, function in functions.of_tasks(plain)]
    for file, function in here:
        yield from _among(list(unguarded(function)), file, at_the_top=False)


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
            yield Finding(path, getattr(node, "lineno", 1), Mistake.MISSING_IMPORT, message, is_error=at_the_top)


def _lack(module: str, name: str, path: str) -> tuple[str, str] | None:
    if module.partition(".")[0] == "airflow":
        needed = _behind(module, name)
        is_there = not needed or not provider_of(needed) or packages.is_installed(provider_of(needed) or "")
        return None if is_there else (module, packages.advice_on_provider(needed or module))
    if module in sys.modules or any("sys.path" in line for line in linecache.getlines(path)):
        return None
    parts = [*module.split("."), name] if name else module.split(".")
    for depth in range(1, len(parts) + 1):
        if not (spec := importlib.util.find_spec(".".join(parts[:depth]))):
            whole = ".".join(parts) if depth == len(parts) or module == "google.cloud" else module
            return (shown := whole if "." in module else module), packages.advice_on_library(shown)
        if spec.has_location or not spec.submodule_search_locations:  # To look further would run it.
            break
    return None


def _behind(module: str, name: str) -> str | None:
    """The module that has to be installed. None if it is ours."""
    if name in getattr(aliases().get(module), "names", ()):
        return None
    if not provider_of(module) and (moved := successors().get(module)):
        home = moved.names.get(name)
        return _behind(*home) if home else _behind(moved.whole[0], name) if moved.whole else None
    return None if module in aliases() or module.startswith("airflow.providers.standard") else module
