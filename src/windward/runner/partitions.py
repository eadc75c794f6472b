"""Puts events through a consumer's partition mappers, which may be the user's own code."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from windward.model.partitions import KeyedEvent, Need, Place, Placed, key_problem
from windward.sdk import dates, runtime
from windward.sdk.partitions.mappers import PartitionMapper, downstream_keys
from windward.sdk.partitions.windows import WaitForAll

#: One answer is one commit. The events beyond this are asked about again.
MAX_PLACES = 5000


def place(events: Iterable[KeyedEvent], mappers: Mapping[str, PartitionMapper]) -> list[Placed]:
    placed, count = [], 0
    for event in events:
        try:
            places = [
                each for asset in event.assets if asset in mappers for each in _places(event, asset, mappers[asset])
            ]
            placed.append(Placed(event.id, places, None if places else "its mapper gave no key"))
        except Exception as error:
            placed.append(Placed(event.id, error=_said(error)))
        if (count := count + len(placed[-1].targets)) >= MAX_PLACES:
            break
    return placed


def needs(placed: Iterable[Placed], mappers: Mapping[str, PartitionMapper]) -> dict[str, dict[str, Need]]:
    """For each partition, what each rollup waits for."""
    partitions = {place.partition for each in placed for place in each.targets}
    rollups = {asset: mapper for asset, mapper in mappers.items() if mapper.is_rollup}
    return {key: {asset: _need(mapper, key) for asset, mapper in rollups.items()} for key in partitions}


def _places(event: KeyedEvent, asset: str, mapper: PartitionMapper) -> list[Place]:
    keys = list(dict.fromkeys(downstream_keys(mapper, event.key)))
    limit = mapper.max_downstream_keys or runtime.settings().scheduler.partition_mapper_max_downstream_keys
    if len(keys) > limit:
        raise ValueError(f"It maps to {len(keys):,} keys, and the limit is {limit:,}. Raise max_downstream_keys.")
    for key in keys:
        if problem := key_problem(key):
            raise ValueError(f"The key {key!r:.60} from {type(mapper).__name__} {problem}.")
    carried = dates.plain(mapper.carry_partition_date(dates.convert_to_utc(event.date)))
    return [Place(str(key), asset, (own := _date(mapper, key)) or carried, carried=not own) for key in keys]


def _date(mapper: PartitionMapper, key: str) -> datetime | None:
    try:
        return dates.plain(mapper.to_partition_date(key))
    except ValueError:  # An output_format need not be one that can be read back.
        return None


def _need(mapper: PartitionMapper, partition: str) -> Need:
    try:
        keys = tuple(sorted(set(map(str, mapper.to_upstream(partition)))))  # type: ignore[attr-defined]
        return Need(keys, getattr(mapper, "wait_policy", WaitForAll()).needed_of(len(keys)))
    except Exception as error:
        return Need(problem=_said(error))


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="replace").decode().replace("\0", "")
