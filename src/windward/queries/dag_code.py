"""Read the versions, source code and former graphs of DAGs, as far as a user may see them."""

import contextlib
import importlib.util
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import takewhile
from pathlib import Path

from windward.engine.graph import Graph
from windward.model.access import ADMIN
from windward.model.errors import ForbiddenError, NotFoundError
from windward.model.records import Attempt, Dag, Run
from windward.queries import lookups, visibility
from windward.queries.masking import mask_value
from windward.queries.reader import Reader
from windward.store import dags
from windward.store.dags import DagVersion


class RunGraphs:
    """The graphs that a run has had. Clearing a run can give it its DAG's latest graph."""

    def __init__(self, reader: Reader, run: Run) -> None:
        self.present = reader.graph(run)
        #: The run's earlier graphs, oldest first, each after the time at which it was replaced.
        self._former = [
            (former.replaced_at, lookups.get_graph(reader.tx, former.graph))
            for former in dags.former_graphs(reader.tx, run.id)
        ]

    def of_task(self, task_id: str, attempt: Attempt | None = None) -> Graph:
        """Return the graph that an attempt ran on, or else the last one that had the task, or else the present one."""
        candidates = [self.present, *(graph for _, graph in reversed(self._former))]
        if attempt:
            ran_on = next((graph for until, graph in self._former if attempt.queued_at < until), self.present)
            candidates.insert(0, ran_on)
        return next((graph for graph in candidates if task_id in graph.tasks), self.present)

    def added_at(self, task_id: str) -> datetime | None:
        """Return when the run gained a task, or None if it has had it from the start."""
        without_it = takewhile(lambda former: task_id not in former[1].tasks, self._former)
        return max((until for until, _ in without_it), default=None)


def get_version(reader: Reader, dag: Dag, number: int | None) -> DagVersion:
    """Return a DAG's version by its number. With no number, return the latest."""
    known = reader.versions(dag.dag_id)
    if found := [version for version in known if number in (None, version.number)]:
        return found[-1]
    latest = f" {number}. Its latest is {known[-1].number}" if known else ""
    raise NotFoundError(f"DAG {dag.dag_id!r} has no version{latest}.")


def versions_of_run(reader: Reader, run: Run) -> list[DagVersion]:
    """Return the versions that a run's attempts ran, oldest first."""
    return versions_of_runs(reader, [run])[run.id]


def versions_of_runs(reader: Reader, runs: Sequence[Run]) -> dict[int, list[DagVersion]]:
    """Return the versions that each run's attempts ran, by the run's key, oldest first.

    A run that has not run any code gets the version that was current when it was queued.
    """
    reader.preload({run.dag_id for run in runs})
    known = {run.id: reader.versions(run.dag_id) for run in runs}
    # Most DAGs have one version, and their attempts need not be read.
    edited = [key for key, candidates in known.items() if len(candidates) > 1]
    ran: dict[int, set[DagVersion]] = defaultdict(set)
    for use in dags.versions_used_by(reader.tx, edited):
        ran[use.run].update(_version_run_at(known[use.run], use.version, moment) for moment in (use.first, use.last))
    for run in runs:
        if known[run.id] and not ran[run.id]:
            ran[run.id].add(_current_at(known[run.id], run.queued_at))
    return {run.id: sorted(ran[run.id]) for run in runs}


def version_of_attempt(reader: Reader, run: Run, attempt: Attempt | None) -> DagVersion | None:
    """Return the version that an attempt ran. With no attempt, the version that was current when the run was queued."""
    known = reader.versions(run.dag_id)
    if not known:
        return None
    if not attempt:
        return _current_at(known, run.queued_at)
    return _version_run_at(known, attempt.code_version, attempt.started_at or attempt.queued_at)


def source_files(reader: Reader, dag: Dag, version: DagVersion, only: str | None = None) -> dict[str, str]:
    """Return the masked text of a version's files by path, the DAG's own file first, or only of one file."""
    # Source code is stored by content and belongs to no one DAG, so it is checked here.
    hidden = reader.hidden_dags()
    with visibility.unrestricted(reader.tx):
        files = dags.version_files(reader.tx, version.version)
        if not files:
            raise NotFoundError(f"The code of version {version.number} was removed by `windward db clean`.")
        others = {other.path for other in hidden.values() if not other.removed_at}
        if dag.path in others:
            raise ForbiddenError("You may not see this code, since its file also defines a DAG that you may not see.")
        if _had_hidden_dag(reader, dag, version, files):
            message = f"You may not see version {version.number}, since it had a DAG with access_control. Ask an Admin."
            raise ForbiddenError(message)
        paths = [path for path in files.keys() - others if only in (None, path)]
        paths.sort(key=lambda path: (path != dag.path, path))
        return {path: mask_value(reader, _decode_source(dags.source_content(reader.tx, files[path]))) for path in paths}


def short_path(reader: Reader, path: str) -> str:
    """Return a path relative to the DAG folder if it is inside, with secrets masked."""
    with contextlib.suppress(ValueError):
        path = str(Path(path).relative_to(reader.settings.dags_folder))
    return str(mask_value(reader, path))


def _current_at(known: Sequence[DagVersion], moment: datetime) -> DagVersion:
    """Return the version that was the latest at a time, or the first if there was none yet."""
    return known[max(bisect_right(known, moment, key=lambda version: version.created_at) - 1, 0)]


def _version_run_at(known: Sequence[DagVersion], digest: str | None, moment: datetime) -> DagVersion:
    """Return the version with that digest. If a reverted edit left several, take the nearest to that of `moment`."""
    current = _current_at(known, moment)
    if current.version == digest:
        return current
    same_code = [version for version in known if version.version == digest]
    # On a tie the later one wins: an attempt can run a saved file before the server has loaded it.
    return min(reversed(same_code), key=lambda version: abs(version.number - current.number), default=current)


def _had_hidden_dag(reader: Reader, dag: Dag, version: DagVersion, files: dict[str, str]) -> bool:
    """Return whether a version's code defined a DAG that the user may not see, wherever that DAG is now."""
    if ADMIN in reader.user.roles:
        return False
    dag_ids = dags.dags_with_version(reader.tx, version.version)
    if not reader.hidden_dags().keys().isdisjoint(dag_ids):
        return True
    defined = [reader.find_dag(dag_id) for dag_id in dag_ids]
    if any(other and other.spec.access_control for other in defined):
        return False

    def has_access_control(digest: str) -> bool:
        return b"access_control" in dags.source_content(reader.tx, digest)

    # No record says that a deleted DAG was in this version, or one in an imported file, so search the text.
    latest = dags.version_files(reader.tx, reader.versions(dag.dag_id)[-1].version)
    changed = [path for path, digest in files.items() if digest not in latest.values()]
    return any(has_access_control(files[path]) and not has_access_control(latest.get(path, "")) for path in changed)


def _decode_source(content: bytes) -> str:
    """Decode a file as Python does, by its BOM or coding line. A data file need not be valid text."""
    try:
        return importlib.util.decode_source(content)
    except (SyntaxError, UnicodeDecodeError):
        return content.decode(errors="replace")
