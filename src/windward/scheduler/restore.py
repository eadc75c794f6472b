"""Reads the work in progress back into memory: at a start, and after a transaction has failed."""

from collections import defaultdict

from windward.engine.run import ActiveRun
from windward.model.errors import WindwardError
from windward.model.reasons import Reason, Why
from windward.model.records import Callback, Launch, Run, TaskKey
from windward.model.states import ACTIVE, RunState
from windward.scheduler import callbacks
from windward.scheduler.step import Role, Step
from windward.store import assets, records, runs


def restore(step: Step) -> None:
    state, tx = step.state, step.tx
    for delivery in assets.pending(tx):
        state.pending[delivery.dag_id].append(delivery)
    if step.role is Role.CLERK:
        return
    launches = defaultdict(list)
    for launch in records.fetch(tx, Launch):
        launches[launch.run].append(launch)
    for record in runs.live(tx):
        _restore_run(step, record, launches[record.id])
    for callback in records.fetch(tx, Callback):
        callbacks.take_on(step, callback)
    for dag_id in state.dags:
        step.tend(dag_id)


def _restore_run(step: Step, record: Run, launches: list[Launch]) -> None:
    try:
        graph = step.state.graph(step.tx, record.graph)
    except WindwardError as error:
        reason = Reason(Why.UNREADABLE, detail=str(error))
        step.changes.update(record, state=RunState.FAILED, reason=reason, ended_at=step.now)
        for launch in launches:
            step.changes.remove(launch)
        return
    run = ActiveRun(record, graph, runs.tasks(step.tx, record.id))
    for key, attempts in runs.attempts(step.tx, record.id).items():
        run.task(key).attempt = attempts[-1]
    for launch in launches:
        task = step.state.launches[launch.id] = run.task(TaskKey(launch.run, launch.task_id, launch.map_index))
        task.launch = launch
        step.state.limits.take(task)
    if record.state in ACTIVE:
        step.state.active[record.dag_id][record.id] = run
    if record.state is RunState.RUNNING:
        run.carry_on(step.turn)
