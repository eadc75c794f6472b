"""Changes that people make to a run: clearing tasks so that they run again, and marking tasks and runs."""

from collections.abc import Iterable

from windward.engine import planning, selecting
from windward.engine.graph import Graph
from windward.engine.run import ActiveRun
from windward.engine.task import Task
from windward.engine.turn import Turn
from windward.model.failures import Failure
from windward.model.reasons import Reason, Why
from windward.model.records import Dag, FormerGraph, TaskKey
from windward.model.states import ACTIVE, BAD, CALLBACK_FOR, SUSPENDED, RunState, TaskState


def clear(turn: Turn, run: ActiveRun, tasks: Iterable[Task]) -> None:
    """Earlier attempts and their logs are kept. A run that was over goes back in line."""
    for task in tasks:
        task.abandon(turn, TaskState.RESTARTING, "it was cleared")
        task.move(turn, TaskState.NONE, Reason(Why.RUN_QUEUED))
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


def mark(turn: Turn, run: ActiveRun, tasks: Iterable[Task], state: TaskState, unblocked: Iterable[Task]) -> None:
    for task in tasks:
        under_way = task.in_flight or task.state in SUSPENDED
        _mark(turn, task, state)
        if under_way and (event := CALLBACK_FOR[state]) in task.spec.callbacks:
            turn.owe(
                event,
                run,
                task,
                of_dag=False,
                failure=Failure("Marked", f"it was marked {state}") if state in BAD else None,
            )
    clear(turn, run, unblocked)


def mark_run(turn: Turn, run: ActiveRun, state: RunState) -> None:
    """Its own callbacks are not called: whoever marks it knows how it ended."""
    if state is RunState.QUEUED:
        _requeue(turn, run)
        records = [task.record for task in run]
        again = selecting.with_resources(selecting.stopped(run.graph, records), run.graph, records)
        keys = {record.key for record in again}
        clear(turn, run, [task for task in run if task.record.key in keys])
        return
    if state is RunState.FAILED and (owed := selecting.teardowns_owed(run.graph, [task.record for task in run])):
        for task in [each for each in run.unfinished if each.spec.task_id not in owed]:
            _mark(turn, task, TaskState.FAILED)
        _go_on(turn, run)
        return
    for task in [task for task in run if selecting.changed_by_run_mark(task.record, state)]:
        if state is RunState.SUCCESS:
            _mark(turn, task, TaskState.SUCCESS)
        elif task.in_flight or task.state in (*SUSPENDED, TaskState.UP_FOR_RETRY):
            _mark(turn, task, TaskState.FAILED)
        else:
            _mark(turn, task, TaskState.SKIPPED, Why.RUN_MARKED)
    run.recount()
    run.end(turn, state, Reason(Why.MARKED), quietly=True)


def regraft(turn: Turn, run: ActiveRun, dag: Dag, graph: Graph) -> list[TaskKey]:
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
            turn.changes.update(task.record, state=TaskState.REMOVED, reason=Reason(Why.NOT_IN_DAG), ended_at=ended_at)
    for each in (each for each in run.former if each.task_id in graph.tasks):  # It is back, and starts afresh too.
        turn.changes.remove(each)
        replaced.append(each.key)
    turn.changes.add(FormerGraph(run=run.record.id, id=turn.new_id(), graph=run.record.graph, replaced_at=turn.now))
    turn.changes.update(run.record, graph=dag.graph)
    known = {each.task_id for each in kept}
    notes = {record.key: record.note for record in run.former}
    for each in planning.tasks_of(run.record, dag, graph):
        if each.task_id not in known:
            each.note = notes.get(each.key)
            turn.changes.add(each)
    return replaced


def _mark(turn: Turn, task: Task, state: TaskState, why: Why = Why.MARKED) -> None:
    task.abandon(turn, state, f"it was marked {state}")
    task.move(turn, state, Reason(why, since=turn.now))
    turn.settled.append(task)


def _go_on(turn: Turn, run: ActiveRun) -> None:
    run.recount()
    if run.record.state is RunState.RUNNING:
        run.carry_on(turn)
    elif run.unfinished:
        _requeue(turn, run)
    else:
        run.end(turn, *run.outcome(), quietly=run.record.state not in ACTIVE)


def _requeue(turn: Turn, run: ActiveRun) -> None:
    if run.record.state not in ACTIVE:
        turn.changes.update(
            run.record,
            state=RunState.QUEUED,
            reason=Reason(Why.STOPPING),
            queued_at=turn.now,
            started_at=None,
            ended_at=None,
        )
