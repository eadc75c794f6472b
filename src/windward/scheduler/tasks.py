"""Launches tasks, and takes their reports."""

import copy
import functools
from collections.abc import Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from windward.engine import attempts, past
from windward.engine.state import ActiveInstance
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import Run
from windward.model.states import RunState, TaskState
from windward.protocol.commands import DropExpiredState
from windward.protocol.jobs import RunInfo, RunTask
from windward.protocol.reports import (
    MAX_IN_REASON,
    MIN_POKE_REPORTED,
    STALE_LAUNCH,
    CallbacksDone,
    Finished,
    Interrupted,
    NotStarted,
    OfferDelayed,
    OfferRevoked,
    Outcome,
    Rendered,
    SensorSleeping,
    Started,
    Suspended,
)
from windward.protocol.task_api import ClaimScratch, OffloadedValue, PushXCom, SetState, StateValue
from windward.protocol.worker_api import Claim, RequiredFiles
from windward.queries import lookups
from windward.queries.formatting import time_span
from windward.queries.task_api import run_info, task_info
from windward.scheduler import callbacks, launches, waits
from windward.scheduler.assets import events
from windward.scheduler.messages import TaskEnded
from windward.scheduler.step import Step
from windward.store import dags, runs, xcoms
from windward.store import state_stores as stored


def launch_ready(step: Step) -> None:
    about = functools.cache(lambda run: _about(step, run))
    for task in step.state.queue.admit(step.turn):
        record = task.record
        if task.attempt and (not task.wait or task.attempt.state is TaskState.UP_FOR_RESCHEDULE):
            xcoms.clear(step.tx, record.key)
        launch = attempts.launch(step.turn, task)
        step.state.launches[launch.id] = task
        if (executor := launches.executor_of(step, task)) is ExecutorName.LOCAL:
            launches.run_here(step, _job(step, task, *about(task.run.record)))
        else:
            launches.put_on_offer(step, task, executor)


def claimed(step: Step, bid: Claim) -> tuple[RunTask, RequiredFiles] | None:
    """The first node to ask gets it, and may ask again."""
    lease, task = step.state.leases.get(bid.launch), _owned_by(step, bid.launch)
    if not lease or lease.holder not in (None, bid.holder) or lease.serial:
        return None
    if not task or step.state.dags[task.run.record.dag_id].path not in step.state.files:
        if not lease.holder:  # Otherwise it may have a process by now, and only its holder can tell.
            cut_off(step, Interrupted(bid.launch, "its file is gone", planned=True))
        return None
    step.changes.update(lease, holder=bid.holder)
    task.explain(step.turn, Reason(ReasonCode.STARTING))
    step.state.limits.update(task)
    launches.tell_executor(step, task, lease)
    dag = step.state.dags[task.run.record.dag_id]
    return _job(step, task, *_about(step, task.run.record)), RequiredFiles.of(step.state.files[dag.path], dag.spec)


def delayed(step: Step, report: OfferDelayed) -> None:
    if (task := _owned_by(step, report.launch)) and not step.state.leases[report.launch].holder:
        task.explain(step.turn, replace(report.reason, detail=step.masker.mask(report.reason.detail)[:MAX_IN_REASON]))
        step.state.limits.update(task)


def recalled(step: Step, recall: OfferRevoked) -> None:
    if (lease := step.state.leases.get(recall.launch)) and not lease.holder:
        report = recall.report
        if not isinstance(report, Interrupted) and report.failure:
            report = replace(report, failure=report.failure.masked(step.masker.mask))
        if isinstance(report, Finished):
            finished(step, report)
        else:
            cut_off(step, report)


def started(step: Step, report: Started) -> None:
    if task := _owned_by(step, report.launch):
        attempts.start(step.turn, task, report)
        if report.snapshot:
            dags.put_snapshot(step.tx, report.snapshot, step.now)


def rendered(step: Step, report: Rendered) -> None:
    if task := _owned_by(step, report.launch):
        runs.put_rendering(step.tx, task.record.key, report.content)


def dozing(step: Step, report: SensorSleeping) -> None:
    if task := _owned_by(step, report.launch):
        reason = (
            None if report.interval is None else Reason(ReasonCode.SENSOR_SLEEPING, detail=time_span(report.interval))
        )
        if reason and report.interval and report.interval >= MIN_POKE_REPORTED:
            reason = replace(reason, since=step.now, until=step.now + report.interval)
        task.explain(step.turn, reason)
        step.state.limits.update(task)


def suspended(step: Step, report: Suspended) -> None:
    if task := _owned_by(step, report.launch):
        pool = step.state.pools.get(task.spec.pool)
        counts = bool(pool and pool.include_deferred) and report.state is not TaskState.UP_FOR_RESCHEDULE
        waits.suspend(step, task, replace(report, keeps_place=report.keeps_place or counts))
    close(step, report.launch)
    if task:
        waits.take_up(step, task)


def push_xcom(step: Step, request: PushXCom) -> None:
    put_xcom(step, _writable_by(step, request.launch), request.key, request.value, request.secrets, request.offloaded)


def claim_scratch(step: Step, request: ClaimScratch) -> str:
    run = lookups.get_run(step.flushed(), request.dag_id, request.run_id)
    return runs.claim_scratch_folder(step.tx, run.id, step.settings.scratch_root)


def finished(step: Step, report: Finished) -> TaskState | None:
    """Returns the task's new state, or None if the report came too late or a second time."""
    state = None
    if task := _owned_by(step, report.launch):
        for key, value in report.xcoms.items():
            put_xcom(step, task, key, value, report.secrets)
        for emitted in report.events if report.outcome is Outcome.SUCCESS else ():
            events.emit(step, task, emitted, report.secrets)
        state = attempts.finish(step.turn, task, report)
        _notice_retry(step, task)
    if not report.runs_callbacks:
        close(step, report.launch)
    return state


def cut_off(step: Step, report: NotStarted | Interrupted) -> None:
    if task := _owned_by(step, report.launch):
        attempts.relaunch(step.turn, task, report)
        _notice_retry(step, task)
        if isinstance(report, NotStarted):
            step.actions.loads.add(step.state.dags[task.run.record.dag_id].path)
    if isinstance(report, NotStarted):
        callbacks.done(step, report.launch, report.failure)
    else:
        callbacks.owe_again(step, report.launch)
    close(step, report.launch)


def closed(step: Step, report: CallbacksDone) -> None:
    callbacks.take_deadlines(step, report)
    callbacks.done(step, report.launch, report.failure)
    if not _owned_by(step, report.launch):
        close(step, report.launch)


def consult_past(step: Step, task: ActiveInstance) -> None:
    if task.state is not TaskState.NONE or task.past_allows or task not in task.run.unfinished:
        return
    run, task_id = task.run.record, task.spec.task_id
    if run.state is not RunState.RUNNING:  # It has made way for an earlier run, and asks again when it restarts.
        return
    scheduled_only = step.state.dags[run.dag_id].spec.timing.catchup
    previous = runs.previous_run(step.flushed(), run, scheduled_only=scheduled_only) if run.logical_date else None
    if previous:
        states = runs.task_states(step.tx, previous.id, past.watched_by(task))
        facts = past.Past(previous, states, task_id in states or runs.task_ran_before(step.tx, run, task_id))
        if obstacle := past.obstacle(task, facts):
            task.explain(step.turn, Reason(ReasonCode.PREVIOUS_RUN, previous.run_id, obstacle))
            waiting = step.state.held_by_past[run.dag_id].setdefault((previous.id, obstacle), [])
            if task not in waiting:
                waiting.append(task)
            return
    task.past_allows = True
    task.run.reconsider(step.turn, task)


def settled(step: Step, task: ActiveInstance) -> None:
    run = task.run.record
    step.state.alarms.cancel(task)
    if task.state is TaskState.REMOVED:  # Or whoever gathers the map's results would get this one too.
        xcoms.clear(step.tx, task.record.key)
    step.turn.need_past += step.state.held_by_past[run.dag_id].pop((run.id, task.spec.task_id), [])
    step.actions.notices.append(TaskEnded(run, task.record, task.attempt))


def check_sender(step: Step, launch: str | None) -> None:
    """Refuse a command from a process that has lost its task. Callbacks and people may always send one."""
    if launch and not callbacks.claimed_by(step, launch):
        _writable_by(step, launch)


def put_xcom(
    step: Step,
    task: ActiveInstance,
    key: str,
    value: bytes,
    secrets: Iterable[str],
    offloaded: OffloadedValue | None = None,
) -> None:
    # The start of an offloaded value has been searched already, with the rest of it.
    held = step.secrets_in(key.encode() if offloaded else b"%s\n%s" % (key.encode(), value), secrets)
    if offloaded:
        held = sorted({*held, *offloaded.secrets})
    xcoms.put(step.tx, task.record.key, key, value, step.state.counters.next_id(), step.now, held, offloaded)


def close(step: Step, launch: str) -> None:
    launches.end(step, launch)
    if task := step.state.launches.pop(launch, None):
        attempts.close(step.turn, task)
        step.state.limits.update(task)


def _writable_by(step: Step, launch: str) -> ActiveInstance:
    """The task that a launch may write for: while it runs, and then from its callbacks."""
    task = _owned_by(step, launch) or (callbacks.claimed_by(step, launch) and step.state.launches.get(launch))
    if not task:
        raise WindwardError(STALE_LAUNCH)
    return task


def _owned_by(step: Step, launch: str) -> ActiveInstance | None:
    task = step.state.launches.get(launch)
    return task if task and task.in_flight else None


def _about(step: Step, run: Run) -> tuple[RunInfo, RunInfo | None]:
    return run_info(run), launches.previous_success(step, run)


def _job(step: Step, task: ActiveInstance, run: RunInfo, previous_success: RunInfo | None) -> RunTask:
    assert task.launch
    assert task.attempt
    return RunTask(
        id=task.launch.id,
        code=launches.code_of(step, run.dag_id),
        log=task.attempt.log,
        run=run,
        previous_success=previous_success,
        task=replace(task_info(task.record), state=TaskState.RUNNING, started_at=task.attempt.started_at),
        resume=waits.resume_of(step, task.wait) if task.wait else None,
    )


def _notice_retry(step: Step, task: ActiveInstance) -> None:
    if task in task.run.unfinished and task.attempt and task.attempt.ended_at:
        step.actions.notices.append(TaskEnded(task.run.record, copy.copy(task.record), task.attempt))


def set_value(step: Step, request: SetState) -> None:
    check_sender(step, request.launch)
    if not (holder := stored.owner_of(step.flushed(), request.scope)):
        return  # A callback can outlive its run, and then there is nobody left to read the value.
    if request.key is None or request.value is None:
        stored.delete(step.tx, holder, request.key)
    else:
        kept = StateValue(request.value, step.secrets_in(request.value, request.secrets))
        stored.put(step.tx, holder, request.key, kept, step.now, _expiry(step.now, request.retention))


def clear_state_on_success(step: Step, task: ActiveInstance) -> None:
    if step.settings.state_store.clear_on_success and task.state is TaskState.SUCCESS:
        stored.delete(step.tx, task.record.key, None)


def drop_expired(step: Step, _: DropExpiredState) -> int:
    return stored.delete_expired(step.tx, step.now)


def _expiry(now: datetime, retention: timedelta | None) -> datetime | None:
    try:
        return None if retention is None else now + retention
    except OverflowError:  # Beyond the calendar, one way or the other.
        return None if retention and retention > timedelta(0) else now
