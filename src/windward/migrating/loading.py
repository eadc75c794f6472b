"""Loads the DAG folder as it will load after the import, whose settings and Variables have yet to commit."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from windward.migrating.job import Job
from windward.model.records import Dag
from windward.model.schedules import Never, Timing
from windward.model.spec import DagSpec, GraphSpec
from windward.scheduler import offline
from windward.scheduler.handlers import catalog
from windward.scheduler.messages import FileGone, FileLoaded
from windward.settings.schema import Database
from windward.store import code, vault
from windward.store.database import Store


def load_folder(job: Job, scratch: Path) -> None:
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
            vault.copy(step.tx, tx)
        loads = [
            each for each in asyncio.run(offline.load(store, settings, None, None)) if isinstance(each, FileLoaded)
        ]
    for path in sorted(step.state.files.keys() - {each.loaded.path for each in loads}):
        catalog.file_gone(step, FileGone(path))
    for each in sorted(loads, key=lambda each: each.loaded.path):
        catalog.file_loaded(step, FileLoaded(each.loaded, each.neighbours))
    for file in step.state.files.values():
        if file.error:
            job.report.notes.append(step.masker.mask(f"{file.error.location or file.path} does not load: {file.error}"))
    job.on_progress("DAG files", len(loads), len(loads))


def dag_named(job: Job, dag_id: str) -> Dag:
    """One that no file defines is kept as one whose file has gone, so that its history has a place."""
    step = job.step
    if dag_id not in step.state.dags:
        code.put_graph(step.tx, graph := code.name_of(GraphSpec()), GraphSpec())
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
        step.state.index(dag)
    return step.state.dags[dag_id]
