"""The runner's attempt, with a test's replacement put in and what the test may ask about noted down."""

from dataclasses import dataclass, field
from typing import Any

from windward.protocol.jobs import RunTask
from windward.protocol.reports import Emitted, Finished
from windward.runner import rendering
from windward.runner.attempt import Attempt
from windward.runner.line import Line
from windward.sdk.operator import BaseOperator
from windward.testing.kit import replacements


@dataclass
class Seen:
    """Of one task instance. The log is of all its tries, and the rest of its last."""

    log: list[str] = field(default_factory=list)
    rendered: dict[str, Any] = field(default_factory=dict)
    error: BaseException | None = None
    events: list[Emitted] = field(default_factory=list)


class WatchedAttempt(Attempt):
    def __init__(self, job: RunTask, task: BaseOperator, line: Line, replacement: object, seen: Seen) -> None:
        super().__init__(job, task, line, test_mode=False)
        self._replacement, self._seen = replacement, seen
        seen.error = None

    def render(self) -> BaseOperator:
        task = super().render()
        self._seen.rendered = rendering.templates_of(task)
        replacements.apply(self._replacement, task, self.ti.try_number)
        return task

    def _failed(self, error: BaseException) -> Finished:
        self._seen.error = error
        self.task.email_on_failure = self.task.email_on_retry = False
        return super()._failed(error)
