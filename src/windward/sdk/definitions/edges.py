"""`>>`, `<<`, `chain` and `Label`: the ways of saying what runs before what."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from windward.model.states import TriggerRule
from windward.sdk.exceptions import AirflowException

if TYPE_CHECKING:
    from windward.sdk.nodes import Node


class Wired:
    """Anything that can stand beside `>>`."""

    @property
    def roots(self) -> Sequence[Node]:
        """The tasks that wait for whatever is upstream of this."""
        raise NotImplementedError

    @property
    def leaves(self) -> Sequence[Node]:
        """The tasks that whatever is downstream of this waits for."""
        raise NotImplementedError

    def follow(self, before: Wired) -> None:
        """Called as it is put after something."""

    def lead(self, after: Wired) -> None:
        """Called as it is put before something."""

    def set_upstream(self, task_or_task_list: Side, edge_modifier: EdgeModifier | None = None) -> None:
        connect(task_or_task_list, self, edge_modifier.label if edge_modifier else None)

    def set_downstream(self, task_or_task_list: Side, edge_modifier: EdgeModifier | None = None) -> None:
        connect(self, task_or_task_list, edge_modifier.label if edge_modifier else None)

    def as_setup(self) -> Self:
        for task in self.roots:
            task.is_setup = True
        return self

    def as_teardown(self, *, setups: Side = (), on_failure_fail_dagrun: bool | None = None) -> Self:
        """Run once the work is over, however it went, if one of `setups` succeeded."""
        for task in self.roots:
            task.is_teardown, task.trigger_rule = True, TriggerRule.ALL_DONE_SETUP_SUCCESS
            if on_failure_fail_dagrun is not None:
                task.on_failure_fail_dagrun = on_failure_fail_dagrun
        connect([setup.as_setup() for setup in _members(setups)], self)
        return self

    def __enter__(self) -> Any:
        from windward.sdk.scopes import Scope  # It imports this module.

        return Scope([self]).__enter__()

    def __exit__(self, *_: object) -> None:
        from windward.sdk.scopes import open_scopes

        open_scopes.leave()

    def __rshift__(self, other: S) -> S:
        self.set_downstream(other)
        return other

    def __lshift__(self, other: S) -> S:
        self.set_upstream(other)
        return other

    def __rrshift__(self, other: Sequence[Wired]) -> Self:
        self.set_upstream(other)
        return self

    def __rlshift__(self, other: Sequence[Wired]) -> Self:
        self.set_downstream(other)
        return self


Side = Wired | Sequence[Wired]
S = TypeVar("S", bound=Side)


class EdgeModifier(Wired):
    """Stands between two sides, and joins them once it has both."""

    def __init__(self, label: str | None = None) -> None:
        self.label = label
        self.upstream: list[Wired] = []
        self.downstream: list[Wired] = []

    @property
    def roots(self) -> Sequence[Node]:
        return roots_of(self.downstream)

    @property
    def leaves(self) -> Sequence[Node]:
        return [task for member in self.upstream for task in member.leaves]

    def add_upstream(self, members: Sequence[Wired]) -> None:
        self.upstream += members
        connect(members, _widened(self.roots, self.leaves), self.label)

    def add_downstream(self, members: Sequence[Wired]) -> None:
        self.downstream += members
        connect(_widened(self.leaves, self.roots), members, self.label)


def _widened(first: Sequence[Node], second: Sequence[Node]) -> list[Wired]:
    """Return the side of a label that was given first.

    As in Airflow, if the edge crosses task groups then each task's group stands for it.
    """
    if len({task.task_group for task in (*first, *second)}) < 2:
        return list(first)
    # Joining a group to one of its own tasks would make a cycle.
    groups = {task.task_group for task in first}
    usable = {group for group in groups if group and not group.is_root and not any(map(group.has_task, second))}
    return list(dict.fromkeys(task.task_group if task.task_group in usable else task for task in first))


def Label(label: str) -> EdgeModifier:
    """Name an edge in the graph view: `check >> Label("when empty") >> alert`."""
    return EdgeModifier(label)


def connect(upstream: Side, downstream: Side, label: str | None = None) -> None:
    befores, afters = _members(upstream), _members(downstream)
    tasks_after = []
    for after in afters:
        if isinstance(after, EdgeModifier):
            after.add_upstream(befores)
        else:
            tasks_after.append(after)
    for before in befores:
        if isinstance(before, EdgeModifier):
            before.add_downstream(afters)
            continue
        for after in tasks_after:
            after.follow(before)
            before.lead(after)
            for leaf, root in itertools.product(before.leaves, after.roots):
                leaf.precede(root, label)


def chain(*tasks: Side) -> None:
    """Join each to the next. Two lists side by side are joined pair by pair."""
    for before, after in itertools.pairwise(tasks):
        if isinstance(before, Wired):
            before.set_downstream(after)
        elif isinstance(after, Wired):
            connect(before, after)
        elif len(_members(before)) != len(_members(after)):
            raise AirflowException(
                f"chain() cannot pair a list of {len(before)} with a list of {len(after)}. "
                "To join each to all, use chain_linear() or cross_downstream()."
            )
        else:
            for first, second in zip(_members(before), _members(after), strict=True):
                first.set_downstream(second)


def chain_linear(*elements: Side) -> None:
    """Join everything in each step to everything in the next."""
    for before, after in itertools.pairwise(elements):
        cross_downstream(_members(before), after)


def cross_downstream(from_tasks: Sequence[Wired], to_tasks: Side) -> None:
    afterwards = _members(to_tasks)
    for before in _members(from_tasks):
        before.set_downstream(afterwards)


def roots_of(side: Side) -> list[Node]:
    """Return the tasks that would wait for whatever is put before `side`."""
    return [task for member in _members(side) for task in member.roots]


def _members(side: Any) -> Sequence[Wired]:
    if isinstance(side, Wired):
        return (side,)
    members = list(side) if isinstance(side, Iterable) and not isinstance(side, str) else [side]
    for member in members:
        if not isinstance(member, Wired):
            raise AirflowException(f"{member!r} is not a task, so nothing can run before or after it. {_fix(member)}")
    return members


def _fix(member: object) -> str:
    if callable(member):
        return "If it is a @task or a @task_group, call it first."
    if isinstance(member, list | tuple):
        return "Flatten the list."
    return "If a function makes the task, have it return the task." if member is None else "Use the task, not its id."
