"""Choose a DAG file's dialect and parse it in the current process."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from windward.dag_processor.dialects import DialectChoice, choose_dialect, dialects_among
from windward.lint import syntax
from windward.model.dialects import Dialect, DialectEvidence
from windward.model.errors import WindwardError
from windward.queries import lookups
from windward.runner import dag_files
from windward.runner.dag_files import execute_dag_file
from windward.runner.failures import failure_from_exception
from windward.sdk import parse_context, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.exceptions import AirflowTaskTimeout
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import serialize_dag
from windward.sdk.user_files import is_user_file, search_path
from windward.store.db.database import Store
from windward.testing.exit_guard import Exited


@functools.cache
def dialect_of(path: str) -> Dialect:
    """As the server would choose it, but with only the files beside it for neighbours."""
    settings, marks = runtime.settings(), syntax.dialect_evidence(path)
    if marks.decisive or settings.core.dialect:
        return choose_dialect(marks, settings.core.dialect, None, frozenset()).dialect
    if stored := stored_dialects().get(path):
        return stored
    neighbours = (syntax.dialect_evidence_if_consistent(str(file)) for file in Path(path).parent.glob("*.py"))
    return choose_dialect(marks, None, None, dialects_among(neighbours)).dialect


def dialect_from_evidence(marks: DialectEvidence, stored: Dialect | None, neighbours: frozenset[Dialect]) -> Dialect:
    return choose_dialect(
        marks, runtime.settings().core.dialect, DialectChoice(stored, "") if stored else None, neighbours
    ).dialect


def stored_dialects() -> Mapping[str, Dialect | None]:
    """By file."""
    if not Store.exists(settings := runtime.settings()):
        return {}
    with Store.open(settings) as store, store.read() as tx:
        return lookups.stored_files(tx)


#: Where the files that have run look for their local modules.
_searched: set[str] = set()


def parse_dags(path: str, dialect: Dialect) -> dict[str, DAG]:
    """`dialect` counts unless the file shows its own. An error has the file's own exception as its cause."""
    _searched.update(search_path(path))
    try:
        mark = syntax.dialect_evidence(path).decisive
        with parse_context.parsing(ParseContext(path, mark.dialect if mark else dialect, mark)) as reading:
            dags = execute_dag_file(reading)
            for dag in dags:
                dag.dialect = reading.dialect
                serialize_dag(dag)
    except (Exception, SystemExit, Exited, AirflowTaskTimeout) as error:
        failure = failure_from_exception(error)
        raise WindwardError(f"{failure.location or path}: {failure}") from error
    return {dag.dag_id: dag for dag in dags}


@contextlib.contextmanager
def isolated_imports() -> Iterator[None]:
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
        dag_files.remove_loader()  # It keeps compiled files in the home.


def _lies_in(module: object, folders: tuple[str, ...]) -> bool:
    names = getattr(module, "__dict__", {})  # Not by attribute, which sets lazy modules off.
    if file := names.get("__file__"):
        return str(file).endswith(".py") and str(file).startswith(folders) and is_user_file(str(file))
    # A package without __init__.py works its path out from its parent, which may be gone.
    places = getattr(names.get("__path__"), "_path", ())
    return any(os.path.join(place, "").startswith(folders) and is_user_file(place) for place in places)
