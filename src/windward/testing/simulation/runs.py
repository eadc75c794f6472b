"""A simulated run, and what brought it about."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from windward.model.records import Run


class Cause(NamedTuple):
    by: "Simulated"
    task_id: str
    #: The dataset that the task updated. With none, the task triggered the run.
    uri: str | None = None


@dataclass(eq=False)
class Simulated:
    at: datetime
    run: Run
    #: None for a scheduled run.
    causes: tuple[Cause, ...] = ()
    #: The longest chain of DAGs that started each other at this moment, ending in its own.
    chain: tuple[str, ...] = ()
    #: An earlier run, which a trigger has cleared.
    again: bool = False
