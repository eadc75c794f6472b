"""The kit's temporary home and its DAG folder, both set through environment variables."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from windward.dag_processor import discovery
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.sdk import runtime
from windward.sdk.definitions.dag import DAG
from windward.testing.dag_files import dialect_of, isolated_imports, parse_dags

#: Settings that point at an installation's own storage and secrets.
_ELSEWHERE = (
    "WINDWARD__LOGGING__BASE_LOG_FOLDER",
    *(f"{prefix}__STORAGE__{key}_PATH" for prefix in ("WINDWARD", "AIRFLOW") for key in ("XCOM", "SCRATCH")),
    *(f"{prefix}__{key}BACKEND" for prefix in ("WINDWARD", "AIRFLOW") for key in ("SECRETS__", "WORKERS__SECRETS_")),
)


@contextlib.contextmanager
def temporary_home() -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix="windward-test-") as home,
        with_variable("WINDWARD_HOME", home),
        without_variables(_ELSEWHERE),
        isolated_imports(),
    ):
        yield Path(home)


@contextlib.contextmanager
def without_variables(names: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(with_variable(name, None))
        yield


@contextlib.contextmanager
def with_variable(name: str, value: str | None) -> Iterator[None]:
    """Set a variable of the environment, or with None hide it."""
    before = os.environ.get(name)
    _put(name, value)
    try:
        yield
    finally:
        _put(name, before)


def reload_settings() -> None:
    runtime.settings.cache_clear()
    dialect_of.cache_clear()


def _put(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
    reload_settings()


_FOLDER = "WINDWARD__CORE__DAGS_FOLDER"

DagSource = DAG | str | os.PathLike[str]


class DagFinder:
    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.dags: dict[str, DAG] = {}
        self._folder = folder and os.path.abspath(folder)

    @contextlib.contextmanager
    def opened(self, source: DagSource, dag_id: str | None) -> Iterator[DAG]:
        """The DAG, with its folder as the DAG folder."""
        if not isinstance(source, DAG | str | os.PathLike):
            fix = "Call the @dag function to get its DAG." if callable(source) else "Give a DAG, or its file's path."
            raise TypeError(f"{source!r} is not a DAG. {fix}")
        reload_settings()
        path = Path(source.fileloc if isinstance(source, DAG) else os.path.abspath(source))
        named = next((each for each in path.parents if each.name == "dags"), None)
        # An object's file is often the test's own, and its neighbours other tests.
        beside = None if isinstance(source, DAG) else path.parent
        folder = self._folder or named or runtime.settings().core.dags_folder or beside
        with with_variable(_FOLDER, str(folder) if folder else None):
            found = {source.dag_id: source} if isinstance(source, DAG) else _load(path)
            self.dags |= found
            yield _chosen(found, dag_id, path)

    def find(self, dag_id: str) -> DAG | None:
        """Only files that hold the id as text are run."""
        settings = runtime.settings()
        for path in discovery.find_python_files(settings) if dag_id not in self.dags else ():
            if discovery.may_hold_dags(path, settings) and dag_id.encode() in Path(path).read_bytes():
                try:
                    self.dags = parse_dags(path, dialect_of(path)) | self.dags
                except WindwardError as error:
                    print(f"Note: a file that may hold DAG {dag_id!r} does not load. {error}")
                if dag_id in self.dags:
                    break
        return self.dags.get(dag_id)


def _load(path: Path) -> dict[str, DAG]:
    if not path.is_file():
        fix = suggestion(path.name, (each.name for each in path.parent.glob("*.py")), "Give a DAG, or its file's path.")
        raise NotFoundError(f"There is no file {path}. {fix}")
    return parse_dags(str(path), dialect_of(str(path)))


def _chosen(found: dict[str, DAG], dag_id: str | None, path: Path) -> DAG:
    if not found:
        raise NotFoundError(f"{path} makes no DAG. If it has a @dag function, call it.")
    if dag_id is None and len(found) > 1:
        raise WindwardError(f"{path} has several DAGs: {', '.join(found)}. Give the id of one after the path.")
    if dag_id is not None and dag_id not in found:
        raise NotFoundError(f"{path} has no DAG {dag_id!r}. {suggestion(dag_id, found, 'It has: ' + ', '.join(found))}")
    return found[dag_id or next(iter(found))]
