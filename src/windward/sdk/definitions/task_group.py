"""Task groups, which give their tasks an id prefix and shared `default_args`, and work with `>>` like a task."""

from __future__ import annotations

import graphlib
import heapq
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from windward.model.errors import suggestion
from windward.model.ids import id_problem
from windward.sdk import parse_context
from windward.sdk.definitions.edges import DAGNode, Dependencies, DependencyMixin, EdgeModifier, TaskNode, roots_of
from windward.sdk.exceptions import (
    AirflowDagCycleException,
    AirflowException,
    DuplicateTaskIdFound,
    NodeNotFound,
    NotMapped,
    TaskAlreadyInTaskGroup,
)
from windward.sdk.logs import LoggingMixin

if TYPE_CHECKING:
    from windward.sdk.definitions.dag import DAG
    from windward.sdk.definitions.loops import LoopTaskGroup
    from windward.sdk.definitions.mapping import ExpandInput

_NUMBERED = re.compile(r"(.*)__(\d+)")


class IdRegistry:
    """The ids of one DAG's tasks and groups, which must be unique."""

    def __init__(self) -> None:
        self._lines: dict[str, int] = {}
        self._highest_suffix: dict[str, int] = {}

    def register(self, name: str, line: int) -> None:
        """Record an id and the line that uses it. Raises DuplicateTaskIdFound if it is taken."""
        if name in self._lines:
            raise DuplicateTaskIdFound(
                f"The id {name!r} is already used on line {self._lines[name]}. Rename one of the two."
            )
        self._lines[name] = line
        numbered = "__" in name and _NUMBERED.fullmatch(name)
        if numbered:
            self._highest_suffix[numbered[1]] = max(self._highest_suffix.get(numbered[1], 0), int(numbered[2]))

    def unique_id(self, prefix: str, name: str) -> str:
        """Return `name` if `prefix + name` is unused, and otherwise the next of `name__1`, `name__2` and so on."""
        if prefix + name not in self._lines:
            return name
        numbered = _NUMBERED.fullmatch(name)
        stem = numbered[1] if numbered else name
        return f"{stem}__{self._highest_suffix.get(prefix + stem, 0) + 1}"


class TaskGroup(DAGNode, LoggingMixin):
    """A named group of tasks in a DAG. Each DAG also has a root group, whose id is None."""

    def __init__(
        self,
        group_id: str | None,
        prefix_group_id: bool = True,
        parent_group: TaskGroup | None = None,
        dag: DAG | None = None,
        default_args: Mapping[str, Any] | None = None,
        tooltip: str = "",
        ui_color: str = "CornflowerBlue",
        ui_fgcolor: str = "#000",
        add_suffix_on_collision: bool = False,
        *,
        group_display_name: str = "",
        doc_md: str | None = None,
    ) -> None:
        parent = None if group_id is None else (parent_group or current_group(dag))
        dag = parent.dag if parent else dag
        if not dag:
            raise AirflowException(
                f"Task group {group_id!r} is in no DAG. Make it inside `with DAG(...)`, or pass dag=."
            )
        self.dag: DAG = dag
        self._dag = dag
        self.add_suffix_on_collision = add_suffix_on_collision
        self.parent_group = self.task_group = parent
        self.prefix_group_id = prefix_group_id
        self.default_args: dict[str, Any] = {**(parent.default_args if parent else {}), **(default_args or {})}
        self.tooltip = tooltip
        self.ui_color = ui_color
        self.ui_fgcolor = ui_fgcolor
        self.group_display_name = group_display_name
        self.doc_md = doc_md
        self.expansion: ExpandInput | None = None
        #: The tasks that were set upstream or downstream of the group as a whole. The edges are on its tasks.
        self.upstream_task_ids: set[str] = set()
        self.downstream_task_ids: set[str] = set()
        #: The groups that were set directly upstream or downstream of it.
        self.upstream_group_ids: set[str | None] = set()
        self.downstream_group_ids: set[str | None] = set()
        self.children: dict[str, TaskNode | TaskGroup] = {}
        self.group_id = self._own_id = group_id
        if parent and group_id is not None:
            problem = id_problem(group_id)
            if not problem and "." in group_id:
                problem = "cannot hold a dot, which joins groups' ids"
            if problem:
                raise AirflowException(f"The task group id {group_id!r} {problem}.")
            self._own_id = dag.names.unique_id(parent.child_id(""), group_id) if add_suffix_on_collision else group_id
            self.group_id = parent.child_id(self._own_id)
            dag.names.register(self.group_id, parse_context.calling_line().line)
            parent.children[self.group_id] = dag.task_group_dict[self.group_id] = self

    @classmethod
    def create_root(cls, dag: DAG) -> Self:
        return cls(None, dag=dag)

    def __enter__(self) -> Self:
        parse_context.open_groups.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        parse_context.open_groups.pop()

    def __iter__(self) -> Iterator[Any]:
        for child in self.children.values():
            yield from child if isinstance(child, TaskGroup) else [child]

    def __getitem__(self, label: str) -> Any:
        """Return the task or group with this id inside the group, without the group's prefix."""
        if self.child_id(label) not in self.children:
            fix = suggestion(str(label), [name.removeprefix(self.child_id("")) for name in self.children])
            raise NodeNotFound(f"Task group {self.group_id!r} has no task or group {label!r}. {fix}".strip())
        return self.get_child_by_label(label)

    def __repr__(self) -> str:
        return f"<TaskGroup: {self.group_id}>"

    @property
    def is_root(self) -> bool:
        return self.group_id is None

    @property
    def node_id(self) -> str | None:
        return self.group_id

    @property
    def dag_id(self) -> str:
        return self.dag.dag_id

    @property
    def label(self) -> str | None:
        return self.group_display_name or self._own_id

    @property
    def upstream_join_id(self) -> str:
        return f"{self.group_id}.upstream_join_id"

    @property
    def downstream_join_id(self) -> str:
        return f"{self.group_id}.downstream_join_id"

    @property
    def used_group_ids(self) -> set[str | None]:
        """The ids of all tasks and groups of the DAG."""
        return {None, *self.dag.task_dict, *self.dag.task_group_dict}

    @property
    def enclosing_mapped_group(self) -> TaskGroup | None:
        """This group if it is mapped, or else the mapped group that it is in, if any."""
        if self.expansion:
            return self
        return self.parent_group.enclosing_mapped_group if self.parent_group else None

    @property
    def enclosing_loop(self) -> LoopTaskGroup | None:
        """This group if it is a loop, or else the loop that it is in, if any."""
        return self.parent_group.enclosing_loop if self.parent_group else None

    @property
    def mapped_group(self) -> TaskGroup | None:
        return self.enclosing_mapped_group

    def iter_mapped_dependencies(self) -> Iterator[Any]:
        """Yield the tasks whose results the group is mapped over."""
        return (task for task, _ in self.expansion.references()) if self.expansion else iter(())

    def get_parse_time_mapped_ti_count(self) -> int:
        group = self.mapped_group
        if not group or not group.expansion:
            raise NotMapped(f"Task group {self.group_id!r} is not mapped.")
        return group.expansion.get_parse_time_mapped_ti_count()

    def child_id(self, label: str) -> str:
        """Return the full id of a task or group with this label inside the group."""
        return f"{self.group_id}.{label}" if self.prefix_group_id and self.group_id else label

    def add(self, task: TaskNode) -> TaskNode:
        """Move a task here from the DAG's root group. Its id does not change."""
        former = task.task_group
        if former and former is not self:
            if not former.is_root:
                raise TaskAlreadyInTaskGroup(f"Task {task.task_id!r} is already in group {former.group_id!r}.")
            del former.children[task.task_id]
        task.task_group, self.children[task.task_id] = self, task
        task.dag = self.dag
        return task

    def get_child_by_label(self, label: str) -> Any:
        return self.children[self.child_id(label)]

    def get_task_group_dict(self) -> dict[str | None, TaskGroup]:
        """Return this group and all the groups in it, by id."""
        found: dict[str | None, TaskGroup] = {self.group_id: self}
        for child in self.children.values():
            if isinstance(child, TaskGroup):
                found |= child.get_task_group_dict()
        return found

    def hierarchical_alphabetical_sort(self) -> list[Any]:
        """Return the children by id, with groups before tasks."""
        names = sorted(self.children, key=lambda name: (not isinstance(self.children[name], TaskGroup), name))
        return [self.children[name] for name in names]

    def topological_sort(self, *, group_dict: Any = None) -> list[Any]:
        """Return the children, each after those upstream of it and otherwise in the order of the file."""
        children = list(self.children.values())
        members = [list(child) if isinstance(child, TaskGroup) else [child] for child in children]
        position = {task.task_id: index for index, tasks in enumerate(members) for task in tasks}
        before = []
        for index, tasks in enumerate(members):
            upstream_ids = {name for task in tasks for name in task.upstream_task_ids}
            before.append({position[name] for name in upstream_ids if name in position} - {index})
        try:
            return [children[index] for index in stable_topological_order(before)]
        except graphlib.CycleError:
            message = f"The children of task group {self.group_id!r} depend on each other, so they have no order."
            raise AirflowDagCycleException(message) from None

    def has_task(self, task: TaskNode) -> bool:
        return any(member.task_id == task.task_id for member in self)

    def iter_tasks(self) -> Iterator[Any]:
        return iter(self)

    def get_roots(self) -> Iterator[Any]:
        """Yield the tasks that have no upstream task in the group."""
        inside = {task.task_id for task in self}
        return (task for task in self if task.upstream_task_ids.isdisjoint(inside))

    def get_leaves(self) -> Iterator[Any]:
        """Yield the group's last tasks, leaving out teardowns: downstream tasks wait only for its work."""
        inside = {task.task_id: task for task in self}
        last = {name: task for name, task in inside.items() if task.downstream_task_ids.isdisjoint(inside)}
        teardowns = [last.pop(name) for name in list(last) if last[name].is_teardown]
        while teardowns:
            for task_id in sorted(teardowns.pop().upstream_task_ids & inside.keys()):
                task = inside[task_id]
                children = (inside[name] for name in task.downstream_task_ids & inside.keys())
                if task.is_teardown:
                    teardowns.append(task)
                elif not task.is_setup and all(child.is_teardown for child in children):
                    last[task_id] = task
        return iter(last.values())

    @property
    def roots(self) -> Sequence[TaskNode]:
        return list(self.get_roots())

    @property
    def leaves(self) -> Sequence[TaskNode]:
        return list(self.get_leaves())

    def set_downstream(self, task_or_task_list: Dependencies, edge_modifier: EdgeModifier | None = None) -> None:
        super().set_downstream(task_or_task_list, edge_modifier)
        if self.leaves or not self.dag.dialect.rules.bridges_empty_groups:
            return
        earlier = self._substitute_leaves()
        waiting = {task.task_id for task in roots_of(task_or_task_list)}
        # An enclosing group's leaves can be the downstream tasks themselves. Airflow creates a cycle then; we do not.
        if all(waiting.isdisjoint({task.task_id, *task.get_flat_relative_ids(upstream=True)}) for task in earlier):
            for task in earlier:
                task.set_downstream(task_or_task_list, edge_modifier)

    def _substitute_leaves(self) -> Sequence[TaskNode]:
        """Return the tasks that replace an empty group in Airflow 3: its upstream tasks, or its parent's leaves."""
        if self.upstream_task_ids:
            return [self.dag.task_dict[task_id] for task_id in sorted(self.upstream_task_ids)]
        if self.parent_group is None:
            return []
        return self.parent_group.leaves or self.parent_group._substitute_leaves()

    def record_upstream(self, before: DependencyMixin) -> None:
        self.upstream_task_ids.update(task.task_id for task in before.leaves)
        if isinstance(before, TaskGroup):
            self.upstream_group_ids.add(before.group_id)

    def record_downstream(self, after: DependencyMixin) -> None:
        if isinstance(after, TaskGroup):
            self.downstream_group_ids.add(after.group_id)
        else:
            self.downstream_task_ids.update(task.task_id for task in after.roots)


def stable_topological_order(before: Sequence[Iterable[int]]) -> Iterator[int]:
    """Yield each index after those that `before` lists for it, and otherwise lowest first. Raises CycleError."""
    sorter = graphlib.TopologicalSorter(dict(enumerate(before)))
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        index = heapq.heappop(ready)
        yield index
        sorter.done(index)


def current_group(dag: DAG | None) -> TaskGroup | None:
    """Return the group that a new task joins: the innermost open one, or else the root group of `dag`."""
    innermost: TaskGroup | None = parse_context.open_groups[-1] if parse_context.open_groups else None
    if dag is None or (innermost and innermost.dag is dag):
        return innermost
    if not isinstance(getattr(dag, "task_group", None), TaskGroup):
        raise AirflowException(f"dag= is {dag!r}, which is not a DAG. Leave it out inside `with DAG(...)` or @dag.")
    return dag.task_group


def get_unique_task_id(task_id: str, dag: DAG | None = None, task_group: TaskGroup | None = None) -> str:
    """Return `task_id`, with a numeric suffix if it is already in use."""
    group = task_group or current_group(dag)
    return group.dag.names.unique_id(group.child_id(""), task_id) if group else task_id
