"""Run the lint rules on a DAG file as it is parsed.

The rules about its code are here: missing and slow imports, functions that are never called, and the Variables and
connections that functions need. A rule that is in doubt reports nothing, since a false alarm costs trust.
"""

import ast
import contextlib
import functools
import importlib.util
import inspect
import itertools
import linecache
import os
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from windward.compat import import_hints
from windward.compat.finder import is_placeholder, moved_modules
from windward.compat.names import airflow_modules, provider_of
from windward.compat.placeholders import alternative_to
from windward.lint import dag_structure, syntax, templates
from windward.model.reasons import Finding, LintRule
from windward.model.spec import ExternalReference
from windward.operators.standard.python import PythonOperator
from windward.operators.virtualenv.operators import IsolatedOperator
from windward.protocol.jobs import SerializedDag
from windward.sdk import plugins, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.parse_context import is_user_file
from windward.sdk.web_placeholders import is_web_module

#: The most findings from one rule, in one file or DAG.
MAX_FINDINGS = 50
SLOW_IMPORT_SECONDS = 1.0
_SAMPLE_SECONDS = 0.05
#: Decorators whose functions run in Windward's own environment.
_LOCAL_DECORATORS = ("task", "task.python", "task.branch", "task.short_circuit", "task.sensor", "task.bash")
#: What a function makes when it is called, by the name of its decorator.
_MADE_BY_DECORATOR = {"task": "task", "setup": "task", "teardown": "task", "task_group": "group", "dag": "DAG"}

#: The functions that each name in a scope may refer to.
_Names = Mapping[str, list[syntax.Function]]


def lint_file(path: str, dags: list[DAG] | None) -> list[Finding]:
    """Return the findings about a file as a whole. `dags` is None if the file has failed to import."""
    uncalled = () if dags is None else never_called(path, dags)
    return _collect(missing_imports(path, dags), placeholder_imports(path), uncalled, skipped_plugin_parts(path))


def skipped_plugin_parts(path: str) -> Iterator[Finding]:
    """Yield a finding for the parts that Windward skips, of each plugin that the file has defined."""
    pending = plugins.AirflowPlugin.__subclasses__()
    while pending:
        plugin = pending.pop()
        pending += plugin.__subclasses__()
        if getattr(sys.modules.get(plugin.__module__), "__file__", None) == path:
            for notice in (*plugins.skipped_notices(plugin), *plugins.listener_problems(plugin)):
                line = inspect.getsourcelines(plugin)[1]
                yield Finding(path, line, LintRule.NO_EFFECT, f"Plugin {plugin.name!r}: {notice}")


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
        for reference in itertools.chain(template_linter.lookups.values(), lookups_in_functions(dag)):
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
                yield from _missing_among(syntax.walk_unguarded(function), path, is_top_level=False)
    else:
        tasks = (task for dag in dags for task in dag.tasks if _uses_our_environment(task))
        for _, file, function in syntax.task_functions(tasks):
            yield from _missing_among(syntax.walk_unguarded(function), file, is_top_level=False)


def placeholder_imports(path: str) -> Iterator[Finding]:
    """Yield a finding for each import of a part of Airflow that cannot apply here, since using it will fail."""
    for node in syntax.walk_unguarded(syntax.syntax_tree(path)):
        if isinstance(node, syntax.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in filter(is_placeholder, (prefix + alias.name for alias in node.names)):
                message = f"{name} is not supported, and fails when it is used. {alternative_to(name)}."
                yield Finding(path, node.lineno, LintRule.MISSING_IMPORT, message)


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
    if is_web_module(module) and path.startswith(os.path.join(runtime.settings().plugins_folder, "")):
        return None  # A plugin gets a placeholder for it.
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


def never_called(path: str, dags: list[DAG]) -> Iterator[Finding]:
    """Yield a finding for each `@task`, `@task_group` or `@dag` function that the file never calls."""
    decorated = {node: made for node in syntax.functions_in(path).values() if (made := _made_by(node))}
    # A file that defines only tasks is meant to be imported by other files.
    if not decorated or not (dags or "DAG" in decorated.values()):
        return
    used = {node for dag in dags for _, _, node in syntax.task_functions(dag.tasks)}
    unused = [node for node in decorated if node not in used]
    if not unused:
        return
    tasks = [node for node, made in decorated.items() if made == "task"]
    tree = syntax.syntax_tree(path)
    called, indirect = set(_called_in(tree, {}, tasks)), _indirectly_used_names(tree)
    indirect |= {node.name for node in unused if decorated[node] == "DAG"} & {dag.dag_id for dag in dags}
    for node in unused:
        if node not in called and node.name not in indirect:
            message = (
                f"{node.name} is never called as the file loads, so it makes no {decorated[node]}. "
                f"Write {node.name}(...), or remove it."
            )
            yield Finding(path, node.lineno, LintRule.NEVER_CALLED, message)


def lookups_in_functions(dag: DAG) -> Iterator[ExternalReference]:
    """Yield the Variables and connections that the tasks' functions, and those that they call, cannot do without."""
    seen = set[syntax.Function]()
    first_users = {}
    for task in reversed(dag.tasks):
        for function in (task.operator_class.execute, syntax.callable_of(task)):
            first_users[id(function)] = task, function
    pending = list(first_users.values())
    while pending:
        task, function = pending.pop()
        definition = syntax.find_definition(function)
        if not definition or definition[1] in seen:
            continue
        path, node = definition
        seen.add(node)
        for call in syntax.walk_unguarded(node):
            if not isinstance(call, ast.Call):
                continue
            helper = syntax.outer_value(function, call.func.id) if isinstance(call.func, ast.Name) else None
            if inspect.isfunction(helper):
                pending.append((task, helper))
            for kind, name in _looked_up_by(call, function):
                is_set_here = kind == "Variable" and name in _variables_set_in(path)
                if name.isprintable() and "{{" not in name and not is_set_here:
                    yield ExternalReference(kind, name, str(task.task_id), path=path, line=call.lineno)


def _made_by(function: syntax.Function) -> str | None:
    """Return what a decorated function makes: a task, a group or a DAG. None for any other function."""
    for decorator in function.decorator_list:
        parts = syntax.dotted_name(decorator).split(".")
        for name in ("task", parts[-1]):
            if name in parts[:2] and name in _MADE_BY_DECORATOR:
                # Other libraries have an `app.task` too.
                return _MADE_BY_DECORATOR[name] if parts[0] in (name, "dag", "decorators", "sdk", "windward") else None
    return None


def _called_in(
    scope: ast.Module | syntax.Function, outer: _Names, tasks: list[syntax.Function]
) -> Iterator[syntax.Function]:
    """Yield the functions that a scope, or one inside it, may call as the file loads."""
    nodes = list(syntax.scope_nodes(scope))
    inner_functions = [node for node in nodes if isinstance(node, syntax.Function)]
    local: dict[str, list[syntax.Function]] = {node.arg: [] for node in nodes if isinstance(node, ast.arg)}
    for function in inner_functions:
        local.setdefault(function.name, []).append(function)
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    visible = {name: functions for name, functions in outer.items() if name not in assigned} | local
    not_calls = {name for node in nodes for name in _non_calls(node, visible, tasks, is_in_a_task=scope in tasks)}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node not in not_calls:
            yield from visible.get(node.id, ())
    for function in inner_functions:
        yield from _called_in(function, visible, tasks)


def _non_calls(node: ast.AST, visible: _Names, tasks: list[syntax.Function], *, is_in_a_task: bool) -> list[ast.expr]:
    """Return the parts of a node that may name a function without making a task, such as a bare `extract`."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(value, "override" | "partial")) | value):
            return [value]
        case ast.Call(ast.Name(name), args, keywords) if any(function in tasks for function in visible.get(name, ())):
            arguments = [*args, *(keyword.value for keyword in keywords)]
            return [*arguments, node.func] if is_in_a_task else arguments
    return []


def _indirectly_used_names(tree: ast.Module) -> set[str]:
    """Return the names of methods that are used, and any string by which a function may be looked up."""
    nodes = list(ast.walk(tree))
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    methods = {member.name for node in classes for member in node.body if hasattr(member, "name")}
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)} & methods
    if any(isinstance(node, ast.Name) and node.id in ("globals", "locals", "getattr", "__all__") for node in nodes):
        names |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return names


def _looked_up_by(call: ast.Call, caller: object) -> Iterator[tuple[Literal["connection", "Variable"], str]]:
    """Yield the Variable or the connections that a call asks for without a default."""
    name, keywords = syntax.dotted_name(call.func), {keyword.arg: keyword.value for keyword in call.keywords}
    first = call.args[0] if call.args else keywords.get("key")
    if name.endswith("Variable.get") and len(call.args) < 2 and keywords.keys() <= {"key", "deserialize_json"}:
        yield from (("Variable", key) for key in _string_values([first], caller))
    elif name.endswith(("Hook", "Hook.get_connection", "Hook.get_hook", "Connection.get")):
        ids: list[ast.expr | None] = [value for key, value in keywords.items() if key and key.endswith("conn_id")]
        if not name.endswith("Hook") or _takes_conn_id_first(syntax.outer_value(caller, name)):
            ids.append(first)
        conn_ids = _string_values(ids, caller)
        yield from (("connection", conn_id) for conn_id in conn_ids if not conn_id.endswith("_default"))


def _takes_conn_id_first(hook: object) -> bool:
    if not isinstance(hook, type):
        return False
    first = next(iter(inspect.signature(hook).parameters), "")
    return first.endswith("conn_id") or (first == "args" and hasattr(hook, "get_records"))


def _string_values(nodes: Iterable[ast.AST | None], caller: object) -> list[str]:
    """Return the values of those expressions that are string constants, or outer variables that hold strings."""
    values = (
        syntax.outer_value(caller, node.id) if isinstance(node, ast.Name) else node.value
        for node in nodes
        if isinstance(node, ast.Name | ast.Constant)
    )
    return [value for value in values if type(value) is str]


@functools.cache
def _variables_set_in(path: str) -> set[object]:
    """Return the constant keys of the Variables that a file sets itself."""
    keys = set[object]()
    for call in syntax.calls_in(path):
        if syntax.dotted_name(call.func).endswith(("Variable.set", "Variable.setdefault")):
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            if arguments and isinstance(arguments[0], ast.Constant):
                keys.add(arguments[0].value)
    return keys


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
        if total >= SLOW_IMPORT_SECONDS:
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
