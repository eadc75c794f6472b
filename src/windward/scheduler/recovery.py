"""Reads the work in progress back into memory: when the scheduler starts, and after a transaction has failed."""

from collections import deque

from windward.engine.run import reevaluate_all, set_run_timer
from windward.engine.state import ActiveRun, OfferWithdrawn, transition_run
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import HELD_BY_FILTER, Callback, Launch, Lease, Run
from windward.model.states import ACTIVE_RUN_STATES, RunState, TaskState
from windward.protocol.jobs import Stop
from windward.scheduler import bulk, callbacks, launches, waits
from windward.scheduler.assets import filters
from windward.scheduler.scheduling_pass import apply_effects
from windward.scheduler.step import Step
from windward.store import assets, runs
from windward.store.db import records
from windward.store.db.database import Transaction


def launches_without_lease(tx: Transaction) -> list[str]:
    """Return the ids of the stored launches that have no lease. Only an earlier release leaves such launches."""
    launch_ids = {launch.id for launch in records.fetch(tx, Launch)}
    launch_ids |= {callback.launch for callback in records.fetch(tx, Callback) if callback.launch}
    return sorted(launch_ids - {lease.id for lease in records.fetch(tx, Lease)})


class Recovery:
    """Fills a new `State` with the stored runs, launches, waits, asset events and callbacks that are unfinished.

    That can take many steps. No message is handled and no task is launched until it has ended.
    """

    def __init__(self, step: Step) -> None:
        self.state = step.state
        #: The runs that are still to be read, and then to be evaluated. None is evaluated before all are in memory.
        self._unread: deque[Run] = deque()
        self._unevaluated: deque[ActiveRun] = deque()
        bulk.recover(step)
        for delivery in assets.pending_deliveries(step.tx):
            self.state.assets.pending[delivery.dag_id].add(delivery)
        if not step.mode.runs_tasks:
            return
        for callback in records.fetch(step.tx, Callback):
            callbacks.register(step, callback)
        # The results of tasks that an earlier server left running must be stored, even by a scheduler of backfills.
        launched = {launch.run for launch in records.fetch(step.tx, Launch)} if step.mode.backfills_only else set()
        self._unread.extend(run for run in runs.live_runs(step.tx) if step.schedules(run) or run.id in launched)

    def advance(self, step: Step) -> bool:
        """Recover runs until the step's work is used up, and return whether the state is complete."""
        is_spent = step.new_budget()
        while self._unread or self._unevaluated:
            if is_spent():
                return False
            if not self._unread:
                _evaluate_run(step, self._unevaluated.popleft())
            elif run := _read_run(step, self._unread.popleft()):
                self._unevaluated.append(run)
        if step.mode.runs_tasks:
            self._finish(step)
        return True

    def _finish(self, step: Step) -> None:
        for lease in self.state.leases.values():
            _recover_lease(step, lease)
        for delivery, event, producer in assets.deliveries_with_status(step.tx, HELD_BY_FILTER):
            filters.apply(step, delivery, event, producer)
        for dag_id in self.state.dags:
            step.mark_dirty(dag_id)
            step.evaluate_timetable(dag_id)


def _read_run(step: Step, record: Run) -> ActiveRun | None:
    """Add a run and its launches to the state. If it cannot be read, fail it and return None."""
    try:
        run = step.read_run(record)
    except WindwardError as error:
        reason = Reason(ReasonCode.UNREADABLE, detail=str(error))
        transition_run(step.effects, record, RunState.FAILED, reason, forced=True, ended_at=step.now)
        for orphan in (*runs.launches(step.tx, record.id), *runs.waits(step.tx, record.id)):
            step.changes.remove(orphan)
        return None
    for task in run:
        if task.launch:
            step.state.launches[task.launch.id] = task
        step.state.limits.update(task)
    if record.state in ACTIVE_RUN_STATES:
        step.state.runs.active[record.dag_id][record.id] = run
    return run


def _evaluate_run(step: Step, run: ActiveRun) -> None:
    """Track a run's waits and timers, and queue its task instances that are ready."""
    for task in run:
        code = task.record.reason.code if task.record.reason else None
        if task.launch and task.state is TaskState.FAILED and code is ReasonCode.UNREADABLE:
            step.effects.add(Stop(task.launch.id, "a damaged value of its run was set aside"))
        waits.register(step, task)
    if run.record.state in ACTIVE_RUN_STATES:
        set_run_timer(step.effects, run)
    if run.record.state is RunState.RUNNING:
        reevaluate_all(step.effects, run)
    apply_effects(step)
    for task in run.unfinished:
        if task.state is TaskState.SCHEDULED and not task.record.reason:  # The next pass may be several steps away.
            task.set_reason(step.effects, Reason(ReasonCode.BACKLOG))
    step.add_work(rows_read=len(run.unfinished))


def _recover_lease(step: Step, lease: Lease) -> None:
    """Tell an executor about its launch again, or withdraw an offer that was stopped or has lost its task."""
    task = step.state.launches.get(lease.id)
    is_withdrawn = bool(lease.stop)
    if step.mode.uses_executors:
        if task and lease.executor is not ExecutorName.LOCAL:
            launches.send_offer(step, task, lease)
        else:
            is_withdrawn = True
    if is_withdrawn and not lease.holder:
        step.effects.add(OfferWithdrawn(lease.id))
