"""What a simulation produces: runs with their causes, and notes on what it assumed or could not know."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from windward.model.records import Run


class NoteKind(StrEnum):
    ASSUMED = "Assumed"
    UNKNOWN = "Not known"
    NO_RUN = "No run"
    CYCLE = "Cycle"
    LEFT_OUT = "Left out"


class Note(NamedTuple):
    kind: NoteKind
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


class Notes:
    """Collects notes by DAG, without duplicates."""

    def __init__(self) -> None:
        self._notes: dict[tuple[str, Note], None] = {}

    def add(self, dag_id: str, kind: NoteKind, text: str) -> None:
        self._notes[dag_id, Note(kind, text)] = None

    def about(self, dag_ids: set[str]) -> list[Note]:
        """Return the notes on those DAGs, grouped by kind."""
        notes = dict.fromkeys(note for dag_id, note in self._notes if dag_id in dag_ids)
        return sorted(notes, key=lambda note: list(NoteKind).index(note.kind))


class Cause(NamedTuple):
    """A task of one simulated run that leads to another run."""

    by: "SimulatedRun"
    task_id: str
    #: The asset that the task updated, or None if the task triggered the run.
    uri: str | None = None


@dataclass(eq=False)
class SimulatedRun:
    """A run, the time at which it starts, and what caused it."""

    at: datetime
    run: Run
    #: Empty for a scheduled run.
    causes: tuple[Cause, ...] = ()
    #: The longest chain of DAGs that started each other at this time, ending in its own.
    chain: tuple[str, ...] = ()
    #: True if it is an earlier run that a trigger has cleared.
    again: bool = False
