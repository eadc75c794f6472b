"""Finds the file of a DAG that is about to be run in this process."""

import os
import shlex
from pathlib import Path

from windward.cli import home
from windward.model.errors import NotFoundError, WindwardError
from windward.model.records import Dag
from windward.scheduler.reading import queries
from windward.store import dags


def dag_to_test(dag_id: str | None, subdir: Path | None) -> Dag:
    """With no id, the only DAG of `subdir`."""
    with home.opened(subdir) as here:
        dag = here.dag(dag_id, fresh=True) if dag_id else _only_dag(here, subdir)
    # For the file's local imports.
    os.environ["WINDWARD__CORE__DAGS_FOLDER"] = str(here.settings.dags_folder)
    if dag.removed_at:
        raise NotFoundError(f"DAG {dag.dag_id!r} cannot be run: {dag.problem}.")
    return dag


def _only_dag(here: home.Home, file: Path | None) -> Dag:
    here.refresh()
    with here.read() as tx:
        found, broken = queries.current_dags(tx), dags.broken_files(tx)
    if broken and (error := broken[0].error):
        raise WindwardError(f"{error.place or file}: {error}")
    if not found:
        raise NotFoundError(f"{file} makes no DAG. If it has a @dag function, call it.")
    if len(found) > 1:
        names = ", ".join(dag.dag_id for dag in found)
        example = shlex.join(["windward", "dags", "test", found[0].dag_id, "-f", str(file)])
        raise WindwardError(f"{file} has several DAGs: {names}. Name one, as in `{example}`.")
    return found[0]
