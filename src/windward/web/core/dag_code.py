"""The code that a DAG had, as stored."""

import importlib.util
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from windward.model.access import ADMIN
from windward.model.errors import ForbiddenError, NotFoundError
from windward.model.records import Attempt, Dag, Run
from windward.scheduler.reading import visibility
from windward.store import versions
from windward.store.versions import Version
from windward.web.showing import shown
from windward.web.visit import Visit


def version(visit: Visit, dag: Dag, number: int | None) -> Version:
    """With no number, the latest."""
    known = visit.versions(dag.dag_id)
    if found := [each for each in known if number in (None, each.number)]:
        return found[-1]
    latest = f" {number}. Its latest is {known[-1].number}" if known else ""
    raise NotFoundError(f"DAG {dag.dag_id!r} has no version{latest}.")


def versions_of(visit: Visit, run: Run) -> list[Version]:
    """Return the versions that a run's attempts ran, oldest first."""
    return versions_of_runs(visit, [run])[run.id]


def versions_of_runs(visit: Visit, runs: Sequence[Run]) -> dict[int, list[Version]]:
    """Return the versions that each run's attempts ran, by the run's key, oldest first.

    A run that has not run any code gets the version that was current when it was queued.
    """
    visit.load_versions({run.dag_id for run in runs})
    known = {run.id: visit.versions(run.dag_id) for run in runs}
    # Most DAGs have one version, and their attempts need not be read.
    edited = [key for key, candidates in known.items() if len(candidates) > 1]
    ran: dict[int, set[Version]] = defaultdict(set)
    for use in versions.used_by(visit.tx, edited):
        ran[use.run].update(_version_run_at(known[use.run], use.version, moment) for moment in (use.first, use.last))
    for run in runs:
        if known[run.id] and not ran[run.id]:
            ran[run.id].add(_current_at(known[run.id], run.queued_at))
    return {run.id: sorted(ran[run.id]) for run in runs}


def version_of(visit: Visit, run: Run, attempt: Attempt | None) -> Version | None:
    """Return the version that an attempt ran. With no attempt, the version that was current when the run was queued."""
    known = visit.versions(run.dag_id)
    if not known:
        return None
    if not attempt:
        return _current_at(known, run.queued_at)
    return _version_run_at(known, attempt.code_version, attempt.started_at or attempt.queued_at)


def _current_at(known: Sequence[Version], moment: datetime) -> Version:
    return known[max(bisect_right(known, moment, key=lambda version: version.created_at) - 1, 0)]


def _version_run_at(known: Sequence[Version], digest: str | None, moment: datetime) -> Version:
    """Return the version with that digest. Reverting an edit repeats a digest, so the nearest one is taken."""
    current = _current_at(known, moment)
    if current.version == digest:
        return current
    same_code = [version for version in known if version.version == digest]
    # On a tie the later one wins: an attempt can run a saved file before the server has loaded it.
    return min(reversed(same_code), key=lambda version: abs(version.number - current.number), default=current)


def of(visit: Visit, dag: Dag, which: Version, only: str | None = None) -> dict[str, str]:
    """Each file's text by its path, the DAG's own file first."""
    # Source code is stored by content and belongs to no one DAG, so it is checked here.
    hidden = visit.hidden_dags()
    with visibility.unrestricted(visit.tx):
        files = versions.files(visit.tx, which.version)
        if not files:
            raise NotFoundError(f"The code of version {which.number} was removed by `windward db clean`.")
        others = {other.path for other in hidden.values() if not other.removed_at}
        if dag.path in others:
            raise ForbiddenError("You may not see this code, since its file also defines a DAG that you may not see.")
        if _had_hidden_dag(visit, dag, which, files):
            raise ForbiddenError(
                f"You may not see version {which.number}, since it had a DAG with access_control. Ask an Admin for it."
            )
        paths = [path for path in files.keys() - others if only in (None, path)]
        paths.sort(key=lambda path: (path != dag.path, path))
        return {path: shown(visit, _decoded(versions.content(visit.tx, files[path]))) for path in paths}


def _had_hidden_dag(visit: Visit, dag: Dag, which: Version, files: dict[str, str]) -> bool:
    """Return whether a version's code defined a DAG that the user may not see, wherever that DAG is now."""
    if ADMIN in visit.user.roles:
        return False
    dag_ids = versions.dags_with(visit.tx, which.version)
    if not visit.hidden_dags().keys().isdisjoint(dag_ids):
        return True
    defined = [visit.find_dag(dag_id) for dag_id in dag_ids]
    if any(other and other.spec.access_control for other in defined):
        return False

    def has_access_control(digest: str) -> bool:
        return b"access_control" in versions.content(visit.tx, digest)

    # No record says that a deleted DAG was in this version, or one in an imported file, so go by the text.
    latest = versions.files(visit.tx, visit.versions(dag.dag_id)[-1].version)
    changed = {path: digest for path, digest in files.items() if digest not in latest.values()}
    return any(
        has_access_control(digest) and not has_access_control(latest.get(path, "")) for path, digest in changed.items()
    )


def short_path(visit: Visit, path: str) -> str:
    folder = visit.site.settings.dags_folder
    text: str = shown(visit, str(Path(path).relative_to(folder)) if Path(path).is_relative_to(folder) else path)
    return text


def _decoded(content: bytes) -> str:
    """As Python reads it, by its BOM or coding line. A data file that it read need not be valid."""
    try:
        return importlib.util.decode_source(content)
    except (SyntaxError, UnicodeDecodeError):
        return content.decode(errors="replace")
