"""Dependencies between tasks: `>>`, `<<`, `chain`, `Label`, a task's relatives, and setup and teardown blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeVar

from windward.model.states import TriggerRule
from windward.sdk import parse_context
from windward.sdk.arguments import iterable_to_list
from windward.sdk.exceptions import AirflowException, NotMapped

if TYPE_CHECKING:
    from windward.sdk.definitions.dag import DAG
    from windward.sdk.definitions.loops import LoopTaskGroup
    from windward.sdk.definitions.mapping import ExpandInput
    from windward.sdk.definitions.task_group import TaskGroup


class DependencyMixin:
    """The base of whatever `>>` and `<<` can join: tasks, groups, XComArgs and labels."""

    @property
    def roots(self) -> Sequence[TaskNode]:
        """The tasks in this that get an edge from whatever is set upstream of it."""
        raise NotImplementedError

    @property
    def leaves(self) -> Sequence[TaskNode]:
        """The tasks in this that get an edge to whatever is set downstream of it."""
        raise NotImplementedError

    def record_upstream(self, before: DependencyMixin) -> None:
        """Called when `before` is set upstream of this. A task group records it."""

    def record_downstream(self, after: DependencyMixin) -> None:
        """Called when `after` is set downstream of this. A task group records it."""

    def set_upstream(self, task_or_task_list: Dependencies, edge_modifier: EdgeModifier | None = None) -> None:
        connect(task_or_task_list, self, edge_modifier.label if edge_modifier else None)

    def set_downstream(self, task_or_task_list: Dependencies, edge_modifier: EdgeModifier | None = None) -> None:
        connect(self, task_or_task_list, edge_modifier.label if edge_modifier else None)

    def update_relative(
        self, other: DependencyMixin, upstream: bool = True, edge_modifier: EdgeModifier | None = None
    ) -> None:
        """Record that `other` is upstream or downstream of this, without adding edges between their tasks."""
        if upstream:
            self.record_upstream(other)
        else:
            self.record_downstream(other)

    def as_setup(self) -> Self:
        """Mark as a setup task."""
        for task in self.roots:
            task.is_setup = True
        return self

    def as_teardown(self, *, setups: Dependencies = (), on_failure_fail_dagrun: bool | None = None) -> Self:
        """Mark as a teardown task. It runs once the work has ended in any state, if one of `setups` succeeded."""
        for task in self.roots:
            task.is_teardown, task.trigger_rule = True, TriggerRule.ALL_DONE_SETUP_SUCCESS
            if on_failure_fail_dagrun is not None:
                task.on_failure_fail_dagrun = on_failure_fail_dagrun
        connect([setup.as_setup() for setup in _to_list(setups)], self)
        return self

    def __enter__(self) -> Any:
        return SetupTeardownScope([self]).__enter__()

    def __exit__(self, *_: object) -> None:
        open_scopes.leave()

    def __rshift__(self, other: S) -> S:
        self.set_downstream(other)
        return other

    def __lshift__(self, other: S) -> S:
        self.set_upstream(other)
        return other

    def __rrshift__(self, other: Sequence[DependencyMixin]) -> Self:
        self.set_upstream(other)
        return self

    def __rlshift__(self, other: Sequence[DependencyMixin]) -> Self:
        self.set_downstream(other)
        return self


Dependencies = DependencyMixin | Sequence[DependencyMixin]
S = TypeVar("S", bound=Dependencies)


class DAGNode(DependencyMixin):
    """The base of tasks and task groups, which have upstream and downstream tasks in a DAG."""

    task_group: TaskGroup | None = None
    upstream_task_ids: set[str]
    downstream_task_ids: set[str]
    expansion: ExpandInput | None = None
    _dag: DAG | None = None

    def get_dag(self) -> DAG | None:
        return self._dag

    def has_dag(self) -> bool:
        return self._dag is not None

    @property
    def mapped_group(self) -> TaskGroup | None:
        """The mapped task group that this is in, if any."""
        return self.task_group.enclosing_mapped_group if self.task_group else None

    def get_closest_mapped_task_group(self) -> TaskGroup | None:
        return self.mapped_group

    def iter_mapped_task_groups(self) -> Iterator[TaskGroup]:
        """Yield the mapped groups around this. There is at most one, since they cannot be nested."""
        if group := self.mapped_group:
            yield group

    @property
    def upstream_list(self) -> list[Any]:
        return self.get_direct_relatives(upstream=True)

    @property
    def downstream_list(self) -> list[Any]:
        return self.get_direct_relatives(upstream=False)

    def get_direct_relative_ids(self, upstream: bool = False) -> set[str]:
        return self.upstream_task_ids if upstream else self.downstream_task_ids

    def get_direct_relatives(self, upstream: bool = False) -> list[Any]:
        return _tasks_by_id(self, self.get_direct_relative_ids(upstream))

    def get_flat_relative_ids(self, *, upstream: bool = False, depth: int | None = None) -> set[str]:
        """Return the ids of all tasks downstream, or upstream, that are at most `depth` edges away."""
        if depth is not None and depth < 0:
            raise ValueError(f"depth is {depth}. Use 0 or more, or None for any distance.")
        found: set[str] = set()
        frontier, distance = self.get_direct_relative_ids(upstream), 1
        while frontier and (depth is None or distance <= depth):
            found |= frontier
            tasks = _tasks_by_id(self, frontier)
            frontier = {task_id for task in tasks for task_id in task.get_direct_relative_ids(upstream)} - found
            distance += 1
        return found

    def get_flat_relatives(self, upstream: bool = False, depth: int | None = None) -> list[Any]:
        return _tasks_by_id(self, self.get_flat_relative_ids(upstream=upstream, depth=depth))

    def get_upstreams_follow_setups(self, depth: int | None = None) -> Iterator[Any]:
        """Yield all upstream tasks, each setup followed by its teardowns."""
        return _with_teardowns(self, self.get_flat_relatives(upstream=True, depth=depth))

    def get_upstreams_only_setups(self) -> Iterator[Any]:
        """Yield the upstream setups that this needs: those with no teardown, or with one that is downstream of it."""
        downstream = self.get_flat_relative_ids()
        for task in self.get_flat_relatives(upstream=True):
            if task.is_setup:
                teardowns = {child.task_id for child in task.downstream_list if child.is_teardown}
                if not teardowns or not teardowns.isdisjoint(downstream):
                    yield task

    def get_upstreams_only_setups_and_teardowns(self) -> Iterator[Any]:
        return _with_teardowns(self, list(self.get_upstreams_only_setups()))


class TaskNode(DAGNode):
    """A task's position in its DAG: its id, its group and its upstream and downstream tasks."""

    task_id: str
    defined_at: parse_context.SourceLine
    trigger_rule: TriggerRule
    is_setup = is_teardown = on_failure_fail_dagrun = False
    #: Whether a `with` block of setups or teardowns adds edges to the task when it is created in that block.
    joins_scopes = True

    @property
    def dag(self) -> DAG:
        if self._dag is None:
            raise AirflowException(f"Task {self.task_id!r} is in no DAG. Make it inside `with DAG(...)`, or pass dag=.")
        return self._dag

    @dag.setter
    def dag(self, dag: DAG | None) -> None:
        if dag is not None:
            dag.add_task(self)  # type: ignore[arg-type]

    @property
    def dag_id(self) -> str:
        return self._dag.dag_id if self._dag else "adhoc_airflow"

    @property
    def enclosing_loop(self) -> LoopTaskGroup | None:
        """The loop that the task is in, if any."""
        return self.task_group.enclosing_loop if self.task_group else None

    @property
    def is_mapped(self) -> bool:
        """Whether the task is mapped, by itself or through its group."""
        return bool(self.expansion or self.mapped_group)

    def get_needs_expansion(self) -> bool:
        return self.is_mapped

    def get_parse_time_mapped_ti_count(self) -> int:
        """Return how many instances a mapped task has, if the DAG file alone decides that."""
        group = self.mapped_group
        expansion = self.expansion or (group and group.expansion)
        if not expansion:
            raise NotMapped(f"Task {self.task_id!r} is not mapped.")
        return expansion.get_parse_time_mapped_ti_count()

    def iter_mapped_dependants(self) -> Iterator[Any]:
        """Yield the tasks and groups that are mapped over this task's result."""
        for node in (*self.dag.tasks, *self.dag.task_group_dict.values()):
            if node.expansion and any(task.task_id == self.task_id for task, _ in node.expansion.references()):
                yield node

    @property
    def node_id(self) -> str:
        return self.task_id

    @property
    def label(self) -> str:
        return self.task_id.removeprefix(self.task_group.child_id("")) if self.task_group else self.task_id

    @property
    def roots(self) -> Sequence[TaskNode]:
        return [self]

    @property
    def leaves(self) -> Sequence[TaskNode]:
        return [self]

    def add_edge_to(self, other: TaskNode, label: str | None = None) -> None:
        """Add an edge to another task. A task that is in no DAG yet joins the other's DAG."""
        dag = self._dag or other._dag
        if dag is None:
            raise AirflowException(
                f"Neither {self.task_id!r} nor {other.task_id!r} is in a DAG. "
                "Make them inside `with DAG(...)`, or pass dag=."
            )
        if self._dag is not other._dag:
            self.dag = other.dag = dag
        source, loop = self, self.enclosing_loop
        if loop and loop.gate_task_id and other.enclosing_loop is not loop:
            source = dag.task_dict[loop.gate_task_id]  # A task outside a loop waits for the whole loop.
        source.downstream_task_ids.add(other.task_id)
        other.upstream_task_ids.add(source.task_id)
        dag.record_edge(source.task_id, other.task_id, label)


class EdgeModifier(DependencyMixin):
    """A label between two sides of `>>`. It adds the edges once it has both sides."""

    def __init__(self, label: str | None = None) -> None:
        self.label = label
        self.upstream: list[DependencyMixin] = []
        self.downstream: list[DependencyMixin] = []

    @property
    def roots(self) -> Sequence[TaskNode]:
        return roots_of(self.downstream)

    @property
    def leaves(self) -> Sequence[TaskNode]:
        return [task for member in self.upstream for task in member.leaves]

    def add_upstream(self, members: Sequence[DependencyMixin]) -> None:
        self.upstream += members
        connect(members, _widen_to_groups(self.roots, self.leaves), self.label)

    def add_downstream(self, members: Sequence[DependencyMixin]) -> None:
        self.downstream += members
        connect(_widen_to_groups(self.leaves, self.roots), members, self.label)


def Label(label: str) -> EdgeModifier:
    """Name an edge in the graph view: `check >> Label("when empty") >> alert`."""
    return EdgeModifier(label)


def chain(*tasks: Dependencies) -> None:
    """Set each argument upstream of the next. Two lists side by side are joined pair by pair."""
    for before, after in itertools.pairwise(tasks):
        if isinstance(before, DependencyMixin):
            before.set_downstream(after)
        elif isinstance(after, DependencyMixin):
            connect(before, after)
        elif len(_to_list(before)) != len(_to_list(after)):
            raise AirflowException(
                f"chain() cannot pair a list of {len(before)} with a list of {len(after)}. "
                "To join each to all, use chain_linear() or cross_downstream()."
            )
        else:
            for first, second in zip(_to_list(before), _to_list(after), strict=True):
                first.set_downstream(second)


def chain_linear(*elements: Dependencies) -> None:
    """Set everything in each argument upstream of everything in the next."""
    for before, after in itertools.pairwise(elements):
        cross_downstream(_to_list(before), after)


def cross_downstream(from_tasks: Sequence[DependencyMixin], to_tasks: Dependencies) -> None:
    """Set each of `from_tasks` upstream of each of `to_tasks`."""
    afterwards = _to_list(to_tasks)
    for before in _to_list(from_tasks):
        before.set_downstream(afterwards)


def connect(upstream: Dependencies, downstream: Dependencies, label: str | None = None) -> None:
    """Add an edge from each leaf of `upstream` to each root of `downstream`."""
    sources, targets = _to_list(upstream), _to_list(downstream)
    plain_targets = []
    for after in targets:
        if isinstance(after, EdgeModifier):
            after.add_upstream(sources)
        else:
            plain_targets.append(after)
    for before in sources:
        if isinstance(before, EdgeModifier):
            before.add_downstream(targets)
            continue
        for after in plain_targets:
            after.record_upstream(before)
            before.record_downstream(after)
            for leaf, root in itertools.product(before.leaves, after.roots):
                leaf.add_edge_to(root, label)


def roots_of(side: Dependencies) -> list[TaskNode]:
    """Return the tasks that get an edge from whatever is set upstream of `side`."""
    return [task for member in _to_list(side) for task in member.roots]


@dataclass
class _Level:
    """The setups or the teardowns of one block, and the tasks that were created while it was innermost."""

    tasks: Sequence[TaskNode] = ()
    work: list[TaskNode] = field(default_factory=list)


class _Stack:
    """The setups, or the teardowns, of nested blocks. An outer level encloses the one within it."""

    def __init__(self, *, of_setups: bool) -> None:
        self._of_setups = of_setups
        self._levels: list[_Level] = []

    @property
    def innermost(self) -> _Level:
        return self._levels[-1] if self._levels else _Level()

    def push(self, tasks: Sequence[TaskNode]) -> None:
        if set(tasks) == set(self.innermost.tasks):
            return
        if self._levels and not self.innermost.tasks:
            self._levels.pop()
        self._levels.append(_Level(tasks))

    def pop(self) -> None:
        if self._levels:
            self.enclose(self._levels.pop().tasks)

    def enclose(self, inner: Sequence[TaskNode]) -> None:
        """Put the innermost setups before `inner`, or the innermost teardowns after it."""
        for outer in self.innermost.tasks:
            for task in inner:
                if task is outer:
                    continue
                if self._of_setups:
                    outer.add_edge_to(task)
                else:
                    task.add_edge_to(outer)


class _ScopeSide:
    """One side of the open `with` blocks: their setups (the start), or their teardowns."""

    def __init__(self, *, is_start: bool) -> None:
        self.is_start = is_start
        #: The tasks that are written after `with`.
        self.named = _Stack(of_setups=is_start)
        #: The tasks that are only connected to those written after `with`, such as the setup of a teardown.
        self.implied = _Stack(of_setups=is_start)

    def outermost_of(self, work: Sequence[TaskNode]) -> Sequence[TaskNode]:
        """Return the tasks of `work` that have no edge on this side, or else its first or last task."""
        free = [task for task in work if not task.get_direct_relative_ids(upstream=self.is_start)]
        return free or [work[0 if self.is_start else -1]]

    def nearest_to(self, named: TaskNode) -> list[TaskNode]:
        """Return the setups that are the fewest edges away from a teardown, or the reverse."""
        seen, frontier = {named}, named.get_direct_relatives(upstream=self.is_start)
        while frontier:
            found = [task for task in frontier if (task.is_setup if self.is_start else task.is_teardown)]
            if found:
                return found
            seen.update(frontier)
            neighbours = (other for task in frontier for other in (*task.upstream_list, *task.downstream_list))
            frontier = [task for task in dict.fromkeys(neighbours) if task not in seen]
        return []


class _OpenScopes:
    """The open `with` blocks of setups and teardowns. An inner block can use those of an outer one.

    The edges are Airflow's, as the conformance recordings show. In a few nestings Airflow leaves a task outside its
    block, which `windward check` reports from `DAG.scopes`.
    """

    def __init__(self) -> None:
        self.scopes: list[SetupTeardownScope] = []
        self._start, self._finish = _ScopeSide(is_start=True), _ScopeSide(is_start=False)
        #: False from the end of an inner block to the start of the next: Airflow adds no edges to a task created there.
        self._collects_work = False

    def enter(self, scope: SetupTeardownScope) -> None:
        own, other = (self._finish, self._start) if scope.named[0].is_teardown else (self._start, self._finish)
        own.named.push(scope.named)
        other.implied.push(other.nearest_to(scope.named[0]))
        scope.setups_and_teardowns += other.implied.innermost.tasks
        self.scopes.append(scope)
        self._collects_work = True

    def record_task(self, task: TaskNode, *, is_work: bool) -> None:
        for scope in self.scopes:
            scope.tasks.append(task)
        if is_work and self._collects_work:
            self.add_work(task)

    def add_work(self, task: TaskNode) -> None:
        self._start.named.innermost.work.append(task)
        self._finish.named.innermost.work.append(task)

    def leave(self) -> None:
        """Close the innermost block, and add the edges between its tasks and its setups and teardowns."""
        self.scopes.pop()
        self._collects_work = False
        for own, other in ((self._start, self._finish), (self._finish, self._start)):
            work = [task for task in own.named.innermost.work if not task.is_setup and not task.is_teardown]
            if work:
                own.named.enclose(own.outermost_of(work))
                other.implied.enclose(other.named.innermost.tasks or other.outermost_of(work))
        for side in (self._start, self._finish):
            side.named.pop()
            side.implied.pop()


open_scopes = _OpenScopes()


class SetupTeardownScope:
    """A block such as `with setup >> teardown:`, which puts the tasks that are created in it between the two."""

    def __init__(self, named: Sequence[DependencyMixin]) -> None:
        self.setups_and_teardowns = [task for item in named for task in item.roots]
        # Of a list that has both operators and results of `@task` functions, Airflow connects only the operators.
        self.named = [item for item in named if isinstance(item, TaskNode)] or self.setups_and_teardowns[:]
        if not self.named or not all(task.is_setup or task.is_teardown for task in self.setups_and_teardowns):
            raise AirflowException(
                "Only a setup or a teardown task can follow `with`. Use as_setup() or as_teardown()."
            )
        if len({task.is_teardown for task in self.named}) > 1:
            raise AirflowException(
                "A list after `with` must hold only setups or only teardowns. "
                "Write `with setups >> context_wrapper(teardowns):`."
            )
        self.defined_at = parse_context.calling_line()
        #: Every task that is written inside it, at any depth.
        self.tasks: list[TaskNode] = []

    def __enter__(self) -> SetupTeardownScope:
        open_scopes.enter(self)
        if dag := self.named[0].get_dag():
            dag.scopes.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        open_scopes.leave()

    def add_task(self, task: DependencyMixin) -> None:
        """Add a task that was created before the block."""
        if self not in open_scopes.scopes:
            raise AirflowException("add_task() was called after its `with` block had ended. Move it into the block.")
        for node in task.roots:
            open_scopes.record_task(node, is_work=False)
            open_scopes.add_work(node)


class ContextWrapper(list[Any]):
    """A list of setups or teardowns that can follow `with`."""

    def __enter__(self) -> SetupTeardownScope:
        return SetupTeardownScope(self).__enter__()

    def __exit__(self, *_: object) -> None:
        open_scopes.leave()


context_wrapper = ContextWrapper


def _tasks_by_id(node: DAGNode, task_ids: set[str]) -> list[Any]:
    return [node._dag.task_dict[task_id] for task_id in sorted(task_ids)] if node._dag else []


def _with_teardowns(node: DAGNode, tasks: list[Any]) -> Iterator[Any]:
    """Yield the tasks, each setup followed by its teardowns other than `node`."""
    for task in tasks:
        yield task
        if task.is_setup:
            yield from (child for child in task.downstream_list if child.is_teardown and child is not node)


def _widen_to_groups(first: Sequence[TaskNode], second: Sequence[TaskNode]) -> list[DependencyMixin]:
    """Return the tasks on the side of a label that was given first.

    As in Airflow, if the edge crosses task groups then each task is replaced by its group.
    """
    if len({task.task_group for task in (*first, *second)}) < 2:
        return list(first)
    # Joining a group to one of its own tasks would make a cycle.
    groups = {task.task_group for task in first}
    usable = {group for group in groups if group and not group.is_root and not any(map(group.has_task, second))}
    return list(dict.fromkeys(task.task_group if task.task_group in usable else task for task in first))


def _to_list(side: Any) -> Sequence[DependencyMixin]:
    if isinstance(side, DependencyMixin):
        return (side,)
    members: list[Any] = [None] if side is None else iterable_to_list(side)
    for member in members:
        if not isinstance(member, DependencyMixin):
            hint = _not_a_task_hint(member)
            raise AirflowException(f"{member!r} is not a task, so nothing can run before or after it. {hint}")
    return members


def _not_a_task_hint(member: object) -> str:
    if callable(member):
        return "If it is a @task or a @task_group, call it first."
    if isinstance(member, list | tuple):
        return "Flatten the list."
    return "If a function makes the task, have it return the task." if member is None else "Use the task, not its id."
