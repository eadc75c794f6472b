"""The timetables whose runs have a partition key."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

from msgspec.structs import replace

from windward import timetables
from windward.model.assets import keys_of
from windward.model.dialects import Dialect
from windward.model.errors import ScheduleError
from windward.model.ids import digest
from windward.model.schedules import CronTriggers, Zone
from windward.sdk import dates
from windward.sdk.assets import Asset, AssetAll, BaseAsset
from windward.sdk.partitions.mappers import IdentityMapper, PartitionMapper, checked
from windward.sdk.partitions.temporal import DEFAULT_KEY_FORMAT
from windward.sdk.partitions.windows import Window
from windward.sdk.timetables import CronTriggerTimetable, DagRunInfo, NullTimetable, info_of

#: The server steps through these ticks one by one.
MAX_RUN_OFFSET = 1000


class CronPartitionTimetable(CronTriggerTimetable):
    """A run at each tick, for the partition that is `run_offset` ticks from it."""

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

    def to_schedule(self, dialect: Dialect) -> CronTriggers:
        return replace(super().to_schedule(dialect), key_format=self.key_format, partition_offset=self.run_offset)

    def iter_partition_dagrun_infos(self, *, earliest: datetime, latest: datetime) -> Iterator[DagRunInfo]:
        ends = dates.plain(earliest), dates.plain(latest)
        return map(info_of, timetables.partitions_between(self.to_schedule(Dialect.THREE), *ends, datetime.now(UTC)))

    def resolve_partition_date(self, partition_key: str | None) -> datetime | None:
        return timetables.partition_date(self.to_schedule(Dialect.THREE), partition_key) if partition_key else None


class PartitionedAtRuntime(NullTimetable):
    """No scheduled runs. Keys come with a trigger, or from `add_partitions`."""

    partitioned_at_runtime = True


class PartitionedAssetTimetable(NullTimetable):
    """A run for each partition for which the condition is met."""

    partitioned = True
    can_be_scheduled = True

    def __init__(
        self,
        assets: Any,
        partition_mapper_config: Mapping[BaseAsset, PartitionMapper] | None = None,
        default_partition_mapper: PartitionMapper | None = None,
    ) -> None:
        listed = isinstance(assets, list | tuple | set)
        self.assets = assets if isinstance(assets, BaseAsset) else AssetAll(*(assets if listed else [assets]))
        self.partition_mapper_config = dict(partition_mapper_config or {})
        self.default_partition_mapper = default_partition_mapper or IdentityMapper()
        checked(self.default_partition_mapper, "default_partition_mapper")
        for asset, mapper in self.partition_mapper_config.items():
            if not isinstance(asset, BaseAsset):
                raise TypeError(f"partition_mapper_config has the key {asset!r}. Use an Asset, or Asset.ref(...).")
            checked(mapper, f"The mapper for {asset!r}")

    @property
    def summary(self) -> str:
        return "Partitioned Asset"

    def mappers(self) -> dict[str, PartitionMapper]:
        """For each key of the condition."""
        found = dict.fromkeys(keys_of(self.assets.condition()), self.default_partition_mapper)
        for asset, mapper in self.partition_mapper_config.items():
            found |= dict.fromkeys(self.parts_meant_by(asset), mapper)
        return found

    def parts_meant_by(self, given: BaseAsset) -> set[str]:
        """An asset goes by its name and its URI, on either side."""
        names = {*keys_of(given.condition()), *(key for asset in given.iter_assets() for key in asset.spec.keys)}
        same: list[Asset] = [asset for asset in self.assets.iter_assets() if not names.isdisjoint(asset.spec.keys)]
        return names.union(*(asset.spec.keys for asset in same)).intersection(keys_of(self.assets.condition()))

    def resolve_partition_date(self, partition_key: str | None) -> datetime | None:
        mappers = self.mappers().values() if partition_key else ()
        found = {dates.plain(date) for mapper in mappers if (date := mapper.to_partition_date(partition_key or ""))}
        return found.pop() if len(found) == 1 else None

    @property
    def fingerprint(self) -> str:
        return digest(re.sub(r" at 0x\w+", "", repr(_plain(self.mappers()))))


def _plain(value: object) -> object:
    """The same in every process, which the order of a set is not."""
    if isinstance(value, PartitionMapper | Window):
        return type(value).__qualname__, _plain(value.serialize())
    if isinstance(value, dict):
        return sorted((str(key), repr(_plain(item))) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
