"""Airflow's `DagBag`, which users' own tests use to load DAG files."""

import os
import time
from datetime import timedelta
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
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import serialize_dag


class FileLoadStat(NamedTuple):
    """How long one file took to parse, and what it defined."""

    file: str
    duration: timedelta
    dag_num: int
    task_num: int
    dags: str


class DagBag:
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
    ) -> None:
        """Parse the DAG folder. `include_examples`, `read_dags_from_db` and `load_op_links` are ignored."""
        self.dag_folder = os.path.abspath(dag_folder or runtime.settings().dags_folder)
        self.dags: dict[str, DAG] = {}
        #: The error of each file that failed, by its path.
        self.import_errors: dict[str, str] = {}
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

    def collect_dags(self, dag_folder: str | os.PathLike[str] | None = None, safe_mode: bool = True) -> None:
        """Parse every DAG file in a folder, or one file."""
        folder, settings = os.path.abspath(dag_folder or self.dag_folder), runtime.settings()
        if os.path.isfile(folder):
            self.process_file(folder)
            return
        settings = replace(settings, core=replace(settings.core, dags_folder=folder, dag_discovery_safe_mode=safe_mode))
        for path, ignored_in in discovery.find_python_files(settings).items():
            if discovery.may_hold_dags(path, settings) and not (ignored_in and _dialect(path) in ignored_in):
                self.process_file(path)

    def process_file(self, filepath: str | os.PathLike[str], only_if_updated: bool = True) -> list[DAG]:
        """Parse one file and return its DAGs. An error goes to `import_errors`."""
        path, found, began = os.path.abspath(filepath), [], time.monotonic()
        try:
            context = ParseContext(path, _dialect(path), syntax.dialect_evidence(path).decisive)
            root = self.dag_folder if os.path.isdir(self.dag_folder) else os.path.dirname(path)
            with parse_context.parsing(context):
                for dag in execute_dag_file(context, root):
                    dag.dialect = context.dialect
                    self.bag_dag(dag)
                    found.append(dag)
        except (Exception, SystemExit) as error:
            self.import_errors[path] = failure_from_exception(error).with_location
        duration, tasks = timedelta(seconds=time.monotonic() - began), sum(dag.task_count for dag in found)
        names = str([dag.dag_id for dag in found])
        self.dagbag_stats.append(FileLoadStat(path.removeprefix(self.dag_folder), duration, len(found), tasks, names))
        return found

    def bag_dag(self, dag: DAG, root_dag: DAG | None = None) -> None:
        """Validate a DAG and add it. Raise if another file already has its id."""
        serialize_dag(dag)
        if (other := self.dags.get(dag.dag_id)) and other.defined_at.path != dag.defined_at.path:
            raise AirflowDagDuplicatedIdException(f"DAG id {dag.dag_id!r} is already used in {other.fileloc}.")
        self.dags[dag.dag_id] = dag


def _dialect(path: str) -> Dialect:
    """Return the dialect that the file's source code indicates, or else the default dialect for its path."""
    sign = syntax.dialect_evidence_if_consistent(path).decisive
    return sign.dialect if sign else runtime.current().dialect_of(path)
