"""Questions about consumers' partitions."""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from windward.model.records import Delivery, Fate, Partition, Share
from windward.store.database import Transaction
from windward.store.records import fetch, in_parts, select
from windward.store.schema import asset_partition, delivery, partition_share

Gathered = tuple[Partition, list[Share]]

_NO_RUN = asset_partition.c.run.is_(None)


def waiting(
    tx: Transaction,
    dag_id: str,
    *,
    keys: Collection[str] | None = None,
    complete: bool = False,
    limit: int | None = None,
) -> list[Gathered]:
    """Those without a run, oldest first."""
    query = select(Partition).where(asset_partition.c.dag_id == dag_id, _NO_RUN).order_by(asset_partition.c.id)
    query = (query.where(asset_partition.c.complete) if complete else query).limit(limit)
    queries = [query] if keys is None else [query.where(asset_partition.c.key.in_(some)) for some in in_parts(keys)]
    found = [partition for each in queries for partition in fetch(tx, Partition, each)]
    shares = defaultdict(list)
    for ids in in_parts([partition.id for partition in found]):
        of_these = select(Share).where(partition_share.c.partition.in_(ids)).order_by(*partition_share.primary_key)
        for share in fetch(tx, Share, of_these):
            shares[share.partition].append(share)
    return [(partition, shares[partition.id]) for partition in found]


def count_waiting(tx: Transaction, dag_id: str) -> int:
    return tx.execute(sa.select(sa.func.count()).where(asset_partition.c.dag_id == dag_id, _NO_RUN)).scalar_one()


def places_of(tx: Transaction, dag_id: str, events: Collection[int]) -> list[tuple[int, str, int | None]]:
    """Each event with the key of each partition that it counts for, and that one's run."""
    query = sa.select(partition_share.c.event, asset_partition.c.key, asset_partition.c.run)
    query = query.select_from(partition_share.join(asset_partition)).where(asset_partition.c.dag_id == dag_id)
    query = query.order_by(partition_share.c.event, asset_partition.c.id)
    rows = (row for some in in_parts(events) for row in tx.execute(query.where(partition_share.c.event.in_(some))))
    return [(event, key, made) for event, key, made in rows]


def gathering(tx: Transaction, dag_id: str, events: Collection[int]) -> list[Delivery]:
    query = select(Delivery).where(delivery.c.dag_id == dag_id, delivery.c.fate == Fate.IN_PARTITION)
    return [each for some in in_parts(events) for each in fetch(tx, Delivery, query.where(delivery.c.event.in_(some)))]
