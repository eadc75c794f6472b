"""What a consumer's partitions wait for, in words."""

from collections.abc import Iterator, Sequence

from windward.engine import partitions
from windward.model.assets import Condition, keys_of, spell
from windward.model.records import Partition, Share
from windward.scheduler.reading import wording
from windward.store import assets
from windward.store import partitions as stored
from windward.store.database import Transaction

MAX_PARTITIONS = 100
MAX_KEYS = 3


def awaited(tx: Transaction, dag_id: str, condition: Condition) -> tuple[str, list[str]]:
    """A summary, and a line for each of the oldest partitions."""
    count, unmapped = stored.count_waiting(tx, dag_id), len(assets.unmapped(tx, dag_id))
    parts = [
        f"{wording.counted(count, 'partition')} without a run" * bool(count),
        f"{wording.counted(unmapped, 'event')} yet to go through its mappers" * bool(unmapped),
        f"these are the oldest {MAX_PARTITIONS}" * (count > MAX_PARTITIONS),
    ]
    lines = [
        f"{partition.key}: {'; '.join(_lacking(partition, shares, condition))}"
        for partition, shares in stored.waiting(tx, dag_id, limit=MAX_PARTITIONS)
    ]
    return ", and ".join(filter(None, parts)) or f"for a partition of {spell(condition)}", lines


def _lacking(partition: Partition, shares: Sequence[Share], condition: Condition) -> Iterator[str]:
    if partition.complete:
        yield "complete, and its run is about to be made"
        return
    arrived, satisfied = partitions.arrived(shares), partitions.satisfied(partition, shares)
    for asset in (each for each in dict.fromkeys(keys_of(condition)) if each not in satisfied):
        name, need = asset.partition(":")[2], partition.needs.get(asset)
        if not need:
            yield f"waiting for {name}"
        elif need.problem:
            yield f"the window for {name} fails ({need.problem})"
        elif need.count > len(need.keys):
            yield f"it needs {need.count:,} keys of {name}, and the window has only {len(need.keys):,}"
        else:
            missing = [key for key in need.keys if key not in arrived.get(asset, ())]
            more = f" and {len(missing) - MAX_KEYS:,} more" * (len(missing) > MAX_KEYS)
            have = len(need.keys) - len(missing)
            yield f"{have:,} of {need.count:,} from {name}, waiting for {', '.join(missing[:MAX_KEYS])}{more}"
