"""`dags simulate`, less its printing."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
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
from windward.sdk.user_files import search_path
from windward.testing.dag_files import dialect_from_evidence, isolated_imports, parse_dags, stored_dialects
from windward.testing.dag_test import console_sandbox
from windward.testing.simulate.dag_links import LinkedDags
from windward.testing.simulate.results import Note, NoteKind, Notes, SimulatedRun
from windward.testing.simulate.simulator import Simulator

_ALWAYS = Note(
    NoteKind.ASSUMED,
    "every task succeeds at once, sensors too, so updates of the same moment share a run. "
    "No DAG is paused, and nothing is owed or waiting from before the period.",
)


@dataclass
class Simulation:
    runs: list[SimulatedRun]
    notes: list[Note]
    timings: dict[str, Timing]


def simulate(only: Path, named: Sequence[str], start: datetime, end: datetime) -> Simulation:
    """Named DAGs get the runs that they have among all the others, so what starts them is simulated too."""
    notes = Notes()
    with console_sandbox() as box:  # Files read the home's Variables, and whatever they set goes nowhere.
        loaded = load(only)
        if unknown := [each for each in named if each not in loaded.dags]:
            dag_id = unknown[0]
            fix = suggestion(dag_id, loaded.dags, "".join(f"It may be in {each}" for each in loaded.problems[:1]))
            raise NotFoundError(box.masker.mask(f"There is no DAG {dag_id!r} in {only}. {fix}".strip()))
        world = LinkedDags(loaded.dags, notes)
        involved = world.upstream(world.downstream(named)) if named else set(world.dags)
        runs = Simulator(world, involved, start, end, notes).play()
    said = [_ALWAYS, *notes.about(involved), *(Note(NoteKind.LEFT_OUT, each) for each in loaded.problems)]
    return Simulation(
        _following_from(set(named), runs) if named else runs,
        [Note(note.kind, box.masker.mask(note.text)) for note in said],
        {dag_id: dag.spec.timing for dag_id, dag in world.dags.items()},
    )


def _following_from(named: set[str], runs: list[SimulatedRun]) -> list[SimulatedRun]:
    shown: dict[SimulatedRun, None] = {}
    for each in runs:
        if each.run.dag_id in named or any(cause.by in shown for cause in each.causes):
            shown[each] = None
    return list(shown)


@dataclass
class Folder:
    dags: dict[str, DAG] = field(default_factory=dict)
    #: Why each of the DAGs that are left out is.
    problems: list[str] = field(default_factory=list)


def load(only: Path) -> Folder:
    """`only` is the DAG folder, or a file or a folder in it."""
    settings, found = runtime.settings(), Folder()
    dag_files.cache_bytecode = False
    files = {
        path: ignored_in
        for path, ignored_in in discovery.find_python_files(settings).items()
        if discovery.may_hold_dags(path, settings)
    }
    neighbours, stored = dialects_among(map(syntax.dialect_evidence_if_consistent, files)), stored_dialects()
    limit = settings.core.dagbag_import_timeout
    for path, ignored_in in ({str(only): frozenset()} if only.is_file() else files).items():
        dialect = dialect_from_evidence(syntax.dialect_evidence_if_consistent(path), stored.get(path), neighbours)
        if dialect in ignored_in or not Path(path).is_relative_to(only):
            continue
        try:
            with isolated_imports(), timeout(limit, f"it was still loading after {limit:g} s"):
                made = parse_dags(path, dialect)
        except WindwardError as error:
            found.problems.append(f"a file that does not load. {error}")
            continue
        for dag in made.values():
            _keep(found, dag)
    # A timetable may import more of its own code when it is asked.
    wanted = (folder for dag in found.dags.values() for folder in search_path(dag.fileloc))
    sys.path += [folder for folder in dict.fromkeys(wanted) if folder not in sys.path]
    return found


def _keep(found: Folder, dag: DAG) -> None:
    if not (other := found.dags.get(dag.dag_id)) or (_is_borrowed(other) and not _is_borrowed(dag)):
        found.dags[dag.dag_id] = dag
    elif not _is_borrowed(dag):
        found.problems.append(f"DAG {dag.dag_id!r} of {dag.fileloc}, since {other.fileloc} already uses that id.")


def _is_borrowed(dag: DAG) -> bool:
    return dag.importing_file not in (dag.fileloc, None)
