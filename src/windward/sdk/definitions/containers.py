"""The types of `dag.tags` and of a task's callbacks, which differ between Airflow 2 and 3.

Each also accepts what code for the other version does with it, since a file may show no dialect, and a package sees
only the version that Windward reports.
"""

from collections.abc import Iterable
from typing import Any, Self

from windward.protocol.values import PlainSet


class TagList(list[str]):
    """The tags of an Airflow 2 DAG: a list that can also be changed like a set."""

    def add(self, tag: str) -> None:
        if tag not in self:
            self.append(tag)

    def update(self, *others: Iterable[str]) -> None:
        for tags in others:
            for tag in tags:
                self.add(tag)

    def discard(self, tag: str) -> None:
        self[:] = [other for other in self if other != tag]

    def __or__(self, tags: Iterable[str]) -> "TagList":
        return TagList(dict.fromkeys([*self, *tags]))


class TagSet(PlainSet):
    """The tags of an Airflow 3 DAG: a set that can also be changed like a list."""

    def append(self, tag: str) -> None:
        self.add(tag)

    def extend(self, tags: Iterable[str]) -> None:
        self.update(tags)

    def __add__(self, tags: Iterable[str]) -> list[str]:
        return [*sorted(self), *tags]

    def __radd__(self, tags: Iterable[str]) -> list[str]:
        return [*tags, *sorted(self)]

    def __iadd__(self, tags: Iterable[str]) -> Self:
        self.update(tags)
        return self

    def __repr__(self) -> str:
        return repr(set(self))


class CallbackList(list[Any]):
    """The callbacks of an Airflow 3 task for one event: a list that can also be called like a single callback."""

    def __call__(self, context: Any) -> None:
        for callback in self:
            callback(context)
