"""Adds and removes the iterations of a loop.

A run starts with the first iteration of each loop. When the gate of an iteration decides to continue, the next one is
added in the same commit. An iteration therefore has a successor only while its gate has a result.
"""

from collections.abc import Sequence

from windward.engine.graph import Graph
from windward.engine.state import (
    ActiveInstance,
    ActiveRun,
    Effects,
    TaskFinished,
    TaskInstances,
    is_in_removed_iteration,
)
from windward.model.loops import Position
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import UNMAPPED, TaskInstance
from windward.model.states import TERMINAL_STATES, TaskState


def add_iteration(effects: Effects, gate: ActiveInstance) -> None:
    """Add the iteration after the gate's own, and queue its task instances for evaluation."""
    run, number = gate.run, gate.siblings.iteration + 1
    added = []
    for previous in run.find_dependencies(gate.siblings, run.graph.loops[gate.spec.task_id]):
        task_id = previous.spec.task_id
        if number in run.iterations[task_id]:  # A clear had removed it.
            for instance in run.iterations[task_id][number].instances.values():
                instance.reset(effects, None)
        else:
            for index in run.graph.initial_map_indexes(task_id):
                stored_index = Position(number, index).stored_index
                record = TaskInstance(
                    run=run.record.id, task_id=task_id, map_index=stored_index, max_tries=previous.spec.retries
                )
                run.add_instance(record)
                effects.changes.add(record)
        task = run.tasks[task_id] = run.iterations[task_id][number]
        added.append(task)
        excluded = _exclusion(previous)
        for instance in task.instances.values():
            if excluded:
                instance.transition(effects, TaskState.REMOVED, excluded)
            else:
                run.unfinished[instance] = None
                run.undecided.append(instance)
    # The counts of the tasks after the loop stay as they are: one pending gate has replaced another.
    run.recount_tasks(added)


def remove_later_iterations(effects: Effects, run: ActiveRun) -> None:
    """Remove the iterations after each gate that has been cleared, and stop their tasks. The caller must recount."""
    for gate_id, task_ids in run.graph.loops.items():
        gates = run.iterations.get(gate_id, {})
        undecided = [number for number, gate in gates.items() if gate.instances[UNMAPPED].state not in TERMINAL_STATES]
        if not undecided:
            continue
        last_kept = min(undecided)
        later = [task for task_id in task_ids for task in run.iterations_of(task_id) if task.iteration > last_kept]
        for instance in (instance for task in later for instance in task.instances.values()):
            if not is_in_removed_iteration(instance.record):
                instance.abort_attempt(effects, TaskState.RESTARTING, "an earlier iteration was cleared")
                instance.transition(effects, TaskState.REMOVED, Reason(ReasonCode.ITERATION_REMOVED), forced=True)
                effects.add(TaskFinished(instance))


def later_iterations(
    cleared: Sequence[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Return the task instances that a clear removes because it includes the gate of an earlier iteration."""
    last_kept: dict[str, int] = {}
    for task in cleared:
        if task.task_id in graph.loops:
            iteration = Position.of(task.map_index).iteration
            last_kept[task.task_id] = min(iteration, last_kept.get(task.task_id, iteration))
    if not last_kept:
        return []
    later = []
    for task in instances:
        kept = last_kept.get(graph.gates.get(task.task_id, ""))
        if kept and Position.of(task.map_index).iteration > kept and not is_in_removed_iteration(task):
            later.append(task)
    return later


def _exclusion(task: TaskInstances) -> Reason | None:
    """Return the task's reason if a backfill has left it out."""
    reason = next(iter(task.instances.values())).record.reason
    return reason if reason and reason.code is ReasonCode.NOT_IN_BACKFILL else None
