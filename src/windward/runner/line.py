from typing import Protocol

from windward.model.states import TaskState
from windward.protocol.jobs import Deadline
from windward.protocol.reports import Dozing, Finished, Rendered, Started


class Line(Protocol):
    """How an attempt reports: to a supervisor, or straight to the scheduler of a test."""

    def tell(self, news: Started | Rendered | Deadline | Dozing) -> None: ...

    def settle(self, result: Finished) -> TaskState | None:
        """Have the result stored, and learn the state that it led to. None if it is no longer wanted."""
