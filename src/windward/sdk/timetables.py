"""Airflow's timetable classes, and the conversion of `DAG(schedule=...)` to schedule data."""

import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cached_property
from typing import Any, NamedTuple, Self

import pendulum
from dateutil.relativedelta import relativedelta
from msgspec.structs import replace
from pendulum import DateTime

from windward import timetables
from windward.model import schedules
from windward.model.assets import expression_keys, needs_several_events
from windward.model.dialects import Dialect
from windward.model.errors import ScheduleError
from windward.model.ids import digest
from windward.model.schedules import CronTriggerSchedule, Interval, Schedule, Span, Timing, Zone
from windward.sdk import dates, runtime
from windward.sdk.arguments import plain_str
from windward.sdk.assets import AssetAll, BaseAsset
from windward.sdk.exceptions import AirflowTimetableInvalid
from windward.sdk.partition_mappers import DEFAULT_KEY_FORMAT, IdentityMapper, PartitionMapper, Window, require_mapper
from windward.timetables import datetimes, descriptions, ticks

Delta = timedelta | relativedelta

#: The largest `run_offset`, which is limited because the server steps through the ticks one by one.
MAX_RUN_OFFSET = 1000

cron_presets = dict(ticks.PRESETS)


class DataInterval(NamedTuple):
    """The period of data that a run covers."""

    start: DateTime
    end: DateTime

    @classmethod
    def exact(cls, at: DateTime) -> Self:
        return cls(at, at)


class TimeRestriction(NamedTuple):
    """The limits on a DAG's runs: its start date, its end date and `catchup`."""

    earliest: DateTime | None
    latest: DateTime | None
    catchup: bool


class DagRunInfo(NamedTuple):
    """A run that a timetable schedules: when it is due, and which interval or partition it covers."""

    run_after: DateTime
    data_interval: DataInterval | None
    partition_date: DateTime | None = None
    partition_key: str | None = None

    @classmethod
    def exact(cls, at: DateTime) -> Self:
        return cls(at, DataInterval.exact(at))

    @classmethod
    def interval(cls, start: DateTime, end: DateTime) -> Self:
        return cls(end, DataInterval(start, end))

    @property
    def logical_date(self) -> DateTime | None:
        return self.data_interval.start if self.data_interval else None


class Timetable:
    """The base of every timetable, including those that users write."""

    description: str = ""
    periodic = True
    can_be_scheduled = True
    active_runs_limit: int | None = None
    partitioned = False
    partitioned_at_runtime = False
    asset_triggered = asset_gated = False

    @property
    def summary(self) -> str:
        return type(self).__name__

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        """Return the next scheduled run, or None if there are no more."""
        raise NotImplementedError(f"{type(self).__name__} must define next_dagrun_info.")

    def next_dagrun_info_v2(
        self, *, last_dagrun_info: DagRunInfo | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        """Return the run after `last_dagrun_info`. A timetable with partitions instead of intervals overrides this."""
        last = last_dagrun_info and (last_dagrun_info.data_interval or DataInterval.exact(last_dagrun_info.run_after))
        return self.next_dagrun_info(last_automated_data_interval=last, restriction=restriction)

    def iter_partition_dagrun_infos(self, *, earliest: datetime, latest: datetime) -> Iterable[DagRunInfo]:
        """Return the runs whose partitions are in a date range, for a backfill."""
        raise NotImplementedError(f"{type(self).__name__} must define iter_partition_dagrun_infos to be backfilled.")

    def resolve_partition_date(self, partition_key: str | None) -> datetime | None:
        """Return the date that a partition key stands for, if it stands for one."""
        return None

    def infer_manual_data_interval(self, *, run_after: DateTime) -> DataInterval:
        """Return the data interval of a run that is triggered manually at `run_after`."""
        raise NotImplementedError(f"{type(self).__name__} must define infer_manual_data_interval.")

    def validate(self) -> None:
        """Raise an exception if the timetable's arguments are invalid."""

    def generate_run_id(self, *, run_type: Any, data_interval: DataInterval | None, **when: Any) -> str:
        """Return the id of a run. `when` holds `logical_date` in Airflow 2, and `run_after` in Airflow 3."""
        moment = when.get("logical_date") or when["run_after"]
        return f"{run_type.value}__{moment.isoformat()}"

    def serialize(self) -> dict[str, Any]:
        return {}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls()


class BuiltInTimetable(Timetable):
    """A timetable that converts to plain data, so that the server can schedule it without running user code."""

    def to_schedule(self, dialect: Dialect) -> Schedule:
        """Return the schedule data that the server uses for this timetable."""
        raise NotImplementedError

    @property
    def _schedule(self) -> Schedule:
        # When user code calls a timetable directly, there is no DAG to take the dialect from.
        return self.to_schedule(Dialect.THREE)

    @property
    def summary(self) -> str:
        return timetables.summary(self._schedule) or "None"

    @cached_property
    def description(self) -> str:  # type: ignore[override]
        return timetables.describe(self._schedule)

    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        earliest, latest, catchup = restriction
        start, end = earliest and _to_utc(earliest), latest and _to_utc(latest)
        timing = Timing(schedule=self._schedule, start=start, end=end, catchup=catchup)
        covered = last_automated_data_interval
        last = Interval(_to_utc(covered[0]), _to_utc(covered[1])) if covered else None
        run = timetables.next_run(timing, last, datetime.now(UTC))
        return to_dagrun_info(run) if run else None

    def infer_manual_data_interval(self, *, run_after: DateTime) -> DataInterval:
        return _data_interval(timetables.manual_interval(self._schedule, _to_utc(run_after)))

    def validate(self) -> None:
        descriptions.validate(self._schedule)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._schedule == self._schedule

    def __hash__(self) -> int:
        return hash(self._schedule)


class NullTimetable(BuiltInTimetable):
    """Schedules no runs: `schedule=None`."""

    periodic = False
    can_be_scheduled = False

    def to_schedule(self, dialect: Dialect) -> Schedule:
        return schedules.Never()


class OnceTimetable(BuiltInTimetable):
    """Schedules one run, at the start date: `schedule="@once"`."""

    periodic = False

    def to_schedule(self, dialect: Dialect) -> Schedule:
        return schedules.Once()


class ContinuousTimetable(BuiltInTimetable):
    """Schedules a new run whenever the previous one ends: `schedule="@continuous"`."""

    periodic = False
    active_runs_limit = 1

    def to_schedule(self, dialect: Dialect) -> Schedule:
        return schedules.Continuous()


class _CronTimetable(BuiltInTimetable):
    # Airflow 3 has each cron class twice: one copy calls the first argument `cron`, the other `expression`.
    def __init__(
        self, cron: str | None = None, timezone: Zone | tzinfo | None = None, *, expression: str | None = None
    ) -> None:
        text = expression if cron is None else cron
        if text is None or timezone is None:
            name = type(self).__name__
            raise TypeError(f"{name} needs a cron and a time zone, as in {name}('0 6 * * *', timezone='UTC').")
        self.expression = _cron_text(text)
        self.timezone = timezone

    @property
    def summary(self) -> str:
        return cron_presets.get(self.expression, self.expression)


class CronDataIntervalTimetable(_CronTimetable):
    """Schedules a run at each cron tick, covering the time since the previous tick."""

    def to_schedule(self, dialect: Dialect) -> Schedule:
        zone = _to_zone(self.timezone)
        return schedules.CronIntervalSchedule(self.expression, zone, rewinds=dialect.rules.cron_rewinds)


class CronTriggerTimetable(_CronTimetable):
    """Schedules a run at each cron tick, covering the `interval` before it."""

    def __init__(
        self,
        cron: str | None = None,
        timezone: Zone | tzinfo | None = None,
        *,
        interval: Delta = timedelta(0),
        run_immediately: bool | timedelta = False,
        expression: str | None = None,
    ) -> None:
        super().__init__(cron, timezone, expression=expression)
        self.interval = interval
        self.run_immediately = run_immediately

    def to_schedule(self, dialect: Dialect) -> CronTriggerSchedule:
        return _cron_triggers([self.expression], self)


class MultipleCronTriggerTimetable(BuiltInTimetable):
    """Schedules a run at each tick of any of several crons. Ticks that coincide share one run."""

    def __init__(
        self,
        *crons: str,
        timezone: Zone | tzinfo,
        interval: Delta = timedelta(0),
        run_immediately: bool | timedelta = False,
    ) -> None:
        self.expressions = [_cron_text(cron) for cron in crons]
        self.timezone = timezone
        self.interval = interval
        self.run_immediately = run_immediately

    @property
    def summary(self) -> str:
        return ", ".join(cron_presets.get(cron, cron) for cron in self.expressions)

    def to_schedule(self, dialect: Dialect) -> Schedule:
        return _cron_triggers(self.expressions, self)


class _DeltaTimetable(BuiltInTimetable):
    def __init__(self, delta: Delta) -> None:
        self.delta = delta

    @property
    def summary(self) -> str:
        return str(self.delta)


class DeltaDataIntervalTimetable(_DeltaTimetable):
    """Schedules consecutive runs that each cover `delta`."""

    def to_schedule(self, dialect: Dialect) -> Schedule:
        return schedules.DeltaIntervalSchedule(_to_span(self.delta), months_from_start=dialect.rules.months_from_start)


class DeltaTriggerTimetable(_DeltaTimetable):
    """Schedules a run every `delta`, covering the `interval` before it."""

    def __init__(self, delta: Delta, *, interval: Delta = timedelta(0)) -> None:
        super().__init__(delta)
        self.interval = interval

    def to_schedule(self, dialect: Dialect) -> Schedule:
        return schedules.DeltaTriggerSchedule(_to_span(self.delta), interval=_to_span(self.interval))


class EventsTimetable(BuiltInTimetable):
    """Schedules a run at each of the given times. They are always sorted, whatever `presorted` says."""

    def __init__(
        self,
        event_dates: Iterable[datetime],
        restrict_to_events: bool = False,
        presorted: bool = False,
        description: str | None = None,
    ) -> None:
        self.event_dates = sorted(event_dates, key=_to_utc)
        self.restrict_to_events = restrict_to_events
        self._label = description

    def to_schedule(self, dialect: Dialect) -> Schedule:
        return schedules.Events(tuple(map(_to_utc, self.event_dates)), bool(self.restrict_to_events), self._label)


class CronPartitionTimetable(CronTriggerTimetable):
    """Schedules a run at each cron tick, for the partition that is `run_offset` ticks away."""

    partitioned = True

    def __init__(
        self,
        cron: str,
        *,
        timezone: Zone | tzinfo,
        run_offset: int | None = None,
        run_immediately: bool | timedelta = False,
        key_format: str = DEFAULT_KEY_FORMAT,
    ) -> None:
        super().__init__(cron, timezone, run_immediately=run_immediately)
        if not isinstance(run_offset, int | None) or abs(run_offset or 0) > MAX_RUN_OFFSET:
            raise ScheduleError(
                f"run_offset is {run_offset!r}. Give a number of ticks, up to {MAX_RUN_OFFSET:,} either way."
            )
        self.run_offset, self.key_format = run_offset or 0, key_format

    def to_schedule(self, dialect: Dialect) -> CronTriggerSchedule:
        return replace(super().to_schedule(dialect), key_format=self.key_format, partition_offset=self.run_offset)

    def iter_partition_dagrun_infos(self, *, earliest: datetime, latest: datetime) -> Iterator[DagRunInfo]:
        start, end = dates.to_stdlib_utc(earliest), dates.to_stdlib_utc(latest)
        runs = timetables.partitions_between(self.to_schedule(Dialect.THREE), start, end, datetime.now(UTC))
        return map(to_dagrun_info, runs)

    def resolve_partition_date(self, partition_key: str | None) -> datetime | None:
        return timetables.partition_date(self.to_schedule(Dialect.THREE), partition_key) if partition_key else None


class PartitionedAtRuntime(NullTimetable):
    """Schedules no runs. Partition keys are given when a run is triggered, or by `add_partitions`."""

    partitioned_at_runtime = True


class AssetSchedule:
    """The base of the schedules that have an asset condition."""

    asset_triggered, asset_gated = True, False

    def _set_assets(self, given: Any, batch_asset_events: bool | None, *, has_rollup: bool = False) -> None:
        """Set the condition and whether one run takes all pending events, which `&` and rollups always need."""
        parts = given if isinstance(given, Iterable) and not isinstance(given, str | BaseAsset) else [given]
        self.assets = self.asset_condition = given if isinstance(given, BaseAsset) else AssetAll(*parts)
        needs_batches = has_rollup or needs_several_events(self.assets.condition())
        if batch_asset_events is None:
            batch_asset_events = needs_batches or runtime.settings().scheduler.batch_asset_events
        if needs_batches and not batch_asset_events:
            raise AirflowTimetableInvalid(
                "batch_asset_events=False gives each event a run, but this schedule needs several events for one. "
                "Remove the argument, or join the assets with | and use no RollupMapper."
            )
        self.batch_asset_events = bool(batch_asset_events)


class AssetTriggeredTimetable(AssetSchedule, NullTimetable):
    """Schedules a run whenever the assets are updated, as giving the assets themselves as the schedule does."""

    can_be_scheduled = True

    def __init__(self, assets: Any = None, *, datasets: Any = None, batch_asset_events: bool | None = None) -> None:
        self._set_assets(datasets if assets is None else assets, batch_asset_events)

    @property
    def summary(self) -> str:
        return "Asset"


class PartitionedAssetTimetable(AssetSchedule, NullTimetable):
    """Schedules a run for each partition in which the asset condition is met."""

    partitioned = True
    can_be_scheduled = True

    def __init__(
        self,
        assets: Any,
        partition_mapper_config: Mapping[BaseAsset, PartitionMapper] | None = None,
        default_partition_mapper: PartitionMapper | None = None,
        *,
        batch_asset_events: bool | None = None,
    ) -> None:
        self.partition_mapper_config = dict(partition_mapper_config or {})
        self.default_partition_mapper = default_partition_mapper or IdentityMapper()
        require_mapper(self.default_partition_mapper, "default_partition_mapper")
        for asset, mapper in self.partition_mapper_config.items():
            if not isinstance(asset, BaseAsset):
                raise TypeError(f"partition_mapper_config has the key {asset!r}. Use an Asset, or Asset.ref(...).")
            require_mapper(mapper, f"The mapper for {asset!r}")
        mappers = (self.default_partition_mapper, *self.partition_mapper_config.values())
        self._set_assets(assets, batch_asset_events, has_rollup=any(mapper.is_rollup for mapper in mappers))

    @property
    def summary(self) -> str:
        return "Partitioned Asset"

    def mappers(self) -> dict[str, PartitionMapper]:
        """Return the mapper for each asset key in the condition."""
        found = dict.fromkeys(expression_keys(self.assets.condition()), self.default_partition_mapper)
        for asset, mapper in self.partition_mapper_config.items():
            found |= dict.fromkeys(self.matching_condition_keys(asset), mapper)
        return found

    def matching_condition_keys(self, given: BaseAsset) -> set[str]:
        """Return the asset keys in the condition that `given` refers to, by name or by URI."""
        given_keys = {*expression_keys(given.condition())}.union(*(asset.spec.keys for asset in given.iter_assets()))
        same_assets = [asset for asset in self.assets.iter_assets() if not given_keys.isdisjoint(asset.spec.keys)]
        all_keys = given_keys.union(*(asset.spec.keys for asset in same_assets))
        return all_keys.intersection(expression_keys(self.assets.condition()))

    def resolve_partition_date(self, partition_key: str | None) -> datetime | None:
        if not partition_key:
            return None
        candidates = (mapper.to_partition_date(partition_key) for mapper in self.mappers().values())
        distinct = {dates.to_stdlib_utc(date) for date in candidates if date}
        return distinct.pop() if len(distinct) == 1 else None

    @property
    def fingerprint(self) -> str:
        """A digest of the mappers and their arguments. It includes their class and attribute names."""
        return digest(re.sub(r" at 0x\w+", "", repr(_canonical(self.mappers()))))


class AssetOrTimeSchedule(AssetSchedule):
    """Schedules a run at each time of a timetable, and another whenever the assets are updated."""

    def __init__(
        self, *, timetable: Timetable, assets: Any = None, datasets: Any = None, batch_asset_events: bool | None = None
    ) -> None:
        self.timetable = _require_time_schedule(timetable, self)
        self._set_assets(datasets if assets is None else assets, batch_asset_events)


class AssetAndTimeSchedule(AssetSchedule):
    """Schedules a run at each time of a timetable, but creates it only once the assets have been updated."""

    asset_triggered, asset_gated = False, True

    def __init__(self, *, timetable: Timetable, assets: Any) -> None:
        self.timetable = _require_time_schedule(timetable, self)
        self._set_assets(assets, batch_asset_events=True)
        if not getattr(self.assets, "objects", True):
            raise ValueError("AssetAndTimeSchedule has no assets. Add one, or give the timetable by itself.")


def _require_time_schedule(timetable: Timetable, schedule: AssetSchedule) -> Timetable:
    if isinstance(timetable, AssetSchedule):
        outer, inner = type(schedule).__name__, type(timetable).__name__
        raise TypeError(f"{outer} takes a timetable of times. Give {inner} by itself.")
    return timetable


def to_timetable(value: str | Delta | Timetable | None, *, zone: Zone, data_intervals: bool) -> Timetable:
    """Return the timetable for `DAG(schedule=value)`."""
    match value:
        case Timetable():
            return value
        case None:
            return NullTimetable()
        case "@once":
            return OnceTimetable()
        case "@continuous":
            return ContinuousTimetable()
        case str():
            return (CronDataIntervalTimetable if data_intervals else CronTriggerTimetable)(value, zone)
        case timedelta() | relativedelta():
            return (DeltaDataIntervalTimetable if data_intervals else DeltaTriggerTimetable)(value)
    raise ScheduleError(
        f"The schedule {value!r} is of type {type(value).__name__}. Use a cron expression, a preset such as "
        "'@daily', a timedelta, a timetable, a list of assets, or None."
    )


def to_schedule_data(timetable: Timetable, dialect: Dialect) -> Schedule:
    """Return a timetable as plain data. `windward.timetables.descriptions.validate` checks the result."""
    # A user's subclass may override anything, so treating it as its base class could silently give wrong dates.
    if isinstance(timetable, BuiltInTimetable) and type(timetable).__module__.startswith("windward."):
        return timetable.to_schedule(dialect)
    timetable.validate()
    arguments = f"{type(timetable).__qualname__}{timetable.serialize()}"
    return schedules.Custom(str(timetable.summary), str(timetable.description or ""), digest(arguments))


def to_dagrun_info(run: Interval) -> DagRunInfo:
    """Convert the server's description of a run to Airflow's DagRunInfo."""
    due, date = dates.convert_to_utc(run.due), dates.convert_to_utc(run.partition_date)
    return DagRunInfo(due, _data_interval(run) if run.dated else None, date, run.partition_key)


def _cron_triggers(
    crons: list[str], options: CronTriggerTimetable | MultipleCronTriggerTimetable
) -> CronTriggerSchedule:
    age = options.run_immediately
    run_immediately = timedelta(seconds=age.total_seconds()) if isinstance(age, timedelta) else bool(age)
    return CronTriggerSchedule(tuple(crons), _to_zone(options.timezone), _to_span(options.interval), run_immediately)


def _cron_text(cron: object) -> str:
    if not isinstance(cron, str):
        raise ScheduleError(f"The cron {cron!r} is of type {type(cron).__name__}. Use text, such as '0 6 * * *'.")
    return plain_str(cron)


def _to_span(delta: object) -> Span:
    if not isinstance(delta, Delta):
        raise ScheduleError(f"{delta!r} is not a length of time. Use a timedelta or a relativedelta.")
    return datetimes.to_span(delta)


def _to_zone(timezone: object) -> Zone:
    if isinstance(timezone, tzinfo):
        return datetimes.zone_of(timezone)
    if not isinstance(timezone, Zone):
        raise ScheduleError(f"{timezone!r} is not a time zone. Use an IANA name, such as 'Europe/Paris'.")
    return timezone


def _to_utc(moment: datetime) -> datetime:
    """Convert to a standard datetime in UTC, since pendulum's arithmetic differs. A naive one is taken as UTC."""
    wall = datetime.combine(moment.date(), moment.time(), UTC).replace(fold=0)
    return wall - (moment.utcoffset() or timedelta(0))


def _data_interval(interval: Interval) -> DataInterval:
    return DataInterval(pendulum.instance(interval.start).in_tz("UTC"), pendulum.instance(interval.end).in_tz("UTC"))


def _canonical(value: object) -> object:
    """Return a value in a form whose repr is the same in every process, with sets and dicts sorted."""
    if isinstance(value, PartitionMapper | Window):
        return type(value).__qualname__, _canonical(value.serialize())
    if isinstance(value, dict):
        return sorted((str(key), repr(_canonical(item))) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return [_canonical(item) for item in value] if isinstance(value, list | tuple) else value
