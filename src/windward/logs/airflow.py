"""Find the logs of attempts that were imported from Airflow. They stay where Airflow wrote them, and are only read."""

import os
import re
from pathlib import Path, PurePath

from windward.logs.reader import FileLogSource, LogSource
from windward.model.records import UNMAPPED, Attempt, Run

PREFIX = "airflow/"

_NAME = re.compile(rf"{PREFIX}(\d{{1,18}})/\d+")
_IF_MAPPED = re.compile(r"{%-? *if ti\.map_index *>= *0 *-?%}(.*?){%-? *endif *-?%}")
_FIELD = re.compile(r"{{ *(?:ti\.)?(\w+)(?: *\| *default\([\w.]*\))? *}}|{(\w+)}")


def log_name(run: int, position: int) -> str:
    """Return the name to store for an imported log. It holds no path, so deleting it cannot delete Airflow's file."""
    return f"{PREFIX}{run}/{position}"


def run_key_of(name: str) -> int | None:
    """Return the key of the run that an imported log belongs to, or None for any other log."""
    found = _NAME.fullmatch(name)
    return int(found[1]) if found else None


def log_path(template: str, run: Run, attempt: Attempt) -> str:
    """Fill in Airflow's log filename template for an attempt.

    The template is user code, so it is not rendered. Common fields are replaced, and others are left as written.
    """
    date = (run.logical_date or run.run_after).isoformat()
    fields = {
        **dict.fromkeys(("ts", "execution_date", "logical_date"), date),
        "ds": date[:10],
        "dag_id": run.dag_id,
        "run_id": run.run_id,
        "task_id": attempt.task_id,
        "map_index": attempt.map_index,
        "try_number": attempt.try_number,
    }
    template = _IF_MAPPED.sub("" if attempt.map_index == UNMAPPED else r"\1", template)
    return _FIELD.sub(lambda found: str(fields.get(found[1] or found[2], found[0])), template)


def open_log(path: str) -> LogSource:
    """Return the log file at a path, or a one-line notice if it cannot be read."""
    # The path contains a run id, which must not lead out of the log folder.
    stays_inside = os.path.isabs(path) and ".." not in PurePath(path).parts
    if stays_inside and os.path.isfile(path) and os.access(path, os.R_OK):
        return FileLogSource(Path(path))
    return _TextSource(f"Airflow ran this attempt. Its log is not readable from here: look for it at {path}\n")


class _TextSource:
    """A log source with a fixed text."""

    def __init__(self, text: str) -> None:
        self._data = text.encode(errors="replace")

    def size(self) -> int:
        return len(self._data)

    def read(self, start: int, length: int) -> bytes:
        return self._data[start : start + length]
