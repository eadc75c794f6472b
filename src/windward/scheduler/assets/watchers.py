"""Keeps an asset's watchers running for as long as an unpaused DAG waits for that asset, and stores what they find."""

from datetime import timedelta

import msgspec

from windward.logs.writer import WATCHER_LOG_FOLDER
from windward.model.ids import digest
from windward.model.records import Dag
from windward.model.spec import WatcherSpec
from windward.protocol.commands import AdvanceCursor
from windward.protocol.jobs import RunWatcher, StartTriggerer, Stop
from windward.protocol.reports import TriggerFired
from windward.scheduler import launches
from windward.scheduler.assets import events, filters
from windward.scheduler.messages import WatcherFailed
from windward.scheduler.step import Step
from windward.secrets.masking import Masker

RETRY_DELAY = timedelta(seconds=30)
MAX_PROBLEM_LENGTH = 1000


def start_and_stop(step: Step) -> None:
    """Start the watchers that are needed, stop the others, and delete the cursors of those that no DAG declares."""
    state = step.state
    watchers, cursors = state.watchers, state.assets.cursors
    if not step.mode.creates_runs or state.limits.stopping:
        return
    step.flush()  # Saving a DAG or a file marks the watchers as stale.
    if not watchers.is_stale:
        return
    watchers.is_stale = False
    needed = {job.id: job for job in _needed_jobs(step)}
    for job_id in watchers.running.keys() - needed.keys():
        if cursor := cursors.get(watchers.running.pop(job_id).watcher.key):
            step.changes.update(cursor, problem=None, problem_since=None)
        step.actions.stops.append(Stop(job_id, "it has changed, or no DAG waits for its asset", task_ended=False))
    watchers.retry_at = {job_id: when for job_id, when in watchers.retry_at.items() if when > step.now}
    for job_id in sorted(needed.keys() - watchers.running.keys() - watchers.retry_at.keys()):
        job = watchers.running[job_id] = needed[job_id]
        step.actions.triggers.append(job)
        cursor = filters.get_or_create_cursor(step, job.watcher.key, job.watcher.asset.uri)
        if not job.watcher.source:  # Unlike a built-in watcher, a user's trigger does not report that it works again.
            step.changes.update(cursor, problem=None, problem_since=None)
    declared = {watcher.key for dag_id in state.dag_index.with_watchers for watcher in state.dags[dag_id].spec.watchers}
    for cursor in list(cursors.values()):
        if not cursor.dag_id and cursor.id not in declared:
            filters.delete_cursor(step, cursor)


def advance_cursor(step: Step, report: AdvanceCursor) -> bool:
    """Store a watcher's new position and its events together. Return False if the position had already moved."""
    cursor = step.state.assets.cursors.get(report.key)
    if not cursor or cursor.position != report.old:
        return False
    for event in [events.validated_event(command) for command in report.events]:
        events.emit(step, None, event, report.secrets, watcher=cursor.id)
    step.changes.update(cursor, position=report.new)
    problem = report.problem and Masker(report.secrets, parent=step.masker).mask(report.problem)[:MAX_PROBLEM_LENGTH]
    filters.set_cursor_problem(step, cursor, problem)
    return True


def on_ended(step: Step, report: TriggerFired) -> None:
    """Handle a watcher that has ended while it was needed. One that failed starts again after a delay."""
    watchers = step.state.watchers
    job = watchers.running.pop(report.wait, None)
    if not job:
        return
    if not report.event:  # The watcher was stopped, and became needed again while it was stopping.
        watchers.is_stale = True
        return
    watchers.retry_at[job.id] = step.now + RETRY_DELAY
    step.state.timers.set(job.watcher, step.now + RETRY_DELAY)
    error = step.masker.mask(msgspec.json.decode(report.event)["error"])
    if cursor := step.state.assets.cursors.get(job.watcher.key):
        step.changes.update(cursor, problem=error[:MAX_PROBLEM_LENGTH], problem_since=step.now)
    if step.settings.stores_logs_in_chunks(step.server is not None):
        log = f"what `windward db logs {job.log}` prints"
    else:
        log = str(step.settings.log_folder / job.log)
    step.actions.notices.append(WatcherFailed(job.host.dag_id, job.watcher.name, error, log))


def _needed_jobs(step: Step) -> list[RunWatcher]:
    """Return one job for each watcher that is needed, however many DAGs declare it."""
    jobs: dict[WatcherSpec, RunWatcher] = {}
    for dag_id in sorted(step.state.dag_index.with_watchers):
        dag = step.state.dags[dag_id]
        if dag.removed_at:
            continue
        host = StartTriggerer(launches.dag_code(step, dag_id), dag.spec.dialect, dag_id, dag.spec.watchers)
        for watcher in dag.spec.watchers:
            if watcher not in jobs and _has_active_consumer(step, dag, watcher):
                log = f"{WATCHER_LOG_FOLDER}/{digest(repr((watcher.asset.uri, watcher.name)))}.log"
                jobs[watcher] = RunWatcher(id=digest(repr((host, watcher))), host=host, log=log, watcher=watcher)
    return list(jobs.values())


def _has_active_consumer(step: Step, dag: Dag, watcher: WatcherSpec) -> bool:
    """Return whether an unpaused DAG consumes the watcher's events. For a built-in watcher, only `dag` counts."""
    if watcher.source:
        return not dag.paused
    dag_ids = {dag_id for key in watcher.asset.keys for dag_id in step.state.dag_index.consumers.get(key, ())}
    return any(not step.state.dags[dag_id].paused and not step.state.dags[dag_id].removed_at for dag_id in dag_ids)
