"""Backfills: stored lists of dates, which become runs a few at a time."""

import json

from windward.engine import planning, repairs
from windward.model.errors import ConflictError, NotFoundError, WindwardError
from windward.model.plans import PlannedTask
from windward.model.reasons import Reason, Why
from windward.model.records import Backfill, BackfillItem, Dag, Reprocess, Run
from windward.model.states import ACTIVE, RunState, TaskState
from windward.protocol.commands import CreateBackfill, SteerBackfill
from windward.scheduler.handlers.creation import create_run
from windward.scheduler.handlers.repairs import agreed, members, on_latest_graph, revive
from windward.scheduler.messages import BackfillEnded
from windward.scheduler.reading import plans
from windward.scheduler.step import Step
from windward.store import backfills as stored
from windward.store import runs

DEFAULT_RUNS_AT_ONCE = 10


def create(step: Step, command: CreateBackfill) -> int:
    order, dag = command.order, step.state.dag(command.order.dag_id)
    plan = agreed(plans.to_backfill(step.flushed(), order, step.now), command.expected)
    if other := step.state.backfills.get(dag.dag_id):
        raise _under_way(other)
    backfill = Backfill(
        id=stored.next_id(step.tx),
        dag_id=dag.dag_id,
        start=order.start,
        end=order.end,
        task_ids=order.task_ids,
        reprocess=order.reprocess,
        max_active_runs=order.max_active_runs or max(min(DEFAULT_RUNS_AT_ONCE, dag.spec.max_active_runs), 1),
        backwards=order.backwards,
        conf=step.kept_safe(json.loads(order.conf)),
        despite_pause=dag.paused,
        created_at=step.now,
    )
    step.changes.add(backfill)
    dated = {each.start: each for each in order.intervals}
    undated = {(each.partition_key, each.partition_date): each for each in order.intervals}
    for position, planned in enumerate(plan.runs):
        date = planned.logical_date
        interval = dated[date] if date else undated[planned.partition_key, planned.partition_date]
        step.changes.add(BackfillItem(backfill=backfill.id, position=position, interval=interval))
    step.state.backfills[dag.dag_id] = backfill
    step.tend(dag.dag_id)
    return backfill.id


def steer(step: Step, command: SteerBackfill) -> None:
    if not (found := stored.by_id(step.flushed(), command.id)):
        raise NotFoundError(f"There is no backfill {command.id}. `windward backfill list` shows them.")
    current = step.state.backfills.get(found.dag_id)
    backfill = current if current and current.id == found.id else found
    if command.action == "retry":
        _retry(step, backfill, current)
    elif backfill.ended_at or backfill.cancelled:
        raise ConflictError(f"Backfill {backfill.id} is over already.")
    elif command.action == "cancel":
        step.changes.update(backfill, cancelled=True, paused=False)
        stored.drop_waiting(step.tx, backfill.id, "cancelled")
        for record in runs.of_backfill(step.tx, backfill.id, ACTIVE):
            run = step.run_named(record.dag_id, record.run_id)
            # One that is held up, as by depends_on_past, would otherwise keep the backfill from ever ending.
            if record.state is RunState.QUEUED or all(task.state is TaskState.NONE for task in run.unfinished):
                repairs.mark_run(step.turn, run, RunState.FAILED)
    else:
        step.changes.update(
            backfill, paused=command.action == "pause", despite_pause=step.state.dags[found.dag_id].paused
        )
    step.tend(backfill.dag_id)


def tend(step: Step, dag: Dag) -> None:
    """Start as many of its dates as it has room for, and end it when there is nothing left."""
    if not (backfill := step.state.backfills.get(dag.dag_id)):
        return
    under_way = sum(run.record.backfill == backfill.id for run in step.state.active[dag.dag_id].values())
    held = backfill.paused or dag.problem or (dag.paused and not backfill.despite_pause) or step.state.limits.stopping
    room = 0 if held else backfill.max_active_runs - under_way
    items = stored.waiting(step.flushed(), backfill.id, max(room, 1))
    for item in items[: max(room, 0)]:
        _start(step, dag, backfill, item)
        step.tend(dag.dag_id)
    if not items and not under_way:
        step.changes.update(backfill, ended_at=step.now)
        del step.state.backfills[dag.dag_id]
        step.actions.notices.append(BackfillEnded(backfill, stored.progress(step.flushed(), backfill)))


def _start(step: Step, dag: Dag, backfill: Backfill, item: BackfillItem) -> None:
    existing = runs.in_place_of(step.flushed(), dag.dag_id, item.interval)
    # A date that is being retried has this backfill's own failed run.
    reprocess = Reprocess.FAILED if existing and existing.backfill == backfill.id else backfill.reprocess
    if existing and (why := plans.why_left_alone(step.tx, existing, backfill.task_ids, reprocess)):
        step.changes.update(item, left_alone=why)
        return
    try:
        record = _again(step, dag, backfill, existing, reprocess) if existing else _new(step, dag, backfill, item)
    except WindwardError as error:
        step.changes.update(item, left_alone=str(error))
        return
    step.changes.update(record, backfill=backfill.id)
    step.changes.update(item, run=record.id)


def _new(step: Step, dag: Dag, backfill: Backfill, item: BackfillItem) -> Run:
    run = create_run(step, dag, planning.backfill_run(dag, item.interval, backfill.conf, step.now))
    for task in [each for each in run if backfill.task_ids and each.spec.task_id not in backfill.task_ids]:
        task.move(step.turn, TaskState.REMOVED, Reason(Why.NOT_IN_BACKFILL))
    run.recount()
    return run.record


def _again(step: Step, dag: Dag, backfill: Backfill, record: Run, reprocess: Reprocess) -> Run:
    run = step.run_named(dag.dag_id, record.run_id)
    if run.record.graph != dag.graph and not any(task.launch for task in run):
        run = on_latest_graph(step, run)
    again = plans.again_in_backfill([task.record for task in run], run.graph, backfill.task_ids, reprocess, new=False)
    if backfill.conf:
        step.changes.update(run.record, conf=backfill.conf)
    repairs.clear(step.turn, run, members(run, (PlannedTask(each.task_id, each.map_index) for each in again)))
    revive(step, run)
    return run.record


def _retry(step: Step, backfill: Backfill, current: Backfill | None) -> None:
    if current and current is not backfill:
        raise _under_way(current)
    if not stored.requeue_failed(step.tx, backfill.id):
        raise ConflictError(f"Backfill {backfill.id} has no failed runs.")
    paused = step.state.dags[backfill.dag_id].paused
    step.changes.update(backfill, ended_at=None, cancelled=False, paused=False, despite_pause=paused)
    step.state.backfills[backfill.dag_id] = backfill


def _under_way(other: Backfill) -> ConflictError:
    return ConflictError(f"DAG {other.dag_id!r} already has backfill {other.id} under way. Wait for it, or cancel it.")
