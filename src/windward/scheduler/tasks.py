"""Launches task instances, and handles the reports and requests of their processes."""

import copy
import functools
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from windward.engine import attempts, trigger_rules
from windward.engine.run import reevaluate
from windward.engine.state import ActiveInstance, CheckPreviousRun, is_in_removed_iteration
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Run
from windward.model.spec import SKIP_KEY
from windward.model.states import RunState, TaskState
from windward.protocol import reports
from windward.protocol.jobs import ClearedXCom, RunInfo, RunTask
from windward.protocol.task_api import ClaimScratch, OffloadedValue, PushXCom, SetState, StateValue
from windward.protocol.wire import Secrets
from windward.protocol.worker_api import Claim, RequiredFiles
from windward.queries import lookups
from windward.queries.formatting import time_span
from windward.queries.task_api import run_info, task_info
from windward.scheduler import callbacks, event_stream, launches, waits
from windward.scheduler.assets import events
from windward.scheduler.messages import TaskEnded
from windward.scheduler.step import Step
from windward.secrets.masking import Masker
from windward.store import dags, runs, state_stores, xcoms


def launch(step: Step, task: ActiveInstance, cached_run_info: Callable[[Run], RunInfo]) -> None:
    """Launch a task instance that has got its slots."""
    # As in Airflow, a retry and a rescheduled sensor start without XComs, while a deferred task keeps its own.
    if task.attempt and (not task.wait or task.attempt.state is TaskState.UP_FOR_RESCHEDULE):
        tx = step.tx_for_xcoms_of(task.record.key)
        if step.settings.core.has_xcom_backend:
            references = xcoms.references_of(tx, task.record.key)
            cleared = [ClearedXCom(key, row.value, row.secrets) for key, row in references if key != SKIP_KEY]
            task.cleared_xcoms = [*task.cleared_xcoms, *cleared]
        xcoms.clear(tx, task.record.key)
    step.state.launches[attempts.launch(step.effects, task).id] = task
    executor = launches.executor_of(step, task)
    if executor is ExecutorName.LOCAL:
        launches.run_locally(step, _build_job(step, task, cached_run_info(task.run.record)))
    else:
        launches.offer(step, task, executor)


def close_launch(step: Step, launch: str) -> None:
    """Forget a launch whose process has exited, and release its lease and its slots."""
    launches.release_lease(step, launch)
    if task := step.state.launches.pop(launch, None):
        attempts.close_launch(step.effects, task)
        step.state.limits.update(task)


def on_claim(step: Step, claim: Claim) -> tuple[RunTask, RequiredFiles] | None:
    """Give an offered launch to the first worker that claims it, which may claim it again. Others get None."""
    state = step.state
    lease, task = state.leases.get(claim.launch), _current_task(step, claim.launch)
    if not lease or lease.holder not in (None, claim.holder) or lease.serial:
        return None
    if not task or state.dags[task.run.record.dag_id].path not in state.files:
        if not lease.holder:  # A claimed launch may have a process, which only its worker knows.
            on_interrupted(step, reports.Interrupted(claim.launch, "its file is gone", planned=True))
        return None
    step.changes.update(lease, holder=claim.holder)
    _set_reason(step, task, Reason(ReasonCode.STARTING))
    launches.send_offer(step, task, lease)
    dag = state.dags[task.run.record.dag_id]
    return _build_job(step, task, run_info(task.run.record)), RequiredFiles.of(state.files[dag.path], dag.spec)


def on_offer_delayed(step: Step, report: reports.OfferDelayed) -> None:
    """Record why no worker has claimed a launch yet."""
    task = _current_task(step, report.launch)
    if task and not step.state.leases[report.launch].holder:
        detail = step.masker.mask(report.reason.detail)[: reports.MAX_IN_REASON]
        _set_reason(step, task, replace(report.reason, detail=detail))


def on_offer_revoked(step: Step, revoked: reports.OfferRevoked) -> None:
    """End a launch that its executor cannot get started, unless a worker has claimed it meanwhile."""
    lease, report = step.state.leases.get(revoked.launch), revoked.report
    if not lease or lease.holder:
        return
    if not isinstance(report, reports.Interrupted) and report.failure:
        report = replace(report, failure=report.failure.masked(step.masker.mask))
    if isinstance(report, reports.Finished):
        on_finished(step, report)
    else:
        on_interrupted(step, report)


def on_started(step: Step, report: reports.Started) -> None:
    if task := _current_task(step, report.launch):
        attempts.start(step.effects, task, report)
        task.cleared_xcoms = ()
        if report.snapshot:
            dags.put_snapshot(step.unflushed_tx, report.snapshot, step.now)


def on_rendered(step: Step, report: reports.Rendered) -> None:
    if task := _current_task(step, report.launch):
        runs.put_rendering(step.batch, task.record.key, report.content)


def on_sensor_sleep(step: Step, report: reports.SensorSleeping) -> None:
    """Free the slot of a sensor that sleeps between pokes, or take it back when the sensor wakes."""
    task = _current_task(step, report.launch)
    if not task:
        return
    reason = None
    if report.interval is not None:
        reason = Reason(ReasonCode.SENSOR_SLEEPING, detail=time_span(report.interval))
        if report.interval >= reports.MIN_POKE_REPORTED:
            reason = replace(reason, since=step.now, until=step.now + report.interval)
    _set_reason(step, task, reason)


def on_suspended(step: Step, report: reports.Suspended) -> None:
    """Handle a task that has deferred, rescheduled itself or asked for input, and whose process has exited."""
    task = _current_task(step, report.launch)
    if task:
        pool = step.state.pools.get(task.spec.pool)
        if pool and pool.include_deferred and report.state is not TaskState.UP_FOR_RESCHEDULE:
            report = replace(report, holds_slots=True)
        _store_secrets_of_keys(step, task, report.secrets)
        waits.suspend(step, task, report)
    close_launch(step, report.launch)
    if task:
        waits.register(step, task)


def on_finished(step: Step, report: reports.Finished) -> TaskState | None:
    """Store an attempt's result, XComs and asset events. Return the task's new state, or None for a stale report."""
    state = None
    if task := _current_task(step, report.launch):
        _store_secrets_of_keys(step, task, report.secrets)
        for key, value in report.xcoms.items():
            put_xcom(step, task, key, value, report.secrets)
        if report.outcome is reports.Outcome.SUCCESS:
            for event in report.events:
                events.emit(step, task, event, report.secrets)
        state = attempts.finish(step.effects, task, report)
        if report.failure and not report.runs_callbacks:
            event_stream.task_ended_outside(step, task)
        _notify_if_retrying(step, task)
    if not report.runs_callbacks:
        close_launch(step, report.launch)
    return state


def on_interrupted(step: Step, report: reports.NotStarted | reports.Interrupted) -> None:
    """Handle a launch of a task or a callback that ended without a result."""
    task = _current_task(step, report.launch)
    if task:
        attempts.relaunch(step.effects, task, report)
        event_stream.task_ended_outside(step, task)
        _notify_if_retrying(step, task)
    if isinstance(report, reports.Interrupted):
        callbacks.requeue(step, report.launch)
    else:
        callbacks.finish(step, report.launch, report.failure)
        if task:  # Its file may have changed or broken since it was last parsed.
            step.actions.files_to_parse.add(step.state.dags[task.run.record.dag_id].path)
    close_launch(step, report.launch)


def on_callbacks_done(step: Step, report: reports.CallbacksDone) -> None:
    callbacks.add_deadlines(step, report)
    callbacks.finish(step, report.launch, report.failure)
    if not _current_task(step, report.launch):
        close_launch(step, report.launch)


def on_task_finished(step: Step, task: ActiveInstance) -> None:
    """Clean up after a task instance that has reached a terminal state, and wake tasks that depend on its past."""
    run = task.run.record
    step.state.timers.cancel(task)
    if task.state is TaskState.REMOVED:  # Keep its result out of the mapped task's collected results.
        xcoms.clear(step.tx_for_xcoms_of(task.record.key), task.record.key)
        if is_in_removed_iteration(task.record):  # If the loop reaches it again, it has other input.
            state_stores.delete(step.unflushed_tx, task.record.key, None)
    elif task.state is TaskState.SUCCESS and step.settings.state_store.clear_on_success:
        state_stores.delete(step.unflushed_tx, task.record.key, None)
    blocked = step.state.runs.blocked_by_past[run.dag_id].pop((run.id, task.spec.task_id), {})
    step.effects.pending += map(CheckPreviousRun, blocked)
    step.actions.notices.append(TaskEnded(run, task.record, task.attempt))


def check_depends_on_past(step: Step, effect: CheckPreviousRun) -> None:
    """Read the previous run, and either let a task instance proceed or record which task it waits for.

    The same is done for the pending effects that follow and are about the same run, so that they share the queries.
    """
    run, pending = effect.task.run.record, step.effects.pending
    tasks = [effect.task]
    while pending and isinstance(pending[0], CheckPreviousRun) and pending[0].task.run is effect.task.run:
        tasks.append(pending[0].task)
        pending.popleft()
    tasks = list(filter(_waits_for_past, tasks))
    if not tasks:
        return
    blocked = step.state.runs.blocked_by_past[run.dag_id]
    if step.state.bulk.holds(run.dag_id):  # The previous run may be about to change. Check again at the end.
        for task in tasks:
            task.set_reason(step.effects, Reason(ReasonCode.BULK_COMMAND))
            blocked.setdefault((run.id, ""), {})[task] = None
        return
    scheduled_only = step.state.dags[run.dag_id].spec.timing.catchup
    previous = runs.previous_run(step.tx, run, scheduled_only=scheduled_only) if run.logical_date else None
    required = {task_id for task in tasks for task_id in trigger_rules.required_in_previous_run(task)}
    states = runs.task_states(step.tx, previous.id, required) if previous else {}
    ran_before = functools.cache(lambda task_id: runs.task_ran_before(step.tx, run, task_id))
    for task in filter(_waits_for_past, tasks):  # One that proceeds can decide another.
        if previous:
            task_id = task.spec.task_id
            known = trigger_rules.PreviousRun(previous, states, task_id in states or ran_before(task_id))
            if blocker := trigger_rules.check_previous_run(task, known):
                task.set_reason(step.effects, Reason(ReasonCode.PREVIOUS_RUN, previous.run_id, blocker))
                blocked.setdefault((previous.id, blocker), {})[task] = None
                continue
        task.past_is_met = True
        reevaluate(step.effects, task)


def _waits_for_past(task: ActiveInstance) -> bool:
    if task.run.record.state is not RunState.RUNNING:  # The run was preempted, and is checked again when it restarts.
        return False
    return task.state is TaskState.NONE and not task.past_is_met and task in task.run.unfinished


def check_sender(step: Step, launch: str | None) -> None:
    """Raise if a command comes from a task process that has been replaced. Users and callbacks always pass."""
    if launch and launch not in step.state.callbacks.running:
        _writable_task(step, launch)


def push_xcom(step: Step, request: PushXCom) -> None:
    put_xcom(step, _writable_task(step, request.launch), request.key, request.value, request.secrets, request.offloaded)


def put_xcom(
    step: Step,
    task: ActiveInstance,
    key: str,
    value: bytes,
    sender_secrets: Iterable[str],
    offloaded: OffloadedValue | None = None,
) -> None:
    """Store an XCom, together with the secrets that occur in its key or its value."""
    task_key, serial = task.record.key, step.state.counters.next_id()
    step.add_work(kib=len(value) // 1024)
    if offloaded:  # The value was searched for secrets when its file was written.
        secrets = sorted({*step.secrets_in(key.encode(), sender_secrets), *offloaded.secrets})
        xcoms.put(step.tx_for_xcoms_of(task_key), task_key, key, value, serial, step.now, secrets, offloaded)
    else:
        secrets = step.secrets_in(key.encode() + b"\n" + value, sender_secrets)
        xcoms.put_in_batch(
            step.unflushed_tx, step.batch, xcoms.NewXCom(task_key, key, value, serial, step.now, secrets)
        )


def claim_scratch(step: Step, request: ClaimScratch) -> str:
    """Return the path of a run's scratch folder, and record it so that it is deleted with the run."""
    run = lookups.get_run(step.tx, request.dag_id, request.run_id)
    return runs.claim_scratch_folder(step.tx, run.id, step.settings.scratch_root)


def set_state_value(step: Step, request: SetState) -> None:
    """Set or delete a value in the state store of a task instance or an asset."""
    check_sender(step, request.launch)
    owner = state_stores.owner_of(step.tx, request.scope)
    if not owner:
        return  # A callback can outlive its run, and then nothing could read the value.
    if request.key is None or request.value is None:
        state_stores.delete(step.tx, owner, request.key)
    else:
        value = StateValue(request.value, step.secrets_in(request.value, request.secrets))
        state_stores.put(step.tx, owner, request.key, value, step.now, _expiry(step.now, request.retention))


def _store_secrets_of_keys(step: Step, task: ActiveInstance, secrets: Secrets) -> None:
    """Store a launch's secrets with the XComs whose keys hold them. It may have pushed one before it masked it."""
    if secrets:
        masker = Masker(secrets)
        for key in xcoms.keys_of(step.tx_for_xcoms_of(task.record.key), task.record.key):
            if found := masker.found_in(key.encode()):
                xcoms.add_secrets(step.unflushed_tx, task.record.key, key, found)


def _current_task(step: Step, launch: str) -> ActiveInstance | None:
    """Return the launch's task instance, unless a result, a clear or a mark has made the launch stale."""
    task = step.state.launches.get(launch)
    return task if task and task.in_flight else None


def _writable_task(step: Step, launch: str) -> ActiveInstance:
    """Return the task instance for which a launch may write: while it runs, and then from its callbacks."""
    task = step.state.launches.get(launch)
    if not task or not (task.in_flight or launch in step.state.callbacks.running):
        raise WindwardError(reports.STALE_LAUNCH)
    return task


def _set_reason(step: Step, task: ActiveInstance, reason: Reason | None) -> None:
    """Set the reason of a launched task, which also decides the slots that it holds."""
    task.set_reason(step.effects, reason)
    step.state.limits.update(task)


def _build_job(step: Step, task: ActiveInstance, run: RunInfo) -> RunTask:
    assert task.launch
    assert task.attempt
    code = launches.dag_code(step, run.dag_id, loads_plugins=True)
    libraries = step.state.dag_index.task_libraries.get(run.dag_id, {}).get(task.spec.task_id)
    if libraries and not code.plugins:  # A listener runs before the task, and could affect its imports.
        code = replace(code, task_libraries=libraries)
    return RunTask(
        id=task.launch.id,
        code=code,
        log=task.attempt.log,
        run=run,
        previous_success=launches.previous_success(step, task.run.record),
        task=replace(task_info(task.record), state=TaskState.RUNNING, started_at=task.attempt.started_at),
        resume=waits.resume_info(step, task.wait) if task.wait else None,
        cleared_xcoms=list(task.cleared_xcoms),
    )


def _notify_if_retrying(step: Step, task: ActiveInstance) -> None:
    if task in task.run.unfinished and task.attempt and task.attempt.ended_at:
        step.actions.notices.append(TaskEnded(task.run.record, copy.copy(task.record), task.attempt))


def _expiry(now: datetime, retention: timedelta | None) -> datetime | None:
    if retention is None:
        return None
    try:
        return now + retention
    except OverflowError:  # It lies outside the range of datetime, in the future or in the past.
        return None if retention > timedelta(0) else now
