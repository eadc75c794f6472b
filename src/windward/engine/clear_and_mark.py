"""Clears and marks task instances and runs, and works out which instances such a request affects."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from windward.engine import loops
from windward.engine.graph import Graph
from windward.engine.run import end_run, final_state, reevaluate_all
from windward.engine.run_creation import create_instances
from windward.engine.state import (
    ActiveInstance,
    ActiveRun,
    Effects,
    TaskFinished,
    is_in_removed_iteration,
    transition_run,
)
from windward.model.loops import Position
from windward.model.plans import Selection
from windward.model.reasons import STOPPED_WITH_RUN, Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED, Dag, FormerGraph, SecretText, TaskInstance, TaskKey, stored_secrets
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, TERMINAL_STATES, RunState, TaskState

_IN_FLIGHT = (TaskState.QUEUED, TaskState.RUNNING)
#: The reasons of a task that ended only because of how its upstream tasks ended.
_DECIDED_BY_UPSTREAM = (ReasonCode.TRIGGER_RULE, ReasonCode.SETUP, ReasonCode.NO_MAP_INPUT)

#: For each selected task, its selected indexes, or None for all of them. In a loop, an index with no iteration selects
#: from every iteration, and one with no map index selects all of its iteration.
SelectedIndexes = dict[str, set[int] | None]


def clear(effects: Effects, run: ActiveRun, tasks: Iterable[ActiveInstance]) -> None:
    """Reset task instances so that they run again, and queue the run if it had ended. Earlier attempts are kept."""
    for task in tasks:
        if not is_in_removed_iteration(task.record):
            task.abort_attempt(effects, TaskState.RESTARTING, "it was cleared")
            task.reset(effects, Reason(ReasonCode.RUN_QUEUED))
    loops.remove_later_iterations(effects, run)
    _continue_run(effects, run)


def mark(
    effects: Effects,
    run: ActiveRun,
    tasks: Iterable[ActiveInstance],
    state: TaskState,
    unblocked: Iterable[ActiveInstance],
) -> None:
    """Set the state of `tasks`, queue the callbacks of those that had started, and clear the `unblocked` tasks."""
    failure = mark_failure(state) if state in FAILED_STATES else None
    for task in tasks:
        had_started = task.in_flight or task.is_suspended
        _mark_task(effects, task, state)
        if had_started:
            task.enqueue_callback(effects, state, failure=failure)
    clear(effects, run, unblocked)


def mark_failure(state: TaskState) -> Failure:
    """Return the error that callbacks and listeners get for a task instance that was marked."""
    return Failure("Marked", f"it was marked {state}")


def mark_run(effects: Effects, run: ActiveRun, state: RunState) -> None:
    """Set the state of a run, and of its unfinished tasks to match. The DAG's callbacks are not called."""
    records = [task.record for task in run]
    if state is RunState.QUEUED:
        _requeue(effects, run)
        to_rerun = with_setups_and_teardowns(stopped_instances(run.graph, records), run.graph, records)
        keys = {record.key for record in to_rerun}
        clear(effects, run, [task for task in run if task.record.key in keys])
        return
    if state is RunState.FAILED and (teardowns := pending_teardowns(run.graph, records)):
        for task in run.unfinished:
            if task.spec.task_id not in teardowns:
                _mark_task(effects, task, TaskState.FAILED)
        _continue_run(effects, run)
        return
    for task in run:
        if not changed_by_run_mark(task.record, state):
            continue
        if state is RunState.SUCCESS:
            _mark_task(effects, task, TaskState.SUCCESS)
        elif task.in_flight or task.is_suspended or task.state is TaskState.UP_FOR_RETRY:
            _mark_task(effects, task, TaskState.FAILED)
        else:
            _mark_task(effects, task, TaskState.SKIPPED, ReasonCode.RUN_MARKED)
    run.recount()
    end_run(effects, run, state, Reason(ReasonCode.MARKED), forced=True, with_callback=False)


def upgrade_graph(effects: Effects, run: ActiveRun, dag: Dag, graph: Graph) -> list[TaskKey]:
    """Give a run the DAG's latest graph, and return the keys of the instances that new ones replace.

    A task that is gone becomes `removed`. One that is back, has become mapped or unmapped, or is in a loop whose
    tasks have changed gets new instances, which keep the notes of the old ones. The caller must read the run again.
    """
    kept_task_ids = set()
    replaced = [record for record in run.removed_instances if record.task_id in graph.tasks]
    for task in run:
        task_id = task.spec.task_id
        if task_id not in graph.tasks:
            task.transition(effects, TaskState.REMOVED, Reason(ReasonCode.NOT_IN_DAG), forced=True)
        elif graph.keeps_instances(run.graph, task_id):
            kept_task_ids.add(task_id)
        else:
            replaced.append(task.record)
    former = FormerGraph(run=run.record.id, id=effects.new_id(), graph=run.record.graph, replaced_at=effects.now)
    effects.changes.add(former)
    effects.changes.update(run.record, graph=dag.graph)
    created = [record for record in create_instances(run.record, dag, graph) if record.task_id not in kept_task_ids]
    _move_notes(replaced, created)
    for record in replaced:
        effects.changes.remove(record)
    for record in created:
        effects.changes.add(record)
    return [record.key for record in replaced]


def _move_notes(replaced: Iterable[TaskInstance], created: Sequence[TaskInstance]) -> None:
    """Put each old note on the new instance with the same map index, or else on the first one of the same task."""
    by_key = {record.key: record for record in created}
    first_of_task = {record.task_id: record for record in reversed(created)}
    notes: dict[TaskInstance, list[str]] = defaultdict(list)
    for old in replaced:
        new = by_key.get(old.key) or first_of_task.get(old.task_id)
        if old.note and new and old.note not in notes[new]:
            notes[new].append(old.note)
    for new, texts in notes.items():
        new.note = texts[0] if len(texts) == 1 else "\n\n".join(texts)
        secrets = sorted({secret for text in texts for secret in stored_secrets(text)})
        if secrets and len(texts) > 1:
            new.note = SecretText(new.note)
            new.note.secrets = secrets


def _mark_task(effects: Effects, task: ActiveInstance, state: TaskState, code: ReasonCode = ReasonCode.MARKED) -> None:
    task.abort_attempt(effects, state, f"it was marked {state}")
    task.transition(effects, state, Reason(code, since=effects.now), forced=True)
    effects.add(TaskFinished(task))


def _continue_run(effects: Effects, run: ActiveRun) -> None:
    """Bring a run up to date after its tasks' states were forced: evaluate it, queue it again, or end it."""
    run.recount()
    if run.record.state is RunState.RUNNING:
        reevaluate_all(effects, run)
    elif run.unfinished:
        _requeue(effects, run)
    else:
        end_run(effects, run, *final_state(run), forced=True, with_callback=run.record.state in ACTIVE_RUN_STATES)


def _requeue(effects: Effects, run: ActiveRun) -> None:
    if run.record.state not in ACTIVE_RUN_STATES:
        reason = Reason(ReasonCode.STOPPING)  # A running scheduler replaces this in the same step.
        times = {"queued_at": effects.now, "started_at": None, "ended_at": None}
        transition_run(effects, run.record, RunState.QUEUED, reason, forced=True, **times)
        run.record.clear_number += 1


def selected_indexes(selection: Selection, graph: Graph, *, with_setups: bool) -> SelectedIndexes | None:
    """Return the tasks that a selection names, with those upstream or downstream if it says so. None means all.

    With `with_setups`, as for a clear, add the setups that they need and the teardowns of those.
    """
    if selection.tasks is None:
        return None
    named_by_index = defaultdict(list)
    for task_id, index in selection.tasks:
        if task_id in graph.tasks:
            named_by_index[index].append(task_id)
    selected: SelectedIndexes = {}
    needed: list[tuple[str, int | None]] = []
    for index, named in named_by_index.items():
        related = graph.upstream_of(named) if selection.upstream else set()
        if selection.downstream:
            related |= graph.downstream_of(named)
        for task_id in named:
            _select(selected, task_id, index)
        for task_id in related:
            same_index = index is not None and any(graph.same_mapped_group(task_id, other) for other in named)
            _select(selected, task_id, index if same_index else _same_iteration(graph, task_id, named, index))
        if with_setups:
            for task_id in setups_and_teardowns([*named, *related], graph).difference(named, related):
                needed.append((task_id, _same_iteration(graph, task_id, named, index)))
    chosen = set(selected)
    for task_id, index in needed:
        if task_id not in chosen or task_id in graph.gates:
            _select(selected, task_id, index)
    return selected


def selected_instances(
    selection: Selection, selected: SelectedIndexes | None, graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Return the instances that the selection covers. For `only_failed`, stopped tasks count as failed."""
    covered = [task for task in instances if _is_selected(selected, task) and not is_in_removed_iteration(task)]
    if not (selection.only_failed or selection.only_running):
        return covered
    keys: set[TaskKey] = set()
    if selection.only_failed:
        keys.update(task.key for task in covered if task.state in FAILED_STATES)
        keys.update(task.key for task in stopped_instances(graph, instances))
    if selection.only_running:
        keys.update(task.key for task in covered if task.state in _IN_FLIGHT)
    return [task for task in covered if task.key in keys]


def is_stopped(instance: TaskInstance) -> bool:
    """Return whether `fail_fast`, `dagrun_timeout` or a mark on the run ended the task before it had a result."""
    return instance.reason is not None and instance.reason.code in STOPPED_WITH_RUN


def stopped_instances(graph: Graph, instances: Sequence[TaskInstance]) -> list[TaskInstance]:
    """Return the stopped tasks of a run, and the tasks that were skipped as a consequence."""
    return _with_consequences([task for task in instances if is_stopped(task)], graph, instances)


def stopped_by(changed: Sequence[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]) -> list[TaskInstance]:
    """Return the other tasks that `fail_fast` stopped because one of `changed` had failed."""
    failures = {task.task_id for task in changed if task.state is TaskState.FAILED and not is_stopped(task)}
    stopped = [
        task
        for task in instances
        if task.reason and task.reason.code is ReasonCode.FAIL_FAST and task.reason.subject in failures
    ]
    keys = {task.key for task in changed}
    return [task for task in _with_consequences(stopped, graph, instances) if task.key not in keys]


def with_setups_and_teardowns(
    to_rerun: Sequence[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Return the tasks to run again, with each of their setups whose teardown has already run, and that teardown."""
    ran = {task.task_id for task in instances if task.state in (*_IN_FLIGHT, TaskState.SUCCESS, TaskState.FAILED)}
    needed = set()
    for setup in _setups_of({task.task_id for task in to_rerun} & graph.tasks.keys(), graph):
        teardowns = _teardowns_of([setup], graph)
        if not ran.isdisjoint(teardowns):
            needed |= {setup, *teardowns}
    keys = {task.key for task in to_rerun}
    added = [task for task in instances if task.task_id in needed and task.key not in keys]
    # In a loop, each iteration has its own setups and teardowns.
    iterations = {(graph.gates.get(task.task_id), Position.of(task.map_index).iteration) for task in to_rerun}
    gates = {gate for gate, _ in iterations}
    result = list(to_rerun)
    for task in added:
        gate = graph.gates.get(task.task_id)
        if not gate or gate not in gates or (gate, Position.of(task.map_index).iteration) in iterations:
            result.append(task)
    return result


def setups_and_teardowns(task_ids: Iterable[str], graph: Graph) -> set[str]:
    """Return the ids of the setups that the tasks need, and of their teardowns."""
    setups = _setups_of(task_ids, graph)
    return setups | _teardowns_of(setups, graph)


def changed_by_run_mark(instance: TaskInstance, state: RunState) -> bool:
    """Return whether marking the task's run `success` or `failed` gives the task a new state."""
    if instance.state not in TERMINAL_STATES:
        return True
    return state is RunState.SUCCESS and (instance.state in FAILED_STATES or is_stopped(instance))


def pending_teardowns(graph: Graph, instances: Sequence[TaskInstance]) -> set[str]:
    """Return the teardowns that still run when the run is marked failed.

    Return none if the run's last tasks have all ended, because then the user means to stop the teardowns themselves.
    """
    known = [task for task in instances if task.task_id in graph.tasks]
    unfinished = {task.task_id for task in known if task.state not in TERMINAL_STATES}
    work = [task_id for task_id in unfinished if not graph.tasks[task_id].is_teardown]
    if not any(all(graph.tasks[child].is_teardown for child in graph.children[task_id]) for task_id in work):
        return set()
    setups = {task.task_id for task in known if graph.tasks[task.task_id].is_setup and task.state is TaskState.SUCCESS}
    return _teardowns_of(setups, graph) & unfinished


def unblocked_by_mark(
    marked: Sequence[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Return the tasks to clear after a mark: failed or stopped ones downstream, and ones that `fail_fast` stopped."""
    downstream = graph.downstream_of({task.task_id for task in marked} & graph.tasks.keys())
    keys = {task.key for task in instances if task.task_id in downstream and task.state in FAILED_STATES}
    keys.update(task.key for task in stopped_instances(graph, instances) if task.task_id in downstream)
    keys.update(task.key for task in stopped_by(marked, graph, instances))
    keys.difference_update(task.key for task in marked)
    return [task for task in instances if task.key in keys]


def _with_consequences(
    stopped: list[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Return the stopped tasks, and those that a trigger rule ended because of them, such as a setup's teardown."""
    if not stopped:
        return []
    decided: dict[str, list[TaskInstance]] = defaultdict(list)
    for task in instances:
        if task.reason and task.reason.code in _DECIDED_BY_UPSTREAM:
            decided[task.task_id].append(task)
    found = list(stopped)
    frontier = list(dict.fromkeys(task.task_id for task in stopped))
    while frontier:
        task_id = frontier.pop()
        for dependent in (*graph.children.get(task_id, ()), *graph.indirect_dependents.get(task_id, ())):
            if dependent in decided:
                found += decided.pop(dependent)
                frontier.append(dependent)
    return found


def _select(selected: SelectedIndexes, task_id: str, index: int | None) -> None:
    indexes = selected.get(task_id, set())
    selected[task_id] = None if index is None or indexes is None else indexes | {index}


def _is_selected(selected: SelectedIndexes | None, instance: TaskInstance) -> bool:
    if selected is None:
        return True
    if instance.task_id not in selected:
        return False
    indexes = selected[instance.task_id]
    if indexes is None or instance.map_index in indexes or instance.map_index == UNMAPPED:
        return True
    iteration, map_index = Position.of(instance.map_index)
    if not iteration:
        return False
    if map_index == UNMAPPED:
        return any(Position.of(index).iteration in (0, iteration) for index in indexes)
    return map_index in indexes or Position(iteration).stored_index in indexes


def _same_iteration(graph: Graph, task_id: str, named: Iterable[str], index: int | None) -> int | None:
    """Return the index that selects a task in the iteration of `index`, if it shares a loop with a named task."""
    iteration = 0 if index is None else Position.of(index).iteration
    if iteration and any(graph.same_loop(task_id, other) for other in named):
        return Position(iteration).stored_index
    return None


def _setups_of(task_ids: Iterable[str], graph: Graph) -> set[str]:
    """Return the setups that the tasks need. A teardown needs none: run again, it removes the existing resource."""
    candidates = set()
    for task_id in task_ids:
        if not graph.tasks[task_id].is_teardown:
            candidates |= {task_id, *graph.parents[task_id], *graph.setups.get(task_id, ())}
    return {task_id for task_id in candidates if graph.tasks[task_id].is_setup}


def _teardowns_of(setups: Iterable[str], graph: Graph) -> set[str]:
    return {child for setup in setups for child in graph.children[setup] if graph.tasks[child].is_teardown}
