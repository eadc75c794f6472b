"""Runs a DAG file, and collects the DAGs that it made."""

import gc
import os
import re
import sys
from importlib import util

from windward.compat.finder import answer_for_airflow
from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.runner import sources, spawned_processes
from windward.runner.user_files import search_path
from windward.sdk import authoring, policies
from windward.sdk.authoring import Reading
from windward.sdk.dag import DAG
from windward.sdk.describing import InvalidDagError

#: Nearly all that a DAG file makes is kept, so looking for garbage as often as usual is wasted on a large one.
GC_THRESHOLD = 100_000
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9]")


def prepare(*folders: str) -> None:
    """Make the folders importable, and put the cluster policies in force."""
    answer_for_airflow()
    sources.install_loader()
    sys.path += [folder for folder in folders if folder not in sys.path]
    before = set(sources.executed)
    try:
        policies.load(folders)
    finally:
        sources.of_policies.update(sources.executed.keys() - before)


def run_file(reading: Reading, *more_folders: str) -> list[DAG]:
    """To be called within `reading`. The DAGs come in the order in which they were made."""
    path = reading.path
    if path.endswith(".zip"):
        raise WindwardError("DAGs in a zip file are not loaded. Unpack it into the DAG folder.")
    prepare(*search_path(path), *more_folders)
    stem = _NOT_IN_A_NAME.sub("_", os.path.splitext(os.path.basename(path))[0])
    # The same in every process, since an XCom can name a class of this file.
    name = f"windward_dag_{digest(sources.as_on_server(path))[:12]}_{stem}"
    spawned_processes.dag_files[name] = path, reading.dialect, reading.wanted
    loader = sources.FreshLoader(name, path)
    spec = util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = util.module_from_spec(spec)
    depth = len(authoring.open_groups)
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        exec(loader.get_code(name), vars(module))
    finally:
        gc.set_threshold(*thresholds)
        del authoring.open_groups[depth:]
    held = (value for value in list(vars(module).values()) if issubclass(type(value), DAG))
    wanted = reading.wanted and reading.wanted[0]
    made = dict.fromkeys((*reading.dags, *held))
    return [dag for dag in made if (wanted and dag.dag_id != wanted) or policies.admits(dag, reading.dialect)]


def run_in_spawned_process(path: str, dialect: Dialect, wanted: tuple[str, str] | None) -> None:
    with authoring.within(Reading(path, dialect, wanted=wanted)) as reading:
        run_file(reading)


def find_dag(reading: Reading, dag_id: str) -> DAG:
    for dag in reversed(run_file(reading)):
        if dag.dag_id == dag_id:
            if dag.breach:
                raise InvalidDagError(*dag.breach)
            dag.dialect = reading.dialect
            return dag
    raise WindwardError(f"{reading.path} no longer defines DAG {dag_id!r}.")
