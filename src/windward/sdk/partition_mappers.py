"""Partition mappers and windows, which turn an asset event's key into a consumer's keys."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from enum import StrEnum
from typing import Any, ClassVar, Self

from dateutil.relativedelta import relativedelta

from windward.model.assets import partition_key_problem
from windward.sdk import dates


class Window(ABC):
    class Direction(StrEnum):
        FORWARD = "forward"
        BACKWARD = "backward"

    #: What its mapper must decode a key to.
    expected_decoded_type: ClassVar[type] = str
    direction = Direction.FORWARD

    def __init__(self, *, direction: Direction = Direction.FORWARD) -> None:
        self.direction = self.Direction(direction)

    @abstractmethod
    def to_upstream(self, decoded_downstream: Any, /) -> Iterable[Any]: ...

    def serialize(self) -> dict[str, Any]:
        return {"direction": self.direction.value}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(**data)


class _CalendarWindow(Window):
    """Forward, the period that starts at a time. Backward, the one that ends with it. Both go by the wall clock."""

    expected_decoded_type = datetime
    _period: ClassVar[relativedelta]
    _step: ClassVar[relativedelta]

    def to_upstream(self, period_start: datetime) -> list[datetime]:
        if (self._period.months or self._period.years) and period_start.day != 1:
            raise ValueError(
                f"{type(self).__name__} starts on the first of a month, and was given {period_start:%Y-%m-%d}. "
                "Pair it with the mapper for the same period."
            )
        member = period_start if self.direction == self.Direction.FORWARD else period_start - self._period + self._step
        end = period_start + (self._period if self.direction == self.Direction.FORWARD else self._step)
        members = []
        while member < end:
            members.append(member)
            member += self._step
        return members


class HourWindow(_CalendarWindow):
    _period, _step = relativedelta(hours=1), relativedelta(minutes=1)


class DayWindow(_CalendarWindow):
    _period, _step = relativedelta(days=1), relativedelta(hours=1)


class WeekWindow(_CalendarWindow):
    _period, _step = relativedelta(weeks=1), relativedelta(days=1)


class MonthWindow(_CalendarWindow):
    _period, _step = relativedelta(months=1), relativedelta(days=1)


class QuarterWindow(_CalendarWindow):
    _period, _step = relativedelta(months=3), relativedelta(months=1)


class YearWindow(_CalendarWindow):
    _period, _step = relativedelta(years=1), relativedelta(months=1)


class SegmentWindow(Window):
    """The same keys for every partition, such as regions."""

    def __init__(self, segments: Iterable[str]) -> None:
        self._segments = frozenset(segments)
        if not self._segments:
            raise ValueError("SegmentWindow has no segments. List the keys, as in SegmentWindow(['eu', 'us']).")
        for segment in self._segments:
            if problem := partition_key_problem(segment):
                raise ValueError(f"The segment {segment!r:.60} of a SegmentWindow {problem}.")

    def to_upstream(self, decoded_downstream: Any) -> frozenset[str]:
        return self._segments

    def serialize(self) -> dict[str, Any]:
        return {"segments": sorted(self._segments)}


@dataclass(frozen=True)
class WaitForAll:
    def required_count(self, expected: int) -> int:
        return expected

    def is_satisfied(self, matched: int, expected: int) -> bool:
        return matched >= expected


@dataclass(frozen=True)
class MinimumCount:
    """At least `n` of a window's keys; if it is negative, all but that many."""

    n: int

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or not self.n:
            raise ValueError(f"MinimumCount was given {self.n!r}. Use a whole number other than 0, or WaitForAll().")

    def required_count(self, expected: int) -> int:
        return self.n if self.n > 0 else max(expected + self.n, 0)

    def is_satisfied(self, matched: int, expected: int) -> bool:
        return matched >= self.required_count(expected)


class PartitionMapper(ABC):
    is_rollup: ClassVar[bool] = False
    #: What `decode_downstream` gives.
    expected_decoded_type: ClassVar[type] = str
    #: None follows the setting.
    max_downstream_keys: int | None = None

    def __init__(self, *, max_downstream_keys: int | None = None) -> None:
        if max_downstream_keys is not None and (type(max_downstream_keys) is not int or max_downstream_keys < 1):
            raise ValueError(f"max_downstream_keys is {max_downstream_keys!r}. Use a whole number from 1, or None.")
        self.max_downstream_keys = max_downstream_keys

    @abstractmethod
    def to_downstream(self, key: str) -> str | Iterable[str]:
        """Raises to refuse the key."""

    def decode_downstream(self, downstream_key: str) -> Any:
        """A consumer's key, as a window takes it."""
        return downstream_key

    def encode_upstream(self, decoded: Any, /) -> str:
        """A member of a window, as the producer writes its key."""
        return decoded.isoformat() if isinstance(decoded, datetime) else str(decoded)

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return None

    def carry_partition_date(self, source_partition_date: datetime | None) -> datetime | None:
        return None

    def serialize(self) -> dict[str, Any]:
        """Its arguments. When they change, the events that wait are mapped again."""
        return dict(vars(self))

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(**data)


class IdentityMapper(PartitionMapper):
    def to_downstream(self, key: str) -> str:
        return key

    def carry_partition_date(self, source_partition_date: datetime | None) -> datetime | None:
        return source_partition_date


class AllowedKeyMapper(PartitionMapper):
    def __init__(self, allowed_keys: Iterable[str], *, max_downstream_keys: int | None = None) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        self.allowed_keys = sorted(allowed_keys)

    def to_downstream(self, key: str) -> str:
        if key not in self.allowed_keys:
            raise ValueError(f"{key!r} is not among the allowed_keys of the AllowedKeyMapper.")
        return key


class FixedKeyMapper(PartitionMapper):
    def __init__(self, downstream_key: str, *, max_downstream_keys: int | None = None) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        if problem := partition_key_problem(downstream_key):
            raise ValueError(f"The key {downstream_key!r:.60} of a FixedKeyMapper {problem}.")
        self.downstream_key = downstream_key

    def to_downstream(self, key: str) -> str:
        return self.downstream_key


class _Combination(PartitionMapper):
    def __init__(self, *mappers: PartitionMapper, max_downstream_keys: int | None = None) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        if len(mappers) < 2:
            raise TypeError(f"{type(self).__name__} combines two or more mappers. Use a single one by itself.")
        self.mappers = [require_mapper(mapper, f"An argument of {type(self).__name__}") for mapper in mappers]


class ChainMapper(_Combination):
    """Each mapper takes what the one before gave."""

    def to_downstream(self, key: str) -> str | list[str]:
        keys = [key]
        for mapper in self.mappers:
            keys = [mapped for each in keys for mapped in downstream_keys(mapper, each)]
        return keys[0] if len(keys) == 1 else keys

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.mappers[-1].to_partition_date(downstream_key)


class ProductMapper(_Combination):
    """For keys such as `eu|2024-05-06`: one mapper for each part."""

    def __init__(self, *mappers: PartitionMapper, delimiter: str = "|", max_downstream_keys: int | None = None) -> None:
        super().__init__(*mappers, max_downstream_keys=max_downstream_keys)
        self.delimiter = delimiter

    def to_downstream(self, key: str) -> str:
        parts = []
        for mapper, part in self._paired(key):
            if not isinstance(mapped := mapper.to_downstream(part), str):
                raise TypeError(f"{type(mapper).__name__} gives several keys, and a part of a ProductMapper needs one.")
            parts.append(mapped)
        return self.delimiter.join(parts)

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        found = [date for mapper, part in self._paired(downstream_key) if (date := mapper.to_partition_date(part))]
        return found[0] if len(found) == 1 else None

    def _paired(self, key: str) -> Iterable[tuple[PartitionMapper, str]]:
        if len(parts := key.split(self.delimiter)) != len(self.mappers):
            raise ValueError(f"{key!r} does not have {len(self.mappers)} parts with {self.delimiter!r} between them.")
        return zip(self.mappers, parts, strict=True)


class RollupMapper(PartitionMapper):
    """Many keys to one, whose run waits for the members of the window."""

    is_rollup = True

    def __init__(
        self,
        *,
        upstream_mapper: PartitionMapper,
        window: Window,
        wait_policy: WaitForAll | MinimumCount | None = None,
        max_downstream_keys: int | None = None,
    ) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        _check_window_matches(upstream_mapper, window)
        if not isinstance(wait_policy, WaitForAll | MinimumCount | None):
            raise TypeError(f"The wait_policy is {wait_policy!r}. Use WaitForAll() or MinimumCount(n).")
        self.upstream_mapper, self.window, self.wait_policy = upstream_mapper, window, wait_policy or WaitForAll()

    def to_downstream(self, key: str) -> str | Iterable[str]:
        return self.upstream_mapper.to_downstream(key)

    def to_upstream(self, downstream_key: str) -> frozenset[str]:
        members = self.window.to_upstream(self.upstream_mapper.decode_downstream(downstream_key))
        return frozenset(map(self.upstream_mapper.encode_upstream, members))

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.upstream_mapper.to_partition_date(downstream_key)


def downstream_keys(mapper: PartitionMapper, key: str) -> list[str]:
    mapped = mapper.to_downstream(key)
    return [mapped] if isinstance(mapped, str) or not isinstance(mapped, Iterable) else list(mapped)


def require_mapper(mapper: object, what: str) -> PartitionMapper:
    if not isinstance(mapper, PartitionMapper):
        raise TypeError(f"{what} is {mapper!r}. Use an instance of a partition mapper, such as IdentityMapper().")
    return mapper


def _check_window_matches(mapper: object, window: object) -> None:
    if not isinstance(window, Window):
        raise TypeError(f"The window is {window!r}. Use an instance of a window, such as DayWindow().")
    takes, gives = window.expected_decoded_type, require_mapper(mapper, "upstream_mapper").expected_decoded_type
    # A user's mapper that decodes keys by itself need not have declared to what.
    undeclared = gives is str and type(mapper).decode_downstream is not PartitionMapper.decode_downstream  # type: ignore[attr-defined]
    if takes is not gives and not undeclared:
        raise TypeError(
            f"{type(window).__name__} takes a {takes.__name__}, but {type(mapper).__name__} gives a {gives.__name__}. "
            "Pair a window of time with a StartOf...Mapper, and a SegmentWindow with any other."
        )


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


_WRITERS: dict[type[Window], type[TemporalMapper]] = {
    DayWindow: StartOfHourMapper,
    WeekWindow: StartOfDayMapper,
    MonthWindow: StartOfDayMapper,
    QuarterWindow: StartOfMonthMapper,
    YearWindow: StartOfMonthMapper,
}


class FanOutMapper(PartitionMapper):
    """One key to a partition for each member of the window. `downstream_mapper` says how those are written."""

    def __init__(
        self,
        *,
        upstream_mapper: PartitionMapper,
        window: Window,
        downstream_mapper: PartitionMapper | None = None,
        max_downstream_keys: int | None = None,
    ) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        # Segments do not depend on the key, so any mapper will do for them.
        if not isinstance(window, SegmentWindow):
            _check_window_matches(upstream_mapper, window)
        if downstream_mapper is None:
            if type(window) not in _WRITERS:
                raise ValueError(f"A FanOutMapper over {type(window).__name__} needs a downstream_mapper. Give it one.")
            downstream_mapper = _WRITERS[type(window)]()
        self.upstream_mapper, self.window = require_mapper(upstream_mapper, "upstream_mapper"), window
        self.downstream_mapper = require_mapper(downstream_mapper, "downstream_mapper")

    def to_downstream(self, key: str) -> list[str]:
        write: Any = getattr(self.downstream_mapper, "format", self.encode_upstream)
        periods = map(self.upstream_mapper.decode_downstream, downstream_keys(self.upstream_mapper, key))
        return [write(member) for period in periods for member in sorted(self.window.to_upstream(period))]

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.downstream_mapper.to_partition_date(downstream_key)


def _midnight(dt: datetime) -> datetime:
    return dt.replace(hour=0, minute=0, second=0, microsecond=0)
