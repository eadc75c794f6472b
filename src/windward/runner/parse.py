"""Parse a DAG file: execute it, and report its DAGs, its findings and the files that it depends on."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from windward.lint import file_linter, syntax
from windward.lint.file_linter import Stopwatch
from windward.model.dialects import Dialect, DialectEvidence
from windward.model.reasons import Failure
from windward.model.records import PLUGIN_LIBRARIES
from windward.protocol.jobs import ParsedDag, ParseFile, ParseResult, SerializedDag
from windward.runner import dag_files, preload, task_imports
from windward.runner.channel import Reporter
from windward.runner.dag_files import execute_dag_file
from windward.runner.failures import failure_from_exception
from windward.sdk import parse_context
from windward.sdk.definitions.dag import DAG
from windward.sdk.parse_context import InvalidDagError, ParseContext, is_library, search_path
from windward.sdk.serialization import serialize_dag

MAX_DATA_FILES = 1000


def parse_file(job: ParseFile, reporter: Reporter | None = None) -> ParseResult:
    """Execute a DAG file, and return its serialized DAGs or its import error."""
    order, reads, stopwatch = preload.ImportOrder(), _FileReads(search_path(job.path)), Stopwatch()
    evidence, error = DialectEvidence(), None
    dags: list[DAG] | None = None
    parsed: list[ParsedDag] = []
    missing_files: list[str] = []
    reads_dialect_default = False
    try:
        evidence = syntax.dialect_evidence_if_consistent(job.path)
        dialect = evidence.decisive.dialect if evidence.decisive else job.likely_dialect
        with parse_context.parsing(ParseContext(job.path, dialect, evidence.decisive)) as context:
            sys.addaudithook(reads.on_audit_event)
            sys.addaudithook(order.on_audit_event)
            with contextlib.nullcontext() if job.is_observed else stopwatch:
                dags = execute_dag_file(context, reporter=reporter)
            reads_dialect_default = context.reads_dialect_default
            imported = [path for path in dag_files.executed_files if path not in dag_files.policy_files]
            evidence = syntax.dialect_evidence(job.path, imported)
            evidence = replace(evidence, decisive=evidence.decisive or context.dialect_sign)
            parsed = _serialize_all(dags, job.path, [evidence.decisive.dialect] if evidence.decisive else list(Dialect))
    except BaseException as raised:
        error = failure_from_exception(raised)
        if isinstance(raised, SystemExit):
            error = replace(error, fix='Raise an exception instead, or put it under `if __name__ == "__main__":`.')
        if isinstance(raised, ModuleNotFoundError) and raised.name:
            missing_files = dag_files.candidate_paths(raised.name, job.path)
    data_files = reads.finish() + missing_files
    libraries = order.libraries_of_file(job.path) if parsed else []
    if parsed and "jsonschema" not in libraries and any(map(_has_typed_params, dags or [])):
        libraries.append("jsonschema")  # Each task would import it to validate them.
    if parsed and order.keeps_import_settings(search_path(job.path)):
        libraries.append(PLUGIN_LIBRARIES)  # A task loads the plugins after the file.
    if parsed:
        by_id = {str.__str__(dag.dag_id): task_imports.libraries_by_task(dag) for dag in dags or ()}
        parsed = [replace(dag, task_libraries=by_id[dag.dag_id]) for dag in parsed]
    snapshot = dag_files.snapshot()
    findings = file_linter.lint_file(job.path, dags)
    if parsed:
        findings += stopwatch.findings(libraries)
    return ParseResult(
        path=job.path,
        evidence=evidence,
        dags=parsed,
        error=error,
        snapshot=snapshot,
        libraries=libraries,
        findings=findings,
        data_files=data_files,
        reads_dialect_default=reads_dialect_default,
    )


def _has_typed_params(dag: DAG) -> bool:
    return any(dag.params.get_param(name).schema for name in dag.params)


def _serialize_all(dags: list[DAG], path: str, dialects: list[Dialect]) -> list[ParsedDag]:
    """Serialize each DAG in each dialect. An id that two different DAGs use gets an error."""
    parsed: dict[str, ParsedDag] = {}
    lines: dict[str, int] = {}
    for dag in dags:
        dag_id = str.__str__(dag.dag_id)
        by_dialect = {dialect: _serialize(dag, dialect) for dialect in dialects}
        # A @dag function that is called twice makes the same DAG twice, which is harmless.
        if dag_id in parsed and parsed[dag_id].by_dialect != by_dialect:
            message = f"DAG id {dag.dag_id!r} is already used on line {lines[dag_id]}. Rename one of the two."
            errors = [failure_from_exception(InvalidDagError(message, dag.defined_at))]
            parsed[dag_id] = ParsedDag(dag_id=dag_id, by_dialect=dict.fromkeys(dialects, errors))
        else:
            is_imported = dag.importing_file not in (path, None)
            parsed[dag_id] = ParsedDag(dag_id=dag_id, imported_from_module=is_imported, by_dialect=by_dialect)
        lines[dag_id] = dag.defined_at.line
    return list(parsed.values())


def _serialize(dag: DAG, dialect: Dialect) -> SerializedDag | list[Failure]:
    dag.dialect = dialect
    try:
        return file_linter.with_findings(serialize_dag(dag), dag)
    except Exception as error:
        return [failure_from_exception(error)]


class _FileReads:
    """Records the project's files and folders that a DAG file reads, such as YAML from which it generates DAGs."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._folders = tuple(os.path.join(folder, "") for folder in folders)
        self._cache = os.path.join(dag_files.cache_folder(), "")
        self._read: set[str] = set()
        self._written: set[str] = set()

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or not isinstance(arguments[0], str | os.PathLike):
            return
        path, caller = os.path.abspath(arguments[0]), sys._getframe(1).f_code.co_filename
        is_code = "importlib" in caller or path.startswith(self._cache) or path.endswith((".py", ".pyc"))
        if not is_code and os.path.join(path, "").startswith(self._folders) and not is_library(path):
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (self._written if is_write else self._read).add(path)

    def finish(self) -> list[str]:
        """Stop recording, and return the paths that were read and not written."""
        self._folders = ()
        # A name that is not UTF-8 cannot be put in a message.
        return sorted(path for path in self._read - self._written if path.isprintable())[:MAX_DATA_FILES]
