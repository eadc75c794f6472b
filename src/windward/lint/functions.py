"""What the source of tasks' functions shows."""

import ast
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from windward.compat.dialect_detection import walk_unguarded
from windward.lint import syntax
from windward.lint.syntax import syntax_tree
from windward.model.findings import Finding, LintRule
from windward.model.spec import ExternalReference
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator

_MADE = {"task": "task", "setup": "task", "teardown": "task", "task_group": "group", "dag": "DAG"}


def callable_of(task: BaseOperator) -> object:
    return (task.partial_kwargs if isinstance(task, MappedOperator) else vars(task)).get("python_callable")


def of_tasks(tasks: Iterable[BaseOperator]) -> Iterator[tuple[BaseOperator, str, syntax.Function]]:
    """Each function once, with its first task and its file."""
    seen = set[int]()
    for task in tasks:
        if id(function := callable_of(task)) not in seen and (found := syntax.definition(function)):
            seen.add(id(function))
            yield task, *found


def never_called(path: str, dags: list[DAG]) -> Iterator[Finding]:
    decorated = {node: made for node in syntax.functions_in(path).values() if (made := _made_by(node))}
    # A file of tasks alone is there for others to import.
    if not decorated or not (dags or "DAG" in decorated.values()):
        return
    used = {node for dag in dags for _, _, node in of_tasks(dag.tasks)}
    if not (idle := [node for node in decorated if node not in used]):
        return
    tasks = [node for node, made in decorated.items() if made == "task"]
    called, by_text = set(_uses(syntax_tree(path), {}, tasks)), _names_in_other_ways(syntax_tree(path))
    by_text |= {dag.dag_id for dag in dags if any(node.name == dag.dag_id for node in idle if decorated[node] == "DAG")}
    for node in (node for node in idle if node not in called and node.name not in by_text):
        message = (
            f"{node.name} is never called as the file loads, so it makes no {decorated[node]}. "
            f"Write {node.name}(...), or remove it."
        )
        yield Finding(path, node.lineno, LintRule.NEVER_CALLED, message)


def _uses(
    scope: ast.Module | syntax.Function, outer: Mapping[str, list[syntax.Function]], tasks: list[syntax.Function]
) -> Iterator[syntax.Function]:
    """The functions that a scope, or one inside it, may call."""
    nodes, own = list(_nodes_of(scope)), dict[str, list[syntax.Function]]()
    own |= {node.arg: [] for node in nodes if isinstance(node, ast.arg)}
    for inner in (inners := [node for node in nodes if isinstance(node, syntax.Function)]):
        own.setdefault(inner.name, []).append(inner)
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    visible = {name: found for name, found in outer.items() if name not in assigned} | own
    in_vain = {each for node in nodes for each in _named_in_vain(node, visible, tasks, is_in_a_task=scope in tasks)}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node not in in_vain:
            yield from visible.get(node.id, ())
    for inner in inners:
        yield from _uses(inner, visible, tasks)


def _nodes_of(scope: ast.Module | syntax.Function) -> Iterator[ast.AST]:
    """With the functions inside it, but not what is in those."""
    stack = list(ast.iter_child_nodes(scope))
    while stack:
        yield (node := stack.pop())
        stack += () if isinstance(node, syntax.Function) else ast.iter_child_nodes(node)


def _named_in_vain(
    node: ast.AST, visible: Mapping[str, list[syntax.Function]], tasks: list[syntax.Function], *, is_in_a_task: bool
) -> list[ast.expr]:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(value, "override" | "partial")) | value):
            return [value]
        case ast.Call(ast.Name(name), args, keywords) if any(each in tasks for each in visible.get(name, ())):
            return [*args, *(each.value for each in keywords), *([node.func] if is_in_a_task else [])]
    return []


def _names_in_other_ways(tree: ast.Module) -> set[str]:
    """Those of methods, and those that may be looked up by their text."""
    nodes = list(ast.walk(tree))
    methods = {
        each.name for node in nodes if isinstance(node, ast.ClassDef) for each in node.body if hasattr(each, "name")
    }
    found = {node.attr for node in nodes if isinstance(node, ast.Attribute)} & methods
    if any(isinstance(node, ast.Name) and node.id in ("globals", "locals", "getattr", "__all__") for node in nodes):
        found |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return found


def lookups(dag: DAG) -> Iterator[ExternalReference]:
    """The Variables and connections that the functions, and those that they call, cannot do without."""
    seen = set[syntax.Function]()
    own = ((task, each) for task in reversed(dag.tasks) for each in (task.operator_class.execute, callable_of(task)))
    pending = list({id(function): (task, function) for task, function in own}.values())
    while pending:
        task, function = pending.pop()
        if not (found := syntax.definition(function)) or found[1] in seen:
            continue
        seen.add(found[1])
        for call in (node for node in walk_unguarded(found[1]) if isinstance(node, ast.Call)):
            if isinstance(call.func, ast.Name) and inspect.isfunction(
                helper := syntax.outer_value(function, call.func.id)
            ):
                pending.append((task, helper))
            for kind, name in _asked_for(call, function):
                if name.isprintable() and "{{" not in name and (kind != "Variable" or not _is_set_in(found[0], name)):
                    yield ExternalReference(kind, name, str(task.task_id), path=found[0], line=call.lineno)


def _made_by(function: syntax.Function) -> str | None:
    for parts in (syntax.dotted(each).split(".") for each in function.decorator_list):
        if name := next((each for each in ("task", parts[-1]) if each in parts[:2] and each in _MADE), None):
            # Other libraries have an `app.task` too.
            return _MADE[name] if parts[0] in (name, "dag", "decorators", "sdk", "windward") else None
    return None


def _asked_for(call: ast.Call, caller: object) -> Iterator[tuple[Literal["connection", "Variable"], str]]:
    name, given = syntax.dotted(call.func), {each.arg: each.value for each in call.keywords}
    first = call.args[0] if call.args else given.get("key")
    if name.endswith("Variable.get") and len(call.args) < 2 and given.keys() <= {"key", "deserialize_json"}:
        yield from (("Variable", text) for text in _texts([first], caller))
    elif name.endswith(("Hook", "Hook.get_connection", "Hook.get_hook", "Connection.get")):
        ids: list[ast.expr | None] = [value for key, value in given.items() if key and key.endswith("conn_id")]
        ids += [first] if not name.endswith("Hook") or _starts_with_an_id(syntax.outer_value(caller, name)) else []
        yield from (("connection", text) for text in _texts(ids, caller) if not text.endswith("_default"))


def _starts_with_an_id(hook: object) -> bool:
    if not isinstance(hook, type):
        return False
    first = next(iter(inspect.signature(hook).parameters), "")
    return first.endswith("conn_id") or (first == "args" and hasattr(hook, "get_records"))


def _texts(nodes: Iterable[ast.AST | None], caller: object) -> list[str]:
    values = (
        syntax.outer_value(caller, node.id) if isinstance(node, ast.Name) else node.value
        for node in nodes
        if isinstance(node, ast.Name | ast.Constant)
    )
    return [each for each in values if type(each) is str]


def _is_set_in(path: str, key: str) -> bool:
    return key in syntax.first_arguments(path, ("Variable.set", "Variable.setdefault"))
