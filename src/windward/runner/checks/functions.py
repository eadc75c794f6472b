"""What the source of tasks' functions shows."""

import ast
from collections.abc import Iterable, Iterator
from typing import Literal

from windward.compat.marks import unguarded
from windward.model.findings import Finding, Mistake
from windward.model.spec import Mention
from windward.runner.checks import syntax
from windward.runner.survey import tree_of
from windward.sdk.dag import DAG
from windward.sdk.mapping import MappedOperator
from windward.sdk.operator import BaseOperator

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
    tree = tree_of(path)
    decorated = [(node, made) for node in syntax.functions_in(path).values() if (made := _made_by(node))]
    # A file of tasks alone is there for others to import.
    if not decorated or not (dags or any(made == "DAG" for _, made in decorated)):
        return
    nodes = list(ast.walk(tree))
    bare = {node.value for node in nodes if isinstance(node, ast.Expr)}
    used = {node.id for node in nodes if isinstance(node, ast.Name) and node not in bare}
    used |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and syntax.dotted(node.value) == "self"}
    used |= {node.name for dag in dags for _, _, node in of_tasks(dag.tasks)}
    if used & {"globals", "locals", "getattr", "__all__"}:
        used |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    for node, made in decorated:
        if node.name not in used and not any(dag.dag_id == node.name for dag in dags if made == "DAG"):
            message = f"{node.name} is never called, so it makes no {made}. Write {node.name}(...), or remove it."
            yield Finding(path, node.lineno, Mistake.NEVER_CALLED, message)


def lookups(dag: DAG) -> list[Mention]:
    """The Variables and connections that the functions ask for by name, and cannot do without."""
    found: dict[tuple[str, str], Mention] = {}
    for task, path, function in of_tasks(dag.tasks):
        for call in (node for node in unguarded(function) if isinstance(node, ast.Call)):
            for kind, name in _asked_for(call):
                if name.isprintable() and "{{" not in name and (kind != "Variable" or not _is_set_in(path, name)):
                    mention = Mention(kind, name, str(task.task_id), path=path, line=call.lineno)
                    found.setdefault((kind, name), mention)
    return list(found.values())


def _made_by(function: syntax.Function) -> str | None:
    for parts in (syntax.dotted(each).split(".") for each in function.decorator_list):
        if name := next((each for each in ("task", parts[-1]) if each in parts[:2] and each in _MADE), None):
            # Other libraries have an `app.task` too.
            return _MADE[name] if parts[0] in (name, "dag", "decorators", "sdk", "windward") else None
    return None


def _asked_for(call: ast.Call) -> Iterator[tuple[Literal["connection", "Variable"], str]]:
    name, given = syntax.dotted(call.func), {each.arg: each.value for each in call.keywords}
    first = call.args[0] if call.args else given.get("key")
    if name.endswith("Variable.get") and len(call.args) < 2 and given.keys() <= {"key", "deserialize_json"}:
        yield from (("Variable", text) for text in _texts([first]))
    elif name.endswith(("Hook", "Hook.get_connection", "Hook.get_hook", "Connection.get")):
        ids: list[ast.expr | None] = [value for key, value in given.items() if key and key.endswith("conn_id")]
        ids += [] if name.endswith("Hook") else [first]
        yield from (("connection", text) for text in _texts(ids) if not text.endswith("_default"))


def _texts(nodes: Iterable[ast.AST | None]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _is_set_in(path: str, key: str) -> bool:
    return key in syntax.first_arguments(path, ("Variable.set", "Variable.setdefault"))
