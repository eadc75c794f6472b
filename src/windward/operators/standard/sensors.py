"""Sensors that wait for a time. Unless they are subclassed, the scheduler waits for them and no process does."""

from collections.abc import Collection
from datetime import datetime, time, timedelta
from typing import Any

from windward.model.waits import Awaited, Until
from windward.operators.calendar import day_in_question, weekdays
from windward.operators.triggers import DateTimeTrigger
from windward.sdk import dates
from windward.sdk.arguments import is_deferrable
from windward.sdk.context import Context
from windward.sdk.sensors import BaseSensorOperator


class _WaitsForAMoment(BaseSensorOperator):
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
        """The last three only save Airflow a worker, and the result is the same without them."""
        super().__init__(**kwargs)
        self.deferrable = self.always_defers or is_deferrable(deferrable)
        self.end_from_trigger = end_from_trigger

    def moment(self, context: Context) -> datetime:
        raise NotImplementedError

    def poke(self, context: Context) -> bool:
        self.log.info("Waiting for %s", (moment := self.moment(context)).isoformat())
        return dates.utcnow() >= moment

    def awaited(self, context: Context) -> Awaited:
        return Until(dates.plain(self.moment(context)))

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        trigger = DateTimeTrigger(self.moment(context), end_from_trigger=self.end_from_trigger)
        return self.defer(trigger=trigger, method_name="execute_complete", timeout=self.timeout)

    def execute_complete(self, context: Context, event: Any = None) -> None:
        pass


class TimeSensor(_WaitsForAMoment):
    """Waits for a time of day, today, in the DAG's time zone."""

    def __init__(self, *, target_time: time, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_time = target_time

    def moment(self, context: Context) -> datetime:
        zone = self.target_time.tzinfo or self.dag.timezone
        # The day on which it began, or a wake-up just after midnight would wait another day.
        began = context["ti"].waiting_since if "ti" in context and context["ti"].resumed else None
        today = (began or dates.utcnow()).astimezone(zone).date()
        return dates.coerce_datetime(datetime.combine(today, self.target_time, None), zone)


class TimeDeltaSensor(_WaitsForAMoment):
    """Waits until `delta` after the end of the run's data interval."""

    template_fields: Collection[str] = ("delta",)

    def __init__(self, *, delta: timedelta, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.delta = delta

    def moment(self, context: Context) -> datetime:
        end: datetime = context.get("data_interval_end") or context["dag_run"].run_after
        return end + self.delta


class DateTimeSensor(_WaitsForAMoment):
    template_fields: Collection[str] = ("target_time",)

    def __init__(self, *, target_time: str | datetime, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.target_time = target_time

    def moment(self, context: Context) -> datetime:
        return dates.coerce_datetime(self.target_time)


class WaitSensor(_WaitsForAMoment):
    """Waits for a while from its own start. A number is minutes."""

    template_fields: Collection[str] = ("time_to_wait",)

    def __init__(self, *, time_to_wait: timedelta | float | str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.time_to_wait = time_to_wait

    def moment(self, context: Context) -> datetime:
        wait = self.time_to_wait
        began: datetime = context["ti"].start_date
        return began + (wait if isinstance(wait, timedelta) else timedelta(minutes=float(wait)))


class TimeSensorAsync(TimeSensor):
    always_defers = True


class TimeDeltaSensorAsync(TimeDeltaSensor):
    always_defers = True


class DateTimeSensorAsync(DateTimeSensor):
    always_defers = True


class DayOfWeekSensor(BaseSensorOperator):
    def __init__(
        self, *, week_day: Any, use_task_logical_date: bool = False, use_task_execution_day: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.week_day = week_day
        self.use_task_logical_date = use_task_logical_date or use_task_execution_day
        self._days = weekdays(week_day)

    def poke(self, context: Context) -> bool:
        return day_in_question(context, self.use_task_logical_date, dates.utc).isoweekday() in self._days

    def awaited(self, context: Context) -> Awaited:
        return Until(dates.plain(dates.utcnow().replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=1)))
