"""Airflow's `DagBag`, which users' own tests use to load DAG files."""

import os
import time
import warnings
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from msgspec.structs import replace

from windward.dag_processor import discovery
from windward.lint import syntax
from windward.model.dialects import Dialect
from windward.runner.dag_files import execute_dag_file
from windward.runner.failures import failure_from_exception
from windward.sdk import parse_context, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.exceptions import AirflowDagDuplicatedIdException
from windward.sdk.logs import LoggingMixin
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import serialize_dag


class FileLoadStat(NamedTuple):
    """How long one file took to parse, and what it defined."""

    file: str
    duration: timedelta
    dag_num: int
    task_num: int
    dags: str


class DagWarning(NamedTuple):
    """A problem of a DAG that does not stop it from loading."""

    dag_id: str
    warning_type: str
    message: str


class DagBag(LoggingMixin):
    """The DAGs of a folder, parsed in the calling process."""

    def __init__(
        self,
        dag_folder: str | os.PathLike[str] | None = None,
        include_examples: bool = False,
        safe_mode: bool = True,
        read_dags_from_db: bool = False,
        *,
        collect_dags: bool = True,
        load_op_links: bool = True,
        store_serialized_dags: bool = False,
        known_pools: set[str] | None = None,
        bundle_path: str | os.PathLike[str] | None = None,
        bundle_name: str | None = None,
    ) -> None:
        """Parse the DAG folder. DAGs always come from their files, and there are no example DAGs."""
        self.read_dags_from_db = self.store_serialized_dags = read_dags_from_db or store_serialized_dags
        self.load_op_links, self.known_pools = load_op_links, known_pools
        self.bundle_path, self.bundle_name = bundle_path, bundle_name
        self.dag_folder = os.path.abspath(dag_folder or runtime.settings().dags_folder)
        self.dags: dict[str, DAG] = {}
        #: The error of each file that failed, by its path.
        self.import_errors: dict[str, str] = {}
        #: The Python warnings of each file that caused any, by its path.
        self.captured_warnings: dict[str, tuple[str, ...]] = {}
        #: The modification time that each file had when it was parsed.
        self.file_last_changed: dict[str, datetime] = {}
        self.dagbag_stats: list[FileLoadStat] = []
        if collect_dags:
            self.collect_dags(safe_mode=safe_mode)

    @property
    def dag_ids(self) -> list[str]:
        return list(self.dags)

    def size(self) -> int:
        return len(self.dags)

    def get_dag(self, dag_id: str, session: Any = None) -> DAG | None:
        return self.dags.get(dag_id)

    @property
    def dag_warnings(self) -> set[DagWarning]:
        """A warning for each DAG that uses a pool which is not in `known_pools`, if that is given."""
        found = set()
        for dag in self.dags.values():
            if self.known_pools and (unknown := sorted({task.pool for task in dag.tasks} - self.known_pools)):
                message = f"DAG {dag.dag_id!r} uses pools that do not exist: {', '.join(unknown)}."
                found.add(DagWarning(dag.dag_id, "non-existent pool", message))
        return found

    def collect_dags_from_db(self) -> None:
        """Load every DAG of the folder, which is where the server's DAGs come from."""
        self.collect_dags(only_if_updated=True)

    def collect_dags(
        self,
        dag_folder: str | os.PathLike[str] | None = None,
        only_if_updated: bool = False,
        include_examples: bool = False,
        safe_mode: bool = True,
    ) -> None:
        """Parse every DAG file in a folder, or one file."""
        folder, settings = os.path.abspath(dag_folder or self.dag_folder), runtime.settings()
        if os.path.isfile(folder):
            self.process_file(folder)
            return
        settings = replace(settings, core=replace(settings.core, dags_folder=folder, dag_discovery_safe_mode=safe_mode))
        for path, ignored_in in discovery.find_python_files(settings).items():
            if only_if_updated and self.file_last_changed.get(path) == _modified_at(path):
                continue
            if discovery.may_hold_dags(path, settings) and not (ignored_in and _dialect(path) in ignored_in):
                self.process_file(path)

    def process_file(
        self, filepath: str | os.PathLike[str], only_if_updated: bool = True, safe_mode: bool = True
    ) -> list[DAG]:
        """Parse one file and return its DAGs. An error goes to `import_errors`."""
        path, found, began = os.path.abspath(filepath), [], time.monotonic()
        caught: list[warnings.WarningMessage] = []
        try:
            self.file_last_changed[path] = _modified_at(path)
            context = ParseContext(path, _dialect(path), syntax.dialect_evidence(path).decisive)
            root = self.dag_folder if os.path.isdir(self.dag_folder) else os.path.dirname(path)
            with parse_context.parsing(context), warnings.catch_warnings(record=True) as caught:
                for dag in execute_dag_file(context, root):
                    dag.dialect = context.dialect
                    self.bag_dag(dag)
                    found.append(dag)
        except (Exception, SystemExit) as error:
            self.import_errors[path] = failure_from_exception(error).with_location
        self._report_warnings(path, caught)
        duration, tasks = timedelta(seconds=time.monotonic() - began), sum(dag.task_count for dag in found)
        names = str([dag.dag_id for dag in found])
        self.dagbag_stats.append(FileLoadStat(path.removeprefix(self.dag_folder), duration, len(found), tasks, names))
        return found

    def _report_warnings(self, path: str, caught: list[warnings.WarningMessage]) -> None:
        """Keep a file's warnings, and show them too."""
        self.captured_warnings.pop(path, None)
        if caught:
            lines = (f"{item.filename}:{item.lineno}: {item.category.__name__}: {item.message}" for item in caught)
            self.captured_warnings[path] = tuple(lines)
        for item in caught:
            warnings.warn_explicit(item.message, item.category, item.filename, item.lineno)

    def bag_dag(self, dag: DAG, root_dag: DAG | None = None) -> None:
        """Validate a DAG and add it. Raise if another file already has its id."""
        serialize_dag(dag)
        if (other := self.dags.get(dag.dag_id)) and other.defined_at.path != dag.defined_at.path:
            raise AirflowDagDuplicatedIdException(f"DAG id {dag.dag_id!r} is already used in {other.fileloc}.")
        self.dags[dag.dag_id] = dag


def _modified_at(path: str) -> datetime:
    return datetime.fromtimestamp(os.path.getmtime(path), UTC)


def _dialect(path: str) -> Dialect:
    """Return the dialect that the file's source code indicates, or else the default dialect for its path."""
    sign = syntax.dialect_evidence_if_consistent(path).decisive
    return sign.dialect if sign else runtime.current().dialect_of(path)
