"""The part of the DAG class that says when it runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo
from functools import cached_property
from typing import Any, cast

from pendulum import DateTime

from windward import timetables
from windward.model.assets import AssetExpression
from windward.model.dialects import Dialect
from windward.model.schedules import Schedule
from windward.sdk import dates, parse_context, runtime
from windward.sdk.assets import Asset, AssetAll, BaseAsset
from windward.sdk.parse_context import NOTSET
from windward.sdk.timetables import (
    AssetAndTimeSchedule,
    AssetOrTimeSchedule,
    AssetSchedule,
    AssetTriggeredTimetable,
    CronDataIntervalTimetable,
    DagRunInfo,
    DataInterval,
    DeltaDataIntervalTimetable,
    TimeRestriction,
    Timetable,
    cron_presets,
    to_schedule_data,
    to_timetable,
)
from windward.timetables.datetimes import zone_of

_NO_RESTRICTION = TimeRestriction(earliest=None, latest=None, catchup=True)
_FAR_FUTURE = datetime(9000, 1, 1, tzinfo=dates.utc)


class ScheduleMixin:
    """The part of a DAG that says when it runs. Omitted arguments get the dialect's defaults when they are read."""

    fileloc: str
    timezone: tzinfo
    default_args: dict[str, Any]
    end_date: DateTime | None

    def _set_timing(self, schedule: Any, start: Any, end: Any, catchup: Any, default_args: dict[str, Any]) -> None:
        first = dates.coerce_datetime(start or default_args.get("start_date"))
        self.timezone = first.tzinfo if first and first.tzinfo else dates.default_zone()
        if isinstance(default_args.get("start_date"), str):  # As in Airflow 2, a date in text also starts the DAG.
            start = first
        self._start_date: DateTime | None = dates.convert_to_utc(dates.coerce_datetime(start))
        self.end_date = dates.convert_to_utc(dates.coerce_datetime(end))
        for name in ("start_date", "end_date"):
            if default_args.get(name):
                zone = self.timezone if isinstance(default_args[name], str) else None
                default_args[name] = dates.convert_to_utc(dates.coerce_datetime(default_args[name], zone))
        self.schedule_as_given = AssetAll(*schedule) if isinstance(schedule, list | tuple | set) else schedule
        self._catchup = catchup

    @cached_property
    def dialect(self) -> Dialect:
        return parse_context.dialect(self.fileloc)

    @property
    def start_date(self) -> DateTime | None:
        fallback = self.default_args.get("start_date")
        if not self._start_date and fallback and self.dialect.rules.inherits_default_start_date:
            return cast(DateTime, fallback)
        return self._start_date

    @start_date.setter
    def start_date(self, value: datetime | None) -> None:
        self._start_date = dates.convert_to_utc(value)

    def check_timing(self, max_active_runs: int, *, has_start: bool) -> None:
        """Raise ValueError if the schedule needs a start date or `max_active_runs=1`, and does not have it."""
        given = self._time_schedule
        is_continuous = getattr(given, "active_runs_limit", None) == 1 or given == "@continuous"
        if is_continuous and max_active_runs != 1:
            raise ValueError("A continuous schedule runs one run at a time. Add max_active_runs=1.")
        scheduled = self.schedule_as_given is not NOTSET and given and getattr(given, "can_be_scheduled", True)
        if scheduled and not has_start and (self.dialect.rules.schedule_needs_start_date or self.catchup):
            raise ValueError("There is a schedule but no start_date. Add one, such as start_date=datetime(2024, 1, 1).")

    @property
    def schedule(self) -> Any:
        given = self.schedule_as_given
        return self.dialect.rules.default_schedule if given is NOTSET else given

    @schedule.setter
    def schedule(self, value: Any) -> None:
        self.schedule_as_given = value

    @property
    def schedule_interval(self) -> Any:
        if isinstance(self.schedule, Timetable):
            return self.schedule.summary
        return "Dataset" if self.asset_condition else self.schedule

    @property
    def catchup(self) -> bool:
        configured = runtime.settings().scheduler.catchup_by_default
        default = self.dialect.rules.catchup if configured is None else configured
        return default if self._catchup is NOTSET else bool(self._catchup)

    @catchup.setter
    def catchup(self, value: bool) -> None:
        self._catchup = value

    @property
    def timetable(self) -> Timetable:
        configured = runtime.settings().scheduler.create_cron_data_intervals
        data_intervals = self.dialect.rules.data_intervals if configured is None else configured
        return to_timetable(self._time_schedule, zone=zone_of(self.timezone), data_intervals=data_intervals)

    @property
    def schedule_data(self) -> Schedule:
        """The time schedule as the plain data that the server uses."""
        return to_schedule_data(self.timetable, self.dialect)

    @property
    def asset_condition(self) -> AssetExpression | None:
        """The asset expression that the DAG is scheduled on. None if there is none, or it is empty."""
        given = self._asset_schedule
        return given.condition() if isinstance(given, BaseAsset) and getattr(given, "objects", True) else None

    @property
    def batches_asset_events(self) -> bool:
        """Whether one run takes all the pending events of the DAG's assets."""
        given = AssetTriggeredTimetable(self.schedule) if isinstance(self.schedule, BaseAsset) else self.schedule
        return given.batch_asset_events if isinstance(given, AssetSchedule) else True

    @property
    def schedule_assets(self) -> list[Asset]:
        given = self._asset_schedule
        return list(given.iter_assets()) if isinstance(given, BaseAsset) else []

    def following_schedule(self, dttm: datetime) -> DateTime | None:
        return dates.convert_to_utc(timetables.next_logical_date(self.schedule_data, dates.to_stdlib_utc(dttm)))

    def previous_schedule(self, dttm: datetime) -> DateTime | None:
        return dates.convert_to_utc(timetables.previous_logical_date(self.schedule_data, dates.to_stdlib_utc(dttm)))

    @property
    def normalized_schedule_interval(self) -> Any:
        """`schedule_interval`, with a preset such as `@daily` replaced by its cron expression."""
        given = self.schedule_interval
        if not isinstance(given, str):
            return given
        return None if given == "@once" else cron_presets.get(given, given)

    def is_fixed_time_schedule(self) -> bool:
        """Return whether the schedule is a cron that fires at one time of the day, or is no cron at all."""
        fields = str(self.normalized_schedule_interval).split()
        return not hasattr(self.timetable, "expression") or all(field.isdigit() for field in fields[:2])

    def normalize_schedule(self, dttm: datetime) -> datetime:
        """Return the first logical date of the schedule at or after `dttm`."""
        following = self.following_schedule(dttm)
        return following if following and self.previous_schedule(following) != dttm else dttm

    def infer_automated_data_interval(self, logical_date: datetime) -> DataInterval:
        """Return the data interval of the scheduled run with this logical date."""
        start = dates.convert_to_utc(logical_date)
        if not isinstance(self.timetable, CronDataIntervalTimetable | DeltaDataIntervalTimetable):
            return DataInterval(start, start)
        return DataInterval(start, self.following_schedule(start) or start)

    def get_run_data_interval(self, run: Any) -> DataInterval:
        start, end = run.data_interval_start, run.data_interval_end
        if start and end:
            return DataInterval(dates.convert_to_utc(start), dates.convert_to_utc(end))
        return self.infer_automated_data_interval(run.logical_date or run.run_after)

    def iter_dagrun_infos_between(
        self, earliest: datetime | None, latest: datetime, *, align: bool = True
    ) -> Iterator[DagRunInfo]:
        """Yield the runs with a logical date in the range. Without `align`, one covers the time before the first."""
        start, end = dates.convert_to_utc(earliest or self._earliest_start), dates.convert_to_utc(latest)
        if start is None:
            raise ValueError("There is no start date to begin at. Pass one, or give the DAG a start_date.")
        timetable, limits = self.timetable, TimeRestriction(start, end, catchup=True)
        run = timetable.next_dagrun_info_v2(last_dagrun_info=None, restriction=limits)
        first_date = (run and run.logical_date) or end
        if not align and (run is None or first_date != start):
            yield DagRunInfo.interval(start, first_date)
        while run:
            yield run
            run = timetable.next_dagrun_info_v2(last_dagrun_info=run, restriction=limits)

    def get_run_dates(self, start_date: datetime | None, end_date: datetime | None = None) -> list[DateTime | None]:
        """Return the schedule's logical dates in the range, which by default ends now."""
        return [run.logical_date for run in self.iter_dagrun_infos_between(start_date, end_date or dates.utcnow())]

    def date_range(self, start_date: datetime, num: int | None = None, end_date: datetime | None = None) -> list[Any]:
        """Return `start_date` and the logical dates after it: `num` in all, or else those up to `end_date`."""
        end = dates.utcnow() if end_date is None and num is None else end_date
        runs = self.iter_dagrun_infos_between(start_date, end or _FAR_FUTURE, align=False)
        return [run.logical_date for run in itertools.islice(runs, num)]

    def next_dagrun_after_date(self, date_last_automated_dagrun: datetime | None) -> DateTime | None:
        """Return when the run after the one with this logical date is due."""
        run = self.next_dagrun_info(date_last_automated_dagrun)
        return run.run_after if run else None

    def next_dagrun_info(
        self, last_automated_dagrun: DataInterval | datetime | None, *, restricted: bool = True
    ) -> DagRunInfo | None:
        if isinstance(last_automated_dagrun, datetime):
            last_automated_dagrun = self.infer_automated_data_interval(last_automated_dagrun)
        limits = TimeRestriction(self._earliest_start, self.end_date, self.catchup) if restricted else _NO_RESTRICTION
        return self.timetable.next_dagrun_info(last_automated_data_interval=last_automated_dagrun, restriction=limits)

    @property
    def _earliest_start(self) -> DateTime | None:
        return self.start_date or self.default_args.get("start_date")

    @property
    def _asset_schedule(self) -> Any:
        given = self.schedule
        return given.assets if isinstance(given, AssetSchedule) else given

    @property
    def _time_schedule(self) -> str | timedelta | Timetable | None:
        if isinstance(self.schedule, AssetOrTimeSchedule | AssetAndTimeSchedule):
            return self.schedule.timetable
        return None if isinstance(self.schedule, BaseAsset | AssetTriggeredTimetable) else self.schedule
