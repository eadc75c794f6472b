"""Finds the file of a DAG that is about to be run in this process."""

import asyncio
import os
import shlex
from pathlib import Path

from windward.cli import home
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import Dag
from windward.protocol.jobs import SerializedDag
from windward.queries import lookups
from windward.scheduler.messages import FileParsed
from windward.settings.schema import UNKNOWN_EXECUTOR
from windward.store import dags


def dag_to_test(dag_id: str | None, subdir: Path | None) -> Dag:
    """With no id, the only DAG of `subdir`."""
    with home.opened(subdir) as here:
        dag = _named_dag(here, dag_id) if dag_id else _only_dag(here, subdir)
    # For the file's local imports.
    os.environ["WINDWARD__CORE__DAGS_FOLDER"] = str(here.settings.dags_folder)
    if dag.removed_at:
        raise NotFoundError(f"DAG {dag.dag_id!r} cannot be run: {dag.problem}.")
    return dag


def _named_dag(here: home.Home, dag_id: str) -> Dag:
    try:
        dag = here.dag(dag_id, fresh=True)
    except WindwardError:
        refused = _refused_for_executors(here)
        if dag_id not in refused:
            raise
        return refused[dag_id]
    return _refused_for_executors(here).get(dag_id, dag) if dag.removed_at else dag


def _refused_for_executors(here: home.Home) -> dict[str, Dag]:
    """Return, by id, the DAGs of the files whose import error is an executor that is not configured.

    A test needs no executor.
    """
    with here.read() as tx:
        paths = [file.path for file in dags.broken_files(tx) if file.error and file.error.kind == UNKNOWN_EXECUTOR]
        owners = {dag.dag_id: dag.path for dag in lookups.current_dags(tx)} if paths else {}
    found: dict[str, Dag] = {}
    for path in paths:
        from windward import client
        from windward.testing.dag_files import dialect_of

        for news in asyncio.run(client.parse_dag_folder(here.store, here.settings, None, only=path)):
            for loaded in news.result.dags if isinstance(news, FileParsed) else ():
                reading = loaded.by_dialect.get(dialect_of(path))
                if isinstance(reading, SerializedDag) and owners.get(loaded.dag_id, path) == path:
                    found[loaded.dag_id] = Dag(
                        dag_id=loaded.dag_id, path=path, spec=reading.spec, graph="", dialect_reason="", paused=False
                    )
    return found


def _only_dag(here: home.Home, file: Path | None) -> Dag:
    here.refresh()
    refused = _refused_for_executors(here)
    with here.read() as tx:
        found = list(({dag.dag_id: dag for dag in lookups.current_dags(tx)} | refused).values())
        errors = [broken.error for broken in dags.broken_files(tx)]
    error = next((error for error in errors if error and error.kind != UNKNOWN_EXECUTOR), None)
    if error:
        raise WindwardError(f"{error.location or file}: {error}")
    if not found:
        raise NotFoundError(f"{file} makes no DAG. If it has a @dag function, call it.")
    if len(found) > 1:
        names = ", ".join(dag.dag_id for dag in found)
        example = shlex.join(["windward", "dags", "test", found[0].dag_id, "-f", str(file)])
        raise WindwardError(f"{file} has several DAGs: {names}. Name one, as in `{example}`.")
    return found[0]
