"""The graph for a run that is over. Years ago its DAG had other tasks, and a graph must have just those of its run."""

from collections.abc import Iterable

from msgspec.structs import replace

from windward.engine import planning
from windward.engine.graph import Graph
from windward.migrating.source import Row
from windward.model.lengths import sources_of
from windward.model.records import UNMAPPED, Dag, Run
from windward.model.spec import GraphSpec, TaskSpec
from windward.model.states import TaskState
from windward.scheduler.reading import graphs
from windward.store import code
from windward.store.database import Transaction

#: By task: whether it was mapped, or None if it never got far enough to tell.
Shape = dict[str, bool | None]


class Shapes:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._stored: dict[object, str] = {}

    def graph_for(self, run: Run, dag: Dag, tasks: Iterable[Row]) -> str:
        """Clearing a task gives the run its DAG's own graph again."""
        graph, rows = graphs.named(self._tx, dag.graph), [row for row in tasks if row.state != TaskState.REMOVED]
        shape: Shape = {row.task_id: None for row in rows}
        shape |= {row.task_id: False for row in rows if row.state == TaskState.SUCCESS}
        shape |= {row.task_id: True for row in rows if row.map_index != UNMAPPED}
        odd = {name: bool(mapped) for name, mapped in shape.items() if not _fits(graph, name, mapped)}
        absent = {name for name, task in graph.tasks.items() if name not in shape and planning.covers(run, dag, task)}
        if not odd and not absent:
            return dag.graph
        key = dag.graph, frozenset(odd.items()), frozenset(absent)
        if key not in self._stored:
            spec = _reshaped(graph, odd, absent, {row.task_id: str(row.operator or "unknown") for row in rows})
            self._stored[key] = code.name_of(spec)
            code.put_graph(self._tx, self._stored[key], spec)
        return self._stored[key]


def _fits(graph: Graph, name: str, mapped: bool | None) -> bool:
    return name in graph.tasks and mapped in (None, name in graph.lengths)


def _reshaped(graph: Graph, odd: dict[str, bool], absent: set[str], operators: dict[str, str]) -> GraphSpec:
    """A length that is not known is 0, which only says that the task is mapped."""

    def fitted(task: TaskSpec) -> TaskSpec:
        task = replace(task, upstream=tuple(each for each in task.upstream if each not in absent))
        if task.task_id in odd:
            return replace(task, map_length=0 if odd[task.task_id] else None, group=None)
        return task if absent.isdisjoint(sources_of(task.map_length)) else replace(task, map_length=0)

    tasks = [fitted(task) for task in graph.spec.tasks if task.task_id not in absent]
    tasks += [
        TaskSpec(task_id=name, operator=operators[name], map_length=0 if odd[name] else None)
        for name in sorted(odd.keys() - graph.tasks.keys())
    ]
    used = {group.group_id for task in tasks if task.group for group in graph.groups_around(task.task_id)}
    groups = [
        group if absent.isdisjoint(sources_of(group.map_length)) else replace(group, map_length=0)
        for group in graph.spec.groups
        if group.group_id in used
    ]
    gone = absent | (graph.groups.keys() - used)
    labels = [each for each in graph.spec.labels if gone.isdisjoint((each.upstream, each.downstream))]
    return replace(graph.spec, tasks=tuple(tasks), groups=tuple(groups), labels=tuple(labels))
