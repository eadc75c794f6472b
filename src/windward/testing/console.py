"""What a test prints: each task's start and end, and a summary."""

from collections import Counter
from collections.abc import Sequence

from windward.model.records import Attempt, Run, TaskInstance
from windward.model.states import FINAL, TaskState
from windward.protocol.jobs import RunTask
from windward.scheduler.messages import Notice, TaskEnded
from windward.scheduler.reading.wording import duration, task_name


def show_start(job: RunTask) -> None:
    again = " (resumed)" if job.resume else f" (try {job.task.try_number})" * (job.task.try_number > 1)
    print(f"--> {task_name(job.task)}{again}")


def show_progress(notice: Notice) -> None:
    if isinstance(notice, TaskEnded):
        task = notice.task
        note = "the wait is skipped" if task.state is TaskState.UP_FOR_RETRY else task.reason or _time(notice.attempt)
        print(f"<-- {task_name(task)}: {task.state}" + (f" ({note})" if note else ""))


def show_summary(run: Run, tasks: Sequence[tuple[TaskInstance, list[Attempt]]]) -> None:
    counts = ", ".join(f"{count} {state}" for state, count in Counter(task.state for task, _ in tasks).most_common())
    print(f"\n{run.dag_id}: {run.state if run.ended_at else 'stuck'} ({counts or run.reason or 'no tasks'})")
    for task, attempts in tasks:
        if task.state is TaskState.FAILED and attempts and (failure := attempts[-1].failure):
            print(f"  {task_name(task)}: {failure}" + (f"\n    at {failure.location}" if failure.location else ""))
        elif task.state not in FINAL:
            print(f"  {task_name(task)}: {task.reason}")


def _time(attempt: Attempt | None) -> str:
    return duration(attempt.started_at, attempt.ended_at) if attempt else ""
