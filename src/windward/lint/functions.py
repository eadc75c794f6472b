"""Lint rules that read tasks' functions: functions never called, and the Variables and connections they need."""

import ast
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from windward.compat.dialect_detection import walk_unguarded
from windward.lint import syntax
from windward.lint.syntax import syntax_tree
from windward.model.reasons import Finding, LintRule
from windward.model.spec import ExternalReference
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator

#: What a function makes when it is called, by the name of its decorator.
_MADE_BY_DECORATOR = {"task": "task", "setup": "task", "teardown": "task", "task_group": "group", "dag": "DAG"}

#: The functions that each name in a scope may refer to.
_Names = Mapping[str, list[syntax.Function]]


def arguments_of(task: BaseOperator) -> Mapping[str, Any]:
    """Return the arguments that a task was given, whether or not it is mapped."""
    return task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)


def callable_of(task: BaseOperator) -> object:
    """Return a task's `python_callable`, if it has one."""
    return arguments_of(task).get("python_callable")


def task_functions(tasks: Iterable[BaseOperator]) -> Iterator[tuple[BaseOperator, str, syntax.Function]]:
    """Yield each of the tasks' functions once: its first task, its file and its syntax."""
    seen = set[int]()
    for task in tasks:
        function = callable_of(task)
        if id(function) not in seen and (definition := syntax.find_definition(function)):
            seen.add(id(function))
            yield task, *definition


def never_called(path: str, dags: list[DAG]) -> Iterator[Finding]:
    """Yield a finding for each `@task`, `@task_group` or `@dag` function that the file never calls."""
    decorated = {node: made for node in syntax.functions_in(path).values() if (made := _made_by(node))}
    # A file that defines only tasks is meant to be imported by other files.
    if not decorated or not (dags or "DAG" in decorated.values()):
        return
    used = {node for dag in dags for _, _, node in task_functions(dag.tasks)}
    unused = [node for node in decorated if node not in used]
    if not unused:
        return
    tasks = [node for node, made in decorated.items() if made == "task"]
    called, indirect = set(_called_in(syntax_tree(path), {}, tasks)), _indirectly_used_names(syntax_tree(path))
    indirect |= {node.name for node in unused if decorated[node] == "DAG"} & {dag.dag_id for dag in dags}
    for node in unused:
        if node not in called and node.name not in indirect:
            message = (
                f"{node.name} is never called as the file loads, so it makes no {decorated[node]}. "
                f"Write {node.name}(...), or remove it."
            )
            yield Finding(path, node.lineno, LintRule.NEVER_CALLED, message)


def lookups(dag: DAG) -> Iterator[ExternalReference]:
    """Yield the Variables and connections that the tasks' functions, and those that they call, cannot do without."""
    seen = set[syntax.Function]()
    first_users = {}
    for task in reversed(dag.tasks):
        for function in (task.operator_class.execute, callable_of(task)):
            first_users[id(function)] = task, function
    pending = list(first_users.values())
    while pending:
        task, function = pending.pop()
        definition = syntax.find_definition(function)
        if not definition or definition[1] in seen:
            continue
        path, node = definition
        seen.add(node)
        for call in walk_unguarded(node):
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
