"""Mappers, which turn the key of an event into the keys of a consumer's partitions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from datetime import datetime
from typing import Any, ClassVar, Self

from windward.model.partitions import key_problem
from windward.sdk.partitions.windows import MinimumCount, WaitForAll, Window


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
        if problem := key_problem(downstream_key):
            raise ValueError(f"The key {downstream_key!r:.60} of a FixedKeyMapper {problem}.")
        self.downstream_key = downstream_key

    def to_downstream(self, key: str) -> str:
        return self.downstream_key


class _Combination(PartitionMapper):
    def __init__(self, *mappers: PartitionMapper, max_downstream_keys: int | None = None) -> None:
        super().__init__(max_downstream_keys=max_downstream_keys)
        if len(mappers) < 2:
            raise TypeError(f"{type(self).__name__} combines two or more mappers. Use a single one by itself.")
        self.mappers = [checked(mapper, f"An argument of {type(self).__name__}") for mapper in mappers]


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
        check_pair(upstream_mapper, window)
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


def checked(mapper: object, what: str) -> PartitionMapper:
    if not isinstance(mapper, PartitionMapper):
        raise TypeError(f"{what} is {mapper!r}. Use an instance of a partition mapper, such as IdentityMapper().")
    return mapper


def check_pair(mapper: object, window: object) -> None:
    if not isinstance(window, Window):
        raise TypeError(f"The window is {window!r}. Use an instance of a window, such as DayWindow().")
    takes, gives = window.expected_decoded_type, checked(mapper, "upstream_mapper").expected_decoded_type
    # A user's mapper that decodes keys by itself need not have declared to what.
    undeclared = gives is str and type(mapper).decode_downstream is not PartitionMapper.decode_downstream  # type: ignore[attr-defined]
    if takes is not gives and not undeclared:
        raise TypeError(
            f"{type(window).__name__} takes a {takes.__name__}, but {type(mapper).__name__} gives a {gives.__name__}. "
            "Pair a window of time with a StartOf...Mapper, and a SegmentWindow with any other."
        )
