"""Runs DAG files in a process that has other work to do afterwards."""

import contextlib
import os
import sys
from collections.abc import Iterator

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.runner import sources, survey
from windward.runner.failures import failure_of
from windward.runner.loading import run_file
from windward.runner.user_files import is_user_file, search_path
from windward.sdk import authoring
from windward.sdk.authoring import Reading
from windward.sdk.dag import DAG
from windward.sdk.describing import describe
from windward.sdk.exceptions import AirflowTaskTimeout
from windward.testing.exits import Exited

#: Where the files that have run look for their local modules.
_searched: set[str] = set()


def dags_in(path: str, dialect: Dialect) -> dict[str, DAG]:
    """`dialect` counts unless the file shows its own. An error has the file's own exception as its cause."""
    _searched.update(search_path(path))
    try:
        mark = survey.marks_of(path).decisive
        with authoring.within(Reading(path, mark.dialect if mark else dialect, mark)) as reading:
            dags = run_file(reading)
            for dag in dags:
                dag.dialect = reading.dialect
                describe(dag)
    except (Exception, SystemExit, Exited, AirflowTaskTimeout) as error:
        failure = failure_of(error)
        raise WindwardError(f"{failure.location or path}: {failure}") from error
    return {dag.dag_id: dag for dag in dags}


@contextlib.contextmanager
def imports_undone() -> Iterator[None]:
    """Forget the local modules that DAG files import meanwhile, as each task's process does on a server."""
    path, known = sys.path.copy(), set(sys.modules)
    try:
        yield
    finally:
        folders = tuple(os.path.join(folder, "") for folder in _searched)
        _searched.clear()
        for name in [name for name in sys.modules.keys() - known if _lies_in(sys.modules[name], folders)]:
            module, (package, _, own) = sys.modules.pop(name), name.rpartition(".")
            if getattr(sys.modules.get(package), "__dict__", {}).get(own) is module:
                delattr(sys.modules[package], own)
        sys.path[:] = path
        sources.remove_loader()  # It keeps compiled files in the home.


def _lies_in(module: object, folders: tuple[str, ...]) -> bool:
    names = getattr(module, "__dict__", {})  # Not by attribute, which sets lazy modules off.
    if file := names.get("__file__"):
        return str(file).endswith(".py") and str(file).startswith(folders) and is_user_file(str(file))
    # A package without __init__.py works its path out from its parent, which may be gone.
    places = getattr(names.get("__path__"), "_path", ())
    return any(os.path.join(place, "").startswith(folders) and is_user_file(place) for place in places)
