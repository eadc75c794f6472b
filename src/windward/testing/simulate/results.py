"""What a simulation says beside its runs."""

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
    """Each is said once, and only if its DAG matters to the runs that are shown."""

    def __init__(self) -> None:
        self._notes: dict[tuple[str, Note], None] = {}

    def add(self, dag_id: str, kind: NoteKind, text: str) -> None:
        self._notes[dag_id, Note(kind, text)] = None

    def about(self, dag_ids: set[str]) -> list[Note]:
        found = dict.fromkeys(note for dag_id, note in self._notes if dag_id in dag_ids)
        return sorted(found, key=lambda note: list(NoteKind).index(note.kind))


class Cause(NamedTuple):
    by: "SimulatedRun"
    task_id: str
    #: The dataset that the task updated. With none, the task triggered the run.
    uri: str | None = None


@dataclass(eq=False)
class SimulatedRun:
    at: datetime
    run: Run
    #: None for a scheduled run.
    causes: tuple[Cause, ...] = ()
    #: The longest chain of DAGs that started each other at this moment, ending in its own.
    chain: tuple[str, ...] = ()
    #: An earlier run, which a trigger has cleared.
    again: bool = False
