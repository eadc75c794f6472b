"""The `Load` job: run a file, and report its DAGs and everything that they depend on."""

import os
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

from windward.model.dialects import Dialect, Marks
from windward.model.failures import Failure
from windward.protocol.jobs import Described, Load, Loaded, LoadedDag
from windward.runner import checks, libraries, sources, survey
from windward.runner.checks.slowness import Stopwatch
from windward.runner.failures import failure_of
from windward.runner.loading import run_file
from windward.runner.user_files import is_library, search_path
from windward.sdk import authoring
from windward.sdk.authoring import Reading
from windward.sdk.dag import DAG
from windward.sdk.describing import InvalidDagError, describe

MAX_DATA_FILES = 1000


def inspect_file(job: Load) -> Loaded:
    order, reads = libraries.ImportOrder(), _Reads(search_path(job.path))
    marks, dags, error, awaited = Marks(), [], None, []
    made, stopwatch = None, Stopwatch()
    try:
        marks = survey.marks_if_clear(job.path)
        likeliest = marks.decisive.dialect if marks.decisive else job.likely_dialect
        with authoring.within(Reading(job.path, likeliest, marks.decisive)) as reading:
            sys.addaudithook(reads.note)
            sys.addaudithook(order.on_audit_event)
            with stopwatch:
                made = run_file(reading)
            marks = survey.marks_of(job.path, [each for each in sources.executed if each not in sources.of_policies])
            marks = msgspec.structs.replace(marks, decisive=marks.decisive or reading.mark)
            dags = _described(made, job.path, [marks.decisive.dialect] if marks.decisive else list(Dialect))
    except BaseException as raised:
        error = failure_of(raised)
        if isinstance(raised, SystemExit):
            fix = 'Raise an exception instead, or put it under `if __name__ == "__main__":`.'
            error = msgspec.structs.replace(error, fix=fix)
        if isinstance(raised, ModuleNotFoundError) and raised.name:
            awaited = sources.places_for(raised.name, job.path)
    data_files = reads.finish() + awaited
    warmable = libraries.warmable(job.path, order) if dags else []
    return Loaded(
        path=job.path,
        marks=marks,
        dags=dags,
        error=error,
        snapshot=sources.snapshot(),
        libraries=warmable,
        findings=[*checks.of_file(job.path, made), *(stopwatch.findings(warmable) if dags else ())],
        data_files=data_files,
    )


def _described(dags: list[DAG], path: str, dialects: list[Dialect]) -> list[LoadedDag]:
    found: dict[str, tuple[DAG, LoadedDag]] = {}
    for dag in dags:
        readings = {dialect: _read_as(dialect, dag) for dialect in dialects}
        loaded = LoadedDag(dag_id=str.__str__(dag.dag_id), borrowed=dag.made_by not in (path, None), readings=readings)
        # A @dag function that is called twice makes the same DAG twice, which is harmless.
        if (earlier := found.get(dag.dag_id)) and earlier[1].readings != readings:
            message = (
                f"DAG id {dag.dag_id!r} is already used on line {earlier[0].defined_at.line}. Rename one of the two."
            )
            clash = [failure_of(InvalidDagError(message, dag.defined_at))]
            loaded = LoadedDag(dag_id=loaded.dag_id, readings=dict.fromkeys(dialects, clash))
        found[dag.dag_id] = dag, loaded
    return [loaded for _, loaded in found.values()]


def _read_as(dialect: Dialect, dag: DAG) -> Described | list[Failure]:
    dag.dialect = dialect
    try:
        return checks.with_findings(describe(dag), dag)
    except Exception as error:
        return [failure_of(error)]


class _Reads:
    """Notes the project's files and folders that are read, such as the YAML from which DAGs are generated."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._folders = tuple(os.path.join(folder, "") for folder in folders)
        self._cache = os.path.join(sources.cache_folder(), "")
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
