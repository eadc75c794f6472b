"""Updates of some fields of a Variable, connection or pool, which keep the other fields as they are."""

from collections.abc import Callable

from windward.model.errors import ChangedError
from windward.protocol.requests import Question
from windward.web.visit import Visit


def send(visit: Visit, build: Callable[[], Question[None]]) -> None:
    """Send the command that `build` makes from what is stored, and build it again if that changed meanwhile.

    Each repeat means that another update was committed, so the loop ends when those stop.
    """
    while True:
        try:
            return visit.send(build())
        except ChangedError:
            continue
