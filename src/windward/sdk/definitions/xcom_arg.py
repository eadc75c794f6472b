"""XComArg: the placeholder for a task's result in a DAG file, and its `map`, `zip` and `concat`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import getitem
from typing import TYPE_CHECKING, Any, Literal

from windward.model.spec import CombinedLength, MapLength
from windward.sdk.definitions.edges import DependencyMixin, TaskNode
from windward.sdk.exceptions import XComNotFound
from windward.sdk.execution.loops import is_outside_loop_of
from windward.sdk.execution.templates import Resolvable, find
from windward.sdk.execution.xcoms import RETURN_KEY, XComPull
from windward.sdk.parse_context import NOTSET

if TYPE_CHECKING:
    from windward.sdk.definitions.operator import BaseOperator
    from windward.sdk.execution.context import Context


class XComArg(DependencyMixin, Resolvable):
    """A placeholder for a task's result. A task that gets one as an argument runs later, and receives the value."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(PlainXComArg if cls is XComArg else cls)

    def iter_references(self) -> Iterator[tuple[BaseOperator, str]]:
        """Yield the task and the key of each XCom that the value is made of."""
        raise NotImplementedError

    @staticmethod
    def iter_xcom_references(arg: Any) -> Iterator[tuple[BaseOperator, str]]:
        """Yield the task and the key of each XCom that any XComArg within `arg` refers to."""
        for found in find(XComArg, arg):
            yield from found.iter_references()

    @staticmethod
    def apply_upstream_relationship(op: DependencyMixin, arg: Any) -> None:
        """Set upstream of `op` each task whose XComArg is within `arg`."""
        for task, _ in XComArg.iter_xcom_references(arg):
            op.set_upstream(task)

    @property
    def length(self) -> MapLength:
        """The expression from which the scheduler computes the number of items."""
        raise ValueError("The argument of a mapped task group cannot be mapped over again.")

    def items_in(self, context: Context) -> Sequence[Any]:
        """Return the items as a sequence that fetches or computes each only when it is read."""
        return self.resolve(context)  # type: ignore[no-any-return]

    def map(self, f: Callable[[Any], Any]) -> XComArg:
        """Apply a plain function to each item. It runs in the task that receives the item."""
        if not callable(f) or hasattr(f, "operator_class"):
            raise ValueError("map() takes a plain function. To run a @task for each item, use its expand().")

        def mapped(parts: list[Sequence[Any]]) -> Sequence[Any]:
            return LazyItems(parts[0].__len__, lambda index: f(parts[0][index]))

        return _DerivedXComArg("sum", [self], mapped)

    def zip(self, *others: XComArg | Sequence[Any], fillvalue: Any = NOTSET) -> XComArg:
        """Zip with other lists. The result is as long as the shortest, or with a `fillvalue` as the longest."""
        how: Literal["min", "max"] = "min" if fillvalue is NOTSET else "max"

        def zipped(parts: list[Sequence[Any]]) -> Sequence[Any]:
            sizes = [len(part) for part in parts]

            def item(index: int) -> tuple[Any, ...]:
                sized = zip(parts, sizes, strict=True)
                return tuple(part[index] if index < size else fillvalue for part, size in sized)

            return LazyItems(lambda: min(sizes) if how == "min" else max(sizes), item)

        return _DerivedXComArg(how, [self, *others], zipped)

    def concat(self, *others: XComArg | Sequence[Any]) -> XComArg:
        """Append the items of other lists."""

        def joined(parts: list[Sequence[Any]]) -> Sequence[Any]:
            positions = [(part, index) for part in parts for index in range(len(part))]
            return LazyItems(positions.__len__, lambda index: getitem(*positions[index]))

        return _DerivedXComArg("sum", [self, *others], joined)

    @property
    def roots(self) -> Sequence[TaskNode]:
        return [operator for operator, _ in self.iter_references()]

    @property
    def leaves(self) -> Sequence[TaskNode]:
        return self.roots

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "A task's result does not exist until the task has run, so a DAG file cannot loop over it or unpack it. "
            "Do that inside a task, take a key with result['name'], or use .expand()."
        )


class LazyItems(Sequence[Any]):
    """A sequence that calls one function for its length and another for each item."""

    def __init__(self, count: Callable[[], int], item: Callable[[int], Any]) -> None:
        self._count, self._item = count, item

    def __len__(self) -> int:
        return self._count()

    def __getitem__(self, index: Any) -> Any:
        return self._item(index)

    def __iter__(self) -> Iterator[Any]:
        return map(self._item, range(len(self)))


def _of_operator(name: str) -> property:
    """Return a property that reads and writes an attribute of an XComArg's task."""
    return property(lambda arg: getattr(arg.operator, name), lambda arg, value: setattr(arg.operator, name, value))


class PlainXComArg(XComArg):
    """A placeholder for one XCom of one task."""

    is_setup = _of_operator("is_setup")
    is_teardown = _of_operator("is_teardown")
    on_failure_fail_dagrun = _of_operator("on_failure_fail_dagrun")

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
        """Return a template that pulls the XCom, so that an XComArg can be used in an f-string."""
        task = self.operator
        arguments = f"task_ids={task.task_id!r}, dag_id={task.dag_id!r}, key={self.key!r}"
        return f"{{{{ task_instance.xcom_pull({arguments}) }}}}"

    @property
    def length(self) -> MapLength:
        return str.__str__(self.operator.task_id)

    def items_in(self, context: Context) -> Sequence[Any]:
        pull = XComPull(context["ti"].dag_run.info, key=self.key, reader=context["ti"])
        task_id = str.__str__(self.operator.task_id)
        if self.operator.is_mapped or is_outside_loop_of(context["ti"], task_id):
            return LazyItems(*pull.lazy_values(task_id))
        if self.key != RETURN_KEY:
            self.resolve(context)  # Raises if there is no such key.
        return pull.items(task_id)

    def resolve(self, context: Context, session: Any = None) -> Any:
        value = context["ti"].resolve_xcom_arg(self.operator, self.key)
        if value is not NOTSET:
            return value
        if self.key == RETURN_KEY or self.operator.multiple_outputs:
            return None
        raise XComNotFound(
            f"Task {self.operator.task_id!r} has no XCom {self.key!r}. "
            "If it returns a dict with that key, give it multiple_outputs=True."
        )


class _LiteralList(XComArg):
    """A list from the DAG file that is passed to `zip` or `concat`."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, Sequence) or isinstance(given, str | bytes):
            raise TypeError(f"zip() and concat() take lists and tasks' results, not a {type(given).__name__}.")
        if next(find(XComArg, given), None):
            raise TypeError("A list for zip() or concat() cannot hold a task's result. Build the list in a task.")
        self._items = list(given)

    def iter_references(self) -> Iterator[tuple[BaseOperator, str]]:
        return iter(())

    @property
    def length(self) -> MapLength:
        return len(self._items)

    def resolve(self, context: Context) -> Any:
        return self._items


class _DerivedXComArg(XComArg):
    """The result of `map`, `zip` or `concat`."""

    def __init__(
        self,
        how: Literal["sum", "min", "max"],
        parts: Sequence[XComArg | Sequence[Any]],
        combine: Callable[[list[Sequence[Any]]], Sequence[Any]],
    ) -> None:
        self._how, self._combine = how, combine
        self._parts = [part if isinstance(part, XComArg) else _LiteralList(part) for part in parts]

    def iter_references(self) -> Iterator[tuple[BaseOperator, str]]:
        return (reference for part in self._parts for reference in part.iter_references())

    @property
    def length(self) -> MapLength:
        return CombinedLength(self._how, tuple(part.length for part in self._parts))

    def items_in(self, context: Context) -> Sequence[Any]:
        return self._combine([part.items_in(context) for part in self._parts])

    def resolve(self, context: Context) -> Any:
        return list(self.items_in(context))
