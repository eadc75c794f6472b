"""Which tasks of a run a selection means."""

from collections.abc import Iterable, Sequence

from windward.engine import run_creation
from windward.engine.graph import Graph
from windward.engine.run import ActiveRun
from windward.engine.state import ActiveInstance, Effects
from windward.model.plans import Selection
from windward.model.reasons import STOPPED_WITH_RUN, Failure, Reason, ReasonCode
from windward.model.records import UNMAPPED, Dag, FormerGraph, TaskInstance, TaskKey
from windward.model.states import (
    ACTIVE_RUN_STATES,
    CALLBACK_FOR_STATE,
    FAILED_STATES,
    SUSPENDED_STATES,
    TERMINAL_STATES,
    RunState,
    TaskState,
)

_RUNNING = (TaskState.QUEUED, TaskState.RUNNING)
#: The reasons of a task that ended only because of how its upstream tasks ended.
_DECIDED_BY_UPSTREAM = (ReasonCode.TRIGGER_RULE, ReasonCode.SETUP, ReasonCode.NO_MAP_INPUT)

#: For each task, its map indexes; None is all of them.
SelectedIndexes = dict[str, set[int] | None]


def selected_indexes(selection: Selection, graph: Graph, *, with_setups: bool) -> SelectedIndexes | None:
    """None is every task. Clearing work also clears the setups that it needs, and their teardowns."""
    if selection.tasks is None:
        return None
    reach: SelectedIndexes = {}
    named = [(task_id, index) for task_id, index in selection.tasks if task_id in graph.tasks]
    for index in {index for _, index in named}:
        starts = [task_id for task_id, each in named if each == index]
        around = graph.upstream_of(starts) if selection.upstream else set()
        around |= graph.downstream_of(starts) if selection.downstream else set()
        for task_id in starts:
            _add(reach, task_id, index)
        for task_id in around:
            follows_index = index is not None and any(graph.same_mapped_group(task_id, start) for start in starts)
            _add(reach, task_id, index if follows_index else None)
    for task_id in setups_and_teardowns(reach, graph) if with_setups else ():
        reach.setdefault(task_id, None)
    return reach


def selected_instances(
    selection: Selection, reach: SelectedIndexes | None, graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Return the instances that the selection covers. Stopped tasks count as failed."""
    covered = [task for task in instances if _covers(reach, task)]
    if not (selection.only_failed or selection.only_running):
        return covered
    keys: set[TaskKey] = set()
    if selection.only_failed:
        keys.update(task.key for task in covered if task.state in FAILED_STATES)
        keys.update(task.key for task in stopped_instances(graph, instances))
    if selection.only_running:
        keys.update(task.key for task in covered if task.state in _RUNNING)
    return [task for task in covered if task.key in keys]


def is_stopped(instance: TaskInstance) -> bool:
    """Return whether `fail_fast`, `dagrun_timeout` or a mark on the run kept the task from a result of its own."""
    return instance.reason is not None and instance.reason.code in STOPPED_WITH_RUN


def stopped_instances(graph: Graph, instances: Sequence[TaskInstance]) -> list[TaskInstance]:
    """Return the stopped tasks of a run, and the tasks that were skipped as a consequence."""
    return _with_consequences([task for task in instances if is_stopped(task)], graph, instances)


def stopped_by(repaired: Sequence[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]) -> list[TaskInstance]:
    """Return the other tasks that `fail_fast` stopped because one of `repaired` had failed."""
    failures = {task.task_id for task in repaired if task.state is TaskState.FAILED and not is_stopped(task)}
    direct = [
        task
        for task in instances
        if task.reason and task.reason.code is ReasonCode.FAIL_FAST and task.reason.subject in failures
    ]
    keys = {task.key for task in repaired}
    return [task for task in _with_consequences(direct, graph, instances) if task.key not in keys]


def _with_consequences(
    direct: list[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Add the tasks whose trigger rule took a stopped task for an ordinary skip, such as a stopped setup's teardown."""
    if not direct:
        return []
    decided: dict[str, list[TaskInstance]] = {}
    for task in instances:
        if task.reason and task.reason.code in _DECIDED_BY_UPSTREAM:
            decided.setdefault(task.task_id, []).append(task)
    found = list(direct)
    pending = list(dict.fromkeys(task.task_id for task in direct))
    while pending:
        task_id = pending.pop()
        for dependent in (*graph.children.get(task_id, ()), *graph.indirect_dependents.get(task_id, ())):
            if dependent in decided:
                found += decided.pop(dependent)
                pending.append(dependent)
    return found


def with_setups_and_teardowns(
    again: Sequence[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Tasks that are to run again, and each setup of theirs whose teardown has run, with that teardown."""
    ran = {each.task_id for each in instances if each.state in (*_RUNNING, TaskState.SUCCESS, TaskState.FAILED)}
    needed = set()
    for setup in _setups_of({each.task_id for each in again} & graph.tasks.keys(), graph):
        if not ran.isdisjoint(teardowns := _teardowns_of([setup], graph)):
            needed |= {setup, *teardowns}
    keys = {each.key for each in again}
    return [*again, *(each for each in instances if each.task_id in needed and each.key not in keys)]


def changed_by_run_mark(instance: TaskInstance, state: RunState) -> bool:
    """Return whether marking the task's run `success` or `failed` gives the task a new state."""
    if instance.state not in TERMINAL_STATES:
        return True
    return state is RunState.SUCCESS and (instance.state in FAILED_STATES or is_stopped(instance))


def pending_teardowns(graph: Graph, instances: Sequence[TaskInstance]) -> set[str]:
    """Those that still run when the run is marked failed. With no work left to fail, the mark is meant for them."""
    known = [each for each in instances if each.task_id in graph.tasks]
    unfinished = {each.task_id for each in known if each.state not in TERMINAL_STATES}
    work = (name for name in unfinished if not graph.tasks[name].is_teardown)
    if not any(all(graph.tasks[child].is_teardown for child in graph.children[name]) for name in work):
        return set()
    set_up = {each.task_id for each in known if graph.tasks[each.task_id].is_setup and each.state is TaskState.SUCCESS}
    return _teardowns_of(set_up, graph) & unfinished


def unblocked_by_mark(
    marked: Sequence[TaskInstance], graph: Graph, instances: Sequence[TaskInstance]
) -> list[TaskInstance]:
    """Return the tasks to try again after a mark: those failed or stopped downstream, and those that it had stopped."""
    below = graph.downstream_of({task.task_id for task in marked} & graph.tasks.keys())
    keys = {task.key for task in instances if task.task_id in below and task.state in FAILED_STATES}
    keys.update(task.key for task in stopped_instances(graph, instances) if task.task_id in below)
    keys.update(task.key for task in stopped_by(marked, graph, instances))
    keys.difference_update(task.key for task in marked)
    return [task for task in instances if task.key in keys]


def _add(reach: SelectedIndexes, task_id: str, index: int | None) -> None:
    indexes = reach.get(task_id, set())
    reach[task_id] = None if index is None or indexes is None else indexes | {index}


def _covers(reach: SelectedIndexes | None, instance: TaskInstance) -> bool:
    if reach is None or instance.task_id not in reach:
        return reach is None
    indexes = reach[instance.task_id]
    return indexes is None or instance.map_index in indexes or instance.map_index == UNMAPPED


def setups_and_teardowns(task_ids: Iterable[str], graph: Graph) -> set[str]:
    setups = _setups_of(task_ids, graph)
    return setups | _teardowns_of(setups, graph)


def _setups_of(task_ids: Iterable[str], graph: Graph) -> set[str]:
    """A teardown needs none: run again, it is for the resource that is there."""
    work = (name for name in task_ids if not graph.tasks[name].is_teardown)
    near = {each for name in work for each in (name, *graph.parents[name], *graph.setups.get(name, ()))}
    return {name for name in near if graph.tasks[name].is_setup}


def _teardowns_of(setups: Iterable[str], graph: Graph) -> set[str]:
    return {child for name in setups for child in graph.children[name] if graph.tasks[child].is_teardown}


def clear(turn: Effects, run: ActiveRun, tasks: Iterable[ActiveInstance]) -> None:
    """Earlier attempts and their logs are kept. A run that was over goes back in line."""
    for task in tasks:
        task.abandon(turn, TaskState.RESTARTING, "it was cleared")
        task.move(turn, TaskState.NONE, Reason(ReasonCode.RUN_QUEUED))
        task.past_allows = False
        turn.changes.update(
            task.record,
            max_tries=task.record.try_number + task.spec.retries,
            relaunches=0,
            suspensions=0,
            ruled_out=[],
            **dict.fromkeys(("not_before", "waiting_since", "result_length", "started_at", "ended_at")),
        )
    _go_on(turn, run)


def mark(
    turn: Effects,
    run: ActiveRun,
    tasks: Iterable[ActiveInstance],
    state: TaskState,
    unblocked: Iterable[ActiveInstance],
) -> None:
    for task in tasks:
        under_way = task.in_flight or task.state in SUSPENDED_STATES
        _mark(turn, task, state)
        if under_way and (event := CALLBACK_FOR_STATE[state]) in task.spec.callbacks:
            turn.owe(
                event,
                run,
                task,
                of_dag=False,
                failure=Failure("Marked", f"it was marked {state}") if state in FAILED_STATES else None,
            )
    clear(turn, run, unblocked)


def mark_run(turn: Effects, run: ActiveRun, state: RunState) -> None:
    """Its own callbacks are not called: whoever marks it knows how it ended."""
    if state is RunState.QUEUED:
        _requeue(turn, run)
        records = [task.record for task in run]
        again = with_setups_and_teardowns(stopped_instances(run.graph, records), run.graph, records)
        keys = {record.key for record in again}
        clear(turn, run, [task for task in run if task.record.key in keys])
        return
    if state is RunState.FAILED and (owed := pending_teardowns(run.graph, [task.record for task in run])):
        for task in [each for each in run.unfinished if each.spec.task_id not in owed]:
            _mark(turn, task, TaskState.FAILED)
        _go_on(turn, run)
        return
    for task in [task for task in run if changed_by_run_mark(task.record, state)]:
        if state is RunState.SUCCESS:
            _mark(turn, task, TaskState.SUCCESS)
        elif task.in_flight or task.state in (*SUSPENDED_STATES, TaskState.UP_FOR_RETRY):
            _mark(turn, task, TaskState.FAILED)
        else:
            _mark(turn, task, TaskState.SKIPPED, ReasonCode.RUN_MARKED)
    run.recount()
    run.end(turn, state, Reason(ReasonCode.MARKED), quietly=True)


def upgrade_graph(turn: Effects, run: ActiveRun, dag: Dag, graph: Graph) -> list[TaskKey]:
    """Give a run the DAG's present tasks, and count those that are gone as removed. Gives the instances replaced."""
    kept, replaced = [], []
    for task in run:
        name = task.spec.task_id
        if name in graph.tasks and (name in graph.lengths) == (name in run.graph.lengths):
            kept.append(task.record)
        elif name in graph.tasks:  # It has become mapped, or has stopped being, so its instances start afresh.
            turn.changes.remove(task.record)
            replaced.append(task.record.key)
        else:
            ended_at = task.record.ended_at or turn.now
            turn.changes.update(
                task.record, state=TaskState.REMOVED, reason=Reason(ReasonCode.NOT_IN_DAG), ended_at=ended_at
            )
    for each in (each for each in run.former if each.task_id in graph.tasks):  # It is back, and starts afresh too.
        turn.changes.remove(each)
        replaced.append(each.key)
    turn.changes.add(FormerGraph(run=run.record.id, id=turn.new_id(), graph=run.record.graph, replaced_at=turn.now))
    turn.changes.update(run.record, graph=dag.graph)
    known = {each.task_id for each in kept}
    notes = {record.key: record.note for record in run.former}
    for each in run_creation.create_instances(run.record, dag, graph):
        if each.task_id not in known:
            each.note = notes.get(each.key)
            turn.changes.add(each)
    return replaced


def _mark(turn: Effects, task: ActiveInstance, state: TaskState, why: ReasonCode = ReasonCode.MARKED) -> None:
    task.abandon(turn, state, f"it was marked {state}")
    task.move(turn, state, Reason(why, since=turn.now))
    turn.settled.append(task)


def _go_on(turn: Effects, run: ActiveRun) -> None:
    run.recount()
    if run.record.state is RunState.RUNNING:
        run.carry_on(turn)
    elif run.unfinished:
        _requeue(turn, run)
    else:
        run.end(turn, *run.outcome(), quietly=run.record.state not in ACTIVE_RUN_STATES)


def _requeue(turn: Effects, run: ActiveRun) -> None:
    if run.record.state not in ACTIVE_RUN_STATES:
        turn.changes.update(
            run.record,
            state=RunState.QUEUED,
            reason=Reason(ReasonCode.STOPPING),
            queued_at=turn.now,
            started_at=None,
            ended_at=None,
        )
