"""Keeps an asset's watchers running for as long as an unpaused DAG waits for that asset."""

from datetime import timedelta

import msgspec

from windward.logs.writer import WATCHER_LOG_FOLDER
from windward.model.ids import digest
from windward.model.spec import WatcherSpec
from windward.protocol.commands import AdvanceCursor
from windward.protocol.jobs import RunWatcher, StartTriggerer, Stop
from windward.protocol.reports import TriggerFired
from windward.scheduler import launches
from windward.scheduler.assets import cursors, events
from windward.scheduler.messages import WatcherFailed
from windward.scheduler.step import Role, Step
from windward.secrets.masking import Masker

REST_AFTER_FAILURE = timedelta(seconds=30)
MAX_PROBLEM_LENGTH = 1000


def review(step: Step) -> None:
    state = step.state
    if step.role is not Role.SERVER or state.limits.stopping:
        return
    step.flushed()
    if not state.watchers_due:
        return
    state.watchers_due = False
    wanted = {job.id: job for job in _wanted(step)}
    for key in state.running_watchers.keys() - wanted.keys():
        if seen := state.observations.get(state.running_watchers.pop(key).watcher.key):
            step.changes.update(seen, problem=None, problem_since=None)
        step.actions.stops.append(Stop(key, "it has changed, or no DAG waits for its asset", for_good=False))
    state.resting_watchers = {key: end for key, end in state.resting_watchers.items() if end > step.now}
    for key in sorted(wanted.keys() - state.running_watchers.keys() - state.resting_watchers.keys()):
        state.running_watchers[key] = wanted[key]
        step.actions.triggers.append(wanted[key])
        watcher = wanted[key].watcher
        seen = cursors.begun(step, watcher.key, watcher.asset.uri)
        if not watcher.source:  # A trigger does not say when it is well again.
            step.changes.update(seen, problem=None, problem_since=None)
    declared = {watcher.key for dag_id in state.with_watchers for watcher in state.dags[dag_id].spec.watchers}
    for seen in [each for each in state.observations.values() if not each.dag_id and each.id not in declared]:
        cursors.forget(step, seen)


def observe(step: Step, report: AdvanceCursor) -> bool:
    if not (seen := step.state.observations.get(report.key)) or seen.position != report.old:
        return False
    for emitted in [events.checked(each) for each in report.events]:
        events.emit(step, None, emitted, report.secrets, watcher=seen.id)
    step.changes.update(seen, position=report.new)
    problem = report.problem and Masker(report.secrets, within=step.masker).mask(report.problem)[:MAX_PROBLEM_LENGTH]
    cursors.set_problem(step, seen, problem)
    return True


def ended(step: Step, report: TriggerFired) -> None:
    if not (job := step.state.running_watchers.pop(report.wait, None)):
        return
    if not report.news:  # It was stopped, and wanted again before it had gone.
        step.state.watchers_due = True
        return
    step.state.resting_watchers[job.id] = step.now + REST_AFTER_FAILURE
    step.state.alarms.set(job.watcher, step.now + REST_AFTER_FAILURE)
    error = step.masker.mask(msgspec.json.decode(report.news)["error"])
    if seen := step.state.observations.get(job.watcher.key):
        step.changes.update(seen, problem=error[:MAX_PROBLEM_LENGTH], problem_since=step.now)
    in_pieces = step.settings.stores_logs_in_chunks(step.server is not None)
    log = f"what `windward db logs {job.log}` prints" if in_pieces else str(step.settings.log_folder / job.log)
    step.actions.notices.append(WatcherFailed(job.host.dag_id, job.watcher.name, error, log))


def _wanted(step: Step) -> list[RunWatcher]:
    """Each once, however many DAGs declare it."""
    state, found = step.state, dict[WatcherSpec, RunWatcher]()
    for dag in [state.dags[each] for each in sorted(state.with_watchers) if not state.dags[each].removed_at]:
        host = StartTriggerer(launches.code_of(step, dag.dag_id), dag.spec.dialect, dag.dag_id, dag.spec.watchers)
        for watcher in dag.spec.watchers:
            waiting = [each for key in watcher.asset.keys for each in state.consumers.get(key, ())]
            consumers = [dag] if watcher.source else [state.dags[each] for each in waiting]
            if watcher not in found and any(not (each.paused or each.removed_at) for each in consumers):
                log = f"{WATCHER_LOG_FOLDER}/{digest(repr((watcher.asset.uri, watcher.name)))}.log"
                found[watcher] = RunWatcher(id=digest(repr((host, watcher))), host=host, log=log, watcher=watcher)
    return list(found.values())
