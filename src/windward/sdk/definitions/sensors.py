"""The base of sensors: tasks that wait for something to become true."""

import zlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypeVar

from windward.model.errors import suggestion
from windward.model.states import TaskState
from windward.model.waits import TimeWait, WaitCondition
from windward.sdk import dates, exceptions, runtime
from windward.sdk.definitions.branching import SkipMixin
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import AirflowException, AirflowSensorTimeout, AirflowSkipException, InvalidArgumentError
from windward.sdk.execution.context import Context
from windward.sdk.execution.task_instance import TaskInstance
from windward.sdk.triggers import TaskSuspended

S = TypeVar("S", bound="type[BaseSensorOperator]")

_SKIP_NOTE = "It is set to skip rather than fail."


@dataclass
class PokeReturnValue:
    """A result of `poke` that also gives the task's XCom value."""

    is_done: bool
    xcom_value: Any = None

    def __bool__(self) -> bool:
        return bool(self.is_done)


class BaseSensorOperator(BaseOperator, SkipMixin):
    """The base of sensors. Subclass it and define `poke`.

    In `poke` mode a sensor keeps its process between pokes, but no slot. In `reschedule` mode it keeps neither.
    """

    ui_color = "#e6f1f2"
    valid_modes: tuple[str, ...] = ("poke", "reschedule")

    def __init__(
        self,
        *,
        poke_interval: timedelta | float = 60,
        timeout: timedelta | float | None = None,
        mode: str = "poke",
        soft_fail: bool = False,
        silent_fail: bool = False,
        never_fail: bool = False,
        exponential_backoff: bool = False,
        max_wait: timedelta | float | None = None,
        **kwargs: Any,
    ) -> None:
        """With `soft_fail` a timeout skips the task. An error skips it with `never_fail`; `silent_fail` ignores it."""
        super().__init__(**kwargs)
        if mode not in self.valid_modes:
            fix = suggestion(str(mode), self.valid_modes, f"Use {' or '.join(self.valid_modes)}.")
            raise InvalidArgumentError(f"Sensor {self.task_id!r} cannot have mode={mode!r}. {fix}")
        if soft_fail and never_fail:
            raise InvalidArgumentError(f"Sensor {self.task_id!r} has both soft_fail and never_fail. Keep one.")
        self.poke_interval = _to_seconds(self.task_id, "poke_interval", poke_interval)
        timeout = runtime.settings().sensors.default_timeout if timeout is None else timeout
        self.timeout = _to_seconds(self.task_id, "timeout", timeout)
        self.mode = mode
        self.soft_fail = soft_fail
        self.silent_fail = silent_fail
        self.never_fail = never_fail
        self.exponential_backoff = exponential_backoff
        self.max_wait = None if max_wait is None else timedelta(seconds=_to_seconds(self.task_id, "max_wait", max_wait))

    @property
    def reschedule(self) -> bool:
        return self.mode == "reschedule"

    @property
    def is_poke_sensor(self) -> bool:
        return not self.reschedule and not getattr(self, "deferrable", False)

    def poke(self, context: Context) -> bool | PokeReturnValue:
        """Return whether the condition is met."""
        raise NotImplementedError(f"{type(self).__name__} must define poke(self, context).")

    def wait_condition(self, context: Context) -> WaitCondition | None:
        """Return a condition that the scheduler can check, so that no process must poke. Only for built-in sensors."""
        return None

    def execute(self, context: Context) -> Any:
        ti = context.get("ti")  # Users' unit tests call this with an empty context.
        started = self._waiting_since(ti) or dates.utcnow()
        pokes = ti.suspensions if ti and self.reschedule else 0
        while not (result := self._poke_once(context)):
            pokes += 1
            if (dates.utcnow() - started).total_seconds() > self.timeout:
                message = f"Its condition was not met within its timeout of {self.timeout:g} s."
                if self.soft_fail:
                    raise AirflowSkipException(f"{message} {_SKIP_NOTE}")
                raise AirflowSensorTimeout(message)
            interval = self._seconds_to_next_poke(pokes, repr(ti and ti.key))
            if ti:
                self._suspend_if_possible(context, started, interval)
                ti.on_sensor_sleep(timedelta(seconds=interval))
            runtime.sleep(interval)
        if ti:
            ti.on_sensor_sleep(None)
        return result.xcom_value if isinstance(result, PokeReturnValue) else None

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except AirflowException as error:
            if (self.soft_fail or self.never_fail) and not isinstance(error, exceptions.AirflowRescheduleException):
                raise AirflowSkipException(f"{error} {_SKIP_NOTE}") from error
            if isinstance(error, exceptions.TaskDeferralTimeout):
                raise AirflowSensorTimeout(str(error)) from None
            raise

    def _waiting_since(self, ti: TaskInstance | None) -> datetime | None:
        """Return when the sensor began to wait, if that was in an earlier process.

        In poke and reschedule mode the timeout counts across retries. For a deferrable sensor it counts per attempt.
        """
        if not ti:
            return None
        if self.reschedule or self.is_poke_sensor:
            return ti.waiting_since
        return ti.start_date if ti.resumed else None

    def _poke_once(self, context: Context) -> bool | PokeReturnValue:
        try:
            return self.poke(context)
        except (AirflowSensorTimeout, exceptions.AirflowTaskTimeout, exceptions.AirflowFailException) as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(f"{error} {_SKIP_NOTE}") from error
            raise
        except AirflowSkipException:
            raise
        except Exception as error:
            if self.silent_fail:
                self.log.error("The poke failed. With silent_fail, the sensor continues: %r", error)
                return False
            if self.never_fail:
                raise AirflowSkipException(f"{error!r}. {_SKIP_NOTE}") from error
            raise

    def _suspend_if_possible(self, context: Context, started: datetime, interval: float) -> None:
        """Raise to end the process, if the scheduler can wait for the condition or the next poke instead."""
        # A user's subclass may check more in `poke` than the built-in condition covers.
        is_ours = type(self).__module__.startswith("windward.")
        condition = self.wait_condition(context) if is_ours else None
        deferrable = getattr(self, "deferrable", False)
        if condition is None and deferrable and not self.reschedule:
            condition = TimeWait(dates.to_stdlib_utc(dates.utcnow() + timedelta(seconds=interval)))
        if condition:
            # The first poke past the timeout is the last, and it can still succeed.
            step = self.poke_interval if self.poke_interval and not deferrable else 0.001
            last_poke = dates.to_stdlib_utc(started) + timedelta(seconds=min((self.timeout // step + 1) * step, 1e10))
            state = TaskState.UP_FOR_RESCHEDULE if self.reschedule else TaskState.DEFERRED
            raise TaskSuspended(condition, state, last_poke, holds_slots=self.is_poke_sensor)
        if self.reschedule:
            raise exceptions.AirflowRescheduleException(dates.utcnow() + timedelta(seconds=interval))

    def _seconds_to_next_poke(self, pokes: int, seed: str) -> float:
        if not self.exponential_backoff:
            return self.poke_interval
        shortest = max(self.poke_interval * 2 ** min(pokes - 2, 40), 1)
        # Add up to 100% of jitter, so that sensors that started together drift apart.
        interval = shortest * (1 + zlib.crc32(f"{seed}{pokes}".encode()) / 2**32)
        return float(min(interval, self.max_wait.total_seconds() if self.max_wait else interval, self.timeout))


def poke_mode_only(sensor: S) -> S:
    """Restrict a sensor class to `poke` mode, because it keeps state on `self` that `reschedule` mode would lose."""
    sensor.valid_modes = ("poke",)
    return sensor


def _to_seconds(task_id: str, name: str, value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or seconds < 0:
        raise InvalidArgumentError(f"Sensor {task_id!r} has {name}={value!r}. Use seconds, or a timedelta.")
    return seconds
