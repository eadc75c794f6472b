"""What a test run prints: task output with secrets masked, progress lines and a summary."""

import contextlib
import io
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO

from windward.model.records import Attempt, Run, TaskInstance
from windward.model.states import TERMINAL_STATES, TaskState
from windward.protocol.jobs import RunTask
from windward.protocol.task_api import MaskSecrets, MaskText, Reply
from windward.queries.formatting import duration, task_name
from windward.scheduler.messages import Notice, TaskEnded
from windward.sdk import runtime
from windward.secrets.masking import Masker, secrets_of_environment
from windward.settings import environment_with_file


def new_masker() -> Masker:
    """It begins with the secrets of the environment, which any task can print."""
    settings = runtime.settings()
    return Masker(secrets_of_environment(environment_with_file(settings), settings.core.sensitive_var_conn_names))


def answer_mask_request(question: MaskSecrets | MaskText, masker: Masker) -> Reply:
    if isinstance(question, MaskText):
        return Reply.of(masker.mask(question.text))
    masker.add(question.secrets)
    return Reply()


class MaskedStream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, target: TextIO, masker: Masker) -> None:
        self._target, self._masker = target, masker
        self._unfinished = ""

    def write(self, text: str) -> int:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        self._target.write(self._masker.mask(lines + newline))
        self._target.flush()
        return len(text)

    def flush(self) -> None:
        """A debugger's prompt has no end of line."""
        self._target.write(self._masker.mask(self._unfinished))
        self._unfinished = ""
        self._target.flush()

    def fileno(self) -> int:
        return self._target.fileno()

    def close(self) -> None:
        pass


@contextlib.contextmanager
def masked_output(masker: Masker) -> Iterator[None]:
    out, err = MaskedStream(sys.stdout, masker), MaskedStream(sys.stderr, masker)
    root, handler = logging.getLogger(), logging.StreamHandler(out)
    handler.setFormatter(logging.Formatter("%(levelname)s - %(message)s"))
    level = root.level
    root.setLevel(runtime.settings().logging.logging_level)
    root.addHandler(handler)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
        out.flush()
        err.flush()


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
        elif task.state not in TERMINAL_STATES:
            print(f"  {task_name(task)}: {task.reason}")


def _time(attempt: Attempt | None) -> str:
    return duration(attempt.started_at, attempt.ended_at) if attempt else ""
