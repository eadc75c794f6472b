"""The results of a test run. They are plain values, which stay usable after the kit has closed."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from windward.model.errors import NotFoundError, WindwardError, suggestion
from windward.model.records import UNMAPPED
from windward.model.states import RunState, TaskState
from windward.queries.formatting import task_name
from windward.sdk.execution.xcoms import RETURN_KEY

_NAME = re.compile(r"(?:([^:]*):)?(.*?)(?:\[(\d+)\])?", re.DOTALL)


class TaskName(NamedTuple):
    """A task as a test names it: `load`, `load[2]` for one map index, or `other_dag:load`."""

    dag_id: str
    task_id: str
    #: None means all of the task's instances.
    map_index: int | None


def parse_task_name(text: str, dag_id: str) -> TaskName:
    """Parse a task's name. `dag_id` is the DAG if the name has none."""
    found = _NAME.fullmatch(text) if isinstance(text, str) else None
    if not found:
        raise TypeError(f"A task is named by text, such as 'load' or 'load[2]', not by {text!r}.")
    return TaskName(found[1] or dag_id, found[2], int(found[3]) if found[3] else None)


def check_task_exists(name: TaskName, task_ids: Collection[str]) -> None:
    """Raise NotFoundError, with a suggestion, unless the task is one of `task_ids`."""
    if name.task_id not in task_ids:
        in_group = next((task_id for task_id in task_ids if task_id.endswith(f".{name.task_id}")), None)
        listed = ", ".join(list(task_ids)[:10]) + (" and others" if len(task_ids) > 10 else "")
        fix = suggestion(in_group or name.task_id, task_ids, f"It has: {listed or 'none'}.")
        raise NotFoundError(f"DAG {name.dag_id!r} has no task {name.task_id!r}. {fix}")


@dataclass(frozen=True)
class Event:
    """An asset event that a task emitted."""

    uri: str
    name: str
    extra: dict[str, Any]
    task_id: str
    aliases: tuple[str, ...] = ()
    partition_key: str | None = None


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    """The outcome of one task instance."""

    task_id: str
    map_index: int
    state: TaskState
    #: Why it was skipped, did not run or still waits.
    reason: str
    tries: int
    #: The exception that its last attempt raised.
    error: BaseException | None
    xcoms: Mapping[str, Any] = field(repr=False)
    #: Its templated fields, as rendered for its last attempt.
    rendered: Mapping[str, Any] = field(repr=False)
    #: Everything that its attempts printed or logged, with secrets masked.
    log: str = field(repr=False)
    events: Sequence[Event] = field(repr=False)

    @property
    def result(self) -> Any:
        """The task's return value."""
        return self.xcoms.get(RETURN_KEY)


@dataclass(frozen=True, kw_only=True, repr=False)
class RunResult:
    """The outcome of one DAG run."""

    dag_id: str
    run_id: str
    #: It is still `running` if a task waits for something other than time, such as the answer to a question.
    state: RunState
    logical_date: datetime | None
    data_interval_start: datetime | None
    data_interval_end: datetime | None
    conf: Mapping[str, Any]
    #: In the order of the graph.
    tasks: Sequence[TaskResult]
    #: The runs that its tasks triggered, directly or indirectly.
    triggered: Sequence["RunResult"] = ()

    @property
    def states(self) -> dict[str, TaskState]:
        """The state of each task instance, by name: `load`, or `load[2]` for a map index."""
        return {task_name(task): task.state for task in self.tasks}

    @property
    def events(self) -> list[Event]:
        """The asset events of all its tasks."""
        return [event for task in self.tasks for event in task.events]

    def __getitem__(self, name: str) -> TaskResult:
        """Return a task's result: `run["load"]`, or `run["load[2]"]` for one instance of a mapped task."""
        wanted = parse_task_name(name, self.dag_id)
        if wanted.dag_id != self.dag_id:
            raise NotFoundError(f"This is a run of DAG {self.dag_id!r}. The runs of other DAGs are in its `triggered`.")
        instances = self._instances(wanted.task_id)
        index = UNMAPPED if wanted.map_index is None else wanted.map_index
        for instance in instances:
            if instance.map_index == index:
                return instance
        if index == UNMAPPED:
            raise WindwardError(f"Task {name!r} is mapped. Ask for run['{name}[0]'], or for run.mapped({name!r}).")
        last = instances[-1]
        detail = f"its last is {task_name(last)}" if last.map_index >= 0 else "it was not mapped"
        raise NotFoundError(f"The run has no {name}: {detail}.")

    def mapped(self, task_id: str) -> list[TaskResult]:
        """Return the instances of a mapped task in order, or an empty list if it was never expanded."""
        return [task for task in self._instances(task_id) if task.map_index != UNMAPPED]

    def __repr__(self) -> str:
        errors = "".join(f"; {task_name(task)}: {task.error!r}" for task in self.tasks if task.error)
        return f"<Run of {self.dag_id}: {self.state}{errors}>"

    def _instances(self, task_id: str) -> list[TaskResult]:
        check_task_exists(TaskName(self.dag_id, task_id, None), dict.fromkeys(task.task_id for task in self.tasks))
        return [task for task in self.tasks if task.task_id == task_id]
