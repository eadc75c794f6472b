"""What a simulation says beside its runs."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    ASSUMED = "Assumed"
    UNKNOWN = "Not known"
    NO_RUN = "No run"
    CYCLE = "Cycle"
    LEFT_OUT = "Left out"


class Note(NamedTuple):
    kind: Kind
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


class Notes:
    """Each is said once, and only if its DAG matters to the runs that are shown."""

    def __init__(self) -> None:
        self._notes: dict[tuple[str, Note], None] = {}

    def add(self, dag_id: str, kind: Kind, text: str) -> None:
        self._notes[dag_id, Note(kind, text)] = None

    def about(self, dag_ids: set[str]) -> list[Note]:
        found = dict.fromkeys(note for dag_id, note in self._notes if dag_id in dag_ids)
        return sorted(found, key=lambda note: list(Kind).index(note.kind))
