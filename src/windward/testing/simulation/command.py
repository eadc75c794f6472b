"""`dags simulate`, less its printing."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from windward.model.errors import NotFoundError, suggestion
from windward.model.schedules import Timing
from windward.testing.simulation import folder
from windward.testing.simulation.notes import Kind, Note, Notes
from windward.testing.simulation.period import Period
from windward.testing.simulation.runs import Simulated
from windward.testing.simulation.world import World
from windward.testing.trial import trial

_ALWAYS = Note(
    Kind.ASSUMED,
    "every task succeeds at once, sensors too, so updates of the same moment share a run. "
    "No DAG is paused, and nothing is owed or waiting from before the period.",
)


@dataclass
class Simulation:
    runs: list[Simulated]
    notes: list[Note]
    timings: dict[str, Timing]


def simulate(only: Path, named: Sequence[str], start: datetime, end: datetime) -> Simulation:
    """Named DAGs get the runs that they have among all the others, so what starts them is simulated too."""
    notes = Notes()
    with trial() as box:  # Files read the home's Variables, and whatever they set goes nowhere.
        loaded = folder.load(only)
        if unknown := [each for each in named if each not in loaded.dags]:
            dag_id = unknown[0]
            fix = suggestion(dag_id, loaded.dags, "".join(f"It may be in {each}" for each in loaded.problems[:1]))
            raise NotFoundError(box.masker.mask(f"There is no DAG {dag_id!r} in {only}. {fix}".strip()))
        world = World(loaded.dags, notes)
        involved = world.upstream(world.downstream(named)) if named else set(world.dags)
        runs = Period(world, involved, start, end, notes).play()
    said = [_ALWAYS, *notes.about(involved), *(Note(Kind.LEFT_OUT, each) for each in loaded.problems)]
    return Simulation(
        _following_from(set(named), runs) if named else runs,
        [Note(note.kind, box.masker.mask(note.text)) for note in said],
        {dag_id: dag.spec.timing for dag_id, dag in world.dags.items()},
    )


def _following_from(named: set[str], runs: list[Simulated]) -> list[Simulated]:
    shown: dict[Simulated, None] = {}
    for each in runs:
        if each.run.dag_id in named or any(cause.by in shown for cause in each.causes):
            shown[each] = None
    return list(shown)
