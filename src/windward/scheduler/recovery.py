"""Reads the work in progress back into memory: at a start, and after a transaction has failed."""

from windward.engine import deadlines, run_creation
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import HELD_BY_FILTER, Callback, Launch, Lease, Run
from windward.model.states import ACTIVE_RUN_STATES, RunState, TaskState
from windward.protocol.jobs import Stop
from windward.scheduler import callbacks, launches, waits
from windward.scheduler.assets import filters
from windward.scheduler.step import Role, Step
from windward.store import assets, runs
from windward.store.db import records
from windward.store.db.database import Transaction


def launches_without_lease(tx: Transaction) -> list[str]:
    """The launches that cannot have outlived the last scheduler."""
    launches = {each.id for each in records.fetch(tx, Launch)}
    launches |= {each.launch for each in records.fetch(tx, Callback) if each.launch}
    return sorted(launches - {each.id for each in records.fetch(tx, Lease)})


def recover(step: Step) -> None:
    state, tx = step.state, step.tx
    for delivery in assets.pending_deliveries(tx):
        state.pending[delivery.dag_id].append(delivery)
    if step.role is Role.CLERK:
        return
    for record in runs.live_runs(tx):
        if step.role is not Role.ERRAND or run_creation.backfill_of(record, state.backfills):
            _restore_run(step, record)
    for lease in state.leases.values() if step.role is Role.SERVER else ():
        if (task := state.launches.get(lease.id)) and lease.executor is not ExecutorName.LOCAL:
            launches.tell_executor(step, task, lease)
        elif not lease.holder:
            state.withdrawn.append(lease.id)
    for held in assets.deliveries_with_status(step.flushed(), HELD_BY_FILTER):
        filters.admit(step, *held)
    for callback in records.fetch(tx, Callback):
        callbacks.take_on(step, callback)
    for dag_id in state.dags:
        step.tend(dag_id)
        state.to_consult[dag_id] = None


def _restore_run(step: Step, record: Run) -> None:
    try:
        run = step.read_run(record)
    except WindwardError as error:
        reason = Reason(ReasonCode.UNREADABLE, detail=str(error))
        step.changes.update(record, state=RunState.FAILED, reason=reason, ended_at=step.now)
        for leftover in (*runs.launches(step.tx, record.id), *runs.waits(step.tx, record.id)):
            step.changes.remove(leftover)
        return
    for task in run:
        if task.launch:
            step.state.launches[task.launch.id] = task
            if (
                task.state is TaskState.FAILED
                and task.record.reason
                and task.record.reason.code is ReasonCode.UNREADABLE
            ):
                step.turn.stops.append(Stop(task.launch.id, "a damaged value of its run was set aside"))
        step.state.limits.update(task)
        waits.take_up(step, task)
    if record.state in ACTIVE_RUN_STATES:
        step.state.active[record.dag_id][record.id] = run
        deadlines.set_alarm(step.turn, run)
    if record.state is RunState.RUNNING:
        run.carry_on(step.turn)
