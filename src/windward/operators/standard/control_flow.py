"""EmptyOperator, LatestOnlyOperator, and the operators that branch on the date or the day of the week."""

from collections.abc import Iterable
from datetime import datetime, time, timedelta, tzinfo
from enum import IntEnum
from typing import Any

from windward import timetables
from windward.model.errors import suggestion
from windward.model.schedules import Custom
from windward.model.states import RunType
from windward.sdk import dates
from windward.sdk.arguments import iterable_to_list
from windward.sdk.definitions.branching import BaseBranchOperator
from windward.sdk.definitions.operator import BaseOperator
from windward.sdk.exceptions import InvalidArgumentError
from windward.sdk.execution.context import Context
from windward.sdk.timetables import DataInterval

TaskIds = str | Iterable[str] | None


class EmptyOperator(BaseOperator):
    """Does nothing. Use it to group dependencies."""

    ui_color = "#e8f7e4"
    inherits_from_empty_operator = True

    def execute(self, context: Context) -> None:
        pass

    @property
    def is_noop(self) -> bool:
        """True if the scheduler can mark the task successful without starting a process."""
        hooks = (
            self.has_on_execute_callback,
            self.has_on_success_callback,
            self._pre_execute_hook,
            self._post_execute_hook,
        )
        return type(self).execute is EmptyOperator.execute and not self.outlets and not any(hooks)


class LatestOnlyOperator(BaseBranchOperator):
    """Skips its children in every scheduled run but the newest, as during a catch-up."""

    ui_color = "#e9ffdb"

    def choose_branch(self, context: Context) -> list[str]:
        run, schedule = context["dag_run"].info, self.dag.schedule_data
        if run.run_type is RunType.MANUAL or not run.interval_end:
            return sorted(self.downstream_task_ids)
        next_due: datetime | None = timetables.next_due_time(schedule, run.interval_end)
        if isinstance(schedule, Custom):
            covered = DataInterval(context["data_interval_start"], context["data_interval_end"])
            following = self.dag.next_dagrun_info(covered, restricted=False)
            next_due = following.run_after if following else None
        if next_due and next_due < dates.utcnow():
            self.log.info("This is not the latest run: the next fell due at %s.", next_due.isoformat())
            return []
        return sorted(self.downstream_task_ids)


class WeekDay(IntEnum):
    """A day of the week, numbered as in ISO 8601."""

    MONDAY = 1
    TUESDAY = 2
    WEDNESDAY = 3
    THURSDAY = 4
    FRIDAY = 5
    SATURDAY = 6
    SUNDAY = 7

    @classmethod
    def get_weekday_number(cls, week_day_str: str) -> "WeekDay":
        name = week_day_str.upper()
        if name not in cls.__members__:
            fix = suggestion(name.title(), map(str.title, cls.__members__), "Use its English name, such as 'Monday'.")
            raise InvalidArgumentError(f"{week_day_str!r} is not a day of the week. {fix}")
        return cls[name]


def parse_weekdays(given: Any) -> set[WeekDay]:
    """Convert one or several day names or `WeekDay` values to a set."""
    days = iterable_to_list(given)
    return {day if isinstance(day, WeekDay) else WeekDay.get_weekday_number(str(day)) for day in days}


def reference_time(context: Context, use_logical_date: bool, zone: tzinfo) -> datetime:
    """Return the time that a date condition tests: the run's date in UTC, or else the current time in `zone`."""
    if not use_logical_date:
        return dates.utcnow().astimezone(zone)
    date: datetime = context.get("logical_date") or context["dag_run"].run_after
    return date


class _DateBranchOperator(BaseBranchOperator):
    def __init__(
        self,
        *,
        follow_task_ids_if_true: TaskIds,
        follow_task_ids_if_false: TaskIds,
        use_task_logical_date: bool = False,
        use_task_execution_date: bool = False,
        use_task_execution_day: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.follow_task_ids_if_true = follow_task_ids_if_true
        self.follow_task_ids_if_false = follow_task_ids_if_false
        self.use_task_logical_date = use_task_logical_date or use_task_execution_date or use_task_execution_day

    def holds_at(self, moment: datetime) -> bool:
        """Return whether the operator's condition is true at a time."""
        raise NotImplementedError

    def choose_branch(self, context: Context) -> TaskIds:
        moment = reference_time(context, self.use_task_logical_date, self.dag.timezone)
        return self.follow_task_ids_if_true if self.holds_at(moment) else self.follow_task_ids_if_false


class BranchDayOfWeekOperator(_DateBranchOperator):
    """Branches on whether the day is one of `week_day`."""

    def __init__(self, *, week_day: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.week_day = week_day
        self._days = parse_weekdays(week_day)

    def holds_at(self, moment: datetime) -> bool:
        return moment.isoweekday() in self._days


class BranchDateTimeOperator(_DateBranchOperator):
    """Branches on whether the time is between `target_lower` and `target_upper`, each a datetime or a time of day."""

    def __init__(self, *, target_lower: datetime | time | None, target_upper: datetime | time | None, **kwargs: Any):
        super().__init__(**kwargs)
        if target_lower is None and target_upper is None:
            raise InvalidArgumentError(f"Task {self.task_id!r} needs target_lower, target_upper or both.")
        self.target_lower, self.target_upper = target_lower, target_upper

    def holds_at(self, moment: datetime) -> bool:
        def resolve(target: datetime | time | None) -> datetime | None:
            if isinstance(target, time):
                target = datetime.combine(moment.date(), target)
            return dates.coerce_datetime(target, self.dag.timezone)

        lower, upper = resolve(self.target_lower), resolve(self.target_upper)
        both_are_times = isinstance(self.target_lower, time) and isinstance(self.target_upper, time)
        if lower and upper and upper < lower and both_are_times:  # The range spans midnight.
            upper += timedelta(days=1)
        return (lower is None or lower <= moment) and (upper is None or moment <= upper)
