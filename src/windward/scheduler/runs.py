"""Creates, starts and ends DAG runs, and pauses DAGs. `engine.run_creation` makes the decisions."""

import functools
import json
import logging
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from windward import timetables
from windward.engine import assets, deadlines, run_creation
from windward.engine.clear_and_mark import mark_run
from windward.engine.run import set_run_timer
from windward.engine.state import ActiveRun
from windward.model.errors import WindwardError
from windward.model.plans import Selection
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Dag, Run, stored_secrets
from windward.model.schedules import Interval
from windward.model.spec import ParentTask
from windward.model.states import ACTIVE_RUN_STATES, RunState, RunType
from windward.protocol.commands import SetPaused, TriggerDagRun
from windward.protocol.jobs import RunInfo
from windward.queries import lookups, plans
from windward.queries.task_api import run_info
from windward.scheduler import audit, clear_and_mark, tasks
from windward.scheduler.assets import filters, partitions
from windward.scheduler.messages import DagChanged, RunEnded
from windward.scheduler.operation import Planning, SplitOperation, WorkPlan
from windward.scheduler.step import Budget, Step
from windward.store import runs
from windward.store.assets import events_by_id, pending_events

log = logging.getLogger(__name__)

PARTITION_RUNS_PER_STEP = 100
_END_OF_TIME = datetime.max.replace(tzinfo=UTC)


def create_run(step: Step, dag: Dag, run: Run) -> ActiveRun:
    """Store a new queued run with its task instances. Every run is created here, whatever caused it."""
    graph = step.get_graph(dag.graph)
    # Under the other dialect, the DAG may have given this run id to another date.
    if runs.by_run_id(step.tx_for_runs_of(dag.dag_id), dag.dag_id, run.run_id):
        run.run_id += f"_{_random_suffix(step)}"
    run.id = step.state.counters.next_id()
    run.reason = run.reason or step.reason_until_checked
    runs_to_average = max((deadline.runs[1] for deadline in graph.spec.alerts), default=0)
    run.alerts = deadlines.due_times(graph.spec.alerts, run, _recent_durations(step, dag, runs_to_average))
    instances = run_creation.create_instances(run, dag, graph)
    for record in (run, *instances):
        step.changes.add(record)
    active = step.state.runs.active[dag.dag_id][run.id] = ActiveRun(run, graph, instances)
    set_run_timer(step.effects, active)
    if run.logical_date:  # The new run may now be the previous run for a task that has `depends_on_past`.
        step.recheck_depends_on_past(dag.dag_id, after=run.logical_date)
    return active


def trigger(step: Step, command: TriggerDagRun) -> RunInfo:
    """Create a run that a user or a TriggerDagRunOperator asks for."""
    tasks.check_sender(step, command.launch)
    dag = step.state.get_dag(command.dag_id)
    if command.as_subdag:
        return run_info(_start_subdag(step, dag, command))
    run = run_creation.unique_manual_run(dag, command, step.now, functools.partial(_has_run_at, step, dag))
    if step.mode.checks_deployment:
        run_creation.check_allowed(dag, run)
    lookups.check_run_is_new(step.tx, dag.dag_id, run.run_id, run.logical_date)
    run.conf = step.encrypt_if_secret(run.conf, command.secrets)
    run.note = step.stored_note(run, run.note)
    run.triggered_by = step.actor
    run.reason = run_creation.blocking_reason(run, dag, None, 0, step.now)
    create_run(step, dag, run)
    step.mark_dirty(dag.dag_id)
    step.evaluate_timetable(dag.dag_id)
    return run_info(run)


def _start_subdag(step: Step, dag: Dag, command: TriggerDagRun) -> Run:
    """Create the run of a SubDagOperator's DAG. If it exists, let it continue, and rerun whatever failed in it."""
    task = step.state.launches.get(command.launch or "")
    if not task or dag.spec.parent != ParentTask(task.run.record.dag_id, task.record.task_id):
        raise WindwardError(
            f"DAG {dag.dag_id!r}, of {dag.path}, is not this task's SubDAG. Define it in only one file."
        )
    parent = task.run.record
    existing = runs.on_same_date(step.tx, dag.dag_id, parent)
    if not existing:
        run = run_creation.subdag_run(dag, parent, json.loads(command.conf), step.now)
        run.conf = step.encrypt_if_secret(run.conf, [*command.secrets, *stored_secrets(parent.conf)])
        create_run(step, dag, run)
        step.mark_dirty(dag.dag_id)
        return run
    if existing.state is RunState.FAILED:
        failed = Selection(dag_id=dag.dag_id, run_ids=[existing.run_id], only_failed=True, exclude_parentdag=True)
        clear_and_mark.clear_at_once(step, failed)
    active = step.get_run(dag.dag_id, existing.run_id)
    if active.record.state is RunState.FAILED:  # It was stopped, with no failed task.
        mark_run(step.effects, active, RunState.QUEUED)
    if active.record.state in ACTIVE_RUN_STATES:
        step.changes.update(active.record, run_type=run_creation.subdag_run_type(parent))
        clear_and_mark.release_subdag_run(step, active)
        clear_and_mark.reactivate(step, active)
    return active.record


def create_due_runs(step: Step, dag: Dag, is_spent: Budget) -> list[datetime]:
    """Create the runs that the DAG's timetable and asset events call for, and return the times to check again."""
    if dag.paused:
        step.changes.update(dag, parse_delay=None)
    if not step.mode.creates_runs or dag.paused or dag.problem or step.state.limits.stopping:
        return []
    try:
        times = [_create_scheduled_and_asset_runs(step, dag, is_spent), _create_partition_runs(step, dag, is_spent)]
    except WindwardError as error:
        step.changes.update(dag, problem=str(error))
        step.actions.files_to_parse.add(dag.path)
        return []
    return [when for when in times if when]


def start_queued_runs(step: Step, dag: Dag, is_spent: Budget) -> bool:
    """Start the DAG's queued runs that may start. Return False if the budget ran out first."""
    index = step.state.runs
    now = step.now if step.mode.waits_until_due else _END_OF_TIME
    active = index.active[dag.dag_id]
    has_ended = active.start(step.effects, dag, step.state.backfills.by_dag[dag.dag_id], now, is_spent)
    index.blockers.pop(dag.dag_id, None)
    if active.blockers:
        index.blockers[dag.dag_id] = active.blockers
    return has_ended


def hold_queued_runs(step: Step, dag: Dag) -> None:
    """Give a reason to the runs that have just been queued, in a DAG that a bulk command is changing."""
    step.state.runs.blockers.pop(dag.dag_id, None)
    for run in step.state.runs.active[dag.dag_id].values():
        if run.record.reason and run.record.reason.code in (ReasonCode.STOPPING, ReasonCode.BACKLOG):
            step.changes.update(run.record, reason=Reason(ReasonCode.BULK_COMMAND))


def plan_next_run(step: Step, dag: Dag) -> None:
    """Compute the DAG's next scheduled run. For a custom timetable, a runner does that after the commit."""
    step.add_work(statements=1)  # Evaluating a schedule costs about as much.
    try:
        step.changes.update(dag, next_interval=run_creation.next_interval(dag, step.now))
    except (ArithmeticError, ValueError, LookupError) as error:
        log.exception("The schedule of DAG %s cannot be followed", dag.dag_id)
        step.changes.update(dag, next_interval=None, problem=f"its schedule cannot be followed ({error})")
    if not run_creation.has_custom_timetable(dag):
        run_creation.drop_parse_delay_if_over(step.effects, dag, dag.next_interval)
    step.evaluate_timetable(dag.dag_id)


def on_run_finished(step: Step, run: ActiveRun) -> None:
    """Forget a run that has ended, release the events that waited for it, and apply the DAG's limit on failures."""
    record = run.record
    dag = step.state.dags[record.dag_id]
    step.state.runs.active[dag.dag_id].pop(record.id, None)
    step.state.runs.previous_successes.pop(dag.dag_id, None)
    step.state.timers.cancel(run)
    if not run.tasks and record.state is RunState.SUCCESS:
        step.changes.update(record, reason=run_creation.no_tasks_reason(record, dag, run.graph) or record.reason)
    step.mark_dirty(dag.dag_id)
    step.actions.notices.append(RunEnded(record))
    filters.on_producer_changed(step, record)
    fail_waiting_subdag_runs(step, record)
    limit = dag.spec.max_consecutive_failed_runs
    if limit and record.state is RunState.FAILED and not dag.paused and not dag.spec.parent:
        latest = runs.list_runs(step.tx, dag.dag_id, limit=limit)
        if len(latest) == limit and all(other.state is RunState.FAILED for other in latest):
            step.changes.update(dag, paused=True, pause_reason=f"its last {limit} runs failed")
            step.actions.notices.append(DagChanged(dag, "paused"))


def fail_waiting_subdag_runs(step: Step, ended: Run) -> None:
    """Fail the SubDAG runs that were cleared with a task of a run that has now ended without starting them."""
    for dag, task in _subdags(step, step.state.dags[ended.dag_id]):
        for run in list(step.state.runs.active[dag.dag_id].values()):
            if run.record.logical_date != ended.logical_date or not run_creation.waits_for_parent_task(run.record):
                continue
            mark_run(step.effects, run, RunState.FAILED)
            if run.record.state is RunState.FAILED:
                reason = Reason(ReasonCode.PARENT_ENDED, task.task_id, detail=task.dag_id)
                step.changes.update(run.record, reason=reason)
            else:  # Its teardowns must still run.
                clear_and_mark.release_subdag_run(step, run)


class PauseChange(SplitOperation[SetPaused]):
    """Pauses or unpauses DAGs. Unpausing can skip the runs that fell due meanwhile."""

    def subjects(self) -> set[str | type]:
        return set()  # A pause never waits for another command.

    def prepare(self) -> Planning:
        for dag_id in self.command.dag_ids:
            self.step.state.get_dag(dag_id)
        yield from ()
        return WorkPlan(items=list(range(len(self.command.dag_ids))))

    def apply(self, position: int, item: int) -> None:
        step, command = self.step, self.command
        dag = step.state.get_dag(command.dag_ids[item])
        if dag.paused and not command.paused:
            if command.catch_up != "as_specified":
                _skip_due_runs(step, dag, command)
            plan_next_run(step, dag)
        if command.paused or dag.paused:  # From now on its backfills follow its pause flag.
            for backfill in step.state.backfills.by_dag[dag.dag_id].values():
                step.changes.update(backfill, despite_pause=False)
        step.changes.update(dag, paused=command.paused, pause_reason=None)
        step.evaluate_timetable(dag.dag_id)
        step.mark_dirty(dag.dag_id)
        _pause_subdags(step, dag)
        audit.record(step, replace(command, dag_ids=[dag.dag_id]))


def _pause_subdags(step: Step, parent: Dag) -> None:
    """Give a DAG's SubDAGs, at any depth, its pause flag."""
    for dag, _ in _subdags(step, parent):
        step.changes.update(dag, paused=parent.paused, pause_reason=None)
        step.mark_dirty(dag.dag_id)
        _pause_subdags(step, dag)


def _subdags(step: Step, parent: Dag) -> Iterator[tuple[Dag, ParentTask]]:
    """Yield each direct SubDAG of a DAG, with the task that runs it."""
    for reference in parent.spec.references:
        dag = step.state.dags.get(reference.name) if reference.kind == "triggers" else None
        if dag and dag.spec.parent and dag.spec.parent.dag_id == parent.dag_id:
            yield dag, dag.spec.parent


def _skip_due_runs(step: Step, dag: Dag, command: SetPaused) -> None:
    """Move the schedule past the runs that are due, or past all but the latest."""
    keep_latest, latest = command.catch_up == "latest", command.latest_due
    if not run_creation.has_custom_timetable(dag):
        last = timetables.last_skipped(dag.spec.timing, dag.last_interval, step.now, keep_latest=keep_latest)
        step.changes.update(dag, last_interval=last)
    elif latest and (not dag.last_interval or latest.start > dag.last_interval.start):
        if keep_latest and (not dag.spec.timing.waits_for_assets or step.state.assets.pending[dag.dag_id].satisfy(dag)):
            _create_scheduled_run(step, dag, latest)
        step.changes.update(dag, last_interval=latest)


def _create_scheduled_and_asset_runs(step: Step, dag: Dag, is_spent: Budget) -> datetime | None:
    """Create the runs that are due, and return when to check again, unless that depends on an event."""
    state = step.state
    # The loop is bounded, so that a long stretch of dates which already have runs cannot delay other DAGs.
    for _ in range(dag.spec.max_active_runs + 1):
        assets_updated = state.assets.pending[dag.dag_id].satisfy(dag)
        run_type = run_creation.due_run_type(dag, step.now, assets_updated=assets_updated)
        if not run_type:
            # A run that is overdue waits for an asset event, and not for a time.
            return dag.next_interval.due if dag.next_interval and dag.next_interval.due > step.now else None
        active = (run.record for run in state.runs.active[dag.dag_id].values())
        if run_creation.creation_blocking_reason(dag, run_type, active, state.backfills.by_id, step.now):
            return None
        if _request_parse_if_stale(step, dag):
            if not dag.parse_delay:  # Do not extend an earlier delay that is still being caught up.
                run_creation.begin_parse_delay(step.effects, dag)
            return None
        if run_type is RunType.ASSET_TRIGGERED:
            _create_asset_run(step, dag)
        elif dag.next_interval and not _create_scheduled_run(step, dag, dag.next_interval):
            return None
        if is_spent():
            break
    return step.now


def _create_scheduled_run(step: Step, dag: Dag, planned: Interval) -> bool:
    """Create the run for a due interval, and advance the schedule. Return False if an existing run must end first."""
    try:
        interval = run_creation.interval_to_run(dag, planned, step.now)
    except (ArithmeticError, ValueError, LookupError):  # `plan_next_run` reports it below.
        interval = planned
    existing = runs.for_interval(step.tx_for_runs_of(dag.dag_id), dag.dag_id, interval)
    if not existing:
        run = create_run(step, dag, run_creation.scheduled_run(dag, interval, step.now))
        if dag.spec.timing.waits_for_assets:
            step.state.assets.pending[dag.dag_id].consume(step.changes, dag, run.record)
    elif excluded := plans.tasks_to_catch_up(step.tx, dag, existing):  # A backfill ran only some of its tasks.
        if existing.state in ACTIVE_RUN_STATES:
            return False
        clear_and_mark.rerun(step, dag, existing, excluded, backfill=None)
    step.changes.update(dag, last_interval=interval)
    plan_next_run(step, dag)
    return True


def _create_asset_run(step: Step, dag: Dag) -> None:
    pending = step.state.assets.pending[dag.dag_id]
    if dag.spec.timing.batches_events:
        events = pending_events(step.tx, dag.dag_id)
    else:
        events = events_by_id(step.tx, pending.for_next_run(dag)[0].event)
    # Cap the time at now, since the clock may have been set back after the event.
    last_event_at = min(max(event.created_at for event, _ in events), step.now)
    date = run_creation.unused_date(last_event_at, functools.partial(_has_run_at, step, dag))
    producers = [producer for _, producer in events if producer]
    run = run_creation.asset_run(dag, date, producers, _random_suffix(step), step.now)
    create_run(step, dag, run)
    pending.consume(step.changes, dag, run)


def _create_partition_runs(step: Step, dag: Dag, is_spent: Budget) -> datetime | None:
    """Create a run for each complete partition, and return `now` if more may be waiting.

    They are created even beyond `max_active_runs`, and queued, so that a key which comes again gets its own run.
    """
    complete = partitions.complete_partitions(step, dag, PARTITION_RUNS_PER_STEP)
    if not complete or _request_parse_if_stale(step, dag):
        return None
    run_of_event: dict[int, int] = {}
    for partition, events in complete:
        run = assets.partition_run(dag, partition, events, _random_suffix(step), step.now)
        create_run(step, dag, run)
        step.changes.update(partition, run=run.id, needs={})
        run_of_event |= {event.event: run.id for event in events}
        if is_spent():
            break
    partitions.mark_triggered(step, dag, run_of_event)
    return step.now if len(complete) == PARTITION_RUNS_PER_STEP or is_spent() else None


def _request_parse_if_stale(step: Step, dag: Dag) -> bool:
    """Ask for a new parse of the DAG's file, and return True, if the last one is too old to create a run from."""
    parsed_at = step.parsed_at.get(dag.path)
    max_age = timedelta(seconds=step.settings.scheduler.min_file_process_interval)
    if parsed_at and step.now - parsed_at <= max_age:
        return False
    step.actions.files_to_parse.add(dag.path)
    return True


def _has_run_at(step: Step, dag: Dag, logical_date: datetime) -> bool:
    return runs.by_logical_date(step.tx_for_runs_of(dag.dag_id), dag.dag_id, logical_date) is not None


def _recent_durations(step: Step, dag: Dag, count: int) -> list[timedelta]:
    """Return the durations of the DAG's latest `count` successful runs, newest first."""
    if not count:
        return []
    latest = runs.list_runs(step.tx, dag.dag_id, states=[RunState.SUCCESS], limit=count)
    return [run.ended_at - run.started_at for run in latest if run.started_at and run.ended_at]


def _random_suffix(step: Step) -> str:
    return step.effects.new_id()[:8]
