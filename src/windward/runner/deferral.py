"""Suspend an attempt that defers or reschedules itself, and resume it in another process."""

import logging
import pkgutil
import re
from collections.abc import Mapping
from datetime import date, datetime
from enum import Enum
from typing import Any

from windward.model.states import TaskState
from windward.model.waits import TimeWait, TriggerWait
from windward.protocol import values
from windward.protocol.jobs import Resume
from windward.protocol.reports import Suspended
from windward.runner.failures import sendable_text
from windward.sdk import dates, logs
from windward.sdk.arguments import as_list
from windward.sdk.definitions.operator import DEFERRAL_FAILED, BaseOperator
from windward.sdk.exceptions import AirflowFailException, AirflowRescheduleException, AirflowSkipException, TaskDeferred
from windward.sdk.execution.context import Context
from windward.sdk.triggers import BaseTaskEndEvent, TaskSuspended, TriggerEvent

log = logging.getLogger("airflow.task")

#: The exceptions by which a task gives up its process to wait.
SUSPENSIONS = (TaskSuspended, TaskDeferred, AirflowRescheduleException)

#: Trigger arguments that identify what is awaited. Any other may be an unmarked credential, so it is never shown.
_SAFE_TO_SHOW = re.compile(
    r"(.+_)?((?<!conn_)id|name|(file)?path|file(name)?|directory|bucket(_key)?|prefix|table|queue|topic|job|endpoint"
    r"|moment|time|date|state|status)s?"
)


def suspension_report(
    launch: str,
    suspension: TaskSuspended | TaskDeferred | AirflowRescheduleException,
    deadline: datetime | None,
    assets: Mapping[str, Any],
    continuation: "Continuation | None" = None,
) -> Suspended:
    """Return the report of an attempt that begins to wait, with all that it needs to resume.

    `deadline` is when its `execution_timeout` ends. `assets` is what it has added to its outlets and their events.
    """
    state: dict[str, Any] = {}
    if isinstance(suspension, AirflowRescheduleException):
        wait = TimeWait(dates.to_stdlib_utc(suspension.reschedule_date))
        suspension = TaskSuspended(wait, TaskState.UP_FOR_RESCHEDULE)
    elif isinstance(suspension, TaskDeferred):
        suspension, state = _from_deferral(suspension)
    state |= {
        "method": suspension.method,
        "kwargs": suspension.kwargs,
        "quiet": suspension.holds_slots,
        "rescheduled": suspension.state is TaskState.UP_FOR_RESCHEDULE,
    }
    continuation = continuation or Continuation(None)
    count, first = continuation.reschedules, continuation.first_rescheduled_at
    if state["rescheduled"]:
        count, first = count + 1, first or dates.to_stdlib_utc(dates.utcnow())
    if count:
        state |= {"reschedules": count, "first_rescheduled_at": first}
    # Otherwise the attempt starts from the beginning, and sets its outlets again.
    if suspension.method or suspension.holds_slots:
        state |= assets
    try:
        encoded = values.encode(state)
    except values.UnencodableError as error:
        raise TypeError(f"A deferral's trigger arguments, kwargs and outlet events are stored, but {error}.") from None
    # A sensor that is rescheduled gets its execution_timeout anew at each poke.
    limits = (suspension.timeout_at, None if suspension.state is TaskState.UP_FOR_RESCHEDULE else deadline)
    return Suspended(
        launch=launch,
        awaited=suspension.wait_condition,
        state=suspension.state,
        resume_state=encoded,
        timeout_at=min(filter(None, limits), default=None),
        holds_slots=suspension.holds_slots,
    )


def event_fields(event: TriggerEvent) -> dict[str, Any]:
    """Return a trigger's event in the form in which it is stored for the task."""
    if isinstance(event, BaseTaskEndEvent):
        return {"ends": event.task_instance_state, "xcoms": event.xcoms or {}}
    return {"event": event.payload}


class Continuation:
    """Decides where an attempt starts: at `execute`, or where it resumes after a wait."""

    def __init__(self, resume: Resume | None) -> None:
        self._resume = resume
        self._state: dict[str, Any] = values.decode(resume.resume_state) if resume else {}
        #: How often this attempt has been rescheduled, and when it first was.
        self.reschedules: int = self._state.get("reschedules", 0)
        self.first_rescheduled_at: datetime | None = self._state.get("first_rescheduled_at")

    @property
    def skips_hooks(self) -> bool:
        """Whether the hooks before `execute` are skipped, because Airflow would have waited in one process."""
        return bool(self._state.get("quiet"))

    @property
    def times_from_first_start(self) -> bool:
        """Whether `execution_timeout` counts from the first start. A deferral that timed out has its own error."""
        timed_out = self._resume and self._resume.timed_out and self._state.get("deferral")
        return self.skips_hooks or bool(self._resume and not self._state.get("rescheduled") and not timed_out)

    @property
    def next_call(self) -> tuple[str | None, dict[str, Any] | None]:
        """The method that a deferred task resumes in, and the arguments that it asked for."""
        method = self._state.get("method")
        return method, self._state.get("kwargs") if method else None

    def restore_assets(self, task: BaseOperator, context: Context) -> None:
        """Put back the outlets and the outlet events that the attempt had when it began to wait."""
        if "outlets" in self._state:
            task.outlets = [*as_list(task.outlets), *self._state["outlets"]]
        context["outlet_events"].restore(self._state.get("outlet_events", ()))

    def call(self, task: BaseOperator, context: Context) -> Any:
        """Call `execute`, or resume the task with its trigger's event, and return the result."""
        resume, state = self._resume, self._state
        if not resume or (state.get("method") is None and "error" not in state):
            return _execute_or_defer(task, context)
        event = {} if resume.timed_out else state.get("news", {})
        if resume.event:
            event = values.decode(resume.event)
        if "error" in state or "error" in event or (resume.timed_out and state.get("deferral")):
            return task.resume_execution(DEFERRAL_FAILED, {"error": state.get("error") or event.get("error")}, context)
        if "ends" not in event:
            return task.resume_execution(state["method"], state["kwargs"] | event, context)
        for key, value in event["xcoms"].items():
            context["ti"].xcom_push(key, value)
        if event["ends"] != TaskState.SUCCESS:
            exception_class = AirflowSkipException if event["ends"] == TaskState.SKIPPED else AirflowFailException
            raise exception_class(f"Its trigger ended it as {event['ends']}.")
        return None


def _execute_or_defer(task: BaseOperator, context: Context) -> Any:
    args = task.start_trigger_args if task.start_from_trigger else None
    if not args:
        return task.execute(context)
    trigger = pkgutil.resolve_name(args.trigger_cls)(**task.render_template(args.trigger_kwargs or {}, context))
    return task.defer(trigger=trigger, method_name=args.next_method, kwargs=args.next_kwargs, timeout=args.timeout)


def _from_deferral(deferred: TaskDeferred) -> tuple[TaskSuspended, dict[str, Any]]:
    """Return a deferral as a suspension, with the state to store about its trigger."""
    if getattr(deferred.trigger, "queue", None):
        log.warning("The trigger's queue has no effect: it runs on the server's machine")
    timeout_at = None
    if deferred.timeout:
        timeout_at = dates.to_stdlib_utc(dates.utcnow() + dates.to_timedelta(deferred.timeout))
    if scheduler_wait := deferred.trigger.as_scheduler_wait():
        awaited, event = scheduler_wait
        state: dict[str, Any] = {"news": event_fields(event)}
    else:
        classpath, arguments = deferred.trigger.serialize()
        awaited = TriggerWait(classpath, _describe_arguments(arguments))
        state = {"trigger": classpath, "arguments": arguments}
    method, kwargs = deferred.method_name or "", deferred.kwargs or {}
    suspension = TaskSuspended(awaited, timeout_at=timeout_at, method=method, kwargs=kwargs)
    return suspension, state | {"deferral": True}


def _describe_arguments(arguments: Mapping[str, Any]) -> str:
    """Return the trigger's arguments that are safe to show, as `name=value` pairs."""
    names = [name for name in arguments if _SAFE_TO_SHOW.fullmatch(str(name)) and not logs.is_sensitive(name)]
    texts = {name: _display_value(arguments[name]) for name in names}
    return sendable_text(", ".join(f"{name}={text}" for name, text in texts.items() if text))


def _display_value(value: object) -> str:
    """Return a simple value as text, or an empty string for any other."""
    match value:
        case Enum():
            return _display_value(value.value)
        case str():
            return re.sub(r"(?<=://)[^/]*@|\?\w+=.*", "", value)  # An address can hold a login or a token.
        case date():
            return value.isoformat()
        case int():
            return str(value)
        case list() | tuple():
            items = ", ".join(filter(None, map(_display_value, value)))
            return items and f"[{items}]"
    return ""
