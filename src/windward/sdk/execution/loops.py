"""Loops in a running task: the `loop` of its context, and the iteration that its XCom pulls read."""

import itertools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from windward.model.loops import Position
from windward.model.records import UNMAPPED
from windward.protocol.task_api import GetGateHistory, GetXComs
from windward.sdk import runtime
from windward.sdk.exceptions import AirflowException

LOOP_KEY = "loop"


@dataclass(frozen=True)
class LoopDecision:
    """What a loop's `until` function can return instead of a bool: whether to stop, and why."""

    stop: bool
    reason: str | None = None


@dataclass(frozen=True)
class LoopContext:
    """The `loop` of a task's context."""

    #: The number of the iteration, from 1.
    index: int
    max_iterations: int
    _result_of: Callable[[int], Any] = field(repr=False)
    _gate: GetGateHistory = field(repr=False)

    @property
    def result(self) -> Any:
        """The result of the loop's last task in this iteration. It is a list if that task is mapped."""
        return self._result_of(self.index)

    @property
    def previous(self) -> Any:
        """The result of the loop's last task in the previous iteration, or None in the first."""
        return self._result_of(self.index - 1) if self.index > 1 else None

    @property
    def trajectory(self) -> int:
        """1, plus the number of times that a cleared gate had restarted the loop when this iteration began."""
        return len(self._restarts) + 1

    @property
    def resumes_from_index(self) -> int | None:
        """The first iteration after the latest restart, or None if there was none."""
        return self._restarts[-1] if self._restarts else None

    @property
    def region_id(self) -> uuid.UUID:
        """An id that the iterations of one trajectory of this loop, in this run, have in common."""
        return self._region_id(self.trajectory)

    @property
    def forked_from_region_id(self) -> uuid.UUID | None:
        """The `region_id` of the previous trajectory, or None in the first."""
        return self._region_id(self.trajectory - 1) if self._restarts else None

    @cached_property
    def _restarts(self) -> list[int]:
        """The first iteration of each restart before this iteration began."""
        history = runtime.ask(self._gate)
        while history and history[-1] != self.index - 1:
            history.pop()
        return [later + 1 for earlier, later in itertools.pairwise(history) if later <= earlier]

    def _region_id(self, trajectory: int) -> uuid.UUID:
        gate = self._gate
        return uuid.uuid5(uuid.NAMESPACE_OID, repr((gate.dag_id, gate.run_id, gate.task_id, trajectory)))


def is_outside_loop_of(reader: Any, task_id: str) -> bool:
    """Return whether a task of the reader's DAG is in a loop that the task instance `reader` is not in."""
    loop = _loop_of(reader, task_id)
    return loop is not None and loop is not _loop_of(reader, reader.task_id)


def scope_to_iteration(query: GetXComs, reader: Any, iteration: int) -> list[GetXComs]:
    """Split the pull of a task instance into queries that read only `iteration` of the tasks in its own loop."""
    if iteration and not reader.dag_run.dag and (query.dag_id, query.run_id) == (reader.dag_id, reader.run_id):
        # A trigger has no DAG object to tell which tasks are in the loop.
        return [_in_iteration(query, iteration, is_mapped=True), replace(query, iteration=0)]
    if query.dag_id != reader.dag_id or not any(_loop_of(reader, task_id) for task_id in query.task_ids or ()):
        return [query]
    queries = []
    for task_id in query.task_ids or ():
        single = replace(query, task_ids=[task_id])
        if not _loop_of(reader, task_id):
            queries.append(single)
        elif query.up_to:
            raise AirflowException(
                f"Task {task_id!r} is in a loop, so include_prior_dates cannot read it. "
                "Pass its value on through a task after the loop."
            )
        elif query.run_id == reader.run_id and not is_outside_loop_of(reader, task_id):
            queries.append(_in_iteration(single, iteration, reader.dag_run.dag.task_dict[task_id].is_mapped))
        elif query.map_indexes is None:
            queries.append(single)
        else:
            raise several_iterations_error(task_id)
    return queries


def several_iterations_error(task_id: str) -> AirflowException:
    """Return the error for a pull of one value from a loop that the reader is not in."""
    return AirflowException(
        f"Task {task_id!r} is in a loop, and has a value for each iteration. "
        "Call xcom_pull() without map_indexes, and choose from the list."
    )


def _in_iteration(query: GetXComs, iteration: int, is_mapped: bool) -> GetXComs:
    if query.map_indexes is None and is_mapped:
        return replace(query, iteration=iteration)
    wanted = [UNMAPPED] if query.map_indexes is None else query.map_indexes
    positions = [Position(iteration, index) for index in wanted]
    return replace(query, map_indexes=[position.stored_index for position in positions if position.is_valid])


def _loop_of(reader: Any, task_id: str) -> Any:
    dag = reader.dag_run.dag
    task = dag.task_dict.get(task_id) if dag else None
    return task.enclosing_loop if task else None
