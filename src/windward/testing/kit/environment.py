"""The kit's temporary home and its DAG folder, both set through environment variables."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from windward.dag_processor import discovery
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.sdk import runtime
from windward.sdk.definitions.dag import DAG
from windward.testing.dag_files import dialect_of, isolated_imports, parse_dags

DagSource = DAG | str | os.PathLike[str]

#: Settings that would point a test at the storage and secrets of a real installation.
_INSTALLATION_SETTINGS = (
    "WINDWARD__LOGGING__BASE_LOG_FOLDER",
    *(f"{prefix}__STORAGE__{key}_PATH" for prefix in ("WINDWARD", "AIRFLOW") for key in ("XCOM", "SCRATCH")),
    *(f"{prefix}__{key}BACKEND" for prefix in ("WINDWARD", "AIRFLOW") for key in ("SECRETS__", "WORKERS__SECRETS_")),
)


@contextlib.contextmanager
def temporary_home() -> Iterator[Path]:
    """Point Windward at a new, empty home. Afterwards, delete it and unload the local modules of DAG files."""
    with (
        tempfile.TemporaryDirectory(prefix="windward-test-") as home,
        with_variables({"WINDWARD_HOME": home, **dict.fromkeys(_INSTALLATION_SETTINGS)}),
        isolated_imports(),
    ):
        yield Path(home)


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables until the block ends. A value of None unsets the variable."""
    previous = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(previous)


class DagFinder:
    """Holds the DAGs that a kit knows, and finds others in the DAG folder."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.dags: dict[str, DAG] = {}
        self._folder = folder and os.path.abspath(folder)

    @contextlib.contextmanager
    def open(self, source: DagSource, dag_id: str | None) -> Iterator[DAG]:
        """Yield the DAG, parsing its file if `source` is a path. Its folder is the DAG folder until the block ends."""
        if not isinstance(source, DAG | str | os.PathLike):
            fix = "Call the @dag function to get its DAG." if callable(source) else "Give a DAG, or its file's path."
            raise TypeError(f"{source!r} is not a DAG. {fix}")
        _reload_settings()
        path = Path(source.fileloc if isinstance(source, DAG) else os.path.abspath(source))
        named_dags = next((parent for parent in path.parents if parent.name == "dags"), None)
        # A DAG object is often defined in the test's own file, whose folder holds other tests.
        own_folder = None if isinstance(source, DAG) else path.parent
        folder = self._folder or named_dags or runtime.settings().core.dags_folder or own_folder
        with with_variables({"WINDWARD__CORE__DAGS_FOLDER": str(folder) if folder else None}):
            found = {source.dag_id: source} if isinstance(source, DAG) else _parse_file(path)
            self.dags |= found
            yield _select_dag(found, dag_id, path)

    def find(self, dag_id: str) -> DAG | None:
        """Return a known DAG, or else search the DAG folder. Only files that contain the id as text are parsed."""
        if dag_id in self.dags:
            return self.dags[dag_id]
        settings = runtime.settings()
        for path in discovery.find_python_files(settings):
            if discovery.may_hold_dags(path, settings) and dag_id.encode() in Path(path).read_bytes():
                try:
                    self.dags = parse_dags(path, dialect_of(path)) | self.dags
                except WindwardError as error:
                    print(f"Note: a file that may hold DAG {dag_id!r} cannot be parsed. {error}")
                if dag_id in self.dags:
                    break
        return self.dags.get(dag_id)


def _parse_file(path: Path) -> dict[str, DAG]:
    if not path.is_file():
        fix = suggestion(path.name, (file.name for file in path.parent.glob("*.py")), "Give a DAG, or its file's path.")
        raise NotFoundError(f"There is no file {path}. {fix}")
    return parse_dags(str(path), dialect_of(str(path)))


def _select_dag(found: dict[str, DAG], dag_id: str | None, path: Path) -> DAG:
    """Return the file's DAG with `dag_id`, or its only DAG if no id is given."""
    if not found:
        raise NotFoundError(f"{path} defines no DAG. If it has a @dag function, call it.")
    if dag_id is None and len(found) > 1:
        raise WindwardError(f"{path} has several DAGs: {', '.join(found)}. Give the id of one after the path.")
    if dag_id is not None and dag_id not in found:
        raise NotFoundError(f"{path} has no DAG {dag_id!r}. {suggestion(dag_id, found, 'It has: ' + ', '.join(found))}")
    return found[dag_id or next(iter(found))]


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _reload_settings()


def _reload_settings() -> None:
    runtime.settings.cache_clear()
    dialect_of.cache_clear()
