"""One attempt at a task: render, execute, and say how it went."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from datetime import timedelta

from msgspec.structs import replace

from windward.model.failures import Failure
from windward.model.states import CALLBACK_FOR, TaskState
from windward.protocol.jobs import CALLBACK_TIMEOUT, Deadline, RunTask, Work
from windward.protocol.reports import (
    LEAST_POKE_REPORTED,
    MAX_FIELD_SENT,
    Closed,
    Dozing,
    Finished,
    Outcome,
    Rendered,
    Rendering,
    Suspended,
)
from windward.runner import callbacks, interrupts, rendering
from windward.runner.failures import log_failure
from windward.runner.line import Line
from windward.runner.results import Results
from windward.runner.resuming import Continuation, Pause, suspension
from windward.sdk import clock, dates
from windward.sdk.arguments import as_list
from windward.sdk.calling import completed
from windward.sdk.context import KEYS, environment_of, set_current_context
from windward.sdk.context_builder import checked_params, context_for
from windward.sdk.dag import DAG
from windward.sdk.events import OutletEvents, added_outlets
from windward.sdk.exceptions import (
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTerminated,
    AirflowTaskTimeout,
)
from windward.sdk.instances import DagRun, TaskInstance
from windward.sdk.mapping import MappedOperator
from windward.sdk.operator import BaseOperator
from windward.sdk.retrying import RetryAction, RetryDecision
from windward.sdk.templates import DATED, UNDATED

log = logging.getLogger("airflow.task")


def run_task(job: RunTask, dag: DAG, line: Line, *, test_mode: bool = False) -> Finished | Suspended | Closed:
    """Returns the last report, for the caller to send."""
    if not (task := dag.task_dict.get(job.task.task_id)):
        return Finished(launch=job.id, outcome=Outcome.FAILED, failure=task_not_found(job))
    return carry_out(Attempt(job, task, line, test_mode=test_mode), job, line)


def task_not_found(job: Work) -> Failure:
    """Also logs it."""
    message = f"{job.code.path} no longer has task {job.task.task_id!r}, which was in it when this run began"
    failure = Failure("TaskNotFound", message, fix="Put it back, or start a new run.")
    log.error("%s", failure)
    return failure


def carry_out(attempt: "Attempt", job: RunTask, line: Line) -> Finished | Suspended | Closed:
    with set_current_context(attempt.context), _environment(environment_of(attempt.context)):
        result = attempt.run()
        attempt.tell_links()
        if isinstance(result, Suspended) or not any(map(attempt.task.listens_for, CALLBACK_FOR.values())):
            return result
        # The callbacks run here, where the exception and whatever the task put in its context still exist.
        state = line.settle(replace(result, lingers=True))
        if state not in CALLBACK_FOR:
            return Closed(job.id)
        attempt.ti.state = state
        attempt.ti.end_date = None if state is TaskState.SKIPPED else clock.now()
        with attempt.warning_of_late_events():
            return Closed(job.id, callbacks.call(attempt.task, CALLBACK_FOR[state], attempt.context))


class Attempt:
    def __init__(self, job: RunTask, task: BaseOperator, line: Line, *, test_mode: bool) -> None:
        self.task = task.prepare_for_execution()
        self.ti = TaskInstance(job.task, DagRun(job.run, task.dag), self.task, job.id)
        self.ti.start_date = job.task.started_at or clock.now()
        self.ti.resumed, self.ti.doze = job.resume is not None, self._doze
        self.context = context_for(self.ti, job.previous_success, test_mode=test_mode)
        self._job, self._line = job, line
        self._declared_outlets = task.outlets
        self._outlet_events: OutletEvents = self.context["outlet_events"]
        self._results = Results(self.ti)
        self._rendering = Rendering()
        self._dozing = self._exited = False
        self._label: str | None = None

    def run(self) -> Finished | Suspended:
        result = Finished(launch=self._job.id, outcome=Outcome.SUCCESS)
        try:
            if suspended := self._run_until_it_pauses():
                return suspended
        except AirflowSkipException as skip:
            result = replace(result, outcome=Outcome.SKIPPED, excuse=_sendable(str(skip)))
            log.info("Skipped: %s", str(skip) or "the task asked for it")
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            result = self._failed(error)
        if result.outcome is not Outcome.SUCCESS:
            if self._outlet_events.filled():
                log.info("Its asset events are not emitted, since it did not succeed.")
            with contextlib.suppress(Exception):  # It must not hide why the task ended.
                self._render_label()
        ended_early = self._exited or interrupts.was_terminated()
        return self._results.added_to(replace(result, label=self._label, ended_early=ended_early))

    @contextlib.contextmanager
    def warning_of_late_events(self) -> Iterator[None]:
        """Log a warning if the block, which runs after the result is stored, changes the outlets or their events."""
        before = repr(self._assets())
        yield
        if repr(self._assets()) != before:
            log.warning("A callback changed the outlets or outlet_events too late for an event. Use post_execute.")

    def tell_links(self) -> None:
        if self.task.operator_extra_links:
            self._line.tell(Rendered(self._job.id, rendering.with_links(self._rendering, self.ti)))

    def _run_until_it_pauses(self) -> Suspended | None:
        continuation = Continuation(self._job.resume)
        timeout = self.task.execution_timeout and dates.duration(self.task.execution_timeout)
        began = self._job.task.started_at if continuation.keeps_the_clock else None
        deadline = (began or clock.now()) + timeout if timeout else None
        self._line.tell(Deadline(deadline - clock.now() if deadline else None))
        try:
            with interrupts.allowed(timeout, deadline):
                self._work(continuation)
        except BaseException as pause:
            if not isinstance(pause, Pause):
                raise
            return suspension(self._job.id, pause, deadline, self._assets())
        finally:
            if deadline and not isinstance(sys.exception(), AirflowTaskTimeout | AirflowTaskTerminated):
                # The work ended in time. Exit handlers, which run before the result is sent, do not count.
                self._line.tell(Deadline(CALLBACK_TIMEOUT))
        return None

    def _assets(self) -> dict[str, object]:
        """Return what the task has added to its outlets and their events, if anything."""
        outlets = added_outlets(as_list(self.task.outlets), self._declared_outlets)
        filled = self._outlet_events.filled()
        return {"outlets": outlets, "outlet_events": filled} if outlets or filled else {}

    def _work(self, continuation: Continuation) -> None:
        context = self.context
        task = self.render()
        if not continuation.quiet:
            completed(task.pre_execute(context), context)
            callbacks.call(task, "execute", context)
        continuation.restore_assets(task, context)
        try:
            result = completed(continuation.call(task, context), context)
        except SystemExit as exit_:
            if exit_.code not in (0, None) or not self._job.run.dialect.rules.clean_exit_succeeds:
                raise
            result, self._exited = None, True
        self._results.take(result)
        completed(task.post_execute(context, result), context)
        self._render_label()
        self._results.events = self._outlet_events.emitted(as_list(task.outlets))

    def render(self) -> BaseOperator:
        """Render the templates, report them, and return the task to execute."""
        context, task, from_tasks = self.context, self.task, set[int]()
        context["params"] = checked_params(self.ti)
        if isinstance(task, MappedOperator):
            task, from_tasks = task.unmap(context)
            self.task = self.ti.task = context["task"] = task
            context["params"] = checked_params(self.ti)
        task.unrendered = from_tasks
        # Otherwise files are read as they are rendered, so that an error can name its file.
        if type(task).prepare_template is not BaseOperator.prepare_template:
            task.resolve_template_files()
        templates = rendering.templates_of(task)
        try:
            task.render_template_fields(context)
        except Exception:
            self._rendering = rendering.after_failure(task, templates)
            self._line.tell(Rendered(self._job.id, self._rendering))
            raise
        if templates:
            self._rendering = Rendering(rendering.fields_of(task, templates))
            self._line.tell(Rendered(self._job.id, self._rendering))
        return task

    def _failed(self, error: BaseException) -> Finished:
        if "logical_date" not in self.context and _wants_a_date(error):
            error.add_note(UNDATED)
        failure = log_failure("Failed", error)
        self.context["exception"] = error
        decision = RetryDecision.fail() if isinstance(error, AirflowFailException | AirflowSensorTimeout) else None
        try:
            if isinstance(error, AirflowTaskTimeout | AirflowTaskTerminated):
                self.task.on_kill()
            if not decision and (policy := self.task.retry_policy):
                decision = policy.evaluate(error, self.ti.try_number, self.ti.max_tries, self.context)
                log.info("Its retry policy says: %s", decision.reason or decision.action)
        except Exception as further:
            log_failure("Handling that failed too", further)
        outcome = Outcome.FAILED_FOR_GOOD if decision and decision.action is RetryAction.FAIL else Outcome.FAILED
        delay = dates.duration(decision.retry_delay) if decision and decision.retry_delay is not None else None
        return Finished(launch=self._job.id, outcome=outcome, failure=failure, retry_delay=delay)

    def _render_label(self) -> None:
        """Rendered last, since the task may put names for it in its context."""
        if self.ti.map_index < 0 or not (template := self.context.get("map_index_template")):
            return
        try:
            label = str(self.task.get_template_env().from_string(template).render(self.context))
        except Exception as error:
            error.add_note("This is in its map_index_template.")
            raise
        self.ti.rendered_map_index = label
        self._label = _sendable(label)

    def _doze(self, interval: timedelta | None) -> None:
        if self._dozing != (interval is not None) or (interval and interval >= LEAST_POKE_REPORTED):
            self._dozing = interval is not None
            self._line.tell(Dozing(self._job.id, interval))


def _wants_a_date(error: BaseException) -> bool:
    """Whether it is about a key or a parameter that a run with a logical date would have filled."""
    if not isinstance(error, KeyError | TypeError) or not error.args or not isinstance(text := error.args[0], str):
        return False
    names = [text] if isinstance(error, KeyError) else text.partition(" required ")[2].split("'")
    return any(name in KEYS and name.startswith(DATED) for name in names)


def _sendable(text: str) -> str:
    return text.encode(errors="replace").decode().replace("\0", "")[:MAX_FIELD_SENT]


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
