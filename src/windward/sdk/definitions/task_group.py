"""Task groups: a prefix for ids, shared `default_args`, and one end for `>>`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from windward.model.ids import id_problem
from windward.sdk import parse_context
from windward.sdk.definitions.edges import Dependencies, DependencyMixin, EdgeModifier, TaskNode, roots_of
from windward.sdk.exceptions import AirflowException, DuplicateTaskIdFound, TaskAlreadyInTaskGroup

if TYPE_CHECKING:
    from windward.sdk.definitions.dag import DAG
    from windward.sdk.definitions.mapping import ExpandInput

_NUMBERED = re.compile(r"(.*)__(\d+)")


class IdRegistry:
    """The ids of one DAG's tasks and groups, which must all differ."""

    def __init__(self) -> None:
        self._lines: dict[str, int] = {}
        self._highest: dict[str, int] = {}

    def take(self, name: str, line: int) -> None:
        if name in self._lines:
            raise DuplicateTaskIdFound(
                f"The id {name!r} is already used on line {self._lines[name]}. Rename one of the two."
            )
        self._lines[name] = line
        if "__" in name and (numbered := _NUMBERED.fullmatch(name)):
            self._highest[numbered[1]] = max(self._highest.get(numbered[1], 0), int(numbered[2]))

    def unique_id(self, prefix: str, name: str) -> str:
        """`name` if `prefix + name` is unused; otherwise `name__1`, `name__2` and so on."""
        if prefix + name not in self._lines:
            return name
        stem = numbered[1] if (numbered := _NUMBERED.fullmatch(name)) else name
        return f"{stem}__{self._highest.get(prefix + stem, 0) + 1}"


class TaskGroup(DependencyMixin):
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
        """Each DAG has a root group, whose id is None."""
        parent = None if group_id is None else parent_group or current_group(dag)
        if not (dag := parent.dag if parent else dag):
            raise AirflowException(
                f"Task group {group_id!r} is in no DAG. Make it inside `with DAG(...)`, or pass dag=."
            )
        self.dag: DAG = dag
        self.parent_group = self.task_group = parent
        self.prefix_group_id = prefix_group_id
        self.default_args: dict[str, Any] = {**(parent.default_args if parent else {}), **(default_args or {})}
        self.tooltip = tooltip
        self.ui_color = ui_color
        self.ui_fgcolor = ui_fgcolor
        self.group_display_name = group_display_name
        self.doc_md = doc_md
        self.expansion: ExpandInput | None = None
        #: The tasks that were joined to the group as a whole. The edges themselves are its tasks'.
        self.upstream_task_ids: set[str] = set()
        self.downstream_task_ids: set[str] = set()
        self.children: dict[str, TaskNode | TaskGroup] = {}
        self.group_id = self._own_id = group_id
        if parent and group_id is not None:
            if problem := id_problem(group_id) or ("." in group_id and "cannot hold a dot, which joins groups' ids"):
                raise AirflowException(f"The task group id {group_id!r} {problem}.")
            self._own_id = dag.names.unique_id(parent.child_id(""), group_id) if add_suffix_on_collision else group_id
            self.group_id = parent.child_id(self._own_id)
            dag.names.take(self.group_id, parse_context.calling_line().line)
            parent.children[self.group_id] = dag.task_group_dict[self.group_id] = self

    def __enter__(self) -> Self:
        parse_context.open_groups.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        parse_context.open_groups.pop()

    def __iter__(self) -> Iterator[Any]:
        for child in self.children.values():
            yield from child if isinstance(child, TaskGroup) else [child]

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
    def enclosing_mapped_group(self) -> TaskGroup | None:
        """This group or one around it, if that is mapped."""
        return self if self.expansion else self.parent_group.enclosing_mapped_group if self.parent_group else None

    def child_id(self, label: str) -> str:
        return f"{self.group_id}.{label}" if self.prefix_group_id and self.group_id else label

    def add(self, task: TaskNode) -> TaskNode:
        """Move a task here from the top of the DAG. Its id stays as it is."""
        if (former := task.task_group) and former is not self:
            if not former.is_root:
                raise TaskAlreadyInTaskGroup(f"Task {task.task_id!r} is already in group {former.group_id!r}.")
            del former.children[task.task_id]
        task.task_group, self.children[task.task_id] = self, task
        task.dag = self.dag
        return task

    def get_child_by_label(self, label: str) -> Any:
        return self.children[self.child_id(label)]

    def has_task(self, task: TaskNode) -> bool:
        return any(each.task_id == task.task_id for each in self)

    def iter_tasks(self) -> Iterator[Any]:
        return iter(self)

    def get_roots(self) -> Iterator[Any]:
        inside = {task.task_id for task in self}
        return (task for task in self if task.upstream_task_ids.isdisjoint(inside))

    def get_leaves(self) -> Iterator[Any]:
        """What follows a group waits for its work, not for its teardowns."""
        inside = {task.task_id: task for task in self}
        last = {name: task for name, task in inside.items() if task.downstream_task_ids.isdisjoint(inside)}
        teardowns = [last.pop(name) for name in list(last) if last[name].is_teardown]
        while teardowns:
            for task in (inside[name] for name in sorted(teardowns.pop().upstream_task_ids & inside.keys())):
                if task.is_teardown:
                    teardowns.append(task)
                elif not task.is_setup and all(
                    inside[name].is_teardown for name in task.downstream_task_ids & inside.keys()
                ):
                    last[task.task_id] = task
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
        # The leaves of a group around this one can be the very tasks that are to wait. Airflow makes a cycle of that.
        if all(waiting.isdisjoint({task.task_id, *task.get_flat_relative_ids(upstream=True)}) for task in earlier):
            for task in earlier:
                task.set_downstream(task_or_task_list, edge_modifier)

    def _substitute_leaves(self) -> Sequence[TaskNode]:
        """Return what stands for a group with no work in Airflow 3: its upstream tasks, or its parent's leaves."""
        if self.upstream_task_ids:
            return [self.dag.task_dict[task_id] for task_id in sorted(self.upstream_task_ids)]
        if self.parent_group is None:
            return []
        return self.parent_group.leaves or self.parent_group._substitute_leaves()

    def follow(self, before: DependencyMixin) -> None:
        self.upstream_task_ids.update(task.task_id for task in before.leaves)

    def lead(self, after: DependencyMixin) -> None:
        if not isinstance(after, TaskGroup):
            self.downstream_task_ids.update(task.task_id for task in after.roots)


def current_group(dag: DAG | None) -> TaskGroup | None:
    """The group that something new joins: the innermost open one, or the top of the DAG that it names."""
    innermost = parse_context.open_groups[-1] if parse_context.open_groups else None
    if dag is None or (innermost and innermost.dag is dag):
        return innermost
    if not isinstance(getattr(dag, "task_group", None), TaskGroup):
        raise AirflowException(f"dag= is {dag!r}, which is not a DAG. Leave it out inside `with DAG(...)` or @dag.")
    return dag.task_group
