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

DEFAULT_KEY_FORMAT = "%Y-%m-%dT%H:%M:%S"


class Window(ABC):
    """Lists the members of a partition, such as the hours of a day."""

    class Direction(StrEnum):
        FORWARD = "forward"
        BACKWARD = "backward"

    #: The type that its mapper's `decode_downstream` must return.
    expected_decoded_type: ClassVar[type] = str
    direction = Direction.FORWARD

    def __init__(self, *, direction: Direction = Direction.FORWARD) -> None:
        self.direction = self.Direction(direction)

    @abstractmethod
    def to_upstream(self, decoded_downstream: Any, /) -> Iterable[Any]:
        """Return the members of the partition with this decoded key."""

    def serialize(self) -> dict[str, Any]:
        return {"direction": self.direction.value}

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(**data)


class _CalendarWindow(Window):
    """A period of wall-clock time, divided into steps. It starts at the given time, or with BACKWARD ends there."""

    expected_decoded_type = datetime
    _period: ClassVar[relativedelta]
    _step: ClassVar[relativedelta]

    def to_upstream(self, period_start: datetime) -> list[datetime]:
        if (self._period.months or self._period.years) and period_start.day != 1:
            raise ValueError(
                f"{type(self).__name__} starts on the first of a month, and was given {period_start:%Y-%m-%d}. "
                "Pair it with the mapper for the same period."
            )
        if self.direction == self.Direction.FORWARD:
            member, end = period_start, period_start + self._period
        else:
            member, end = period_start - self._period + self._step, period_start + self._step
        members = []
        while member < end:
            members.append(member)
            member += self._step
        return members


class HourWindow(_CalendarWindow):
    """The minutes of an hour."""

    _period, _step = relativedelta(hours=1), relativedelta(minutes=1)


class DayWindow(_CalendarWindow):
    """The hours of a day."""

    _period, _step = relativedelta(days=1), relativedelta(hours=1)


class WeekWindow(_CalendarWindow):
    """The days of a week."""

    _period, _step = relativedelta(weeks=1), relativedelta(days=1)


class MonthWindow(_CalendarWindow):
    """The days of a month."""

    _period, _step = relativedelta(months=1), relativedelta(days=1)


class QuarterWindow(_CalendarWindow):
    """The months of a quarter."""

    _period, _step = relativedelta(months=3), relativedelta(months=1)


class YearWindow(_CalendarWindow):
    """The months of a year."""

    _period, _step = relativedelta(years=1), relativedelta(months=1)


class SegmentWindow(Window):
    """A fixed set of keys, such as regions, that is the same for every partition."""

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
    """A rollup's wait policy that requires every key of the window."""

    def required_count(self, expected: int) -> int:
        return expected

    def is_satisfied(self, matched: int, expected: int) -> bool:
        return matched >= expected


@dataclass(frozen=True)
class MinimumCount:
    """A rollup's wait policy that requires `n` keys of the window, or if `n` is negative, all but that many."""

    n: int

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or not self.n:
            raise ValueError(f"MinimumCount was given {self.n!r}. Use a whole number other than 0, or WaitForAll().")

    def required_count(self, expected: int) -> int:
        return self.n if self.n > 0 else max(expected + self.n, 0)

    def is_satisfied(self, matched: int, expected: int) -> bool:
        return matched >= self.required_count(expected)


class PartitionMapper(ABC):
    """The base of mappers, which turn the partition key of an event into the keys of a consumer's runs."""

    is_rollup: ClassVar[bool] = False
    #: The type that `decode_downstream` returns.
    expected_decoded_type: ClassVar[type] = str
    #: How many keys one event may map to. None means the default from the settings.
    max_downstream_keys: int | None = None

    def __init__(self, *, max_downstream_keys: int | None = None) -> None:
        if max_downstream_keys is not None and (type(max_downstream_keys) is not int or max_downstream_keys < 1):
            raise ValueError(f"max_downstream_keys is {max_downstream_keys!r}. Use a whole number from 1, or None.")
        self.max_downstream_keys = max_downstream_keys

    @abstractmethod
    def to_downstream(self, key: str) -> str | Iterable[str]:
        """Return the consumer's key or keys for an event's key. Raise an exception to reject the key."""

    def decode_downstream(self, downstream_key: str) -> Any:
        """Convert a consumer's key to the value that a window takes."""
        return downstream_key

    def encode_upstream(self, decoded: Any, /) -> str:
        """Format a member of a window as the producer's key."""
        return decoded.isoformat() if isinstance(decoded, datetime) else str(decoded)

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        """Return the date that a consumer's key stands for, if it stands for one."""
        return None

    def carry_partition_date(self, source_partition_date: datetime | None) -> datetime | None:
        """Return the consumer's partition date, given the producer's."""
        return None

    def serialize(self) -> dict[str, Any]:
        """Return the mapper's arguments. When they change, pending events are mapped again."""
        return dict(vars(self))

    @classmethod
    def deserialize(cls, data: dict[str, Any]) -> Self:
        return cls(**data)


class IdentityMapper(PartitionMapper):
    """Passes the key on unchanged."""

    def to_downstream(self, key: str) -> str:
        return key

    def carry_partition_date(self, source_partition_date: datetime | None) -> datetime | None:
        return source_partition_date


class AllowedKeyMapper(PartitionMapper):
    """Passes on the listed keys unchanged, and rejects all others."""

    def __init__(self, allowed_keys: Iterable[str], *, max_downstream_keys: int | None = None) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        self.allowed_keys = sorted(allowed_keys)

    def to_downstream(self, key: str) -> str:
        if key not in self.allowed_keys:
            raise ValueError(f"{key!r} is not among the allowed_keys of the AllowedKeyMapper.")
        return key


class FixedKeyMapper(PartitionMapper):
    """Maps every key to one fixed key."""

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
    """Applies several mappers in turn, each to the keys that the previous one returned."""

    def to_downstream(self, key: str) -> str | list[str]:
        keys = [key]
        for mapper in self.mappers:
            keys = [mapped for previous in keys for mapped in downstream_keys(mapper, previous)]
        return keys[0] if len(keys) == 1 else keys

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.mappers[-1].to_partition_date(downstream_key)


class ProductMapper(_Combination):
    """Maps a key of several parts, such as `eu|2024-05-06`, with one mapper for each part."""

    def __init__(self, *mappers: PartitionMapper, delimiter: str = "|", max_downstream_keys: int | None = None) -> None:
        super().__init__(*mappers, max_downstream_keys=max_downstream_keys)
        self.delimiter = delimiter

    def to_downstream(self, key: str) -> str:
        parts = []
        for mapper, part in self._split(key):
            mapped = mapper.to_downstream(part)
            if not isinstance(mapped, str):
                raise TypeError(f"{type(mapper).__name__} gives several keys, and a part of a ProductMapper needs one.")
            parts.append(mapped)
        return self.delimiter.join(parts)

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        found = list(filter(None, (mapper.to_partition_date(part) for mapper, part in self._split(downstream_key))))
        return found[0] if len(found) == 1 else None

    def _split(self, key: str) -> Iterable[tuple[PartitionMapper, str]]:
        parts = key.split(self.delimiter)
        if len(parts) != len(self.mappers):
            raise ValueError(f"{key!r} does not have {len(self.mappers)} parts with {self.delimiter!r} between them.")
        return zip(self.mappers, parts, strict=True)


class RollupMapper(PartitionMapper):
    """Maps many keys to one partition, whose run waits for the members of the window."""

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
        """Return the producer's keys that make up a consumer's partition."""
        members = self.window.to_upstream(self.upstream_mapper.decode_downstream(downstream_key))
        return frozenset(map(self.upstream_mapper.encode_upstream, members))

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.upstream_mapper.to_partition_date(downstream_key)


class TemporalMapper(PartitionMapper):
    """The base of mappers from a time to the start of its period. A key without an offset is read in `timezone`."""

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
    def normalize(self, dt: datetime) -> datetime:
        """Return the start of the period that contains `dt`."""

    def format(self, dt: datetime) -> str:
        return dt.strftime(self.output_format)

    def to_downstream(self, key: str) -> str:
        return self.format(self.normalize(self._to_local(datetime.strptime(key, self.input_format))))

    def decode_downstream(self, downstream_key: str) -> datetime:
        return datetime.strptime(downstream_key, self.output_format)

    def encode_upstream(self, dt: datetime) -> str:
        return self._to_local(dt).strftime(self.input_format)

    def to_partition_date(self, downstream_key: str) -> datetime:
        return self._to_local(self.normalize(self.decode_downstream(downstream_key)))

    def _to_local(self, dt: datetime) -> datetime:
        local = dt.astimezone(self._timezone) if dt.tzinfo else dates.make_aware(dt, self._timezone)
        return datetime.combine(local.date(), local.timetz())  # A pendulum datetime would count days as 24 hours.


class StartOfHourMapper(TemporalMapper):
    """Maps a time to the start of its hour."""

    default_output_format = "%Y-%m-%dT%H"

    def normalize(self, dt: datetime) -> datetime:
        return dt.replace(minute=0, second=0, microsecond=0)


class StartOfDayMapper(TemporalMapper):
    """Maps a time to the start of its day."""

    default_output_format = "%Y-%m-%d"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt)


class StartOfWeekMapper(TemporalMapper):
    """Maps a time to the Monday of its week."""

    default_output_format = "%Y-%m-%d (W%V)"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt) - timedelta(days=dt.weekday())

    def decode_downstream(self, downstream_key: str) -> datetime:
        if "%G" in self.output_format:
            return datetime.strptime(f"{downstream_key} 1", f"{self.output_format} %u")
        if "%d" not in self.output_format:
            raise ValueError(f"The output_format {self.output_format!r} names no day. Use %Y, %m and %d, or %G and %V.")
        # strptime rejects %V together with %Y, but ignores %W when there is no weekday.
        return datetime.strptime(downstream_key, self.output_format.replace("%V", "%W"))


class StartOfMonthMapper(TemporalMapper):
    """Maps a time to the start of its month."""

    default_output_format = "%Y-%m"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt).replace(day=1)


class StartOfQuarterMapper(TemporalMapper):
    """Maps a time to the start of its quarter."""

    default_output_format = "%Y-Q{quarter}"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt).replace(month=dt.month - (dt.month - 1) % 3, day=1)

    def format(self, dt: datetime) -> str:
        return super().format(dt).replace("{quarter}", str((dt.month + 2) // 3))

    def decode_downstream(self, downstream_key: str) -> datetime:
        if "{quarter}" not in self.output_format:
            return super().decode_downstream(downstream_key)
        # Parse the quarter's number as a weekday, which strptime ignores. Then find the quarter that gives this key.
        year = datetime.strptime(downstream_key, self.output_format.replace("{quarter}", "%u"))
        for month in (1, 4, 7, 10):
            start = year.replace(month=month)
            if self.format(start) == downstream_key:
                return start
        raise ValueError(f"{downstream_key!r} does not name a quarter as {self.output_format!r}.")


class StartOfYearMapper(TemporalMapper):
    """Maps a time to the start of its year."""

    default_output_format = "%Y"

    def normalize(self, dt: datetime) -> datetime:
        return _midnight(dt).replace(month=1, day=1)


_DEFAULT_DOWNSTREAM_MAPPERS: dict[type[Window], type[TemporalMapper]] = {
    DayWindow: StartOfHourMapper,
    WeekWindow: StartOfDayMapper,
    MonthWindow: StartOfDayMapper,
    QuarterWindow: StartOfMonthMapper,
    YearWindow: StartOfMonthMapper,
}


class FanOutMapper(PartitionMapper):
    """Maps one key to a partition for each member of the window. `downstream_mapper` formats their keys."""

    def __init__(
        self,
        *,
        upstream_mapper: PartitionMapper,
        window: Window,
        downstream_mapper: PartitionMapper | None = None,
        max_downstream_keys: int | None = None,
    ) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        # Segments do not depend on the key, so they work with any mapper.
        if not isinstance(window, SegmentWindow):
            _check_window_matches(upstream_mapper, window)
        if downstream_mapper is None:
            if type(window) not in _DEFAULT_DOWNSTREAM_MAPPERS:
                raise ValueError(f"A FanOutMapper over {type(window).__name__} needs a downstream_mapper. Give it one.")
            downstream_mapper = _DEFAULT_DOWNSTREAM_MAPPERS[type(window)]()
        self.upstream_mapper, self.window = require_mapper(upstream_mapper, "upstream_mapper"), window
        self.downstream_mapper = require_mapper(downstream_mapper, "downstream_mapper")

    def to_downstream(self, key: str) -> list[str]:
        write: Any = getattr(self.downstream_mapper, "format", self.encode_upstream)
        periods = map(self.upstream_mapper.decode_downstream, downstream_keys(self.upstream_mapper, key))
        return [write(member) for period in periods for member in sorted(self.window.to_upstream(period))]

    def to_partition_date(self, downstream_key: str) -> datetime | None:
        return self.downstream_mapper.to_partition_date(downstream_key)


def downstream_keys(mapper: PartitionMapper, key: str) -> list[str]:
    """Return the keys that a mapper gives for an event's key, always as a list."""
    mapped = mapper.to_downstream(key)
    return [mapped] if isinstance(mapped, str) or not isinstance(mapped, Iterable) else list(mapped)


def require_mapper(mapper: object, what: str) -> PartitionMapper:
    """Return `mapper`, or raise TypeError if it is not a PartitionMapper. `what` names it in the message."""
    if not isinstance(mapper, PartitionMapper):
        raise TypeError(f"{what} is {mapper!r}. Use an instance of a partition mapper, such as IdentityMapper().")
    return mapper


def _check_window_matches(mapper: object, window: object) -> None:
    if not isinstance(window, Window):
        raise TypeError(f"The window is {window!r}. Use an instance of a window, such as DayWindow().")
    expected, actual = window.expected_decoded_type, require_mapper(mapper, "upstream_mapper").expected_decoded_type
    # A user's mapper that overrides decode_downstream need not declare the type that it returns.
    undeclared = actual is str and type(mapper).decode_downstream is not PartitionMapper.decode_downstream  # type: ignore[attr-defined]
    if expected is not actual and not undeclared:
        raise TypeError(
            f"{type(window).__name__} takes a {expected.__name__}, "
            f"but {type(mapper).__name__} gives a {actual.__name__}. "
            "Pair a window of time with a StartOf...Mapper, and a SegmentWindow with any other."
        )


def _midnight(dt: datetime) -> datetime:
    return dt.replace(hour=0, minute=0, second=0, microsecond=0)
