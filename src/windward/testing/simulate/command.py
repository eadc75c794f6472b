"""The entry point of `dags simulate`: it parses the DAG files, and simulates the DAGs that were asked for."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from windward.dag_processor import discovery
from windward.dag_processor.dialects import dialects_among
from windward.lint import syntax
from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.schedules import Timing
from windward.runner import dag_files
from windward.sdk import runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution.callables import timeout
from windward.sdk.parse_context import search_path
from windward.testing.dag_files import dialect_from_evidence, isolated_imports, parse_dags, stored_dialects
from windward.testing.sandbox import console_sandbox
from windward.testing.simulate.dag_links import LinkedDags
from windward.testing.simulate.results import Note, NoteKind, Notes, SimulatedRun
from windward.testing.simulate.simulator import Simulator

_ASSUMPTIONS = Note(
    NoteKind.ASSUMED,
    "every task succeeds at once, sensors too, so updates of the same moment share a run. "
    "No DAG is paused, and no run or event is pending from before the period.",
)


@dataclass
class Simulation:
    runs: list[SimulatedRun]
    notes: list[Note]
    #: The schedule of each DAG that was parsed.
    timings: dict[str, Timing]


def simulate(path: Path, dag_ids: Sequence[str], start: datetime, end: datetime) -> Simulation:
    """Simulate the DAGs under `path`. With `dag_ids`, return only their runs and the runs that those cause."""
    notes = Notes()
    with console_sandbox() as sandbox:  # Files can read the home's Variables, and what they set is discarded.
        dags, problems = _parse_files(path)
        for dag_id in dag_ids:
            if dag_id not in dags:
                fix = suggestion(dag_id, dags, f"It may be in {problems[0]}" if problems else "")
                raise NotFoundError(sandbox.masker.mask(f"There is no DAG {dag_id!r} in {path}. {fix}".strip()))
        links = LinkedDags(dags, notes)
        involved = links.related_to(dag_ids) if dag_ids else set(links.dags)
        runs = Simulator(links, involved, start, end, notes).run()
    all_notes = [_ASSUMPTIONS, *notes.about(involved), *(Note(NoteKind.LEFT_OUT, problem) for problem in problems)]
    return Simulation(
        _runs_caused_by(set(dag_ids), runs) if dag_ids else runs,
        [Note(note.kind, sandbox.masker.mask(note.text)) for note in all_notes],
        {dag_id: dag.spec.timing for dag_id, dag in links.dags.items()},
    )


def _runs_caused_by(dag_ids: set[str], runs: list[SimulatedRun]) -> list[SimulatedRun]:
    kept: dict[SimulatedRun, None] = {}
    for simulated in runs:
        if simulated.run.dag_id in dag_ids or any(cause.by in kept for cause in simulated.causes):
            kept[simulated] = None
    return list(kept)


def _parse_files(root: Path) -> tuple[dict[str, DAG], list[str]]:
    """Parse a file or a folder of the DAG folder in this process. Return its DAGs, and why any were left out."""
    settings = runtime.settings()
    dag_files.cache_bytecode = False
    files = {
        path: ignored_in
        for path, ignored_in in discovery.find_python_files(settings).items()
        if discovery.may_hold_dags(path, settings)
    }
    folder_dialects, stored = dialects_among(map(syntax.dialect_evidence_if_consistent, files)), stored_dialects()
    if root.is_file():
        files = {str(root): frozenset()}
    seconds = settings.core.dagbag_import_timeout
    dags: dict[str, DAG] = {}
    problems = []
    for path, ignored_in in files.items():
        dialect = dialect_from_evidence(syntax.dialect_evidence_if_consistent(path), stored.get(path), folder_dialects)
        if dialect in ignored_in or not Path(path).is_relative_to(root):
            continue
        try:
            with isolated_imports(), timeout(seconds, f"it was still loading after {seconds:g} s"):
                parsed = parse_dags(path, dialect)
        except WindwardError as error:
            problems.append(f"a file that does not load. {error}")
            continue
        for dag in parsed.values():
            other = dags.get(dag.dag_id)
            if not other or (_is_imported(other) and not _is_imported(dag)):
                dags[dag.dag_id] = dag
            elif not _is_imported(dag):
                problems.append(f"DAG {dag.dag_id!r} of {dag.fileloc}, since {other.fileloc} already uses that id.")
    # A timetable may import more of its own code when it is evaluated.
    folders = dict.fromkeys(folder for dag in dags.values() for folder in search_path(dag.fileloc))
    sys.path += [folder for folder in folders if folder not in sys.path]
    return dags, problems


def _is_imported(dag: DAG) -> bool:
    """Return whether the DAG was found in a file that only imports it from the module which defines it."""
    return dag.importing_file not in (dag.fileloc, None)
