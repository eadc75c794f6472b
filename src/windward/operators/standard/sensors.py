"""The sensors and triggers that wait for a time, a file, a function or a command."""

import asyncio
import glob
import os
import shutil
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from datetime import datetime, time, timedelta
from functools import cached_property
from typing import Any, cast

from windward.model.waits import TimeWait, WaitCondition
from windward.operators.standard.bash import SubprocessHook
from windward.operators.standard.control_flow import parse_weekdays, reference_time
from windward.sdk import dates
from windward.sdk.arguments import is_deferrable
from windward.sdk.definitions.sensors import BaseSensorOperator, PokeReturnValue
from windward.sdk.exceptions import AirflowFailException, AirflowNotFoundException
from windward.sdk.execution.callables import call_with_context
from windward.sdk.execution.context import Context
from windward.sdk.execution.variables_and_connections import BaseHook
from windward.sdk.triggers import BaseEventTrigger, BaseTrigger, TaskSuccessEvent, TriggerEvent


class DateTimeTrigger(BaseTrigger):
    """Fires at a given time."""

    def __init__(
        self, moment: datetime | None = None, *, end_from_trigger: bool = False, target_time: datetime | None = None
    ) -> None:
        moment = moment or target_time
        if not isinstance(moment, datetime) or moment.tzinfo is None:
            raise ValueError(f"DateTimeTrigger needs a datetime with a time zone, not {moment!r}.")
        self.moment = dates.convert_to_utc(moment)
        self.end_from_trigger = end_from_trigger

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"moment": self.moment, "end_from_trigger": self.end_from_trigger}
        return "airflow.triggers.temporal.DateTimeTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # Sleep in steps, because the wall clock can be changed meanwhile.
        while (remaining := self.moment.timestamp() - dates.utcnow().timestamp()) > 0:
            await asyncio.sleep(min(remaining, 60))
        yield self._event()

    def as_scheduler_wait(self) -> tuple[WaitCondition, TriggerEvent] | None:
        """Let the scheduler wait for the time, with no triggerer, unless a user's subclass may behave differently."""
        if type(self).__module__ != __name__:
            return None
        return TimeWait(dates.to_stdlib_utc(self.moment)), self._event()

    def _event(self) -> TriggerEvent:
        return TaskSuccessEvent() if self.end_from_trigger else TriggerEvent(self.moment)


class TimeDeltaTrigger(DateTimeTrigger):
    """Fires after a given delay."""

    def __init__(self, delta: timedelta, *, end_from_trigger: bool = False) -> None:
        super().__init__(dates.utcnow() + delta, end_from_trigger=end_from_trigger)


class FileTrigger(BaseTrigger):
    """Fires once a file matches `filepath`, which may be a glob."""

    def __init__(self, filepath: str, recursive: bool = False, poke_interval: float = 5.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filepath, self.recursive, self.poke_interval = filepath, recursive, poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"filepath": self.filepath, "recursive": self.recursive, "poke_interval": self.poke_interval}
        return "airflow.triggers.file.FileTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not has_file(self.filepath, self.recursive):
            await asyncio.sleep(self.poke_interval)
        yield TriggerEvent(True)


class FileDeleteTrigger(BaseEventTrigger):
    """Fires once a file exists, and deletes the file so that it can fire again."""

    def __init__(self, filepath: str, poke_interval: float = 5.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filepath, self.poke_interval = filepath, poke_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"filepath": self.filepath, "poke_interval": self.poke_interval}
        return "airflow.triggers.file.FileDeleteTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        while not os.path.isfile(self.filepath):
            await asyncio.sleep(self.poke_interval)
        os.remove(self.filepath)
        yield TriggerEvent(True)


class DirectoryFileDeleteTrigger(FileDeleteTrigger):
    """A FileDeleteTrigger for `filename` in `directory`, whose event has the file's path."""

    def __init__(self, *, directory: str, filename: str, poke_interval: float = 5.0, **kwargs: Any) -> None:
        super().__init__(os.path.join(directory, filename), poke_interval, **kwargs)
        self.directory, self.filename = directory, filename

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"directory": self.directory, "filename": self.filename, "poke_interval": self.poke_interval}
        return "airflow.triggers.file.DirectoryFileDeleteTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        async for _ in super().run():
            yield TriggerEvent({"filepath": self.filepath})


def has_file(pattern: str, recursive: bool) -> bool:
    """Return whether a glob matches a file, or a folder that has a file somewhere in it."""
    matches = glob.iglob(pattern, recursive=recursive)
    return any(os.path.isfile(path) or any(files for _, _, files in os.walk(path)) for path in matches)


class _BaseTimeSensor(BaseSensorOperator):
    """The base of sensors that wait for a time. Unless subclassed, they wait in the scheduler, with no process."""

    always_defers = False

    def __init__(
        self,
        *,
        deferrable: bool | None = None,
        end_from_trigger: bool = False,
        start_from_trigger: bool = False,
        trigger_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        # start_from_trigger and trigger_kwargs are ignored: they only save Airflow a worker slot.
        super().__init__(**kwargs)
        self.deferrable = self.always_defers or is_deferrable(deferrable)
        self.end_from_trigger = end_from_trigger

    def moment(self, context: Context) -> datetime:
        """Return the time to wait for."""
        raise NotImplementedError

    def poke(self, context: Context) -> bool:
        moment = self.moment(context)
        self.log.info("Waiting for %s", moment.isoformat())
        return dates.utcnow() >= moment

    def wait_condition(self, context: Context) -> WaitCondition:
        return TimeWait(dates.to_stdlib_utc(self.moment(context)))

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        trigger = DateTimeTrigger(self.moment(context), end_from_trigger=self.end_from_trigger)
        return self.defer(trigger=trigger, method_name="execute_complete", timeout=self.timeout)

    def execute_complete(self, context: Context, event: Any = None) -> None:
        pass


class TimeSensor(_BaseTimeSensor):
    """Waits for a time of day, today, in the DAG's time zone."""

    def __init__(self, *, target_time: time, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_time = target_time

    @cached_property
    def target_datetime(self) -> datetime:
        return dates.convert_to_utc(self._on_day_of(dates.utcnow()))

    def moment(self, context: Context) -> datetime:
        # Use the day on which the wait began, or a wake-up just after midnight would wait another day.
        began = context["ti"].waiting_since if "ti" in context and context["ti"].resumed else None
        return self._on_day_of(began) if began else self.target_datetime

    def _on_day_of(self, moment: datetime) -> datetime:
        zone = self.target_time.tzinfo or self.dag.timezone
        return dates.coerce_datetime(datetime.combine(moment.astimezone(zone).date(), self.target_time, None), zone)


class TimeDeltaSensor(_BaseTimeSensor):
    """Waits until `delta` after the end of the run's data interval. A number means minutes."""

    template_fields: Collection[str] = ("delta",)

    def __init__(self, *, delta: timedelta | int | str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.delta = delta

    def moment(self, context: Context) -> datetime:
        end: datetime = context.get("data_interval_end") or context["dag_run"].run_after
        return end + _to_duration(self.delta, "delta", int)


class DateTimeSensor(_BaseTimeSensor):
    """Waits until `target_time`."""

    template_fields: Collection[str] = ("target_time",)

    def __init__(self, *, target_time: str | datetime, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_time = target_time

    def moment(self, context: Context) -> datetime:
        return dates.coerce_datetime(self.target_time)


class WaitSensor(_BaseTimeSensor):
    """Waits for `time_to_wait` from the task's start. A number means minutes."""

    template_fields: Collection[str] = ("time_to_wait",)

    def __init__(self, *, time_to_wait: timedelta | float | str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.time_to_wait = time_to_wait

    def moment(self, context: Context) -> datetime:
        began: datetime = context["ti"].start_date
        return began + _to_duration(self.time_to_wait, "time_to_wait", float)


def _to_duration(value: Any, name: str, number: Callable[[Any], float]) -> timedelta:
    """Return a sensor's templated duration, converting a number of minutes or its text to a timedelta."""
    if not isinstance(value, int | float | str):
        return cast(timedelta, value)
    try:
        return timedelta(minutes=number(value))
    except ValueError:
        raise ValueError(f"{name} is {value!r}. Give a timedelta, or a whole number of minutes.") from None


class TimeSensorAsync(TimeSensor):
    """A TimeSensor that always defers."""

    always_defers = True


class TimeDeltaSensorAsync(TimeDeltaSensor):
    """A TimeDeltaSensor that always defers."""

    always_defers = True


class DateTimeSensorAsync(DateTimeSensor):
    """A DateTimeSensor that always defers."""

    always_defers = True


class DayOfWeekSensor(BaseSensorOperator):
    """Waits until the day, in UTC, is one of `week_day`."""

    def __init__(
        self, *, week_day: Any, use_task_logical_date: bool = False, use_task_execution_day: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.week_day = week_day
        self.use_task_logical_date = use_task_logical_date or use_task_execution_day
        self._days = parse_weekdays(week_day)

    def poke(self, context: Context) -> bool:
        return reference_time(context, self.use_task_logical_date, dates.utc).isoweekday() in self._days

    def wait_condition(self, context: Context) -> WaitCondition:
        midnight = dates.utcnow().replace(hour=0, minute=0, second=0, microsecond=0)
        return TimeWait(dates.to_stdlib_utc(midnight + timedelta(days=1)))


class FSHook(BaseHook):
    """Provides the folder that the `path` in a connection's extra names. An undefined `fs_default` means the root."""

    conn_name_attr = "fs_conn_id"
    default_conn_name = "fs_default"
    conn_type = "fs"

    def __init__(self, fs_conn_id: str = default_conn_name) -> None:
        self.fs_conn_id = fs_conn_id
        try:
            self.basepath: str = self.get_connection(fs_conn_id).extra_dejson.get("path", "")
        except AirflowNotFoundException:
            if fs_conn_id != self.default_conn_name:
                raise
            self.basepath = "/"

    def get_conn(self) -> None:
        pass

    def get_path(self) -> str:
        return self.basepath


class FileSensor(BaseSensorOperator):
    """Waits for a file, or for a folder to have one in it. `filepath` may be a glob."""

    template_fields: Collection[str] = ("filepath", "fs_conn_id")
    ui_color = "#91818a"

    def __init__(
        self,
        *,
        filepath: str | os.PathLike[str],
        fs_conn_id: str = FSHook.default_conn_name,
        recursive: bool = False,
        deferrable: bool | None = None,
        start_from_trigger: bool = False,
        trigger_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        # start_from_trigger and trigger_kwargs are ignored: they only save Airflow a worker slot.
        super().__init__(**kwargs)
        self.filepath = filepath
        self.fs_conn_id = fs_conn_id
        self.recursive = recursive
        self.deferrable = is_deferrable(deferrable)

    @property
    def path(self) -> str:
        return os.path.join(FSHook(self.fs_conn_id).get_path(), self.filepath)

    def poke(self, context: Context) -> bool:
        path = self.path
        self.log.info("Looking for %s", path)
        return has_file(path, self.recursive)

    def execute(self, context: Context) -> None:
        if not self.deferrable:
            super().execute(context)
        elif not self.poke(context):
            trigger = FileTrigger(self.path, self.recursive, self.poke_interval)
            self.defer(trigger=trigger, method_name="execute_complete", timeout=self.timeout)

    def execute_complete(self, context: Context, event: Any = None) -> None:
        pass


class PythonSensor(BaseSensorOperator):
    """Waits until `python_callable` returns a true value."""

    template_fields: Collection[str] = ("templates_dict", "op_args", "op_kwargs")

    def __init__(
        self,
        *,
        python_callable: Callable[..., Any],
        op_args: Collection[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        templates_dict: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.python_callable = python_callable
        self.op_args = op_args or ()
        self.op_kwargs = op_kwargs or {}
        self.templates_dict = templates_dict

    def poke(self, context: Context) -> bool | PokeReturnValue:
        context.update(self.op_kwargs, templates_dict=self.templates_dict)
        result = call_with_context(self.python_callable, self.op_args, context)
        return result if isinstance(result, PokeReturnValue) else bool(result)


class BashSensor(BaseSensorOperator):
    """Waits until a Bash command exits with status 0.

    If `retry_exit_code` is set, only that status means to keep waiting, and any other fails the task.
    """

    template_fields: Collection[str] = ("bash_command", "env")

    def __init__(
        self,
        *,
        bash_command: str,
        env: Mapping[str, str] | None = None,
        output_encoding: str = "utf-8",
        retry_exit_code: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bash_command = bash_command
        self.env = env
        self.output_encoding = output_encoding
        self.retry_exit_code = retry_exit_code

    def poke(self, context: Context) -> bool:
        command = [shutil.which("bash") or "bash", "-c", self.bash_command]
        status = SubprocessHook().run_command(command, self.env, self.output_encoding).exit_code
        if status and self.retry_exit_code not in (None, status):
            raise AirflowFailException(
                f"The command exited with status {status}; only {self.retry_exit_code} means wait."
            )
        return not status
