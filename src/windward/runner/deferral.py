"""Suspend an attempt that defers or reschedules itself, and resume it in another process."""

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
from windward.protocol.reports import MAX_FIELD_SENT, Suspended
from windward.sdk import dates, logs
from windward.sdk.arguments import as_list
from windward.sdk.definitions.operator import DEFERRAL_FAILED, BaseOperator
from windward.sdk.exceptions import (
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSkipException,
    TaskDeferred,
)
from windward.sdk.execution.context import Context
from windward.sdk.triggers import BaseTaskEndEvent, TaskSuspended, TriggerEvent

Pause = TaskSuspended | TaskDeferred | AirflowRescheduleException

#: Arguments that name a thing. Any other may be a credential that nobody has marked as one, so it is never shown.
_TELLING = re.compile(
    r"(.+_)?((?<!conn_)id|name|(file)?path|file(name)?|directory|bucket(_key)?|prefix|table|queue|topic|job|endpoint"
    r"|moment|time|date|state|status)s?"
)


def suspension_report(launch: str, pause: Pause, deadline: datetime | None, assets: Mapping[str, Any]) -> Suspended:
    """`deadline` is when the attempt's `execution_timeout` ends. `assets` is what it has said of its outlets."""
    notes: dict[str, Any] = {}
    if isinstance(pause, AirflowRescheduleException):
        pause = TaskSuspended(TimeWait(dates.to_stdlib_utc(pause.reschedule_date)), TaskState.UP_FOR_RESCHEDULE)
    elif isinstance(pause, TaskDeferred):
        pause, notes = _deferral(pause)
    notes |= {
        "method": pause.method,
        "kwargs": pause.kwargs,
        "quiet": pause.holds_slots,
        "rescheduled": pause.state is TaskState.UP_FOR_RESCHEDULE,
    }
    # Otherwise the attempt begins again, and says it again.
    if pause.method or pause.holds_slots:
        notes |= assets
    try:
        encoded = values.encode(notes)
    except values.UnencodableError as error:
        raise TypeError(f"A deferral's trigger arguments, kwargs and outlet events are stored, but {error}.") from None
    # A sensor that is rescheduled gets its execution_timeout anew at each poke.
    limits = (pause.timeout_at, None if pause.state is TaskState.UP_FOR_RESCHEDULE else deadline)
    return Suspended(
        launch=launch,
        awaited=pause.wait_condition,
        state=pause.state,
        notes=encoded,
        timeout_at=min(filter(None, limits), default=None),
        keeps_place=pause.holds_slots,
    )


def event_fields(event: TriggerEvent) -> dict[str, Any]:
    if isinstance(event, BaseTaskEndEvent):
        return {"ends": event.task_instance_state, "xcoms": event.xcoms or {}}
    return {"event": event.payload}


class Continuation:
    """What to call: `execute`, unless the attempt has been here before."""

    def __init__(self, resume: Resume | None) -> None:
        self._resume = resume
        self._notes: dict[str, Any] = values.decode(resume.notes) if resume else {}

    @property
    def quiet(self) -> bool:
        """Airflow would have slept in one process, so the hooks that come before `execute` do not run again."""
        return bool(self._notes.get("quiet"))

    @property
    def keeps_the_clock(self) -> bool:
        """Whether `execution_timeout` counts from the first start. A deferral that timed out says so itself."""
        timed_out = self._resume and self._resume.timed_out and self._notes.get("deferral")
        return self.quiet or bool(self._resume and not self._notes.get("rescheduled") and not timed_out)

    def restore_assets(self, task: BaseOperator, context: Context) -> None:
        """Put back the outlets and the outlet events that the attempt had when it began to wait."""
        if "outlets" in self._notes:
            task.outlets = [*as_list(task.outlets), *self._notes["outlets"]]
        context["outlet_events"].restore(self._notes.get("outlet_events", ()))

    def call(self, task: BaseOperator, context: Context) -> Any:
        resume, notes = self._resume, self._notes
        if not resume or (notes.get("method") is None and "error" not in notes):
            return _start(task, context)
        news = values.decode(resume.news) if resume.news else {} if resume.timed_out else notes.get("news", {})
        if "error" in notes or "error" in news or (resume.timed_out and notes.get("deferral")):
            return task.resume_execution(DEFERRAL_FAILED, {"error": notes.get("error") or news.get("error")}, context)
        if "ends" not in news:
            return task.resume_execution(notes["method"], notes["kwargs"] | news, context)
        for key, value in news["xcoms"].items():
            context["ti"].xcom_push(key, value)
        if news["ends"] != TaskState.SUCCESS:
            kind = AirflowSkipException if news["ends"] == TaskState.SKIPPED else AirflowFailException
            raise kind(f"Its trigger ended it as {news['ends']}.")
        return None


def _start(task: BaseOperator, context: Context) -> Any:
    if not task.start_from_trigger or not (how := task.start_trigger_args):
        return task.execute(context)
    trigger = pkgutil.resolve_name(how.trigger_cls)(**task.render_template(how.trigger_kwargs or {}, context))
    return task.defer(trigger=trigger, method_name=how.next_method, kwargs=how.next_kwargs, timeout=how.timeout)


def _deferral(deferred: TaskDeferred) -> tuple[TaskSuspended, dict[str, Any]]:
    method = deferred.method_name
    timeout_at = (
        dates.to_stdlib_utc(dates.utcnow() + dates.to_timedelta(deferred.timeout)) if deferred.timeout else None
    )
    if held := deferred.trigger.as_scheduler_wait():
        awaited, notes = held[0], {"news": event_fields(held[1])}
    else:
        classpath, arguments = deferred.trigger.serialize()
        awaited, notes = TriggerWait(classpath, _about(arguments)), {"trigger": classpath, "arguments": arguments}
    pause = TaskSuspended(awaited, timeout_at=timeout_at, method=method or "", kwargs=deferred.kwargs or {})
    return pause, notes | {"deferral": True}


def _about(arguments: Mapping[str, Any]) -> str:
    telling = (name for name in arguments if _TELLING.fullmatch(str(name)) and not logs.is_sensitive(name))
    shown = (f"{name}={text}" for name in telling if (text := _written(arguments[name])))
    return ", ".join(shown).encode(errors="replace").decode().replace("\0", "")[:MAX_FIELD_SENT]


def _written(value: object) -> str:
    match value:
        case Enum():
            return _written(value.value)
        case str():
            return re.sub(r"(?<=://)[^/]*@|\?\w+=.*", "", value)  # An address can hold a login or a token.
        case date():
            return value.isoformat()
        case int():
            return str(value)
        case list() | tuple():
            items = ", ".join(filter(None, map(_written, value)))
            return items and f"[{items}]"
    return ""
