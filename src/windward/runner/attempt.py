"""Run one attempt of a task instance: render its templates, execute it, and collect its results."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from windward.model.reasons import Failure
from windward.model.states import CALLBACK_FOR_STATE, TaskState
from windward.protocol.jobs import CALLBACK_TIMEOUT, LaunchJob, RunTask, SetTimeout
from windward.protocol.reports import (
    MAX_FIELD_SENT,
    MIN_POKE_REPORTED,
    CallbacksDone,
    EmittedEvent,
    Finished,
    Outcome,
    Rendered,
    RenderedField,
    Rendering,
    SensorSleeping,
    Suspended,
)
from windward.protocol.task_api import MAX_XCOM_IN_ROW
from windward.runner import callbacks, interrupts
from windward.runner.channel import Reporter
from windward.runner.deferral import Continuation, Pause, suspension_report
from windward.runner.failures import log_failure
from windward.sdk import dates, runtime
from windward.sdk.arguments import as_list
from windward.sdk.definitions.dag import DAG
from windward.sdk.definitions.mapping import MappedOperator
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.definitions.strategies import RetryAction, RetryDecision
from windward.sdk.definitions.xcom_arg import RETURN_KEY
from windward.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTerminated,
    AirflowTaskTimeout,
    UnmappableXComLengthPushed,
    UnmappableXComTypePushed,
    XComForMappingNotPushed,
)
from windward.sdk.execution import xcoms
from windward.sdk.execution.asset_events import OutletEvents, added_outlets
from windward.sdk.execution.callables import run_to_completion
from windward.sdk.execution.context import CONTEXT_KEYS, context_to_airflow_vars, set_current_context
from windward.sdk.execution.context_builder import build_context, validated_params
from windward.sdk.execution.instances import DagRun, TaskInstance
from windward.sdk.execution.templates import DATE_KEY_PREFIXES, NO_LOGICAL_DATE_HINT, field_names
from windward.sdk.logs import sensitive_names
from windward.secrets.masking import Masker, may_hold_secret


class Results:
    def __init__(self, ti: TaskInstance) -> None:
        self.events: list[EmittedEvent] = []
        self._ti = ti
        self._xcoms: dict[str, bytes] = {}
        self._length: int | None = None

    def take(self, returned: Any) -> None:
        task = self._ti.task
        result = returned if task.do_xcom_push else None
        # A post_execute hook may pull the result. Otherwise it travels with the report, which saves a commit.
        watched = task._post_execute_hook or type(task).post_execute is not BaseOperator.post_execute
        outputs = {
            str.__str__(key): xcoms.encode_xcom(self._ti.dag_run.info, self._ti.task_id, key, value)
            for key, value in _outputs(task, result).items()
        }
        # A large one goes to a file. If that fails, it does so here, where retries and callbacks see the error.
        if watched or any(len(data) > MAX_XCOM_IN_ROW for data in outputs.values()):
            for key, data in outputs.items():
                xcoms.push(self._ti.launch, key, data)
        else:
            self._xcoms |= outputs
        if result is not None:
            self._length = len(result) if _can_be_mapped(result) else 0
        if task.is_map_input and self._ti.map_index < 0:
            _check_for_mapping(result)

    def added_to(self, report: Finished) -> Finished:
        skips = sorted(map(str.__str__, self._ti.skipped_task_ids))
        return replace(report, xcoms=self._xcoms, events=self.events, skip=skips, result_length=self._length)


def _outputs(task: BaseOperator, result: Any) -> dict[str, Any]:
    if result is None or not task.multiple_outputs:
        return {} if result is None else {RETURN_KEY: result}
    if not isinstance(result, Mapping) or not all(isinstance(key, str) for key in result):
        raise AirflowException(
            f"With multiple_outputs a task must return a dict with text keys, not this {type(result).__name__}. "
            "Return one, or set multiple_outputs=False."
        )
    return {**result, RETURN_KEY: result}


def _can_be_mapped(result: object) -> bool:
    return isinstance(result, Sequence | Mapping) and not isinstance(result, str | bytes | bytearray)


def _check_for_mapping(result: Any) -> None:
    if result is None:
        raise XComForMappingNotPushed(
            "Other tasks are mapped over its result, and it has none. Return a list, if only []."
        )
    if not _can_be_mapped(result):
        kind = type(result).__name__
        raise UnmappableXComTypePushed(
            f"Other tasks are mapped over its result, which is a {kind}. Return a list or a dict."
        )
    if len(result) > (limit := runtime.settings().core.max_map_length):
        raise UnmappableXComLengthPushed(
            f"Other tasks are mapped over its result, which has {len(result):,} items, and [core] max_map_length is "
            f"{limit}. Return batches, or raise that limit."
        )


log = logging.getLogger("airflow.task")


def template_values(task: BaseOperator) -> dict[str, Any]:
    return {name: getattr(task, name, None) for name in field_names(task.template_fields)}


def rendered_fields(task: BaseOperator, templates: dict[str, Any]) -> dict[str, RenderedField]:
    rendered = template_values(task)
    return {
        name: RenderedField(_as_json(name, templates.get(name)), _as_json(name, value))
        for name, value in rendered.items()
    }


def partial_rendering(task: BaseOperator, templates: dict[str, Any]) -> Rendering:
    """Return the fields that were rendered before one failed, and the templates of the others."""
    fields = {
        name: field for name, field in rendered_fields(task, templates).items() if field.rendered != field.template
    }
    # An error names a line of a template file, so the file's text is shown in place of its name.
    if type(task).prepare_template is BaseOperator.prepare_template:
        with contextlib.suppress(Exception):  # It must not hide why the task failed.
            task.resolve_template_files()
    unrendered = {name: _as_json(name, value) for name, value in template_values(task).items() if name not in fields}
    return Rendering(fields, unrendered=unrendered)


def with_links(rendering: Rendering, ti: TaskInstance) -> Rendering:
    links = {}
    for link in ti.task.operator_extra_links:
        try:
            if url := link.get_link(ti.task, ti_key=ti.key):
                links[str(link.name)] = str(url)
        except Exception as error:
            log.warning("The link %s cannot be made: %r", getattr(link, "name", link), error)
    return Rendering(rendering.fields, links, rendering.unrendered)


def _as_json(name: str, value: Any) -> str:
    try:
        text = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
        if may_hold_secret(name, sensitive_names()) or may_hold_secret(text, sensitive_names()):
            text = json.dumps(Masker().mask_value(json.loads(text), name, sensitive_names()), ensure_ascii=False)
    except Exception:
        text = json.dumps(f"<{type(value).__name__}>")
    return text[:MAX_FIELD_SENT].encode(errors="backslashreplace").decode()


def run_task(
    job: RunTask, dag: DAG, line: Reporter, *, test_mode: bool = False
) -> Finished | Suspended | CallbacksDone:
    """Returns the last report, for the caller to send."""
    if not (task := dag.task_dict.get(job.task.task_id)):
        return Finished(launch=job.id, outcome=Outcome.FAILED, failure=task_not_found(job))
    return run_attempt(TaskAttempt(job, task, line, test_mode=test_mode), job, line)


def task_not_found(job: LaunchJob) -> Failure:
    """Also logs it."""
    message = f"{job.code.path} no longer has task {job.task.task_id!r}, which was in it when this run began"
    failure = Failure("TaskNotFound", message, fix="Put it back, or start a new run.")
    log.error("%s", failure)
    return failure


def run_attempt(attempt: "TaskAttempt", job: RunTask, line: Reporter) -> Finished | Suspended | CallbacksDone:
    with set_current_context(attempt.context), _environment(context_to_airflow_vars(attempt.context)):
        result = attempt.run()
        attempt.tell_links()
        if isinstance(result, Suspended) or not any(map(attempt.task.has_callback_for, CALLBACK_FOR_STATE.values())):
            return result
        # The callbacks run here, where the exception and whatever the task put in its context still exist.
        state = line.settle(replace(result, runs_callbacks=True))
        if state not in CALLBACK_FOR_STATE:
            return CallbacksDone(job.id)
        attempt.ti.state = state
        attempt.ti.end_date = None if state is TaskState.SKIPPED else runtime.now()
        with attempt.warning_of_late_events():
            return CallbacksDone(
                job.id, callbacks.call_callbacks(attempt.task, CALLBACK_FOR_STATE[state], attempt.context)
            )


class TaskAttempt:
    def __init__(self, job: RunTask, task: BaseOperator, line: Reporter, *, test_mode: bool) -> None:
        self.task = task.prepare_for_execution()
        self.ti = TaskInstance(job.task, DagRun(job.run, task.dag), self.task, job.id)
        self.ti.start_date = job.task.started_at or runtime.now()
        self.ti.resumed, self.ti.on_sensor_sleep = job.resume is not None, self._doze
        self.context = build_context(self.ti, job.previous_success, test_mode=test_mode)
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
            result = replace(result, outcome=Outcome.SKIPPED, skip_message=_sendable(str(skip)))
            log.info("Skipped: %s", str(skip) or "the task asked for it")
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            result = self._failed(error)
        if result.outcome is not Outcome.SUCCESS:
            if self._outlet_events.snapshot():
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
            self._line.tell(Rendered(self._job.id, with_links(self._rendering, self.ti)))

    def _run_until_it_pauses(self) -> Suspended | None:
        continuation = Continuation(self._job.resume)
        timeout = self.task.execution_timeout and dates.to_timedelta(self.task.execution_timeout)
        began = self._job.task.started_at if continuation.keeps_the_clock else None
        deadline = (began or runtime.now()) + timeout if timeout else None
        self._line.tell(SetTimeout(deadline - runtime.now() if deadline else None))
        try:
            with interrupts.allowed(timeout, deadline):
                self._work(continuation)
        except BaseException as pause:
            if not isinstance(pause, Pause):
                raise
            return suspension_report(self._job.id, pause, deadline, self._assets())
        finally:
            if deadline and not isinstance(sys.exception(), AirflowTaskTimeout | AirflowTaskTerminated):
                # The work ended in time. Exit handlers, which run before the result is sent, do not count.
                self._line.tell(SetTimeout(CALLBACK_TIMEOUT))
        return None

    def _assets(self) -> dict[str, object]:
        """Return what the task has added to its outlets and their events, if anything."""
        outlets = added_outlets(as_list(self.task.outlets), self._declared_outlets)
        filled = self._outlet_events.snapshot()
        return {"outlets": outlets, "outlet_events": filled} if outlets or filled else {}

    def _work(self, continuation: Continuation) -> None:
        context = self.context
        task = self.render()
        if not continuation.quiet:
            run_to_completion(task.pre_execute(context), context)
            callbacks.call_callbacks(task, "execute", context)
        continuation.restore_assets(task, context)
        try:
            result = run_to_completion(continuation.call(task, context), context)
        except SystemExit as exit_:
            if exit_.code not in (0, None) or not self._job.run.dialect.rules.clean_exit_succeeds:
                raise
            result, self._exited = None, True
        self._results.take(result)
        run_to_completion(task.post_execute(context, result), context)
        self._render_label()
        self._results.events = self._outlet_events.to_emitted(as_list(task.outlets))

    def render(self) -> BaseOperator:
        """Render the templates, report them, and return the task to execute."""
        context, task, from_tasks = self.context, self.task, set[int]()
        context["params"] = validated_params(self.ti)
        if isinstance(task, MappedOperator):
            task, from_tasks = task.unmap(context)
            self.task = self.ti.task = context["task"] = task
            context["params"] = validated_params(self.ti)
        task.skip_render_ids = from_tasks
        # Otherwise files are read as they are rendered, so that an error can name its file.
        if type(task).prepare_template is not BaseOperator.prepare_template:
            task.resolve_template_files()
        templates = template_values(task)
        try:
            task.render_template_fields(context)
        except Exception:
            self._rendering = partial_rendering(task, templates)
            self._line.tell(Rendered(self._job.id, self._rendering))
            raise
        if templates:
            self._rendering = Rendering(rendered_fields(task, templates))
            self._line.tell(Rendered(self._job.id, self._rendering))
        return task

    def _failed(self, error: BaseException) -> Finished:
        if "logical_date" not in self.context and _wants_a_date(error):
            error.add_note(NO_LOGICAL_DATE_HINT)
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
        delay = dates.to_timedelta(decision.retry_delay) if decision and decision.retry_delay is not None else None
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
        if self._dozing != (interval is not None) or (interval and interval >= MIN_POKE_REPORTED):
            self._dozing = interval is not None
            self._line.tell(SensorSleeping(self._job.id, interval))


def _wants_a_date(error: BaseException) -> bool:
    """Whether it is about a key or a parameter that a run with a logical date would have filled."""
    if not isinstance(error, KeyError | TypeError) or not error.args or not isinstance(text := error.args[0], str):
        return False
    names = [text] if isinstance(error, KeyError) else text.partition(" required ")[2].split("'")
    return any(name in CONTEXT_KEYS and name.startswith(DATE_KEY_PREFIXES) for name in names)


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
