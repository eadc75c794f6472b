"""Run the lint rules on a DAG file as it is parsed, with the rules for missing and slow imports.

A rule that is in doubt reports nothing, since a false alarm costs trust.
"""

import ast
import contextlib
import importlib.util
import itertools
import linecache
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from windward.compat import import_hints
from windward.compat.dialect_detection import walk_unguarded
from windward.compat.finder import moved_modules
from windward.compat.names import airflow_modules, provider_of
from windward.lint import dag_structure, functions, syntax, templates
from windward.model.reasons import Finding, LintRule
from windward.operators.standard.python import PythonOperator
from windward.operators.virtualenv.operators import IsolatedOperator
from windward.protocol.jobs import SerializedDag
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.parse_context import is_user_file

#: The most findings from one rule, in one file or DAG.
MAX_FINDINGS = 50
#: A file that takes this long to import gets a finding.
SLOW_SECONDS = 1.0
_SAMPLE_SECONDS = 0.05
#: Decorators whose functions run in Windward's own environment.
_LOCAL_DECORATORS = ("task", "task.python", "task.branch", "task.short_circuit", "task.sensor", "task.bash")


def lint_file(path: str, dags: list[DAG] | None) -> list[Finding]:
    """Return the findings about a file as a whole. `dags` is None if the file has failed to import."""
    never_called = () if dags is None else functions.never_called(path, dags)
    return _collect(missing_imports(path, dags), never_called)


def with_findings(serialized: SerializedDag, dag: DAG) -> SerializedDag:
    """Return the serialized DAG with its findings, and with the Variables and connections that its code needs."""
    spec, template_linter = serialized.spec, templates.TemplateLinter(dag, serialized.spec)
    findings = _collect(
        template_linter.findings(),
        templates.templates_in_functions(dag),
        dag_structure.moving_start_dates(dag, spec),
        dag_structure.always_skipped_joins(dag),
        dag_structure.tasks_outside_scope(dag),
    )
    references, known = list(spec.references), {(reference.kind, reference.name) for reference in spec.references}
    with contextlib.suppress(Exception):
        for reference in itertools.chain(template_linter.lookups.values(), functions.lookups(dag)):
            if (reference.kind, reference.name) not in known:
                known.add((reference.kind, reference.name))
                references.append(reference)
    return replace(serialized, spec=replace(spec, findings=tuple(findings), references=tuple(references)))


def _collect(*rules: Iterable[Finding]) -> list[Finding]:
    findings: dict[tuple[object, ...], Finding] = {}
    for rule in rules:
        # A rule reads users' objects, which can raise anything. That must not keep a valid DAG from loading.
        with contextlib.suppress(Exception):
            for finding in itertools.islice(_once_per_line(rule), MAX_FINDINGS):
                findings[finding.path, finding.line, finding.message] = finding
    return sorted(finding for finding in findings.values() if (finding.path + finding.message).isprintable())


def _once_per_line(findings: Iterable[Finding]) -> Iterable[Finding]:
    """Drop findings that differ only in their task, as those of tasks that one loop creates do."""
    seen = set()
    for finding in findings:
        key = (finding.path, finding.line, finding.rule, finding.message.partition(": ")[2] or finding.message)
        if key not in seen:
            seen.add(key)
            yield finding


def missing_imports(path: str, dags: list[DAG] | None) -> Iterator[Finding]:
    """Yield a finding for every missing module, without importing any. `dags` is None if the file has failed."""
    if dags is None:
        for file in syntax.file_and_local_imports(path):
            yield from _missing_among(syntax.syntax_tree(file).body, file, is_top_level=True)
        for function in syntax.functions_in(path).values():
            if any(syntax.dotted_name(decorator) in _LOCAL_DECORATORS for decorator in function.decorator_list):
                yield from _missing_among(walk_unguarded(function), path, is_top_level=False)
    else:
        tasks = (task for dag in dags for task in dag.tasks if _uses_our_environment(task))
        for _, file, function in functions.task_functions(tasks):
            yield from _missing_among(walk_unguarded(function), file, is_top_level=False)


def _uses_our_environment(task: BaseOperator) -> bool:
    operator = task.operator_class
    is_built_in = operator.__module__.startswith("windward.") or issubclass(operator, PythonOperator)
    return is_built_in and not issubclass(operator, IsolatedOperator) and not task.executor_config


def _missing_among(nodes: Iterable[ast.AST], path: str, *, is_top_level: bool) -> Iterator[Finding]:
    for node in nodes:
        if isinstance(node, ast.Import):
            problems = [_missing_module(alias.name, "", path) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            problems = [_missing_module(node.module, alias.name, path) for alias in node.names]
        else:
            continue
        for module, fix in dict.fromkeys(filter(None, problems)):
            message = f"{module} cannot be imported. {fix}"
            yield Finding(path, node.lineno, LintRule.MISSING_IMPORT, message, is_error=is_top_level)


def _missing_module(module: str, name: str, path: str) -> tuple[str, str] | None:
    """Return the module that `from module import name` would not find, and how to install it. None if it is there."""
    if module.partition(".")[0] == "airflow":
        required = _required_module(module, name)
        provider = required and provider_of(required)
        if required and provider and not import_hints.is_provider_installed(provider):
            return module, import_hints.hint_for_provider(required)
        return None
    if module in sys.modules or any("sys.path" in line for line in linecache.getlines(path)):
        return None
    parts = [*module.split("."), name] if name else module.split(".")
    for depth in range(1, len(parts) + 1):
        spec = importlib.util.find_spec(".".join(parts[:depth]))
        if not spec:
            names_member = "." in module and (depth == len(parts) or module == "google.cloud")
            missing = ".".join(parts) if names_member else module
            return missing, import_hints.hint_for_library(missing)
        if spec.has_location or not spec.submodule_search_locations:  # Looking deeper would import the package.
            break
    return None


def _required_module(module: str, name: str) -> str | None:
    """Return the module that an import from `airflow` needs to have installed. None if Windward provides it."""
    if name in getattr(airflow_modules().get(module), "names", ()):
        return None
    moved = None if provider_of(module) else moved_modules().get(module)
    if moved:
        if target := moved.names.get(name):
            return _required_module(*target)
        return _required_module(moved.whole[0], name) if moved.whole else None
    return None if module in airflow_modules() or module.startswith("airflow.providers.standard") else module


class Stopwatch(contextlib.AbstractContextManager["Stopwatch"]):
    """Samples which line of the user's code is running while a DAG file is executed."""

    def __init__(self) -> None:
        self._spent: dict[tuple[str, int], float] = {}
        self._stopped, self._thread = threading.Event(), threading.get_ident()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "Stopwatch":
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._sampler.join()

    def findings(self, preloaded: Collection[str]) -> Iterator[Finding]:
        """Yield a finding at the slowest line if the file is slow, not counting imports of preloaded libraries."""
        spent = {place: seconds for place, seconds in self._spent.items() if not _imports_any(*place, preloaded)}
        total = sum(spent.values())
        if total >= SLOW_SECONDS:
            message = (
                f"The file takes about {total:.0f} s to load, most of all here, and each of its tasks loads it again. "
                "Move the work into a task; import a slow library there, or else before anything else in the file."
            )
            yield Finding(*max(spent, key=spent.__getitem__), LintRule.SLOW_IMPORT, message)

    def _sample(self) -> None:
        before = _clock()
        while not self._stopped.wait(_SAMPLE_SECONDS):
            stack = traceback.walk_stack(sys._current_frames()[self._thread])
            lines = ((frame.f_code.co_filename, line) for frame, line in stack)
            user_lines = ((path, line) for path, line in lines if is_user_file(path))
            now = _clock()
            if line_key := next(user_lines, None):
                self._spent[line_key] = self._spent.get(line_key, 0) + now - before
            before = now


def _clock() -> float:
    """Return the time less that spent waiting for a core, if known, so that a busy machine makes no file look slow."""
    with contextlib.suppress(OSError):
        return time.monotonic() - int(Path("/proc/self/schedstat").read_bytes().split()[1]) / 1e9
    return time.monotonic()


def _imports_any(path: str, line: int, modules: Collection[str]) -> bool:
    named = [name for node in syntax.imports_in(path) if node.lineno == line for name in syntax.modules_named(node)]
    return any(name in modules for name in named)
