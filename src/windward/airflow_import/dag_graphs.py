"""Parse the DAG folder, and build graphs that match the tasks of old runs."""

from collections.abc import Iterable

from msgspec.structs import replace

from windward.airflow_import.airflow_db import Row
from windward.airflow_import.job import ImportJob
from windward.engine import run_creation
from windward.engine.graph import Graph
from windward.model.records import UNMAPPED, Dag, Run
from windward.model.schedules import Never, Timing
from windward.model.spec import DagSpec, GraphSpec, TaskSpec, length_sources
from windward.model.states import TaskState
from windward.queries import lookups
from windward.store import dags
from windward.store.db.database import Transaction


def get_or_create_dag(job: ImportJob, dag_id: str) -> Dag:
    """Return a DAG. If no file defines it, create it as a removed DAG, so that its history can be imported."""
    step = job.step
    if dag_id not in step.state.dags:
        graph = dags.graph_digest(GraphSpec())
        dags.put_graph(step.unflushed_tx, graph, GraphSpec())
        dag = Dag(
            dag_id=dag_id,
            path="",
            spec=DagSpec(dag_id=dag_id, dialect=job.source.dialect, timing=Timing(schedule=Never())),
            graph=graph,
            dialect_reason="",
            paused=True,
            problem="no file that loads defines it",
            removed_at=step.now,
        )
        step.changes.add(dag)
        step.state.dags[dag_id] = dag
        step.state.dag_index.add(dag)
    return step.state.dags[dag_id]


class HistoricGraphs:
    """Builds graphs for finished runs. A run's graph must have just its tasks, and the DAG may have changed since."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._stored: dict[object, str] = {}

    def graph_for(self, run: Run, dag: Dag, tasks: Iterable[Row]) -> str:
        """Return the digest of a stored graph that has exactly the tasks in these rows."""
        graph, rows = lookups.get_graph(self._tx, dag.graph), [row for row in tasks if row.state != TaskState.REMOVED]
        # Whether each task was mapped, or None if it never got far enough to tell.
        was_mapped: dict[str, bool | None] = {row.task_id: None for row in rows}
        was_mapped |= {row.task_id: False for row in rows if row.state == TaskState.SUCCESS}
        was_mapped |= {row.task_id: True for row in rows if row.map_index != UNMAPPED}
        changed = {name: bool(mapped) for name, mapped in was_mapped.items() if not _matches(graph, name, mapped)}
        missing = graph.tasks.keys() - was_mapped.keys()
        absent = {name for name in missing if run_creation.task_in_date_range(run, dag, graph.tasks[name])}
        if not changed and not absent:
            return dag.graph
        key = dag.graph, frozenset(changed.items()), frozenset(absent)
        if key not in self._stored:
            spec = _adapt_graph(graph, changed, absent, {row.task_id: str(row.operator or "unknown") for row in rows})
            self._stored[key] = dags.graph_digest(spec)
            dags.put_graph(self._tx, self._stored[key], spec)
        return self._stored[key]


def _matches(graph: Graph, name: str, mapped: bool | None) -> bool:
    return name in graph.tasks and mapped in (None, name in graph.lengths)


def _adapt_graph(graph: Graph, changed: dict[str, bool], absent: set[str], operators: dict[str, str]) -> GraphSpec:
    """Return a graph without the `absent` tasks, and with the `changed` ones added or made (un)mapped.

    An unknown map length is given as 0, which only marks the task as mapped.
    """

    def adapt(task: TaskSpec) -> TaskSpec:
        task = replace(task, upstream=tuple(name for name in task.upstream if name not in absent))
        if task.task_id in changed:
            return replace(task, map_length=0 if changed[task.task_id] else None, group=None)
        return task if absent.isdisjoint(length_sources(task.map_length)) else replace(task, map_length=0)

    tasks = [adapt(task) for task in graph.spec.tasks if task.task_id not in absent]
    tasks += [
        TaskSpec(task_id=name, operator=operators[name], map_length=0 if changed[name] else None)
        for name in sorted(changed.keys() - graph.tasks.keys())
    ]
    used = {group.group_id for task in tasks if task.group for group in graph.groups_of(task.task_id)}
    groups = [
        group if absent.isdisjoint(length_sources(group.map_length)) else replace(group, map_length=0)
        for group in graph.spec.groups
        if group.group_id in used
    ]
    gone = absent | (graph.groups.keys() - used)
    labels = [label for label in graph.spec.labels if gone.isdisjoint((label.upstream, label.downstream))]
    return replace(graph.spec, tasks=tuple(tasks), groups=tuple(groups), labels=tuple(labels))
