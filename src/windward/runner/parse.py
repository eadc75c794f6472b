"""Parse a DAG file: execute it, and report its DAGs, its findings and the files that it depends on."""

import os
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

from windward.lint import file_linter, syntax
from windward.lint.imports import Stopwatch
from windward.model.dialects import Dialect, DialectEvidence
from windward.model.reasons import Failure
from windward.protocol.jobs import ParsedDag, ParseFile, ParseResult, SerializedDag
from windward.runner import dag_files, preload
from windward.runner.dag_files import execute_dag_file
from windward.runner.failures import failure_from_exception
from windward.sdk import parse_context
from windward.sdk.definitions.dag import DAG
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import InvalidDagError, serialize_dag
from windward.sdk.user_files import is_library, search_path

MAX_DATA_FILES = 1000


def parse_file(job: ParseFile) -> ParseResult:
    order, reads = preload.ImportOrder(), _Reads(search_path(job.path))
    marks, dags, error, awaited = DialectEvidence(), [], None, []
    made, stopwatch = None, Stopwatch()
    try:
        marks = syntax.dialect_evidence_if_consistent(job.path)
        likeliest = marks.decisive.dialect if marks.decisive else job.likely_dialect
        with parse_context.parsing(ParseContext(job.path, likeliest, marks.decisive)) as reading:
            sys.addaudithook(reads.note)
            sys.addaudithook(order.on_audit_event)
            with stopwatch:
                made = execute_dag_file(reading)
            marks = syntax.dialect_evidence(
                job.path, [each for each in dag_files.executed_files if each not in dag_files.policy_files]
            )
            marks = msgspec.structs.replace(marks, decisive=marks.decisive or reading.dialect_sign)
            dags = _described(made, job.path, [marks.decisive.dialect] if marks.decisive else list(Dialect))
    except BaseException as raised:
        error = failure_from_exception(raised)
        if isinstance(raised, SystemExit):
            fix = 'Raise an exception instead, or put it under `if __name__ == "__main__":`.'
            error = msgspec.structs.replace(error, fix=fix)
        if isinstance(raised, ModuleNotFoundError) and raised.name:
            awaited = dag_files.candidate_paths(raised.name, job.path)
    data_files = reads.finish() + awaited
    warmable = preload.preloadable_libraries(job.path, order) if dags else []
    return ParseResult(
        path=job.path,
        marks=marks,
        dags=dags,
        error=error,
        snapshot=dag_files.snapshot(),
        libraries=warmable,
        findings=[*file_linter.lint_file(job.path, made), *(stopwatch.findings(warmable) if dags else ())],
        data_files=data_files,
    )


def _described(dags: list[DAG], path: str, dialects: list[Dialect]) -> list[ParsedDag]:
    found: dict[str, tuple[DAG, ParsedDag]] = {}
    for dag in dags:
        readings = {dialect: _read_as(dialect, dag) for dialect in dialects}
        loaded = ParsedDag(
            dag_id=str.__str__(dag.dag_id), borrowed=dag.importing_file not in (path, None), by_dialect=readings
        )
        # A @dag function that is called twice makes the same DAG twice, which is harmless.
        if (earlier := found.get(dag.dag_id)) and earlier[1].by_dialect != readings:
            message = (
                f"DAG id {dag.dag_id!r} is already used on line {earlier[0].defined_at.line}. Rename one of the two."
            )
            clash = [failure_from_exception(InvalidDagError(message, dag.defined_at))]
            loaded = ParsedDag(dag_id=loaded.dag_id, by_dialect=dict.fromkeys(dialects, clash))
        found[dag.dag_id] = dag, loaded
    return [loaded for _, loaded in found.values()]


def _read_as(dialect: Dialect, dag: DAG) -> SerializedDag | list[Failure]:
    dag.dialect = dialect
    try:
        return file_linter.with_findings(serialize_dag(dag), dag)
    except Exception as error:
        return [failure_from_exception(error)]


class _Reads:
    """Notes the project's files and folders that are read, such as the YAML from which DAGs are generated."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._folders = tuple(os.path.join(folder, "") for folder in folders)
        self._cache = os.path.join(dag_files.cache_folder(), "")
        self._read: set[str] = set()
        self._written: set[str] = set()

    def note(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or not isinstance(details[0], str | os.PathLike):
            return
        path, by = os.path.abspath(details[0]), sys._getframe(1).f_code.co_filename
        ours = "importlib" in by or path.startswith(self._cache) or path.endswith((".py", ".pyc"))
        if not ours and os.path.join(path, "").startswith(self._folders) and not is_library(path):
            writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            (self._written if writes else self._read).add(path)

    def finish(self) -> list[str]:
        self._folders = ()
        # A name that is not UTF-8 cannot be put in a message.
        return sorted(path for path in self._read - self._written if path.isprintable())[:MAX_DATA_FILES]
