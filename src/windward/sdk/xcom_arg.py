"""A task's result, as a DAG file holds it before the task has run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from windward.sdk.authoring import NOTSET
from windward.sdk.exceptions import XComNotFound
from windward.sdk.templates import Resolvable
from windward.sdk.wiring import Wired

if TYPE_CHECKING:
    from windward.sdk.context import Context
    from windward.sdk.nodes import Node
    from windward.sdk.operator import BaseOperator

RETURN_KEY = "return_value"


class XComArg(Wired, Resolvable):
    """Passing one to a task makes that task come after, and get the value."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(PlainXComArg if cls is XComArg else cls)

    def iter_references(self) -> Iterator[tuple[BaseOperator, str]]:
        """Each task and key that the value is made of."""
        raise NotImplementedError

    @property
    def roots(self) -> Sequence[Node]:
        return [operator for operator, _ in self.iter_references()]

    @property
    def leaves(self) -> Sequence[Node]:
        return self.roots

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "A task's result does not exist until the task has run, so a DAG file cannot loop over it or unpack it. "
            "Do that inside a task, take a key with result['name'], or use .expand()."
        )


class PlainXComArg(XComArg):
    def __init__(self, operator: BaseOperator, key: str = RETURN_KEY) -> None:
        self.operator = operator
        self.key = key

    def iter_references(self) -> Iterator[tuple[BaseOperator, str]]:
        yield self.operator, self.key

    def __getitem__(self, key: str) -> PlainXComArg:
        if not isinstance(key, str):
            raise ValueError(f"A task's result is looked up by a text key, not by {key!r}. Index it inside a task.")
        return PlainXComArg(self.operator, key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlainXComArg) and (other.operator, other.key) == (self.operator, self.key)

    def __hash__(self) -> int:
        return hash((self.operator, self.key))

    def __repr__(self) -> str:
        return f"XComArg({self.operator!r}, {self.key!r})"

    def __str__(self) -> str:
        """A template, so that the result can stand in an f-string."""
        task = self.operator
        arguments = f"task_ids={task.task_id!r}, dag_id={task.dag_id!r}, key={self.key!r}"
        return f"{{{{ task_instance.xcom_pull({arguments}) }}}}"

    def resolve(self, context: Context) -> Any:
        value = context["ti"].result_of(self.operator, self.key)
        if value is not NOTSET:
            return value
        if self.key == RETURN_KEY or self.operator.multiple_outputs:
            return None
        raise XComNotFound(
            f"Task {self.operator.task_id!r} has no XCom {self.key!r}. "
            "If it returns a dict with that key, give it multiple_outputs=True."
        )
