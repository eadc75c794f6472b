"""What `expand` is given: how long it is, and the arguments that it holds for each index."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from windward.model.lengths import Combined, Length, sources_of
from windward.sdk import templates
from windward.sdk.xcom_arg import RETURN_KEY, XComArg
from windward.sdk.xcoms import as_items

if TYPE_CHECKING:
    from windward.sdk.context import Context
    from windward.sdk.operator import BaseOperator


class Expansion:
    #: What the file gave, with XComArgs still in it.
    given: Any

    @property
    def length(self) -> Length:
        raise NotImplementedError

    def arguments(self, context: Context) -> tuple[dict[str, Any], set[str]]:
        """Those of the running index, and the names of the ones that are not to be rendered."""
        raise NotImplementedError

    def references(self) -> Iterator[tuple[BaseOperator, str]]:
        return (
            reference for argument in templates.find(XComArg, self.given) for reference in argument.iter_references()
        )

    def note_sources(self) -> None:
        """Tell the tasks whose results are counted, so that they check those."""
        counted = set(sources_of(self.length))
        for task, _ in self.references():
            task.feeds_a_map = task.feeds_a_map or task.task_id in counted


class EveryCombination(Expansion):
    """`expand(a=..., b=...)`. The last argument changes fastest."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not given:
            raise TypeError("expand() needs something to map over, as in expand(name=[1, 2]).")
        for name, value in given.items():
            if not isinstance(value, XComArg | Sequence | Mapping) or isinstance(value, str | bytes):
                raise ValueError(
                    f"expand() cannot map {name} over a {type(value).__name__}. "
                    "Give it a list, a dict or a task's result; what is the same for all goes in partial()."
                )
        self.given = dict(given)

    @property
    def length(self) -> Length:
        return Combined("product", tuple(map(_length, self.given.values())))

    def arguments(self, context: Context) -> tuple[dict[str, Any], set[str]]:
        index, found = context["ti"].map_index, {}
        for position, (name, value) in reversed(list(enumerate(self.given.items()))):
            items = value.items_in(context) if isinstance(value, XComArg) else as_items(value)
            index, own = divmod(index, len(items)) if position else (0, index)
            found[name] = items[own]
        return dict(reversed(found.items())), {name for name in found if isinstance(self.given[name], XComArg)}


class EachMapping(Expansion):
    """`expand_kwargs([{...}, ...])`."""

    def __init__(self, given: XComArg | Sequence[Any]) -> None:
        listed = isinstance(given, Sequence) and all(isinstance(each, Mapping | XComArg) for each in given)
        if not listed and not isinstance(given, XComArg):
            raise TypeError("expand_kwargs() takes a list of dicts, or the result of a task that returns one.")
        self.given = given

    @property
    def length(self) -> Length:
        return _length(self.given)

    def arguments(self, context: Context) -> tuple[dict[str, Any], set[str]]:
        items = self.given.items_in(context) if isinstance(self.given, XComArg) else self.given
        if isinstance(item := items[context["ti"].map_index], XComArg):
            item = item.resolve(context)
        if not isinstance(item, Mapping) or not all(isinstance(name, str) for name in item):
            raise ValueError(
                f"expand_kwargs() needs a dict with text keys for each task, not this {type(item).__name__}."
            )
        return dict(item), set()  # Airflow renders these wherever they came from, and DAGs rely on it.


class MappedArgument(XComArg):
    """What the function of a mapped task group gets: this index's value of one argument."""

    def __init__(self, expansion: Expansion, name: str) -> None:
        self._expansion, self._name = expansion, name

    def iter_references(self) -> Iterator[tuple[BaseOperator, str]]:
        return self._expansion.references()

    def resolve(self, context: Context) -> Any:
        value = self._expansion.arguments(context)[0][self._name]
        return value.resolve(context) if isinstance(value, XComArg) else value

    def __str__(self) -> str:
        raise TypeError(
            f"{self._name} has no value yet, since its group is mapped. Pass it to a task, and build the text there."
        )


def _length(value: Any) -> Length:
    if not isinstance(value, XComArg):
        return len(value)
    for operator, key in value.iter_references():
        if key != RETURN_KEY:
            raise ValueError(
                f"A task cannot be mapped over the key {key!r} of {operator.task_id!r}, only over a whole result. "
                "Add a task that returns just that list."
            )
    return value.length
