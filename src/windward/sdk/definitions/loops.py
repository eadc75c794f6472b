"""Task loops: a task group that runs again until a condition holds, or a fixed number of times."""

import inspect
from collections.abc import Callable
from typing import Any

from windward.model.loops import MAX_ITERATIONS
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.task_group import TaskGroup, get_unique_task_id
from windward.sdk.exceptions import AirflowFailException
from windward.sdk.execution.callables import determine_kwargs
from windward.sdk.execution.context import Context
from windward.sdk.execution.loops import LOOP_KEY, LoopDecision

Condition = Callable[..., bool | LoopDecision]

_DEFAULT_GATE_NAME = "__loop_gate"
_MAX_REASON_BYTES = 512


class LoopMaxIterationsExceeded(AirflowFailException):
    """A loop's condition was still false in its last iteration."""


class LoopTaskGroup(TaskGroup):
    """A task group that is a loop. Create its tasks inside `with`, and then call `add_gate`."""

    def __init__(self, *, max_iterations: int, until: Condition | None, **options: Any) -> None:
        if isinstance(max_iterations, bool) or not isinstance(max_iterations, int) or max_iterations < 1:
            raise ValueError(f"max_iterations is {max_iterations!r}. Use a whole number of at least 1.")
        if until is None and max_iterations > MAX_ITERATIONS:
            raise ValueError(f"A loop can have {MAX_ITERATIONS:,} iterations at most. Do more work in each.")
        if until is not None and not callable(until):
            raise TypeError(f"until is {until!r}. Pass a function that returns True to stop the loop.")
        if inspect.iscoroutinefunction(until) or (until and inspect.iscoroutinefunction(type(until).__call__)):
            raise TypeError("until cannot be an async function. Define it with plain def.")
        super().__init__(**options)
        if self.enclosing_mapped_group or (self.parent_group and self.parent_group.enclosing_loop):
            raise NotImplementedError(
                f"Loop {self.group_id!r} is inside another loop or a mapped group, which is not supported. "
                "Map the tasks inside the loop, or move the inner loop to a DAG of its own."
            )
        self.max_iterations, self.until, self.has_until = max_iterations, until, until is not None
        #: The task whose result the loop passes on, and the task that decides whether to continue.
        self.terminal_task_id = self.gate_task_id = ""

    @property
    def enclosing_loop(self) -> "LoopTaskGroup":
        return self

    def add_gate(self) -> None:
        """Add the gate after the loop's last task, and make every edge that leaves the loop start at the gate."""
        last = sorted(task.task_id for task in self.get_leaves())
        if len(last) != 1:
            found = f"ends in {len(last)} tasks: {', '.join(last)}" if last else "has no tasks"
            raise ValueError(f"Loop {self.group_id!r} {found}. It must end in one task, which gives its result.")
        name = getattr(self.until, "__name__", "")
        if not (name.isidentifier() and name.isascii()):
            name = _DEFAULT_GATE_NAME
        doc = inspect.getdoc(self.until) if inspect.isroutine(self.until) else None
        gate = LoopGateOperator(task_id=get_unique_task_id(name, task_group=self), until=self.until, doc_md=doc)
        self.dag.task_dict[last[0]].set_downstream(gate)
        self.terminal_task_id, self.gate_task_id = last[0], gate.task_id
        for task in self:
            for child in task.downstream_list:
                if child.enclosing_loop is not self:
                    task.downstream_task_ids.remove(child.task_id)
                    child.upstream_task_ids.remove(task.task_id)
                    gate.add_edge_to(child, self.dag.edge_labels.pop((task.task_id, child.task_id), None))


class LoopGateOperator(BaseOperator):
    """The last task of a loop, which decides whether there is another iteration."""

    def __init__(self, *, until: Condition | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.until = until

    def execute(self, context: Context) -> None:
        loop = context[LOOP_KEY]
        if self.until is None:
            decision = LoopDecision(stop=loop.index >= loop.max_iterations)
        else:
            decision = _to_decision(self.until(**determine_kwargs(self.until, (), context)))
        context["ti"].loop_decision = decision
        reason = f": {decision.reason}" if decision.reason else ""
        if not decision.stop and loop.index >= min(loop.max_iterations, MAX_ITERATIONS):
            if loop.max_iterations > MAX_ITERATIONS:
                limit = f"{MAX_ITERATIONS:,} iterations, the most that a loop can have"
            else:
                limit = f"max_iterations={loop.max_iterations}"
            raise LoopMaxIterationsExceeded(f"The loop's condition is still false after {limit}{reason}")
        self.log.info("The loop %s after iteration %d%s", "ends" if decision.stop else "continues", loop.index, reason)


def check_loop_task(task: BaseOperator) -> None:
    """Raise ValueError if a task in a loop is used in a way that needs it to have one result."""
    loop = task.enclosing_loop
    if loop is None:
        return
    if task.returns_dag_result:
        raise ValueError("it is in a loop, so it cannot give the DAG's result. Return that from a task after the loop.")
    for child in task.downstream_list:
        if child.enclosing_loop is not loop and task.task_id != loop.gate_task_id:
            raise ValueError(f"it joined a loop after its edge to {child.task_id!r} was set. Create it in the loop.")


def _to_decision(result: object) -> LoopDecision:
    """Return what `until` returned as a decision. Fail without retries if it is not a valid one."""
    decision = result if isinstance(result, LoopDecision) else LoopDecision(result)  # type: ignore[arg-type]
    if not isinstance(decision.stop, bool):
        raise AirflowFailException(
            f"until must return True, False or a LoopDecision of one, not a value of type "
            f"{type(decision.stop).__name__}. Convert it with bool()."
        )
    reason = "" if decision.reason is None else decision.reason
    if not isinstance(reason, str) or "\0" in reason or len(reason.encode(errors="replace")) > _MAX_REASON_BYTES:
        raise AirflowFailException(f"The reason of a LoopDecision must be text of up to {_MAX_REASON_BYTES} bytes.")
    return decision
