"""The life cycle of an attempt: it is launched, starts, may be suspended and resumed, and then ends or retries."""

import zlib
from datetime import timedelta

from windward.engine.run import continue_loop, finish_task, try_schedule
from windward.engine.state import ActiveInstance, Effects, transition_attempt
from windward.model import waits
from windward.model.reasons import Failure, Reason, ReasonCode
from windward.model.records import Attempt, Launch, TaskKey, Wait
from windward.model.spec import TaskSpec
from windward.model.states import TaskState
from windward.protocol.reports import Finished, Interrupted, NotStarted, Outcome, Started, Suspended

#: A launch that keeps getting lost before it starts must not be repeated for ever.
MAX_RELAUNCHES = 5
MAX_RETRY_DELAY = timedelta(days=1)

_INTERRUPTED_FIX = "Its code had begun, so this counts as a try. If the task is safe to repeat, give it retries."
_STATE_FOR_OUTCOME = {Outcome.SUCCESS: TaskState.SUCCESS, Outcome.SKIPPED: TaskState.SKIPPED}


def launch(effects: Effects, task: ActiveInstance) -> Launch:
    """Queue the task instance with a new launch id. It starts a new attempt unless the last one is unfinished."""
    record = task.record
    if task.attempt and not task.attempt.ended_at:
        transition_attempt(effects, task.attempt, TaskState.QUEUED, mutation=record.mutation)
    else:
        record.try_number += 1
        task.attempt = Attempt(
            run=record.run,
            task_id=record.task_id,
            map_index=record.map_index,
            try_number=record.try_number,
            state=TaskState.QUEUED,
            log=effects.new_log_path(),
            queued_at=effects.now,
            mutation=record.mutation,
        )
        effects.changes.add(task.attempt)
    task.launch = Launch(
        id=effects.new_id(),
        run=record.run,
        task_id=record.task_id,
        map_index=record.map_index,
        try_number=record.try_number,
        created_at=effects.now,
    )
    effects.changes.add(task.launch)
    record.not_before = record.ended_at = None
    task.transition(effects, TaskState.QUEUED, Reason(ReasonCode.STARTING))
    return task.launch


def start(effects: Effects, task: ActiveInstance, report: Started) -> None:
    """Record that the task instance's process is running."""
    if task.state is not TaskState.QUEUED:
        return  # Reports can arrive twice.
    attempt = _current_attempt(task)
    started_at = task.record.started_at = attempt.started_at or min(report.at or effects.now, effects.now)
    task.transition(effects, TaskState.RUNNING)
    transition_attempt(effects, attempt, TaskState.RUNNING, started_at=started_at)
    effects.changes.update(attempt, code_version=report.code_version, hostname=report.hostname)


def finish(effects: Effects, task: ActiveInstance, report: Finished) -> TaskState:
    """End the attempt with its result, and return the state that this gave the task instance.

    A task that retries with no delay is already past that state when this returns.
    """
    record, attempt = task.record, _current_attempt(task)
    state = _STATE_FOR_OUTCOME.get(report.outcome, TaskState.FAILED)
    transition_attempt(effects, attempt, state, failure=report.failure)
    if report.outcome is Outcome.FAILED and record.try_number <= record.max_tries:
        state = TaskState.UP_FOR_RETRY
    task.remove_wait(effects)
    record.relaunches = 0
    record.label = report.label or record.label
    if task.spec.is_poke_sensor:  # Unlike in reschedule mode, the timeout restarts with each retry.
        record.waiting_since = None
    launch_id = report.launch if report.runs_callbacks else None
    task.enqueue_callback(effects, state, failure=report.failure, launch=launch_id)
    if state is TaskState.UP_FOR_RETRY:
        delay = report.retry_delay
        if delay is None:
            delay = retry_delay(task.spec, record.key, record.try_number)
        record.not_before = effects.now + delay
        task.transition(effects, state)
        try_schedule(effects, task)
    else:
        record.result_length, record.skipped_task_ids = report.result_length, report.skip
        _apply_result(effects, task, state, report)
    if report.at and attempt.started_at and attempt.started_at <= report.at < effects.now:
        attempt.ended_at = report.at
        if record.ended_at:
            record.ended_at = report.at
    return state


def relaunch(effects: Effects, task: ActiveInstance, report: NotStarted | Interrupted) -> None:
    """Handle a launch that ended without a result. It runs again without using a retry only if nothing is repeated."""
    record, attempt = task.record, _current_attempt(task)
    failure = report.failure if isinstance(report, NotStarted) else Failure("Interrupted", report.why)
    was_only_waiting = record.reason is not None and record.reason.code is ReasonCode.SENSOR_SLEEPING
    if task.state is TaskState.RUNNING and not was_only_waiting:
        failure = Failure(failure.kind, failure.message, failure.frames, _INTERRUPTED_FIX)
        finish(effects, task, Finished(launch=report.launch, outcome=Outcome.FAILED, failure=failure))
        return
    if isinstance(report, NotStarted) or not report.planned:
        record.relaunches += 1
    if record.relaunches > MAX_RELAUNCHES:
        failure = Failure(failure.kind, failure.message, failure.frames, f"It was launched {record.relaunches} times.")
        finish(effects, task, Finished(launch=report.launch, outcome=Outcome.FAILED, failure=failure))
        return
    if task.state is TaskState.RUNNING:
        # The sensor has poked and written a log, so the next launch is a separate attempt.
        transition_attempt(effects, attempt, TaskState.RESTARTING, failure=failure)
        record.max_tries += 1
        if task.wait:  # The new try may be given another pool.
            effects.changes.update(task.wait, holds_slots=False)
        if task.spec.is_poke_sensor:
            record.waiting_since = record.waiting_since or record.started_at
    else:
        transition_attempt(effects, attempt, TaskState.SCHEDULED)
    if isinstance(report, NotStarted):
        # This gives a deploy time to finish, or the next parse time to show that the file is broken.
        record.not_before = effects.now + timedelta(seconds=0.125 * 2**record.relaunches)
    task.transition(effects, TaskState.SCHEDULED)


def close_launch(effects: Effects, task: ActiveInstance) -> None:
    """Record that the launch's process has exited, so that the next launch may start."""
    if task.launch:
        effects.changes.remove(task.launch)
        task.launch = None
        try_schedule(effects, task)


def suspend(effects: Effects, task: ActiveInstance, report: Suspended) -> None:
    """Record that the attempt waits without a process: it is deferred, rescheduled or awaiting input."""
    record = task.record
    task.remove_wait(effects)
    task.wait = Wait(
        id=effects.new_id(),
        run=record.run,
        task_id=record.task_id,
        map_index=record.map_index,
        awaited=report.awaited,
        created_at=effects.now,
        timeout_at=report.timeout_at,
        holds_slots=report.holds_slots,
        resume_state=report.resume_state,
    )
    effects.changes.add(task.wait)
    record.waiting_since = record.waiting_since or record.started_at
    record.suspensions += 1
    record.relaunches = 0
    task.transition(effects, report.state, _wait_reason(report.awaited, report.state))
    transition_attempt(effects, _current_attempt(task), report.state)


def resume(effects: Effects, task: ActiveInstance, event: bytes | None = None) -> None:
    """Schedule a suspended task instance whose wait is over. Its next process receives `event`."""
    if task.wait and task.is_suspended:  # A trigger can fire twice.
        effects.changes.update(task.wait, event=event)
        task.transition(effects, TaskState.SCHEDULED)
        try_schedule(effects, task)


def report_progress(
    effects: Effects, task: ActiveInstance, wait: waits.IntervalWait, progress: waits.IntervalProgress
) -> None:
    """Resume a `WaitFor` task if it has nothing left to wait for, and otherwise put its progress in its reason."""
    if progress.is_complete or progress.problem:
        resume(effects, task)
    elif progress.date:
        reason = Reason(ReasonCode.WAIT_FOR, progress.subject, f"{progress.done:,}", progress.total, progress.date)
        task.set_reason(effects, reason)
    else:
        task.set_reason(effects, _wait_reason(wait, task.state))


def retry_delay(spec: TaskSpec, key: TaskKey, try_number: int) -> timedelta:
    """Return how long a task instance waits after that try has failed."""
    if not spec.retry_factor:
        return spec.retry_delay
    longest = min(spec.max_retry_delay or MAX_RETRY_DELAY, MAX_RETRY_DELAY)
    try:
        seconds = max(spec.retry_delay.total_seconds(), 1) * spec.retry_factor ** (try_number - 1)
    except OverflowError:
        return longest
    # Jitter of up to 100%, so that tasks which failed together do not retry together.
    jitter = zlib.crc32(repr((key, try_number)).encode()) / 2**32
    return timedelta(seconds=min(seconds * (1 + jitter), longest.total_seconds()))


def _apply_result(effects: Effects, task: ActiveInstance, state: TaskState, report: Finished) -> None:
    """End a task instance that will not retry. The result of a loop's gate can start another iteration."""
    decision = report.loop_decision
    if not decision or state is not TaskState.SUCCESS or task.spec.task_id not in task.run.graph.loops:
        reason = Reason(ReasonCode.SKIPPED_ITSELF, detail=report.skip_message) if report.skip_message else None
        finish_task(effects, task, state, reason)
        return
    detail = f": {decision.reason}" if decision.reason else ""
    if decision.stop:
        finish_task(effects, task, state, Reason(ReasonCode.LOOP_ENDED, detail=detail))
    else:
        continue_loop(effects, task, Reason(ReasonCode.LOOP_CONTINUED, detail=detail))


def _wait_reason(awaited: waits.WaitCondition, state: TaskState) -> Reason:
    match awaited:
        case waits.TimeWait(moment):
            code = ReasonCode.NEXT_POKE if state is TaskState.UP_FOR_RESCHEDULE else ReasonCode.UNTIL
            return Reason(code, until=moment)
        case waits.ExternalTaskWait() | waits.IntervalWait():
            return Reason(ReasonCode.EXTERNAL_TASK, awaited.dag_id, str(awaited))
        case waits.TriggerWait(classpath, arguments):
            name = classpath.rpartition(".")[2]
            return Reason(ReasonCode.TRIGGER, f"{name}({arguments})" if arguments else name)
        case waits.QuestionWait():
            return Reason(ReasonCode.AWAITING_INPUT, detail=awaited.subject[:200])


def _current_attempt(task: ActiveInstance) -> Attempt:
    assert task.attempt, "a task in flight has an attempt"
    return task.attempt
