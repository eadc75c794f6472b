"""Run one attempt of a task instance: render its templates, execute it, and collect its results."""

import contextlib
import copy
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from windward.model.loops import Position
from windward.model.reasons import Failure
from windward.model.spec import Policy
from windward.model.states import CALLBACK_FOR_STATE, TaskState
from windward.protocol import reports
from windward.protocol.jobs import CALLBACK_TIMEOUT, LaunchJob, RunTask, SetTimeout
from windward.protocol.reports import (
    CallbacksDone,
    Finished,
    GateDecision,
    Outcome,
    Rendered,
    RenderedField,
    Rendering,
    Suspended,
)
from windward.protocol.task_api import MAX_XCOM_IN_ROW, XComRow
from windward.runner import callbacks, extra_links, interrupts, listeners
from windward.runner.channel import Reporter
from windward.runner.deferral import SUSPENSIONS, Continuation, suspension_report
from windward.runner.failures import log_failure, sendable_text
from windward.sdk import dates, exceptions, policies, runtime
from windward.sdk.arguments import as_list
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.strategies import RetryAction, RetryDecision
from windward.sdk.exceptions import AirflowFailException, AirflowTaskTerminated, AirflowTaskTimeout
from windward.sdk.execution import xcom_backends, xcoms
from windward.sdk.execution.asset_events import OutletEvents, added_outlets
from windward.sdk.execution.callables import run_to_completion
from windward.sdk.execution.context import CONTEXT_KEYS, context_to_airflow_vars, set_current_context
from windward.sdk.execution.context_builder import build_context, validated_params
from windward.sdk.execution.dag_run import DagRun
from windward.sdk.execution.task_instance import TaskInstance
from windward.sdk.execution.templates import DATE_KEY_PREFIXES, NO_LOGICAL_DATE_HINT
from windward.sdk.execution.xcoms import RETURN_KEY
from windward.sdk.logs import register_secrets, sensitive_names
from windward.secrets.masking import Masker, may_hold_secret

log = logging.getLogger("airflow.task")

LastReport = Finished | Suspended | CallbacksDone


def run_task(job: RunTask, dag: DAG, reporter: Reporter, *, test_mode: bool = False) -> LastReport:
    """Run the job's task, and return the last report for the caller to send."""
    task = dag.task_dict.get(job.task.task_id)
    if not task:
        return Finished(launch=job.id, outcome=Outcome.FAILED, failure=task_not_found(job))
    if bool(task.enclosing_loop) != bool(Position.of(job.task.map_index).iteration):
        return Finished(launch=job.id, outcome=Outcome.FAILED_FOR_GOOD, failure=_loop_changed(job))
    return run_attempt(TaskAttempt(job, task, reporter, test_mode=test_mode), job, reporter)


def run_attempt(attempt: "TaskAttempt", job: RunTask, reporter: Reporter) -> LastReport:
    """Run an attempt, and then its task's callbacks and the listeners. Return the last report."""
    variables = context_to_airflow_vars(attempt.context, in_env_var_format=True)
    lifecycle = listeners.component_running(reporter, listeners.TaskRunnerMarker())
    with set_current_context(attempt.context), _environment(variables), lifecycle:
        attempt.report_early_links()
        result = attempt.run()
        if getattr(attempt.task, "overwrite_rtif_after_execution", False):
            attempt.report_fields(template_values(attempt.task))
        attempt.report_links()
        has_callbacks = any(map(attempt.task.has_callback_for, CALLBACK_FOR_STATE.values()))
        if isinstance(result, Suspended) or not (has_callbacks or listeners.has_listeners()):
            return result
        # The callbacks run here, where the exception and whatever the task put in its context still exist.
        state = reporter.commit_result(replace(result, runs_callbacks=True))
        if state not in CALLBACK_FOR_STATE:
            return CallbacksDone(job.id)
        failure = attempt.run_callbacks(state)
        attempt.notify_of_result(state)
        return CallbacksDone(job.id, failure)


def task_not_found(job: LaunchJob) -> Failure:
    """Log and return the failure of a job whose task is no longer in its DAG."""
    message = f"{job.code.path} no longer has task {job.task.task_id!r}, which was in it when this run began"
    failure = Failure("TaskNotFound", message, fix="Put it back, or start a new run.")
    log.error("%s", failure)
    return failure


def _loop_changed(job: RunTask) -> Failure:
    message = f"{job.code.path} has moved task {job.task.task_id!r} into or out of a loop since this run began"
    failure = Failure("LoopChanged", message, fix="Clear the run once it has ended, or start a new run.")
    log.error("%s", failure)
    return failure


class TaskAttempt:
    """One attempt of a task instance in this process, with its context and its results."""

    def __init__(self, job: RunTask, task: BaseOperator, reporter: Reporter, *, test_mode: bool) -> None:
        self.task = task.prepare_for_execution()
        self.ti = TaskInstance(job.task, DagRun(job.run, task.dag), self.task, job.id)
        self.ti.start_date = job.task.started_at or runtime.now()
        self.ti.resumed, self.ti.on_sensor_sleep = job.resume is not None, self._report_sleep
        self.context = build_context(self.ti, job.previous_success, test_mode=test_mode)
        self.ti.store_rendered_fields = self.report_fields
        self.rendering = Rendering()
        self._templates: dict[str, Any] = {}
        self._job, self._reporter = job, reporter
        self._declared_outlets = task.outlets
        self._outlet_events: OutletEvents = self.context["outlet_events"]
        self._events: list[reports.EmittedEvent] = []
        self._xcoms: dict[str, bytes] = {}
        self._result_length: int | None = None
        self._is_sleeping = self._called_exit = False
        self._label: str | None = None
        self._continuation = Continuation(None)

    def run(self) -> Finished | Suspended:
        """Execute the task, and return how it ended or what it waits for."""
        result = Finished(launch=self._job.id, outcome=Outcome.SUCCESS)
        try:
            if policies.is_defined(Policy.TASK_INSTANCE) and self._job.run.dialect.rules.mutates_in_task_process:
                # The instance is already queued, so only changes to its operator take effect.
                policies.task_instance_mutation_hook(copy.copy(self.ti), self.ti.dag_run)
            if suspended := self._execute_with_timeout():
                return suspended
        except exceptions.AirflowSkipException as skip:
            result = replace(result, outcome=Outcome.SKIPPED, skip_message=sendable_text(str(skip)))
            log.info("Skipped: %s", str(skip) or "the task asked for it")
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            handled = self._handle_failure(error)
            if isinstance(handled, Suspended):
                return handled
            result = handled
        if result.outcome is not Outcome.SUCCESS:
            if self._outlet_events.snapshot():
                log.info("Its asset events are not emitted, since it did not succeed.")
            with contextlib.suppress(Exception):  # An error here must not hide why the task ended.
                self._render_label()
        if decision := self.ti.loop_decision:
            result = replace(result, loop_decision=GateDecision(decision.stop, sendable_text(decision.reason or "")))
        return replace(
            result,
            label=self._label,
            ended_early=self._called_exit or interrupts.was_terminated(),
            xcoms=self._xcoms,
            events=self._events,
            skip=sorted(map(str.__str__, self.ti.skipped_task_ids)),
            result_length=self._result_length,
        )

    def render(self) -> BaseOperator:
        """Render the templates, report them, and return the task to execute."""
        context, task = self.context, self.task
        from_upstream: set[int] = set()
        context["params"] = validated_params(self.ti)
        if isinstance(task, MappedOperator):
            task, from_upstream = task.unmap_for(context)
            self.task = self.ti.task = context["task"] = task
            context["params"] = validated_params(self.ti)
        task.skip_render_ids = from_upstream
        # Otherwise files are read as they are rendered, so that an error can name its file.
        if type(task).prepare_template is not BaseOperator.prepare_template:
            task.resolve_template_files()
        templates = self._templates = template_values(task)
        try:
            task.render_template_fields(context)
        except Exception:
            self._report_rendering(_partial_rendering(task, templates))
            raise
        if templates:
            self.report_fields(template_values(task))
        return task

    def report_fields(self, values: Mapping[str, Any]) -> None:
        """Report the values of the templated fields, in place of any that were reported before."""
        self._report_rendering(Rendering(rendered_fields(values, self._templates), links=self.rendering.links))

    def report_early_links(self) -> None:
        """Report the links of plugins before the task runs, since they often lead to its live logs or metrics."""
        links = extra_links.links_from_plugins(self.task)
        if links and not self.ti.resumed:
            self._report_rendering(Rendering(links=extra_links.urls_of(links, self.ti, log_errors=False)))

    def report_links(self) -> None:
        """Report the URLs of the task's extra links."""
        if links := extra_links.all_links(self.task):
            self._report_rendering(replace(self.rendering, links=extra_links.urls_of(links, self.ti, log_errors=True)))

    def run_callbacks(self, state: TaskState) -> Failure | None:
        """Call the task's callbacks for its stored state, and return the first failure."""
        self.ti.state = state
        self.ti.end_date = None if state is TaskState.SKIPPED else runtime.now()
        assets_before = repr(self._asset_changes())
        failure = callbacks.call_callbacks(self.task, CALLBACK_FOR_STATE[state], self.context)
        if repr(self._asset_changes()) != assets_before:
            log.warning("A callback changed the outlets or outlet_events too late for an event. Use post_execute.")
        return failure

    def notify_of_result(self, state: TaskState) -> None:
        """Tell the listeners the task's stored state."""
        self.ti.end_date = self.ti.end_date or runtime.now()
        hook, error = listeners.HOOK_FOR_STATE[state], self.context.get("exception")
        listeners.notify_of_task(self._reporter, hook, self.ti, TaskState.RUNNING, error)

    def _render_for_listeners(self) -> BaseOperator:
        """Render the templates, and tell the listeners that the task runs. Their time is not the task's."""
        self._reporter.tell(SetTimeout(None))
        with interrupts.interruptible(None, None):
            task = self.render()
        listeners.notify_of_task(self._reporter, "on_task_instance_running", self.ti, TaskState.QUEUED)
        return task

    def _execute_with_timeout(self) -> Suspended | None:
        """Execute the task under its execution_timeout. Return a report if it suspends itself."""
        continuation = self._continuation = Continuation(self._job.resume)
        if self.context.get("task_reschedule_count") == 0:  # A sensor's count is set already.
            self.context["task_reschedule_count"] = continuation.reschedules
        self.ti.next_method, self.ti.next_kwargs = continuation.next_call
        rendered = self._render_for_listeners() if listeners.has_listeners() and not continuation.skips_hooks else None
        timeout = self.task.execution_timeout and dates.to_timedelta(self.task.execution_timeout)
        began = self._job.task.started_at if continuation.times_from_first_start else None
        deadline = (began or runtime.now()) + timeout if timeout else None
        self._reporter.tell(SetTimeout(deadline - runtime.now() if deadline else None))
        try:
            with interrupts.interruptible(timeout, deadline):
                self._execute(rendered or self.render(), continuation)
        except SUSPENSIONS as suspension:
            return suspension_report(self._job.id, suspension, deadline, self._asset_changes(), continuation)
        finally:
            if deadline and not isinstance(sys.exception(), AirflowTaskTimeout | AirflowTaskTerminated):
                # The work ended in time. Exit handlers, which run before the result is sent, do not count.
                self._reporter.tell(SetTimeout(CALLBACK_TIMEOUT))
        return None

    def _execute(self, task: BaseOperator, continuation: Continuation) -> None:
        context = self.context
        self._purge_cleared_xcoms()
        if not continuation.skips_hooks:
            run_to_completion(task.pre_execute(context), context)
            callbacks.call_callbacks(task, "execute", context)
        continuation.restore_assets(task, context)
        try:
            result = run_to_completion(continuation.call(task, context), context)
        except SystemExit as exit_:
            if exit_.code not in (0, None) or not self._job.run.dialect.rules.clean_exit_succeeds:
                raise
            result, self._called_exit = None, True
        self._push_result(result if task.do_xcom_push else None)
        run_to_completion(task.post_execute(context, result), context)
        self._render_label()
        self._events = self._outlet_events.to_emitted(as_list(task.outlets))

    def _purge_cleared_xcoms(self) -> None:
        """Have the XCom backend delete the data of the earlier try. If it cannot, this try still runs."""
        for cleared in self._job.cleared_xcoms:
            register_secrets(cleared.secrets)
            key, row = cleared.key, XComRow(self.ti.task_id, self.ti.stored_index, cleared.value)
            try:
                xcom_backends.purge(row, key=key, dag_id=self.ti.dag_id, run_id=self.ti.run_id)
            except Exception as error:
                log.warning("The XCom backend could not purge XCom %r of the earlier try: %r", key, error)

    def _push_result(self, result: Any) -> None:
        """Turn the task's return value into XComs. Most are sent with the last report, which saves a commit."""
        task, ti = self.ti.task, self.ti
        outputs = {
            str.__str__(key): xcoms.encode_xcom(ti, key, value) for key, value in _xcom_values(task, result).items()
        }
        has_hook = task._post_execute_hook or type(task).post_execute is not BaseOperator.post_execute
        may_be_pulled = has_hook or extra_links.all_links(task)
        # Push a large XCom now, so that a failure to write its file reaches retries and callbacks.
        if may_be_pulled or any(len(data) > MAX_XCOM_IN_ROW for data in outputs.values()):
            for key, data in outputs.items():
                xcoms.push(ti.launch, key, data)
        else:
            self._xcoms |= outputs
        if result is not None:
            self._result_length = len(result) if _can_be_mapped(result) else 0
        if task.is_map_input and ti.map_index < 0:
            _check_can_be_mapped(result)

    def _handle_failure(self, error: BaseException) -> Finished | Suspended:
        """Log the error, call `on_kill` and the retry policy as needed, and return the result or the reschedule."""
        if "logical_date" not in self.context and _is_about_missing_date(error):
            error.add_note(NO_LOGICAL_DATE_HINT)
        failure = log_failure("Failed", error)
        self.context["exception"] = error
        is_final = isinstance(error, AirflowFailException | exceptions.AirflowSensorTimeout)
        decision = RetryDecision.fail() if is_final else None
        try:
            if isinstance(error, AirflowTaskTimeout | AirflowTaskTerminated):
                self.task.on_kill()
            if not decision and self.task.retry_policy:
                decision = self.task.retry_policy.evaluate(error, self.ti.try_number, self.ti.max_tries, self.context)
                log.info("Its retry policy says: %s", decision.reason or decision.action)
        except Exception as second_error:
            log_failure("on_kill or the retry policy failed too", second_error)
        outcome = Outcome.FAILED_FOR_GOOD if decision and decision.action is RetryAction.FAIL else Outcome.FAILED
        delay = dates.to_timedelta(decision.retry_delay) if decision and decision.retry_delay is not None else None
        if decision and decision.action is RetryAction.RESCHEDULE:
            if not isinstance(error, AirflowTaskTerminated) and (suspended := self._reschedule(decision, delay)):
                return suspended
            delay = None
        return Finished(launch=self._job.id, outcome=outcome, failure=failure, retry_delay=delay)

    def _reschedule(self, decision: RetryDecision, delay: timedelta | None) -> Suspended | None:
        """Return the report that makes this attempt start over later, or None if it has reached the policy's limit."""
        now, continuation = runtime.now(), self._continuation
        if not decision.allows_reschedule(continuation.reschedules, now - (continuation.first_rescheduled_at or now)):
            log.info("It has reached its retry policy's limit on reschedules, so this try fails.")
            return None
        when = now + (dates.to_timedelta(self.task.retry_delay) if delay is None else delay)
        return suspension_report(self._job.id, exceptions.AirflowRescheduleException(when), None, {}, continuation)

    def _asset_changes(self) -> dict[str, object]:
        """Return what the task has added to its outlets and their events, if anything."""
        outlets = added_outlets(as_list(self.task.outlets), self._declared_outlets)
        events = self._outlet_events.snapshot()
        return {"outlets": outlets, "outlet_events": events} if outlets or events else {}

    def _render_label(self) -> None:
        """Render `map_index_template`. This comes last, since the task may add names for it to its context."""
        template = self.context.get("map_index_template")
        if self.ti.map_index < 0 or not template:
            return
        try:
            label = str(self.task.get_template_env().from_string(template).render(self.context))
        except Exception as error:
            error.add_note("This is in its map_index_template.")
            raise
        self.ti.rendered_map_index = label
        self._label = sendable_text(label)

    def _report_rendering(self, rendering: Rendering) -> None:
        self.rendering = rendering
        self._reporter.tell(Rendered(self._job.id, rendering))

    def _report_sleep(self, interval: timedelta | None) -> None:
        """Report that a sensor sleeps for `interval`, or with None that it has stopped poking."""
        is_sleeping = interval is not None
        if is_sleeping != self._is_sleeping or (interval and interval >= reports.MIN_POKE_REPORTED):
            self._is_sleeping = is_sleeping
            self._reporter.tell(reports.SensorSleeping(self._job.id, interval))


def template_values(task: BaseOperator) -> dict[str, Any]:
    """Return the current value of each templated field."""
    return {name: getattr(task, name, None) for name in task.own_template_fields}


def rendered_fields(values: Mapping[str, Any], templates: dict[str, Any]) -> dict[str, RenderedField]:
    """Return each rendered value beside its template, for display."""
    return {
        name: RenderedField(_masked_json(name, templates.get(name)), _masked_json(name, value))
        for name, value in values.items()
    }


def _partial_rendering(task: BaseOperator, templates: dict[str, Any]) -> Rendering:
    """Return the fields that were rendered before one failed, and the templates of the others."""
    fields = rendered_fields(template_values(task), templates)
    done = {name: field for name, field in fields.items() if field.rendered != field.template}
    # An error names a line of a template file, so the file's text is shown in place of its name.
    if type(task).prepare_template is BaseOperator.prepare_template:
        with contextlib.suppress(Exception):  # An error here must not hide the task's own.
            task.resolve_template_files()
    unrendered = {name: _masked_json(name, value) for name, value in template_values(task).items() if name not in done}
    return Rendering(done, unrendered=unrendered)


def _masked_json(name: str, value: Any) -> str:
    """Return a field's value as JSON, with values under sensitive names masked. The supervisor masks known secrets."""
    try:
        text = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
        if may_hold_secret(name, sensitive_names()) or may_hold_secret(text, sensitive_names()):
            text = json.dumps(Masker().mask_value(json.loads(text), name, sensitive_names()), ensure_ascii=False)
    except Exception:
        text = json.dumps(f"<{type(value).__name__}>")
    return text[: reports.MAX_FIELD_SENT].encode(errors="backslashreplace").decode()


def _xcom_values(task: BaseOperator, result: Any) -> dict[str, Any]:
    """Return the XComs that a return value stands for, by key."""
    if result is None:
        return {}
    if not task.multiple_outputs:
        return {RETURN_KEY: result}
    if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
        raise exceptions.AirflowException(
            f"With multiple_outputs a task must return a dict with text keys, not this {type(result).__name__}. "
            "Return one, or set multiple_outputs=False."
        )
    return {**result, RETURN_KEY: result}


def _can_be_mapped(result: object) -> bool:
    return isinstance(result, Sequence | Mapping) and not isinstance(result, str | bytes | bytearray)


def _check_can_be_mapped(result: Any) -> None:
    if result is None:
        raise exceptions.XComForMappingNotPushed(
            "Other tasks are mapped over its result, and it has none. Return a list, even an empty one."
        )
    if not _can_be_mapped(result):
        raise exceptions.UnmappableXComTypePushed(
            f"Other tasks are mapped over its result, which is a {type(result).__name__}. Return a list or a dict."
        )
    limit = runtime.settings().core.max_map_length
    if len(result) > limit:
        raise exceptions.UnmappableXComLengthPushed(
            f"Other tasks are mapped over its result, which has {len(result):,} items, and [core] max_map_length is "
            f"{limit}. Return batches, or raise that limit."
        )


def _is_about_missing_date(error: BaseException) -> bool:
    """Return whether the error is about a key or a parameter that a run with a logical date would have filled."""
    if not isinstance(error, KeyError | TypeError) or not error.args or not isinstance(error.args[0], str):
        return False
    text = error.args[0]
    names = [text] if isinstance(error, KeyError) else text.partition(" required ")[2].split("'")
    return any(name in CONTEXT_KEYS and name.startswith(DATE_KEY_PREFIXES) for name in names)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
