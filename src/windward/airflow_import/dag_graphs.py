"""Parse the DAG folder, and build graphs that match the tasks of old runs."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from windward import client
from windward.airflow_import.airflow_db import Row
from windward.airflow_import.job import ImportJob
from windward.engine import run_creation
from windward.engine.graph import Graph
from windward.model.records import UNMAPPED, Dag, Run
from windward.model.schedules import Never, Timing
from windward.model.spec import DagSpec, GraphSpec, TaskSpec, length_sources
from windward.model.states import TaskState
from windward.queries import lookups
from windward.scheduler import dag_sync
from windward.scheduler.messages import FileParsed, FileRemoved
from windward.settings.schema import Database
from windward.store import dags, variables_and_connections
from windward.store.db.database import Store, Transaction


def parse_dag_folder(job: ImportJob, scratch: Path) -> None:
    """`scratch` stands in for the home, and has the new windward.cfg."""
    step, folder = job.step, job.step.settings.dags_folder
    job.report.dags_folder = str(folder)
    if any(each is None or (each and Path(each) != folder) for each in job.home.bundles()):
        job.report.notes.append(f"Airflow has DAG bundles. Windward reads one folder: put their files in {folder}.")
    if not folder.is_dir():
        job.report.notes.append(f"The DAG folder {folder} does not exist. Give it with --dags-folder.")
        return
    job.on_progress("DAG files", 0, 0)
    core = replace(step.settings.core, dags_folder=str(folder), plugins_folder=str(step.settings.plugins_folder))
    settings = replace(step.settings, home=scratch, core=core, database=Database())
    with Store.scratch(scratch, settings) as store:
        with store.write() as tx:
            variables_and_connections.copy_all(step.tx, tx)
        loads = [
            each
            for each in asyncio.run(client.parse_dag_folder(store, settings, None, None))
            if isinstance(each, FileParsed)
        ]
    for path in sorted(step.state.files.keys() - {each.result.path for each in loads}):
        dag_sync.on_file_removed(step, FileRemoved(path))
    for each in sorted(loads, key=lambda each: each.result.path):
        dag_sync.on_file_parsed(step, FileParsed(each.result, each.folder_dialects))
    for file in step.state.files.values():
        if file.error:
            job.report.notes.append(step.masker.mask(f"{file.error.location or file.path} does not load: {file.error}"))
    job.on_progress("DAG files", len(loads), len(loads))


def get_or_create_dag(job: ImportJob, dag_id: str) -> Dag:
    """One that no file defines is kept as one whose file has gone, so that its history has a place."""
    step = job.step
    if dag_id not in step.state.dags:
        dags.put_graph(step.unflushed_tx, graph := dags.graph_digest(GraphSpec()), GraphSpec())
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


#: By task: whether it was mapped, or None if it never got far enough to tell.
Shape = dict[str, bool | None]


class HistoricGraphs:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._stored: dict[object, str] = {}

    def graph_for(self, run: Run, dag: Dag, tasks: Iterable[Row]) -> str:
        """Clearing a task gives the run its DAG's own graph again."""
        graph, rows = lookups.get_graph(self._tx, dag.graph), [row for row in tasks if row.state != TaskState.REMOVED]
        shape: Shape = {row.task_id: None for row in rows}
        shape |= {row.task_id: False for row in rows if row.state == TaskState.SUCCESS}
        shape |= {row.task_id: True for row in rows if row.map_index != UNMAPPED}
        odd = {name: bool(mapped) for name, mapped in shape.items() if not _fits(graph, name, mapped)}
        absent = {
            name
            for name, task in graph.tasks.items()
            if name not in shape and run_creation.task_in_date_range(run, dag, task)
        }
        if not odd and not absent:
            return dag.graph
        key = dag.graph, frozenset(odd.items()), frozenset(absent)
        if key not in self._stored:
            spec = _reshaped(graph, odd, absent, {row.task_id: str(row.operator or "unknown") for row in rows})
            self._stored[key] = dags.graph_digest(spec)
            dags.put_graph(self._tx, self._stored[key], spec)
        return self._stored[key]


def _fits(graph: Graph, name: str, mapped: bool | None) -> bool:
    return name in graph.tasks and mapped in (None, name in graph.lengths)


def _reshaped(graph: Graph, odd: dict[str, bool], absent: set[str], operators: dict[str, str]) -> GraphSpec:
    """A length that is not known is 0, which only says that the task is mapped."""

    def fitted(task: TaskSpec) -> TaskSpec:
        task = replace(task, upstream=tuple(each for each in task.upstream if each not in absent))
        if task.task_id in odd:
            return replace(task, map_length=0 if odd[task.task_id] else None, group=None)
        return task if absent.isdisjoint(length_sources(task.map_length)) else replace(task, map_length=0)

    tasks = [fitted(task) for task in graph.spec.tasks if task.task_id not in absent]
    tasks += [
        TaskSpec(task_id=name, operator=operators[name], map_length=0 if odd[name] else None)
        for name in sorted(odd.keys() - graph.tasks.keys())
    ]
    used = {group.group_id for task in tasks if task.group for group in graph.groups_of(task.task_id)}
    groups = [
        group if absent.isdisjoint(length_sources(group.map_length)) else replace(group, map_length=0)
        for group in graph.spec.groups
        if group.group_id in used
    ]
    gone = absent | (graph.groups.keys() - used)
    labels = [each for each in graph.spec.labels if gone.isdisjoint((each.upstream, each.downstream))]
    return replace(graph.spec, tasks=tuple(tasks), groups=tuple(groups), labels=tuple(labels))
