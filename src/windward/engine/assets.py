"""What a consumer does with an asset event. The scheduler and the preview of an event both decide it here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from windward.model.assets import AssetExpression, is_met
from windward.model.records import Dag, DeliveryStatus, Partition, PartitionEvent

#: A deploy can take a consumer's file away for a while. Its events wait for it this long.
ABSENCE_ALLOWED = timedelta(hours=1)


def initial_status(dag: Dag, now: datetime, partition_key: str | None, watcher: str | None = None) -> DeliveryStatus:
    """Return `PENDING` if the consumer takes the event, and otherwise why it does not."""
    if dag.removed_at and now - dag.removed_at >= ABSENCE_ALLOWED:
        return DeliveryStatus.CONSUMER_REMOVED
    # A watched source catches up after a pause, also while another DAG keeps it going.
    if dag.paused and not watcher:
        return DeliveryStatus.CONSUMER_PAUSED
    return mismatch_status(dag, partition_key, watcher) or DeliveryStatus.PENDING


def mismatch_status(dag: Dag, partition_key: str | None, watcher: str | None) -> DeliveryStatus | None:
    """Return why the consumer's schedule does not take events of this kind, or None if it does."""
    if watcher and all(own.key != watcher for own in dag.spec.watchers):
        return DeliveryStatus.NOT_WATCHED
    # Events with a partition key and those without have separate consumers.
    if dag.spec.timing.mappers:
        return None if partition_key else DeliveryStatus.KEY_MISSING
    return DeliveryStatus.KEY_UNWANTED if partition_key else None


def received_keys(shares: Iterable[PartitionEvent]) -> dict[str, set[str]]:
    """The keys that have come from each asset."""
    found = defaultdict(set)
    for share in shares:
        for asset in share.assets:
            found[asset].add(share.key)
    return dict(found)


def satisfied_assets(partition: Partition, shares: Iterable[PartitionEvent]) -> set[str]:
    """The parts of the condition from which nothing more is needed."""
    needs = partition.needs
    return {asset for asset, keys in received_keys(shares).items() if asset not in needs or needs[asset].is_met(keys)}


def is_partition_complete(
    partition: Partition, shares: Iterable[PartitionEvent], condition: AssetExpression | None
) -> bool:
    return condition is not None and is_met(condition, satisfied_assets(partition, shares))


def partition_date(shares: Sequence[PartitionEvent]) -> datetime | None:
    """None unless they agree."""
    read = {share.date for share in shares if share.date and not share.carried}
    dates = read or {share.date for share in shares if share.date}
    return dates.pop() if len(dates) == 1 else None
