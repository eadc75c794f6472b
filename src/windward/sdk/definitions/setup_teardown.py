"""`with setup >> teardown:` puts the tasks that are made inside between the two.

The edges are those that Airflow makes, as the tests' recordings show. In a few nestings Airflow leaves a task
outside its block. `windward check` reports those from `DAG.scopes`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from windward.sdk import parse_context
from windward.sdk.definitions.edges import DependencyMixin, TaskNode
from windward.sdk.exceptions import AirflowException


@dataclass
class _Level:
    """Some setups or some teardowns, and the work that was made while they were innermost."""

    tasks: Sequence[TaskNode] = ()
    work: list[TaskNode] = field(default_factory=list)


class _Stack:
    """Nested setups, or nested teardowns. An outer level encloses the one within it."""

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
                    outer.precede(task)
                else:
                    task.precede(outer)


class _End:
    """One end of the open blocks: their setups or their teardowns."""

    def __init__(self, *, is_start: bool) -> None:
        self.is_start = is_start
        #: The tasks that follow `with`.
        self.named = _Stack(of_setups=is_start)
        #: The tasks that were found from those that are named at the other end.
        self.implied = _Stack(of_setups=is_start)

    def outermost_of(self, work: Sequence[TaskNode]) -> Sequence[TaskNode]:
        """Return the work that has no neighbour on this side, or else its first or last task."""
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
    """The blocks that are open. They are wired together, since an inner block can use the ends of an outer one."""

    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self._start, self._finish = _End(is_start=True), _End(is_start=False)
        #: False from the end of an inner block to the start of the next: Airflow wires no task that is made there.
        self._collects_work = False

    def enter(self, scope: Scope) -> None:
        own, other = (self._finish, self._start) if scope.named[0].is_teardown else (self._start, self._finish)
        own.named.push(scope.named)
        other.implied.push(other.nearest_to(scope.named[0]))
        scope.ends += other.implied.innermost.tasks
        self.scopes.append(scope)
        self._collects_work = True

    def note_new_task(self, task: TaskNode, *, is_wired: bool) -> None:
        for scope in self.scopes:
            scope.tasks.append(task)
        if is_wired and self._collects_work:
            self.add_work(task)

    def add_work(self, task: TaskNode) -> None:
        self._start.named.innermost.work.append(task)
        self._finish.named.innermost.work.append(task)

    def leave(self) -> None:
        self.scopes.pop()
        self._collects_work = False
        for own, other in ((self._start, self._finish), (self._finish, self._start)):
            work = [task for task in own.named.innermost.work if not task.is_setup and not task.is_teardown]
            if work:
                own.named.enclose(own.outermost_of(work))
                other.implied.enclose(other.named.innermost.tasks or other.outermost_of(work))
        for end in (self._start, self._finish):
            end.named.pop()
            end.implied.pop()


open_scopes = _OpenScopes()


class Scope:
    """One `with` block of setups or of teardowns."""

    def __init__(self, named: Sequence[DependencyMixin]) -> None:
        #: Its setups and teardowns.
        self.ends = [task for item in named for task in item.roots]
        # Of a list that has both operators and results of `@task` functions, Airflow wires only the operators.
        self.named = [item for item in named if isinstance(item, TaskNode)] or self.ends[:]
        if not self.named or not all(task.is_setup or task.is_teardown for task in self.ends):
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

    def __enter__(self) -> Scope:
        open_scopes.enter(self)
        if dag := self.named[0].get_dag():
            dag.scopes.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        open_scopes.leave()

    def add_task(self, task: DependencyMixin) -> None:
        """Add a task that was made before the block."""
        if self not in open_scopes.scopes:
            raise AirflowException("add_task() was called after its `with` block had ended. Move it into the block.")
        for node in task.roots:
            open_scopes.note_new_task(node, is_wired=False)
            open_scopes.add_work(node)


class ContextWrapper(list[Any]):
    """A list of setups or teardowns that can follow `with`."""

    def __enter__(self) -> Scope:
        return Scope(self).__enter__()

    def __exit__(self, *_: object) -> None:
        open_scopes.leave()


context_wrapper = ContextWrapper
