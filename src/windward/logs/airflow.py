"""The logs of attempts that Airflow ran. They stay where it wrote them, and are only ever read."""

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
    """Made of our own ids, like any log's, so that deleting it can reach nothing of Airflow's."""
    return f"{PREFIX}{run}/{position}"


def run_key_of(name: str) -> int | None:
    return int(found[1]) if (found := _NAME.fullmatch(name)) else None


def log_path(template: str, run: Run, attempt: Attempt) -> str:
    """A template is a user's code, so it is not run. The usual fields are filled in, and any other is left to show."""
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
    chosen = _IF_MAPPED.sub(lambda found: found[1] * (attempt.map_index != UNMAPPED), template)
    return _FIELD.sub(lambda found: str(fields.get(found[1] or found[2], found[0])), chosen)


def open_log(place: str) -> LogSource:
    # Whoever can name a run must not be able to lead out of the folder.
    stays_inside = os.path.isabs(place) and ".." not in PurePath(place).parts
    if stays_inside and os.path.isfile(place) and os.access(place, os.R_OK):
        return FileLogSource(Path(place))
    return _Line(f"Airflow ran this attempt. Its log is not readable from here: look for it at {place}\n")


class _Line:
    def __init__(self, text: str) -> None:
        self._data = text.encode(errors="replace")

    def size(self) -> int:
        return len(self._data)

    def read(self, start: int, length: int) -> bytes:
        return self._data[start : start + length]
