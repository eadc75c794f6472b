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
from windward.sdk.parse_context import ParseContext, is_user_file, search_path
from windward.sdk.serialization import serialize_dag
from windward.store.db.database import Store
from windward.testing.supervision import Exited

#: The folders in which the parsed files look for their local modules.
_search_folders: set[str] = set()


@functools.cache
def dialect_of(path: str) -> Dialect:
    """Choose a file's dialect as the server would, but with only the files in the same folder as its neighbours."""
    settings, evidence = runtime.settings(), syntax.dialect_evidence(path)
    if evidence.decisive or settings.core.dialect:
        return choose_dialect(evidence, settings.core.dialect, None, frozenset()).dialect
    if stored := stored_dialects().get(path):
        return stored
    neighbours = (syntax.dialect_evidence_if_consistent(str(file)) for file in Path(path).parent.glob("*.py"))
    return choose_dialect(evidence, None, None, dialects_among(neighbours)).dialect


def dialect_from_evidence(evidence: DialectEvidence, stored: Dialect | None, neighbours: frozenset[Dialect]) -> Dialect:
    """Choose a file's dialect from its own evidence, the setting, its stored dialect and its neighbours' dialects."""
    previous = DialectChoice(stored, "") if stored else None
    return choose_dialect(evidence, runtime.settings().core.dialect, previous, neighbours).dialect


def stored_dialects() -> Mapping[str, Dialect | None]:
    """Return the dialect that the home has stored for each file, by path."""
    settings = runtime.settings()
    if not Store.exists(settings):
        return {}
    with Store.open(settings) as store, store.read() as tx:
        return lookups.stored_files(tx)


def parse_dags(path: str, dialect: Dialect) -> dict[str, DAG]:
    """Run a DAG file and return its DAGs by id. `dialect` applies unless the file shows its own."""
    _search_folders.update(search_path(path))
    try:
        sign = syntax.dialect_evidence(path).decisive
        with parse_context.parsing(ParseContext(path, sign.dialect if sign else dialect, sign)) as context:
            dags = execute_dag_file(context)
            for dag in dags:
                dag.dialect = context.dialect
                serialize_dag(dag)
    except (Exception, SystemExit, Exited, AirflowTaskTimeout) as error:
        failure = failure_from_exception(error)
        raise WindwardError(f"{failure.location or path}: {failure}") from error
    return {dag.dag_id: dag for dag in dags}


@contextlib.contextmanager
def isolated_imports() -> Iterator[None]:
    """At the end of the block, unload the local modules that DAG files imported, and restore `sys.path`."""
    path, known = sys.path.copy(), set(sys.modules)
    try:
        yield
    finally:
        folders = tuple(os.path.join(folder, "") for folder in _search_folders)
        _search_folders.clear()
        for name in [name for name in sys.modules.keys() - known if _is_local_module(sys.modules[name], folders)]:
            module = sys.modules.pop(name)
            package, _, attribute = name.rpartition(".")
            if getattr(sys.modules.get(package), "__dict__", {}).get(attribute) is module:
                delattr(sys.modules[package], attribute)
        sys.path[:] = path
        dag_files.remove_loader()  # It keeps compiled files in the home.


def _is_local_module(module: object, folders: tuple[str, ...]) -> bool:
    """Return whether a module is the user's own code, from one of `folders`."""
    names = getattr(module, "__dict__", {})  # Reading its attributes could make a lazy module import.
    if file := names.get("__file__"):
        return str(file).endswith(".py") and str(file).startswith(folders) and is_user_file(str(file))
    # A namespace package computes `__path__` from its parent, which may be unloaded already.
    package_folders = getattr(names.get("__path__"), "_path", ())
    return any(os.path.join(folder, "").startswith(folders) and is_user_file(folder) for folder in package_folders)
