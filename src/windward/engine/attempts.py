"""The life of an attempt: launched, started, then finished or cut off."""

import zlib
from datetime import timedelta

from windward.engine.state import ActiveInstance, Effects
from windward.model.reasons import Failure, Reason, ReasonCode
from windward.model.records import Attempt, Launch, TaskKey
from windward.model.spec import TaskSpec
from windward.model.states import CALLBACK_FOR_STATE, TaskState
from windward.protocol.reports import Finished, Interrupted, NotStarted, Outcome, Started

#: A task that takes down its worker or the server must not be started again for ever.
MAX_RELAUNCHES = 5
MAX_RETRY_DELAY = timedelta(days=1)


def launch(turn: Effects, task: ActiveInstance) -> Launch:
    record = task.record
    if task.attempt is None or task.attempt.ended_at:
        record.try_number += 1
        task.attempt = Attempt(
            run=record.run,
            task_id=record.task_id,
            map_index=record.map_index,
            try_number=record.try_number,
            state=TaskState.QUEUED,
            log=turn.new_log(),
            queued_at=turn.now,
        )
        turn.changes.add(task.attempt)
    turn.changes.update(task.attempt, state=TaskState.QUEUED)
    task.launch = Launch(
        id=turn.new_id(),
        run=record.run,
        task_id=record.task_id,
        map_index=record.map_index,
        try_number=record.try_number,
        created_at=turn.now,
    )
    turn.changes.add(task.launch)
    record.not_before = record.ended_at = None
    task.move(turn, TaskState.QUEUED, Reason(ReasonCode.STARTING))
    return task.launch


def start(turn: Effects, task: ActiveInstance, report: Started) -> None:
    if task.state is not TaskState.QUEUED:
        return  # Reports can arrive twice.
    task.record.started_at = _attempt(task).started_at or min(report.at or turn.now, turn.now)
    task.move(turn, TaskState.RUNNING)
    turn.changes.update(
        _attempt(task),
        state=TaskState.RUNNING,
        started_at=task.record.started_at,
        code_version=report.code_version,
        hostname=report.hostname,
    )


def finish(turn: Effects, task: ActiveInstance, report: Finished) -> TaskState:
    """Returns what its result made of it. A task that is to retry may be moved on at once."""
    record, attempt = task.record, _attempt(task)
    state = {Outcome.SUCCESS: TaskState.SUCCESS, Outcome.SKIPPED: TaskState.SKIPPED}.get(report.outcome)
    may_retry = report.outcome is Outcome.FAILED and record.try_number <= record.max_tries
    turn.changes.update(attempt, state=state or TaskState.FAILED, ended_at=turn.now, failure=report.failure)
    state = state or (TaskState.UP_FOR_RETRY if may_retry else TaskState.FAILED)
    task.drop_wait(turn)
    record.relaunches, record.label = 0, report.label or record.label
    if task.spec.is_poke_sensor:  # Unlike one that reschedules, a poking sensor has its whole timeout in each retry.
        record.waiting_since = None
    if (event := CALLBACK_FOR_STATE[state]) in task.spec.callbacks:
        launch = report.launch if report.runs_callbacks else None
        turn.owe(event, task.run, task, of_dag=False, failure=report.failure, launch=launch)
    if may_retry:
        delay = retry_delay(task.spec, record.key, record.try_number)
        record.not_before = turn.now + (delay if report.retry_delay is None else report.retry_delay)
        task.move(turn, state)
        task.run.offer(turn, task)
    else:
        record.result_length, record.ruled_out = report.result_length, report.skip
        task.run.settle(
            turn,
            task,
            state,
            Reason(ReasonCode.SKIPPED_ITSELF, detail=report.skip_message) if report.skip_message else None,
        )
    return state


def relaunch(turn: Effects, task: ActiveInstance, report: NotStarted | Interrupted) -> None:
    """Offer a task again without using up one of its retries."""
    record, attempt = task.record, _attempt(task)
    failure = report.failure if isinstance(report, NotStarted) else Failure("Interrupted", report.why)
    record.relaunches += not (isinstance(report, Interrupted) and report.planned)
    if record.relaunches > MAX_RELAUNCHES:
        failure = Failure(failure.kind, failure.message, failure.frames, f"It was launched {record.relaunches} times.")
        finish(turn, task, Finished(launch=report.launch, outcome=Outcome.FAILED, failure=failure))
        return
    if task.state is TaskState.RUNNING:
        # It has done things and logged them, so what follows is an attempt of its own.
        turn.changes.update(attempt, state=TaskState.RESTARTING, ended_at=turn.now, failure=failure)
        record.max_tries += 1
        if task.spec.is_poke_sensor:
            record.waiting_since = record.waiting_since or record.started_at
    else:
        turn.changes.update(attempt, state=TaskState.SCHEDULED)
    if isinstance(report, NotStarted):
        # Time for a deploy to finish, or for a new load to show that the file is broken.
        record.not_before = turn.now + timedelta(seconds=0.125 * 2**record.relaunches)
    task.move(turn, TaskState.SCHEDULED)


def close(turn: Effects, task: ActiveInstance) -> None:
    """The launch's process is gone, so another may start."""
    if task.launch:
        turn.changes.remove(task.launch)
        task.launch = None
        task.run.offer(turn, task)


def retry_delay(spec: TaskSpec, key: TaskKey, try_number: int) -> timedelta:
    """Return how long a task instance waits after that try has failed."""
    if not spec.retry_factor:
        return spec.retry_delay
    longest = min(spec.max_retry_delay or MAX_RETRY_DELAY, MAX_RETRY_DELAY)
    try:
        seconds = max(spec.retry_delay.total_seconds(), 1) * spec.retry_factor ** (try_number - 1)
    except OverflowError:
        return longest
    # Up to as long again, so that tasks which failed together do not come back together.
    spread = zlib.crc32(repr((key, try_number)).encode()) / 2**32
    return timedelta(seconds=min(seconds * (1 + spread), longest.total_seconds()))


def _attempt(task: ActiveInstance) -> Attempt:
    assert task.attempt, "a task in flight has an attempt"
    return task.attempt
