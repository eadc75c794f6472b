"""The base of sensors: tasks that wait for something to become true."""

import zlib
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NoReturn, TypeVar

from windward.model.errors import suggestion
from windward.model.states import TaskState
from windward.model.waits import TimeWait, WaitCondition
from windward.sdk import dates, runtime
from windward.sdk.definitions.branching import SkipMixin
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSensorTimeout,
    AirflowSkipException,
    AirflowTaskTimeout,
    InvalidArgumentError,
    TaskDeferralTimeout,
)
from windward.sdk.execution.context import Context
from windward.sdk.execution.instances import TaskInstance
from windward.sdk.triggers import TaskSuspended

S = TypeVar("S", bound="type[BaseSensorOperator]")

_SKIPS = "It is set to skip rather than fail."


@dataclass
class PokeReturnValue:
    """What `poke` returns to leave an XCom."""

    is_done: bool
    xcom_value: Any = None

    def __bool__(self) -> bool:
        return bool(self.is_done)


class BaseSensorOperator(BaseOperator, SkipMixin):
    """Subclass it and define `poke`.

    In `poke` mode it keeps its process between pokes, but no slot. In `reschedule` mode it keeps nothing.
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
        """A timeout skips it with `soft_fail`, and a poke's error does with `never_fail`; `silent_fail` pokes on."""
        super().__init__(**kwargs)
        if mode not in self.valid_modes:
            fix = suggestion(str(mode), self.valid_modes, f"Use {' or '.join(self.valid_modes)}.")
            raise InvalidArgumentError(f"Sensor {self.task_id!r} cannot have mode={mode!r}. {fix}")
        if soft_fail and never_fail:
            raise InvalidArgumentError(f"Sensor {self.task_id!r} has both soft_fail and never_fail. Keep one.")
        self.poke_interval = self._seconds("poke_interval", poke_interval)
        self.timeout = self._seconds(
            "timeout", runtime.settings().sensors.default_timeout if timeout is None else timeout
        )
        self.mode = mode
        self.soft_fail = soft_fail
        self.silent_fail = silent_fail
        self.never_fail = never_fail
        self.exponential_backoff = exponential_backoff
        self.max_wait = None if max_wait is None else timedelta(seconds=self._seconds("max_wait", max_wait))

    @property
    def reschedule(self) -> bool:
        return self.mode == "reschedule"

    @property
    def is_poke_sensor(self) -> bool:
        return not self.reschedule and not getattr(self, "deferrable", False)

    def poke(self, context: Context) -> bool | PokeReturnValue:
        raise NotImplementedError(f"{type(self).__name__} must define poke(self, context).")

    def wait_condition(self, context: Context) -> WaitCondition | None:
        """What the scheduler can look out for, so that no process need poke. Only our own sensors are asked."""
        return None

    def execute(self, context: Context) -> Any:
        ti = context.get("ti")  # People's own tests call this with an empty context.
        began = self._waiting_since(ti) or dates.utcnow()
        pokes = ti.suspensions if ti and self.reschedule else 0
        while not (result := self._poke_once(context)):
            pokes += 1
            if (dates.utcnow() - began).total_seconds() > self.timeout:
                self._time_out()
            interval = self._interval(pokes, repr(ti and ti.key))
            if ti:
                self._leave_if_possible(context, began, interval)
                ti.on_sensor_sleep(timedelta(seconds=interval))
            runtime.sleep(interval)
        if ti:
            ti.on_sensor_sleep(None)
        return result.xcom_value if isinstance(result, PokeReturnValue) else None

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except AirflowException as error:
            if (self.soft_fail or self.never_fail) and not isinstance(error, AirflowRescheduleException):
                raise AirflowSkipException(f"{error} {_SKIPS}") from error
            if isinstance(error, TaskDeferralTimeout):
                raise AirflowSensorTimeout(str(error)) from None
            raise

    def _waiting_since(self, ti: TaskInstance | None) -> datetime | None:
        """From when its timeout counts, if that began in an earlier process. Only a deferral's is per attempt."""
        if not ti:
            return None
        if self.reschedule or self.is_poke_sensor:
            return ti.waiting_since
        return ti.start_date if ti.resumed else None

    def _poke_once(self, context: Context) -> bool | PokeReturnValue:
        try:
            return self.poke(context)
        except (AirflowSensorTimeout, AirflowTaskTimeout, AirflowFailException) as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(f"{error} {_SKIPS}") from error
            raise
        except AirflowSkipException:
            raise
        except Exception as error:
            if self.silent_fail:
                self.log.error("The poke failed, and is taken as a no: %r", error)
                return False
            if self.never_fail:
                raise AirflowSkipException(f"{error!r}. {_SKIPS}") from error
            raise

    def _leave_if_possible(self, context: Context, began: datetime, interval: float) -> None:
        # A subclass may poke for more than its base knows of.
        is_ours = type(self).__module__.startswith("windward.")
        awaited = self.wait_condition(context) if is_ours else None
        deferrable = getattr(self, "deferrable", False)
        if awaited is None and deferrable and not self.reschedule:
            awaited = TimeWait(dates.to_stdlib_utc(dates.utcnow() + timedelta(seconds=interval)))
        if awaited:
            # The first poke past the timeout is the last, and it can still succeed.
            step = self.poke_interval if self.poke_interval and not deferrable else 0.001
            last_poke = dates.to_stdlib_utc(began) + timedelta(seconds=min((self.timeout // step + 1) * step, 1e10))
            state = TaskState.UP_FOR_RESCHEDULE if self.reschedule else TaskState.DEFERRED
            raise TaskSuspended(awaited, state, last_poke, holds_slots=self.is_poke_sensor)
        if self.reschedule:
            raise AirflowRescheduleException(dates.utcnow() + timedelta(seconds=interval))

    def _interval(self, pokes: int, seed: str) -> float:
        if not self.exponential_backoff:
            return self.poke_interval
        shortest = max(self.poke_interval * 2 ** min(pokes - 2, 40), 1)
        # Up to as long again, so that sensors which began together drift apart.
        interval = shortest * (1 + zlib.crc32(f"{seed}{pokes}".encode()) / 2**32)
        return float(min(interval, self.max_wait.total_seconds() if self.max_wait else interval, self.timeout))

    def _time_out(self) -> NoReturn:
        message = f"Its condition was not met within its timeout of {self.timeout:g} s."
        if self.soft_fail:
            raise AirflowSkipException(f"{message} {_SKIPS}")
        raise AirflowSensorTimeout(message)

    def _seconds(self, name: str, value: Any) -> float:
        seconds = value.total_seconds() if isinstance(value, timedelta) else value
        if not isinstance(seconds, int | float) or seconds < 0:
            raise InvalidArgumentError(f"Sensor {self.task_id!r} has {name}={value!r}. Use seconds, or a timedelta.")
        return seconds


def poke_mode_only(sensor: S) -> S:
    """For a sensor that keeps state on `self`, which `reschedule` mode would lose."""
    sensor.valid_modes = ("poke",)
    return sensor
