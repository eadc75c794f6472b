"""Creates and controls backfills, and starts their stored dates. `engine.backfills` makes the decisions."""

import json
from collections.abc import Iterator

from windward.engine import backfills, run_creation
from windward.model.errors import WindwardError
from windward.model.records import Backfill, BackfillItem, Dag, Reprocess, Run
from windward.model.states import ACTIVE_RUN_STATES, RunState
from windward.protocol.commands import CreateBackfill, UpdateBackfill
from windward.queries import plans
from windward.queries.backfills import check_action, check_no_active_backfill, get_backfill
from windward.scheduler.clear_and_mark import planned_runs, rerun
from windward.scheduler.messages import BackfillEnded
from windward.scheduler.operation import Operation, Planning, WorkPlan
from windward.scheduler.runs import create_run
from windward.scheduler.step import Step
from windward.store import backfills as stored, runs

#: How many dates are read with one query.
_DATES_AT_ONCE = 100


class BackfillCreation(Operation[CreateBackfill]):
    """Stores a backfill with its list of dates. Its result is the backfill's id."""

    def subjects(self) -> set[str | type]:
        return {self.command.request.dag_id}

    def prepare(self) -> Planning:
        request = self.command.request
        self.step.state.get_dag(request.dag_id)
        planner = plans.BackfillPlanner(self.step.tx, request, self.step.now)
        for _ in planned_runs(self, planner, self.command.plan_digest):
            yield
        return WorkPlan(items=planner.interval_indexes)

    def begin(self) -> int:
        step, request = self.step, self.command.request
        dag = step.state.get_dag(request.dag_id)
        check_no_active_backfill(step.tx, dag.dag_id)
        conf = step.encrypt_if_secret(json.loads(request.conf))
        backfill = backfills.new_backfill(stored.next_id(step.tx), dag, request, conf, step.now)
        step.changes.add(backfill)
        step.state.backfills.add(backfill)
        step.mark_dirty(dag.dag_id)
        return backfill.id

    def apply(self, position: int, item: int) -> None:
        request = self.command.request
        newest = max(self.step.state.backfills.by_dag[request.dag_id])
        self.step.changes.add(BackfillItem(backfill=newest, position=position, interval=request.intervals[item]))


class BackfillUpdate(Operation[UpdateBackfill]):
    """Pauses, unpauses or cancels a backfill, or retries its failed dates."""

    def subjects(self) -> set[str | type]:
        backfill = stored.by_id(self.step.tx, self.command.id)
        return {backfill.dag_id} if backfill else set()

    def begin(self) -> None:
        step, action = self.step, self.command.action
        backfill = step.state.backfills.by_id.get(self.command.id) or get_backfill(step.tx, self.command.id)
        dag = step.state.dags[backfill.dag_id]
        step.state.check_not_being_deleted(dag.dag_id)
        check_action(step.tx, backfill, dag, action)
        backfills.transition(step.effects, backfill, dag, action)
        step.state.backfills.add(backfill)
        if action == "pause":
            stored.hold_retries(step.tx, backfill.id)
        step.mark_dirty(dag.dag_id)

    def finish(self) -> Iterator[int]:
        backfill = self.step.state.backfills.by_id[self.command.id]
        if self.command.action == "cancel":
            yield from self._cancel(backfill)
        elif self.command.action == "retry":
            while failed := stored.retryable_dates(self.step.tx, backfill, _DATES_AT_ONCE):
                self.step.add_work(statements=10, rows_read=len(failed))
                for item in failed:
                    self.step.changes.update(item, run=None, result=RunState.FAILED, despite_pause=True)
                yield 0

    def _cancel(self, backfill: Backfill) -> Iterator[int]:
        while not _skip_waiting_dates(self.step, backfill):
            yield 0
        for run_id in runs.run_ids_of_backfill(self.step.tx, backfill.id, ACTIVE_RUN_STATES):
            step = self.step
            step.add_work(statements=3)
            run = step.get_run(backfill.dag_id, run_id)
            if run.record.state in ACTIVE_RUN_STATES and backfills.cancel_if_idle(step.effects, run):
                stored.skip_date(step.tx, backfill.id, run.record.id, "cancelled")
            yield 0


def advance(step: Step, dag: Dag) -> None:
    """Start as many dates as the DAG's backfills have room for, and end those that have nothing left."""
    for backfill in list(step.state.backfills.by_dag[dag.dag_id].values()):
        _advance_one(step, dag, backfill)


def _advance_one(step: Step, dag: Dag, backfill: Backfill) -> None:
    is_blocked = backfills.is_blocked_by_dag_pause(backfill, dag)
    if backfill.cancelled and is_blocked:
        # The backfill's runs cannot finish now. They become ordinary runs, and continue when the DAG is unpaused.
        if _skip_waiting_dates(step, backfill):
            _end(step, dag, backfill)
        else:
            step.mark_dirty(dag.dag_id)
        return
    active = [run.record for run in step.state.runs.active[dag.dag_id].values() if run.record.backfill == backfill.id]
    waiting: list[BackfillItem] = []
    if not (is_blocked or dag.problem or step.state.limits.stopping):
        limit = min(max(backfill.max_active_runs - len(active), 1), _DATES_AT_ONCE)
        is_paused = backfills.state_of(backfill, dag) is backfills.BackfillState.PAUSED
        waiting = stored.waiting_dates(step.tx, backfill.id, limit, despite_pause=is_paused)
    is_spent = step.new_budget()
    for item in backfills.dates_to_start(backfill, waiting, active):
        _start_date(step, dag, backfill, item)
        step.mark_dirty(dag.dag_id)
        step.add_work(statements=4)
        if is_spent():
            break
    if not (active or waiting or stored.waiting_dates(step.tx, backfill.id, 1)):
        _end(step, dag, backfill)


def _end(step: Step, dag: Dag, backfill: Backfill) -> None:
    backfills.transition(step.effects, backfill, dag, "end")
    step.state.backfills.remove(backfill)
    step.actions.notices.append(BackfillEnded(backfill, stored.progress(step.tx, backfill)))


def _start_date(step: Step, dag: Dag, backfill: Backfill, item: BackfillItem) -> None:
    existing = runs.for_interval(step.tx, dag.dag_id, item.interval)
    try:
        if existing:
            _start_existing_run(step, dag, backfill, item, existing)
        else:
            _start_new_run(step, dag, backfill, item)
    except WindwardError as error:
        step.changes.update(item, skip_reason=str(error))


def _start_new_run(step: Step, dag: Dag, backfill: Backfill, item: BackfillItem) -> None:
    record = run_creation.backfill_run(dag, item.interval, backfill.conf, step.now)
    record.backfill = backfill.id
    run = create_run(step, dag, record)
    if subset := set(backfill.task_ids):
        backfills.exclude(step.effects, run, [task for task in run if task.spec.task_id not in subset])
    step.changes.update(item, run=record.id, result=None)


def _start_existing_run(step: Step, dag: Dag, backfill: Backfill, item: BackfillItem, run: Run) -> None:
    is_retry = item.result is RunState.FAILED or run.backfill == backfill.id
    reprocess = Reprocess.FAILED if is_retry else backfill.reprocess
    plan = plans.plan_existing_run(step.tx, dag, run, backfill.task_ids, reprocess)
    if not plan.skip_reason:
        rerun(step, dag, run, backfills.tasks_to_clear(run, plan, reprocess), backfill)
    elif not is_retry:
        step.changes.update(item, skip_reason=plan.skip_reason)
        return
    step.changes.update(item, run=run.id, result=None)


def _skip_waiting_dates(step: Step, backfill: Backfill) -> bool:
    """Skip some dates that have not started, and return whether that was all. A retried one is failed again."""
    retried = stored.dates_waiting_for_retry(step.tx, backfill.id, _DATES_AT_ONCE)
    for item in retried:
        step.add_work(statements=1)
        if run := runs.for_interval(step.tx, backfill.dag_id, item.interval):
            step.changes.update(item, run=run.id, result=None if run.backfill == backfill.id else item.result)
        else:
            step.changes.update(item, skip_reason="cancelled")
    if len(retried) == _DATES_AT_ONCE:
        return False
    stored.skip_waiting_dates(step.tx, backfill.id, "cancelled")
    return True
