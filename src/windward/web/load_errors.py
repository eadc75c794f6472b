"""Why a file does not load, as far as one user may know."""

from pathlib import Path

from windward.model.access import ADMIN
from windward.model.failures import Failure
from windward.model.records import DagFile
from windward.web.visit import Visit


def visible(visit: Visit, file: DagFile) -> Failure | None:
    """Until a file has loaded with its `access_control`, there is no telling who may see its code."""
    if not file.error or ADMIN in visit.user.roles:
        return file.error
    if any(dag.path == file.path and dag.spec.access_control and not dag.removed_at for dag in visit.every_dag):
        return file.error
    if any(map(_may_be_closed, {file.path, *(frame.path for frame in file.error.frames)})):
        return Failure(file.error.kind, "the file has access_control, so only an Admin may see more")
    return file.error


def _may_be_closed(path: str) -> bool:
    try:
        return b"access_control" in Path(path).read_bytes()
    except OSError:
        return True
