"""One attempt at a task: render, execute, and say how it went."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from windward.model.reasons import Failure
from windward.model.states import CALLBACK_FOR, CallbackEvent
from windward.protocol.jobs import Deadline, RunTask
from windward.protocol.reports import Closed, Emitted, Finished, Outcome
from windward.runner import callbacks, interrupts
from windward.runner.failures import log_failure
from windward.runner.line import Line
from windward.sdk import dates, xcoms
from windward.sdk.calling import completed
from windward.sdk.context import checked_params, context_for, environment_of, set_current_context
from windward.sdk.dag import DAG
from windward.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTerminated,
    AirflowTaskTimeout,
)
from windward.sdk.instances import DagRun, TaskInstance
from windward.sdk.operator import BaseOperator
from windward.sdk.xcom_arg import RETURN_KEY

log = logging.getLogger("airflow.task")


def run_task(job: RunTask, dag: DAG, line: Line, *, test_mode: bool = False) -> Finished | Closed:
    """Returns the last report, for the caller to send."""
    if not (task := dag.task_dict.get(job.task.task_id)):
        message = f"{job.code.path} no longer has task {job.task.task_id!r}, which was in it when this run began"
        failure = Failure("TaskNotFound", message, fix="Put it back, or start a new run.")
        log.error("%s", failure)
        return Finished(launch=job.id, outcome=Outcome.FAILED, failure=failure)
    attempt = Attempt(job, task, test_mode=test_mode)
    with set_current_context(attempt.context), _environment(environment_of(attempt.context)):
        result = attempt.run(line)
        if not any(getattr(attempt.task, f"on_{event}_callback") for event in CallbackEvent):
            return result
        # The callbacks run here, where the exception and whatever the task put in its context still exist.
        state = line.settle(msgspec.structs.replace(result, lingers=True))
        if state not in CALLBACK_FOR:
            return Closed(job.id)
        attempt.ti.state, attempt.ti.end_date = state, datetime.now(UTC)
        return Closed(job.id, callbacks.call(attempt.task, CALLBACK_FOR[state], attempt.context))


class Attempt:
    def __init__(self, job: RunTask, task: BaseOperator, *, test_mode: bool) -> None:
        self.task = task.prepare_for_execution()
        self.ti = TaskInstance(job.task, DagRun(job.run, task.dag), self.task, job.id)
        self.ti.start_date = datetime.now(UTC)
        self.context = context_for(self.ti, job.previous_success, test_mode=test_mode)
        self._job = job
        self._xcoms: dict[str, bytes] = {}
        self._events: list[Emitted] = []

    def run(self, line: Line) -> Finished:
        timeout = self.task.execution_timeout and dates.duration(self.task.execution_timeout)
        line.tell(Deadline(timeout))
        outcome, failure = Outcome.SUCCESS, None
        try:
            with interrupts.allowed(timeout):
                self._work()
        except AirflowSkipException as skip:
            outcome = Outcome.SKIPPED
            log.info("Skipped: %s", str(skip) or "the task asked for it")
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            outcome = Outcome.FAILED_FOR_GOOD if isinstance(error, _NOT_RETRIED) else Outcome.FAILED
            failure = log_failure("Failed", error)
            self.context["exception"] = error
            if isinstance(error, AirflowTaskTimeout | AirflowTaskTerminated):
                self._kill()
        return Finished(
            launch=self._job.id,
            outcome=outcome,
            failure=failure,
            xcoms=self._xcoms,
            events=self._events,
            skip=sorted(map(str.__str__, self.ti.skips)),
        )

    def render(self) -> None:
        self.context["params"] = checked_params(self.ti)
        self.task.prepare_template()
        self.task.render_template_fields(self.context)

    def _work(self) -> None:
        task, context = self.task, self.context
        outlet_events = context["outlet_events"]
        self.render()
        completed(task.pre_execute(context), context)
        callbacks.call(task, "execute", context)
        try:
            result = completed(task.execute(context), context)
        except SystemExit as exit_:
            if exit_.code not in (0, None) or not self._job.run.dialect.rules.clean_exit_succeeds:
                raise
            result = None
        # A post_execute hook may pull the result. Otherwise it travels with the report, which saves a commit.
        watched = task._post_execute_hook or type(task).post_execute is not BaseOperator.post_execute
        for key, value in self._outputs(result).items():
            if watched:
                self.ti.xcom_push(key, value)
            else:
                self._xcoms[str.__str__(key)] = xcoms.encoded(self._job.run, key, value)
        completed(task.post_execute(context, result), context)
        self._events = outlet_events.emitted()

    def _outputs(self, result: Any) -> dict[str, Any]:
        if result is None or not self.task.do_xcom_push:
            return {}
        if not self.task.multiple_outputs:
            return {RETURN_KEY: result}
        if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
            raise AirflowException(
                f"With multiple_outputs a task must return a dict with text keys, not this {type(result).__name__}. "
                "Return one, or set multiple_outputs=False."
            )
        return {**result, RETURN_KEY: result}

    def _kill(self) -> None:
        try:
            self.task.on_kill()
        except Exception as error:
            log_failure("on_kill failed", error)


_NOT_RETRIED = (AirflowFailException, AirflowSensorTimeout)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
