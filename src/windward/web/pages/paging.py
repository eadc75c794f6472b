"""A window on a list that is too long for one page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from windward.web.pages.forms import Form

T = TypeVar("T")


@dataclass(frozen=True)
class Window(Generic[T]):
    rows: Sequence[T]
    start: int
    total: int
    size: int
    #: The name under which the address holds `start`. Two lists on one page need different ones.
    parameter: str = "skip"

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


def window(form: Form, rows: Sequence[T], size: int, around: int = 0, parameter: str = "skip") -> Window[T]:
    """Return the page of rows that the address asks for, or else the one that has the row at `around`."""
    asked = around if form.number(parameter) is None else form.offset(parameter)
    start = min(asked, max(len(rows) - 1, 0)) // size * size
    return Window(rows[start : start + size], start, len(rows), size, parameter)
