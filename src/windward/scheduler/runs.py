"""Makes runs, starts them, and clears up after them."""

import logging
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import msgspec

from windward import timetables
from windward.engine import past, run_creation
from windward.engine.run import ActiveRun
from windward.model.errors import WindwardError
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Backfill, Dag
from windward.model.schedules import Continuous, Interval
from windward.model.states import RunState, RunType
from windward.protocol.commands import TriggerDagRun
from windward.protocol.jobs import RunInfo
from windward.queries import lookups
from windward.queries.task_api import run_info
from windward.scheduler import backfills, load_delays, tasks
from windward.scheduler.assets import events, filters, partitions
from windward.scheduler.creation import create_run
from windward.scheduler.messages import DagChanged, RunEnded
from windward.scheduler.step import Role, Step
from windward.store import runs as stored

log = logging.getLogger(__name__)

#: A test does not wait for a date in the future.
_END_OF_TIME = datetime.max.replace(tzinfo=UTC)


def trigger(step: Step, command: TriggerDagRun) -> RunInfo:
    tasks.check_sender(step, command.launch)
    dag = step.state.dag(command.dag_id)
    run = run_creation.manual_run(dag, command, step.now)
    if step.role is not Role.TEST:
        run_creation.check_allowed(dag, run)
    if (
        command.logical_date is None
        and run.logical_date
        and stored.by_logical_date(step.flushed(), dag.dag_id, run.logical_date)
    ):
        # Two triggers within one second are two runs, though Airflow 2 dates a run to the second.
        exact = msgspec.structs.replace(command, keep_microseconds=True)
        run = run_creation.manual_run(dag, exact, _unused(step, dag, step.now))
    lookups.check_run_is_new(step.flushed(), dag.dag_id, run.run_id, run.logical_date)
    run.conf = step.encrypt_if_secret(run.conf, command.secrets)
    run.note = step.stored_note(run, run.note)
    run.triggered_by = step.actor
    create_run(step, dag, run)
    run.reason = run_creation.blocking_reason(run, dag, None, 0, step.now) or Reason(ReasonCode.STOPPING)
    step.tend(dag.dag_id)
    step.state.to_consult[dag.dag_id] = None
    return run_info(run)


def plan_next_run(step: Step, dag: Dag) -> None:
    step.changes.update(dag, next_interval=_next(step, dag))
    step.state.to_consult[dag.dag_id] = None


def tend(step: Step, dag: Dag) -> None:
    """Make the runs that are due, start those that may start, and set the alarm for the next that will."""
    wake_at: list[datetime | None] = []
    if step.role is Role.SERVER and not (dag.paused or dag.problem or step.state.limits.stopping):
        try:
            wake_at += _make_due_runs(step, dag), _make_partition_runs(step, dag)
        except WindwardError as error:
            step.changes.update(dag, problem=str(error))
            step.actions.loads.add(dag.path)
    if dag.paused:
        load_delays.forget(step, dag)
    backfills.tend(step, dag)
    wake_at += _start_queued_runs(step, dag)
    if when := min(filter(None, wake_at), default=None):
        step.state.alarms.set(dag.dag_id, when)


def review_later_runs(step: Step) -> None:
    """Tend each DAG in which a run that keeps an earlier one queued has come to a halt."""
    for dag_id, later in step.state.later_runs.items():
        if any(map(past.only_waits_for_other_runs, later)):
            step.state.untended[dag_id] = None


def _start_queued_runs(step: Step, dag: Dag) -> list[datetime]:
    """Start the runs that may start, oldest first, and return the times at which others are due."""
    active = sorted(step.state.active[dag.dag_id].values(), key=lambda run: run_creation.start_order(run.record))
    backfill_of = {run: run_creation.backfill_of(run.record, step.state.backfills) for run in active}
    # Each backfill has its own max_active_runs, and so have the runs of none.
    running: dict[Backfill | None, list[ActiveRun]] = defaultdict(list)
    for run in active:
        if run.record.state is RunState.RUNNING:
            running[backfill_of[run]].append(run)
    now = _END_OF_TIME if step.role is Role.TEST else step.now
    due_times: list[datetime] = []
    full: set[Backfill | None] = set()
    step.state.later_runs.pop(dag.dag_id, None)
    for run in [run for run in active if run.record.state is RunState.QUEUED]:
        backfill = backfill_of[run]
        peers = running[backfill]
        reason = run_creation.blocking_reason(run.record, dag, backfill, len(peers), now)
        if reason and reason.code in (ReasonCode.MAX_ACTIVE_RUNS, ReasonCode.BACKFILL_FULL) and backfill not in full:
            if _make_room(step, run, peers, reason):
                reason = None
            else:
                full.add(backfill)
        if not reason:
            run.start(step.turn)
            peers.append(run)
            continue
        step.changes.update(run.record, reason=reason)
        if reason.until:
            due_times.append(reason.until)
    return due_times


def _make_room(step: Step, run: ActiveRun, running: list[ActiveRun], at_limit: Reason) -> bool:
    """Queue later runs that only wait, and take them out of `running`, if that lets `run` start.

    Otherwise a run that is cleared would wait for a place which is held by a run that depends on it.
    """
    assert at_limit.limit is not None
    place = run_creation.start_order(run.record)
    waiting, working = [], []
    for other in running:
        if run_creation.start_order(other.record) < place:
            continue
        if past.only_waits_for_other_runs(other):
            waiting.append(other)
        else:
            working.append(other)
    needed = len(running) - at_limit.limit + 1
    if len(waiting) < needed:
        if working:
            step.state.later_runs.setdefault(run.record.dag_id, []).extend(working)
        return False
    for other in waiting[-needed:]:
        other.make_way(step.turn, at_limit)
        running.remove(other)
    return True


def ended(step: Step, run: ActiveRun) -> None:
    dag = step.state.dags[run.record.dag_id]
    step.state.active[dag.dag_id].pop(run.record.id, None)
    step.state.alarms.cancel(run)
    if not run.families and run.record.state is RunState.SUCCESS:  # Only the DAG knows which of its dates is why.
        step.changes.update(
            run.record, reason=run_creation.no_tasks_reason(run.record, dag, run.graph) or run.record.reason
        )
    step.state.previous_successes.pop(dag.dag_id, None)
    step.tend(dag.dag_id)
    step.actions.notices.append(RunEnded(run.record))
    filters.follow_run(step, run.record)
    if (limit := dag.spec.max_consecutive_failed_runs) and run.record.state is RunState.FAILED and not dag.paused:
        latest = stored.list_runs(step.flushed(), dag.dag_id, limit=limit)
        if len(latest) == limit and all(each.state is RunState.FAILED for each in latest):
            step.changes.update(dag, paused=True, pause_reason=f"its last {limit} runs failed")
            step.actions.notices.append(DagChanged(dag, "paused"))


def _make_due_runs(step: Step, dag: Dag) -> datetime | None:
    """Returns when to look again, unless that depends on an event."""
    active = step.state.active[dag.dag_id]
    # Bounded, so that a long stretch of dates which need no run cannot hold up other DAGs.
    for _ in range(dag.spec.max_active_runs + 1):
        due = dag.next_interval if dag.next_interval and dag.next_interval.due <= step.now else None
        by_assets = events.condition_is_met(step, dag) and run_creation.allows_run_type(dag, RunType.ASSET_TRIGGERED)
        if not (due or by_assets):
            return dag.next_interval.due if dag.next_interval else None
        run_type = RunType.ASSET_TRIGGERED if by_assets else RunType.SCHEDULED
        if run_creation.creation_blocking_reason(
            dag, run_type, (run.record for run in active.values()), step.state.backfills, step.now
        ):
            return None
        if _is_stale(step, dag):
            step.actions.loads.add(dag.path)
            load_delays.load_requested(step, dag)
            return None
        if by_assets:
            _make_asset_run(step, dag)
        elif due and not make_scheduled_run(step, dag, due):
            return None
    return step.now


def _make_partition_runs(step: Step, dag: Dag) -> datetime | None:
    if not (complete := partitions.complete(step, dag)):
        return None
    if _is_stale(step, dag):
        step.actions.loads.add(dag.path)
        return None
    partitions.make_runs(step, dag, complete)
    return step.now if len(complete) == partitions.RUNS_PER_STEP else None


def make_scheduled_run(step: Step, dag: Dag, planned: Interval) -> bool:
    """Make or complete the run, and move the schedule on. Return False if a backfill's run must end first."""
    # Without catch-up, time may have passed the planned run by.
    timing = dag.spec.timing
    interval = planned if timing.catchup and not isinstance(timing.schedule, Continuous) else _next(step, dag)
    if not interval or interval.end > step.now:
        interval = planned
    existing = stored.for_interval(step.with_runs_of(dag.dag_id), dag.dag_id, interval)
    if not existing:
        create_run(step, dag, run_creation.scheduled_run(dag, interval, step.now))
    elif not backfills.complete_run(step, dag, existing):
        return False
    step.changes.update(dag, last_interval=interval)
    plan_next_run(step, dag)
    return True


def _make_asset_run(step: Step, dag: Dag) -> None:
    last_event_at, sources = events.pending_summary(step, dag)
    run = run_creation.asset_run(dag, _unused(step, dag, last_event_at), sources, step.turn.new_id()[:8], step.now)
    create_run(step, dag, run)
    events.consume(step, dag, run)


def _next(step: Step, dag: Dag) -> Interval | None:
    if not run_creation.allows_run_type(dag, RunType.SCHEDULED):
        return None
    try:
        return load_delays.next_delayed(step, dag) or timetables.next_run(dag.spec.timing, dag.last_interval, step.now)
    except (ArithmeticError, ValueError, LookupError) as error:
        log.exception("The schedule of DAG %s cannot be followed", dag.dag_id)
        step.changes.update(dag, problem=f"its schedule cannot be followed ({error})")
        return None


def _is_stale(step: Step, dag: Dag) -> bool:
    loaded_at = step.loaded_at.get(dag.path)
    limit = timedelta(seconds=step.settings.scheduler.min_file_process_interval)
    return loaded_at is None or step.now - loaded_at > limit


def _unused(step: Step, dag: Dag, moment: datetime) -> datetime:
    """The first logical date from `moment` on that no run of the DAG has."""
    while stored.by_logical_date(step.with_runs_of(dag.dag_id), dag.dag_id, moment):
        moment += timedelta(microseconds=1)
    return moment
