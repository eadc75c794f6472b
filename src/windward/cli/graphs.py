"""A DAG's graph as text."""

from windward.model.spec import GraphSpec


def tree(graph: GraphSpec) -> list[str]:
    """A task that several lead to is opened only once, or a mesh would print without end."""
    children: dict[str, list[str]] = {task.task_id: [] for task in graph.tasks}
    for task in graph.tasks:
        for parent in task.upstream:
            children[parent].append(task.task_id)
    lines, seen = [], set()
    stack = [(task.task_id, 0) for task in reversed(graph.tasks) if not task.upstream]
    while stack:
        task_id, depth = stack.pop()
        lines.append("    " * depth + task_id + " ..." * (task_id in seen and bool(children[task_id])))
        if task_id not in seen:
            seen.add(task_id)
            stack += [(child, depth + 1) for child in reversed(children[task_id])]
    return lines


def dot(dag_id: str, graph: GraphSpec) -> list[str]:
    """In Graphviz's language."""
    labels = {(each.upstream, each.downstream): f" [label={_quoted(each.label)}]" for each in graph.labels}
    lines = [f"digraph {_quoted(dag_id)} {{", "    rankdir=LR", "    node [shape=box, style=rounded]"]
    lines += [f"    {_quoted(task.task_id)}" for task in graph.tasks]
    for task in graph.tasks:
        lines += [
            f"    {_quoted(parent)} -> {_quoted(task.task_id)}{labels.get((parent, task.task_id), '')}"
            for parent in task.upstream
        ]
    return [*lines, "}"]


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
