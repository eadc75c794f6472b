"""Creates and controls backfills, and starts their stored dates. `engine.backfills` makes the decisions."""

import json

from windward.engine import backfills, run_creation
from windward.model.errors import WindwardError
from windward.model.records import Backfill, BackfillItem, Dag, Reprocess, Run
from windward.model.states import ACTIVE_RUN_STATES, RunState
from windward.protocol.commands import CreateBackfill, UpdateBackfill
from windward.queries import plans
from windward.queries.backfills import check_action, check_no_active_backfill, get_backfill
from windward.scheduler.clear_and_mark import check_plan_unchanged, rerun
from windward.scheduler.messages import BackfillEnded
from windward.scheduler.runs import create_run
from windward.scheduler.step import Step
from windward.store import backfills as stored, runs


def create(step: Step, command: CreateBackfill) -> int:
    """Store a backfill with its list of dates, and return its id."""
    request = command.request
    dag = step.state.get_dag(request.dag_id)
    plan = plans.plan_backfill(step.tx, request, step.now)
    check_plan_unchanged(plan, command.plan_digest)
    check_no_active_backfill(step.tx, dag.dag_id)
    conf = step.encrypt_if_secret(json.loads(request.conf))
    backfill = backfills.new_backfill(stored.next_id(step.tx), dag, request, conf, step.now)
    step.changes.add(backfill)
    by_date = {interval.start: interval for interval in request.intervals}
    by_partition = {(interval.partition_key, interval.partition_date): interval for interval in request.intervals}
    for position, run in enumerate(plan.runs):
        date = run.logical_date
        interval = by_date[date] if date else by_partition[run.partition_key, run.partition_date]
        step.changes.add(BackfillItem(backfill=backfill.id, position=position, interval=interval))
    step.state.backfills.add(backfill)
    step.mark_dirty(dag.dag_id)
    return backfill.id


def update(step: Step, command: UpdateBackfill) -> None:
    """Pause, unpause or cancel a backfill, or retry its failed dates."""
    backfill = step.state.backfills.by_id.get(command.id) or get_backfill(step.tx, command.id)
    dag = step.state.dags[backfill.dag_id]
    check_action(step.tx, backfill, dag, command.action)
    backfills.transition(step.effects, backfill, dag, command.action)
    step.state.backfills.add(backfill)
    if command.action == "pause":
        stored.hold_retries(step.tx, backfill.id)
    elif command.action == "cancel":
        _skip_waiting_dates(step, backfill)
        for record in runs.of_backfill(step.tx, backfill.id, ACTIVE_RUN_STATES):
            if backfills.cancel_if_idle(step.effects, step.get_run(record.dag_id, record.run_id)):
                stored.skip_date(step.tx, backfill.id, record.id, "cancelled")
    elif command.action == "retry":
        for item in stored.retryable_dates(step.tx, backfill):
            step.changes.update(item, run=None, result=RunState.FAILED, despite_pause=True)
    step.mark_dirty(dag.dag_id)


def advance(step: Step, dag: Dag) -> None:
    """Start as many dates as the DAG's backfills have room for, and end those that have nothing left."""
    for backfill in list(step.state.backfills.by_dag[dag.dag_id].values()):
        _advance_one(step, dag, backfill)


def _advance_one(step: Step, dag: Dag, backfill: Backfill) -> None:
    is_blocked = backfills.is_blocked_by_dag_pause(backfill, dag)
    if backfill.cancelled and is_blocked:
        # The backfill's runs cannot finish now. They become ordinary runs, and continue when the DAG is unpaused.
        _skip_waiting_dates(step, backfill)
        _end(step, dag, backfill)
        return
    active = [run.record for run in step.state.runs.active[dag.dag_id].values() if run.record.backfill == backfill.id]
    waiting: list[BackfillItem] = []
    if not (is_blocked or dag.problem or step.state.limits.stopping):
        limit = max(backfill.max_active_runs - len(active), 1)
        is_paused = backfills.state_of(backfill, dag) is backfills.BackfillState.PAUSED
        waiting = stored.waiting_dates(step.tx, backfill.id, limit, despite_pause=is_paused)
    for item in backfills.dates_to_start(backfill, waiting, active):
        _start_date(step, dag, backfill, item)
        step.mark_dirty(dag.dag_id)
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


def _skip_waiting_dates(step: Step, backfill: Backfill) -> None:
    """Skip the dates that have not started. One that waits for a retry goes back to being failed."""
    for item in stored.dates_waiting_for_retry(step.tx, backfill.id):
        if run := runs.for_interval(step.tx, backfill.dag_id, item.interval):
            step.changes.update(item, run=run.id, result=None if run.backfill == backfill.id else item.result)
    stored.skip_waiting_dates(step.tx, backfill.id, "cancelled")
