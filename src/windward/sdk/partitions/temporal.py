"""Mappers for keys that are times."""

from abc import abstractmethod
from datetime import datetime, timedelta, tzinfo
from typing import Any, ClassVar

from windward.sdk import dates
from windward.sdk.partitions import windows
from windward.sdk.partitions.mappers import PartitionMapper, check_pair, checked, downstream_keys

DEFAULT_KEY_FORMAT = "%Y-%m-%dT%H:%M:%S"


class TemporalMapper(PartitionMapper):
    """Gives the start of the period that a time is in. A key without an offset is read in `timezone`."""

    expected_decoded_type = datetime
    default_output_format: ClassVar[str]

    def __init__(
        self,
        *,
        timezone: str | tzinfo = "UTC",
        input_format: str = DEFAULT_KEY_FORMAT,
        output_format: str | None = None,
        max_downstream_keys: int | None = None,
    ) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        self._timezone = timezone if isinstance(timezone, tzinfo) else dates.parse_timezone(timezone)
        self.input_format = input_format
        self.output_format = output_format or self.default_output_format

    @abstractmethod
    def normalize(self, dt: datetime) -> datetime: ...

    def format(self, dt: datetime) -> str:
        return dt.strftime(self.output_format)

    def to_downstream(self, key: str) -> str:
        return self.format(self.normalize(self._local(datetime.strptime(key, self.input_format))))

    def decode_downstream(self, downstream_key: str) -> datetime:
        return datetime.strptime(downstream_key, self.output_format)

    def encode_upstream(self, dt: datetime) -> str:
        return self._local(dt).strftime(self.input_format)

    def to_partition_date(self, downstream_key: str) -> datetime:
        return self._local(self.normalize(self.decode_downstream(downstream_key)))

    def _local(self, dt: datetime) -> datetime:
        local = dt.astimezone(self._timezone) if dt.tzinfo else dates.make_aware(dt, self._timezone)
        return datetime.combine(local.date(), local.timetz())  # Pendulum's would count days as 24 hours.


class StartOfHourMapper(TemporalMapper):
    default_output_format = "%Y-%m-%dT%H"

    def normalize(self, dt: datetime) -> datetime:
        return dt.replace(minute=0, second=0, microsecond=0)


class StartOfDayMapper(TemporalMapper):
    default_output_format = "%Y-%m-%d"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt)


class StartOfWeekMapper(TemporalMapper):
    default_output_format = "%Y-%m-%d (W%V)"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt) - timedelta(days=dt.weekday())

    def decode_downstream(self, downstream_key: str) -> datetime:
        if "%G" in self.output_format:
            return datetime.strptime(f"{downstream_key} 1", f"{self.output_format} %u")
        if "%d" not in self.output_format:
            raise ValueError(f"The output_format {self.output_format!r} names no day. Use %Y, %m and %d, or %G and %V.")
        # strptime refuses %V beside %Y, and reads past %W when there is no weekday.
        return datetime.strptime(downstream_key, self.output_format.replace("%V", "%W"))


class StartOfMonthMapper(TemporalMapper):
    default_output_format = "%Y-%m"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt).replace(day=1)


class StartOfQuarterMapper(TemporalMapper):
    default_output_format = "%Y-Q{quarter}"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt).replace(month=dt.month - (dt.month - 1) % 3, day=1)

    def format(self, dt: datetime) -> str:
        return super().format(dt).replace("{quarter}", str((dt.month + 2) // 3))

    def decode_downstream(self, downstream_key: str) -> datetime:
        if "{quarter}" not in self.output_format:
            return super().decode_downstream(downstream_key)
        # A quarter's number is also a weekday's, which strptime reads past; so try each.
        year = datetime.strptime(downstream_key, self.output_format.replace("{quarter}", "%u"))
        for month in (1, 4, 7, 10):
            if self.format(start := year.replace(month=month)) == downstream_key:
                return start
        raise ValueError(f"{downstream_key!r} does not name a quarter as {self.output_format!r}.")


class StartOfYearMapper(TemporalMapper):
    default_output_format = "%Y"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt).replace(month=1, day=1)


_WRITERS: dict[type[windows.Window], type[TemporalMapper]] = {
    windows.DayWindow: StartOfHourMapper,
    windows.WeekWindow: StartOfDayMapper,
    windows.MonthWindow: StartOfDayMapper,
    windows.QuarterWindow: StartOfMonthMapper,
    windows.YearWindow: StartOfMonthMapper,
}


class FanOutMapper(PartitionMapper):
    """One key to a partition for each member of the window. `downstream_mapper` says how those are written."""

    def __init__(
        self,
        *,
        upstream_mapper: PartitionMapper,
        window: windows.Window,
        downstream_mapper: PartitionMapper | None = None,
        max_downstream_keys: int | None = None,
    ) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        # Segments do not depend on the key, so any mapper will do for them.
        if not isinstance(window, windows.SegmentWindow):
            check_pair(upstream_mapper, window)
        if downstream_mapper is None:
            if type(window) not in _WRITERS:
                raise ValueError(f"A FanOutMapper over {type(window).__name__} needs a downstream_mapper. Give it one.")
            downstream_mapper = _WRITERS[type(window)]()
        self.upstream_mapper, self.window = checked(upstream_mapper, "upstream_mapper"), window
        self.downstream_mapper = checked(downstream_mapper, "downstream_mapper")

    def to_downstream(self, key: str) -> list[str]:
        write: Any = getattr(self.downstream_mapper, "format", self.encode_upstream)
        periods = map(self.upstream_mapper.decode_downstream, downstream_keys(self.upstream_mapper, key))
        return [write(member) for period in periods for member in sorted(self.window.to_upstream(period))]

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.downstream_mapper.to_partition_date(downstream_key)


def _midnight(dt: datetime) -> datetime:
    return dt.replace(hour=0, minute=0, second=0, microsecond=0)
