"""Loads the DAGs to simulate into this process, each file as the server would read it."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from windward import discovery
from windward.engine.dialects import dialects_among
from windward.model.errors import WindwardError
from windward.runner import sources, survey
from windward.runner.user_files import search_path
from windward.sdk import runtime
from windward.sdk.dag import DAG
from windward.sdk.timeouts import timeout
from windward.testing.dialects import dialect_among, stored_dialects
from windward.testing.files import dags_in, imports_undone


@dataclass
class Folder:
    dags: dict[str, DAG] = field(default_factory=dict)
    #: Why each of the DAGs that are left out is.
    problems: list[str] = field(default_factory=list)


def load(only: Path) -> Folder:
    """`only` is the DAG folder, or a file or a folder in it."""
    settings, found = runtime.settings(), Folder()
    sources.keeps_compiled = False
    files = {
        path: ignored_in
        for path, ignored_in in discovery.python_files(settings).items()
        if discovery.may_hold_dags(path, settings)
    }
    neighbours, stored = dialects_among(map(survey.marks_if_clear, files)), stored_dialects()
    limit = settings.core.dagbag_import_timeout
    for path, ignored_in in ({str(only): frozenset()} if only.is_file() else files).items():
        dialect = dialect_among(survey.marks_if_clear(path), stored.get(path), neighbours)
        if dialect in ignored_in or not Path(path).is_relative_to(only):
            continue
        try:
            with imports_undone(), timeout(limit, f"it was still loading after {limit:g} s"):
                made = dags_in(path, dialect)
        except WindwardError as error:
            found.problems.append(f"a file that does not load. {error}")
            continue
        for dag in made.values():
            _keep(found, dag)
    # A timetable may import more of its own code when it is asked.
    wanted = (folder for dag in found.dags.values() for folder in search_path(dag.fileloc))
    sys.path += [folder for folder in dict.fromkeys(wanted) if folder not in sys.path]
    return found


def _keep(found: Folder, dag: DAG) -> None:
    if not (other := found.dags.get(dag.dag_id)) or (_is_borrowed(other) and not _is_borrowed(dag)):
        found.dags[dag.dag_id] = dag
    elif not _is_borrowed(dag):
        found.problems.append(f"DAG {dag.dag_id!r} of {dag.fileloc}, since {other.fileloc} already uses that id.")


def _is_borrowed(dag: DAG) -> bool:
    return dag.made_by not in (dag.fileloc, None)
