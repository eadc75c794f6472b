"""The code that a DAG had, as stored."""

import importlib.util
from pathlib import Path

from windward.model.errors import ForbiddenError, NotFoundError
from windward.model.records import Attempt, Dag, Run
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
    """Those that were in force at some time while the run was under way."""
    known = [each for each in visit.versions(run.dag_id) if each.created_at <= (run.ended_at or visit.now)]
    return known[max(sum(each.created_at <= run.queued_at for each in known) - 1, 0) :]


def version_of(visit: Visit, run: Run, attempt: Attempt | None) -> Version | None:
    """The one that an attempt ran."""
    ran = [each for each in visit.versions(run.dag_id) if attempt and each.version == attempt.code_version]
    in_time = [each for each in ran if attempt and each.created_at <= attempt.queued_at]
    return next(reversed(in_time or ran[:1] or versions_of(visit, run)), None)


def of(visit: Visit, dag: Dag, which: Version, only: str | None = None) -> dict[str, str]:
    """Each file's text by its path, the DAG's own file first."""
    files = versions.files(visit.tx, which.version)
    if not files:
        raise NotFoundError(f"The code of version {which.number} was removed by `windward db clean`.")
    others = {each.path for each in visit.every_dag if not visit.sees(each.dag_id) and not each.removed_at}
    if dag.path in others:
        raise ForbiddenError("You may not see this code, since its file also defines a DAG that you may not see.")
    paths = sorted(
        (path for path in files.keys() - others if only in (None, path)), key=lambda path: (path != dag.path, path)
    )
    return {path: shown(visit, _decoded(versions.content(visit.tx, files[path]))) for path in paths}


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
