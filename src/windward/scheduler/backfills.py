"""Backfills: stored lists of dates, which become runs a few at a time."""

import json
from collections.abc import Sequence

from windward.engine import backfills as rules
from windward.engine import clear_and_mark, run_creation
from windward.engine.backfills import BackfillState
from windward.model.errors import WindwardError
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Backfill, BackfillItem, Dag, Reprocess, Run, TaskInstance
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, TERMINAL_STATES, RunState, TaskState
from windward.protocol.commands import CreateBackfill, UpdateBackfill
from windward.queries import backfills as queries
from windward.queries import plans
from windward.scheduler.clear_and_mark import agreed, on_latest_graph, revive
from windward.scheduler.creation import create_run
from windward.scheduler.messages import BackfillEnded
from windward.scheduler.step import Step
from windward.store import backfills as stored
from windward.store import runs

DEFAULT_RUNS_AT_ONCE = 10


def create(step: Step, command: CreateBackfill) -> int:
    order, dag = command.request, step.state.dag(command.request.dag_id)
    plan = agreed(plans.plan_backfill(step.flushed(), order, step.now), command.plan_digest)
    queries.check_no_active_backfill(step.tx, dag.dag_id)
    backfill = Backfill(
        id=stored.next_id(step.tx),
        dag_id=dag.dag_id,
        start=order.start,
        end=order.end,
        task_ids=order.task_ids,
        reprocess=order.reprocess,
        max_active_runs=order.max_active_runs or max(min(DEFAULT_RUNS_AT_ONCE, dag.spec.max_active_runs), 1),
        backwards=order.backwards,
        conf=step.encrypt_if_secret(json.loads(order.conf)),
        replaces_conf=order.replaces_conf,
        despite_pause=dag.paused,
        created_at=step.now,
    )
    step.changes.add(backfill)
    dated = {interval.start: interval for interval in order.intervals}
    undated = {(interval.partition_key, interval.partition_date): interval for interval in order.intervals}
    for position, planned in enumerate(plan.runs):
        date = planned.logical_date
        interval = dated[date] if date else undated[planned.partition_key, planned.partition_date]
        step.changes.add(BackfillItem(backfill=backfill.id, position=position, interval=interval))
    step.state.add_backfill(backfill)
    step.tend(dag.dag_id)
    return backfill.id


def steer(step: Step, command: UpdateBackfill) -> None:
    backfill = step.state.backfills.get(command.id) or queries.get_backfill(step.flushed(), command.id)
    dag = step.state.dags[backfill.dag_id]
    queries.check_action(step.flushed(), backfill, dag, command.action)
    step.changes.update(backfill, **rules.transition(backfill, dag, command.action, step.now))
    step.state.add_backfill(backfill)
    if command.action == "pause":
        stored.hold_retries(step.tx, backfill.id)
    elif command.action == "cancel":
        _drop_waiting_dates(step, backfill)
        _drop_idle_runs(step, backfill)
    elif command.action == "retry":
        for item in stored.retryable_dates(step.tx, backfill):
            step.changes.update(item, run=None, result=RunState.FAILED, despite_pause=True)
    step.tend(dag.dag_id)


def follow_dag_pause(step: Step, dag: Dag) -> None:
    """Make the DAG's backfills obey its pause flag, which has just been set or cleared."""
    for backfill in step.state.backfills_by_dag[dag.dag_id].values():
        step.changes.update(backfill, despite_pause=False)


def tend(step: Step, dag: Dag) -> None:
    """Start as many dates as the DAG's backfills have room for, and end those that have nothing left."""
    for backfill in list(step.state.backfills_by_dag[dag.dag_id].values()):
        _tend_one(step, dag, backfill)


def complete_run(step: Step, dag: Dag, record: Run) -> bool:
    """Run, for the DAG's schedule, the tasks that a backfill left out. Return False if the run must end first."""
    tasks = plans.tasks_to_catch_up(step.flushed(), dag, record)
    if not tasks:
        return True
    if record.state in ACTIVE_RUN_STATES:
        return False
    _run_again(step, dag, record, tasks, backfill=None)
    return True


def _tend_one(step: Step, dag: Dag, backfill: Backfill) -> None:
    state, is_held = rules.state_of(backfill, dag), rules.is_blocked_by_dag_pause(backfill, dag)
    if state is BackfillState.CANCELLING and is_held:
        # Its runs cannot finish now. They stay as the DAG's own, and go on when that is unpaused.
        _drop_waiting_dates(step, backfill)
        _end(step, dag, backfill)
        return
    active = [run.record for run in step.state.active[dag.dag_id].values() if run.record.backfill == backfill.id]
    room = backfill.max_active_runs - len(active)
    items: list[BackfillItem] = []
    if not (is_held or dag.problem or step.state.limits.stopping):
        items = stored.waiting_dates(
            step.flushed(), backfill.id, max(room, 1), despite_pause=state is BackfillState.PAUSED
        )
    for item in items:
        if room > 0 or _goes_ahead(backfill, item, active):
            _start(step, dag, backfill, item)
            step.tend(dag.dag_id)
    if not (active or items or stored.waiting_dates(step.flushed(), backfill.id, 1)):
        _end(step, dag, backfill)


def _goes_ahead(backfill: Backfill, item: BackfillItem, active: Sequence[Run]) -> bool:
    """Return whether a date to retry gets its run although later dates, which may depend on it, fill the backfill.

    That run is queued, and takes the place of one that only waits.
    """
    if item.result is None or backfill.backwards:
        return False
    earlier = [run for run in active if (run.logical_date or run.run_after) <= item.interval.start]
    return len(earlier) < backfill.max_active_runs


def _end(step: Step, dag: Dag, backfill: Backfill) -> None:
    step.changes.update(backfill, **rules.transition(backfill, dag, "end", step.now))
    step.state.remove_backfill(backfill)
    step.actions.notices.append(BackfillEnded(backfill, stored.progress(step.flushed(), backfill)))


def _start(step: Step, dag: Dag, backfill: Backfill, item: BackfillItem) -> None:
    existing = runs.for_interval(step.flushed(), dag.dag_id, item.interval)
    try:
        if existing:
            _start_existing(step, dag, backfill, item, existing)
        else:
            step.changes.update(item, run=_create_run(step, dag, backfill, item).id, result=None)
    except WindwardError as error:
        step.changes.update(item, left_alone=str(error))


def _create_run(step: Step, dag: Dag, backfill: Backfill, item: BackfillItem) -> Run:
    record = run_creation.backfill_run(dag, item.interval, backfill.conf, step.now)
    record.backfill = backfill.id
    run = create_run(step, dag, record)
    if backfill.task_ids:
        subset = set(backfill.task_ids)
        rules.leave_out(step.turn, run, [task for task in run if task.spec.task_id not in subset])
    return record


def _start_existing(step: Step, dag: Dag, backfill: Backfill, item: BackfillItem, record: Run) -> None:
    is_retry = item.result is RunState.FAILED or record.backfill == backfill.id
    reprocess = Reprocess.FAILED if is_retry else backfill.reprocess
    plan = plans.plan_existing_run(step.tx, dag, record, backfill.task_ids, reprocess)
    if plan.left_alone and not is_retry:
        step.changes.update(item, left_alone=plan.left_alone)
        return
    if not plan.left_alone:
        # What is still to come in the run of a cancelled backfill just goes on, unless all is to start afresh.
        tasks = [task for task in plan.tasks if task.state in TERMINAL_STATES or reprocess is Reprocess.ALL]
        _run_again(step, dag, record, tasks if record.state in ACTIVE_RUN_STATES else plan.tasks, backfill)
    step.changes.update(item, run=record.id, result=None)


def _run_again(step: Step, dag: Dag, record: Run, tasks: Sequence[TaskInstance], backfill: Backfill | None) -> None:
    """Hand the run to a backfill, or with none to the DAG's schedule, and run those tasks and no others."""
    run = step.run_named(dag.dag_id, record.run_id)
    stored.record_results(step.tx, record.id)
    if plans.backfill_takes_latest_graph(step.tx, dag, record):
        run = on_latest_graph(step, run)
    chosen = {task.key for task in tasks}
    if record.state not in ACTIVE_RUN_STATES:
        others = [task for task in run if task.record.key not in chosen]
        never_ran = [task for task in others if task.state is TaskState.NONE or rules.is_excluded(record, task.record)]
        rules.leave_out(step.turn, run, never_ran)
    step.changes.update(run.record, backfill=backfill.id if backfill else None)
    if backfill and backfill.replaces_conf:
        step.changes.update(run.record, conf=backfill.conf)
    clear_and_mark.clear(step.turn, run, [task for task in run if task.record.key in chosen])
    revive(step, run)


def _drop_waiting_dates(step: Step, backfill: Backfill) -> None:
    """Drop the dates that have not started. One that waits for a retry goes back to being failed."""
    for item in stored.dates_waiting_for_retry(step.flushed(), backfill.id):
        if record := runs.for_interval(step.tx, backfill.dag_id, item.interval):
            step.changes.update(item, run=record.id, result=None if record.backfill == backfill.id else item.result)
    stored.skip_waiting_dates(step.flushed(), backfill.id, "cancelled")


def _drop_idle_runs(step: Step, backfill: Backfill) -> None:
    """Fail the runs that are not at work, as Airflow does. They count as not run, unless a task has failed."""
    for record in runs.of_backfill(step.tx, backfill.id, ACTIVE_RUN_STATES):
        run = step.run_named(record.dag_id, record.run_id)
        if not rules.is_dropped_by_cancel(run):
            continue
        clear_and_mark.mark_run(step.turn, run, RunState.FAILED)
        if not any(task.state in FAILED_STATES for task in run):
            step.changes.update(run.record, reason=Reason(ReasonCode.BACKFILL_CANCELLED))
            stored.skip_date(step.tx, backfill.id, record.id, "cancelled")
