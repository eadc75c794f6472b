"""Queries for asset events, their deliveries and partitions."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from windward.model.assets import AssetSpec
from windward.model.ids import digest
from windward.model.records import (
    HELD_BY_FILTER,
    AssetCursor,
    AssetEvent,
    Delivery,
    DeliveryStatus,
    Partition,
    PartitionEvent,
    Run,
)
from windward.model.states import ACTIVE_RUN_STATES, RunState
from windward.store.db.database import Transaction
from windward.store.db.expressions import among
from windward.store.db.records import batched, build, fetch, fetch_one, select
from windward.store.db.schema import (
    asset_event,
    asset_event_key,
    asset_partition,
    delivery,
    observation,
    partition_share,
    run,
    task_instance,
)

#: An event, and the run that produced it.
EventWithRun = tuple[AssetEvent, Run | None]

#: A delivery, its event, and the run that produced that.
DeliveryWithEvent = tuple[Delivery, AssetEvent, Run | None]

_DELIVERED = (
    select(Delivery)
    .add_columns(*select(AssetEvent).selected_columns, *select(Run).selected_columns)
    .select_from(delivery.join(asset_event).outerjoin(run, asset_event.c.run == run.c.id))
)
_WAITING = delivery.c.fate.in_([DeliveryStatus.PENDING, DeliveryStatus.IN_PARTITION])
_SHARES = partition_share.join(asset_partition)


def pending_deliveries(tx: Transaction) -> list[Delivery]:
    return fetch(
        tx, Delivery, select(Delivery).where(delivery.c.fate == DeliveryStatus.PENDING).order_by(*delivery.primary_key)
    )


def updated_keys(tx: Transaction, dag_id: str) -> set[str]:
    """The parts of a consumer's condition that have an event waiting."""
    query = (
        sa.select(delivery.c["keys"])
        .where(delivery.c.dag_id == dag_id, delivery.c.fate == DeliveryStatus.PENDING)
        .distinct()
    )
    return {key for keys in tx.scalars(query) for key in keys}


def pending_events(tx: Transaction, dag_id: str) -> list[EventWithRun]:
    return _sourced(tx, sa.select(delivery.c.event).where(delivery.c.dag_id == dag_id, _WAITING))


def queued_events(tx: Transaction, dag_id: str) -> list[AssetEvent]:
    """Those that are pending, and those that may yet be."""
    query = (
        select(AssetEvent)
        .join(delivery)
        .where(delivery.c.dag_id == dag_id, _WAITING | delivery.c.fate.in_(HELD_BY_FILTER))
    )
    return fetch(tx, AssetEvent, query.order_by(asset_event.c.id))


def runs_active_between(tx: Transaction, dag_ids: Collection[str], start: datetime, end: datetime) -> list[Run]:
    """The runs of some DAGs that were under way at any time from `start` to `end`."""
    since = run.c.state.in_(ACTIVE_RUN_STATES) | (
        run.c.state.in_(set(RunState) - ACTIVE_RUN_STATES) & (run.c.ended_at >= start)
    )
    return fetch(tx, Run, select(Run).where(among(run.c.dag_id, dag_ids), run.c.started_at <= end, since))


def producer_start_times(tx: Transaction, events: Collection[int]) -> dict[int, datetime]:
    """Return, for each of the events that a task emitted, when that task last started."""
    same_task = [asset_event.c[name] == task_instance.c[name] for name in ("run", "task_id", "map_index")]
    query = sa.select(asset_event.c.id, task_instance.c.started_at).where(*same_task, asset_event.c.id.in_(events))
    return {event: started_at for event, started_at in tx.execute(query) if started_at}


def unpartitioned_events(tx: Transaction, dag_id: str, limit: int | None = None) -> list[AssetEvent]:
    """The oldest of the events that wait for a consumer and are in none of its partitions."""
    query = (
        select(AssetEvent).join(delivery).where(delivery.c.dag_id == dag_id, delivery.c.fate == DeliveryStatus.PENDING)
    )
    return fetch(tx, AssetEvent, query.order_by(asset_event.c.id).limit(limit))


def deliveries_with_status(
    tx: Transaction,
    fates: Collection[DeliveryStatus],
    *,
    dag_id: str | None = None,
    source: int | None = None,
    watched: bool = False,
) -> list[DeliveryWithEvent]:
    """Oldest first. `source` is the run that emitted them."""
    query = _DELIVERED.where(delivery.c.fate.in_(fates)).order_by(*delivery.primary_key)
    query = query if dag_id is None else query.where(delivery.c.dag_id == dag_id)
    query = query.where(asset_event.c.watcher.is_not(None)) if watched else query
    return _delivered(tx, query if source is None else query.where(asset_event.c.run == source))


def latest_deliveries(tx: Transaction, dag_id: str, limit: int) -> list[DeliveryWithEvent]:
    """Newest first."""
    return _delivered(tx, _DELIVERED.where(delivery.c.dag_id == dag_id).order_by(delivery.c.event.desc()).limit(limit))


def get_cursor(tx: Transaction, key: str) -> AssetCursor | None:
    return fetch_one(tx, AssetCursor, select(AssetCursor).where(observation.c.id == key))


def failing_cursors(tx: Transaction) -> list[AssetCursor]:
    """Without their positions, which can be long."""
    columns = [sa.null() if each is observation.c.position else each for each in select(AssetCursor).selected_columns]
    query = sa.select(*columns).where(observation.c.problem.is_not(None))
    return fetch(tx, AssetCursor, query.order_by(observation.c.since, observation.c.id))


def triggering_events(tx: Transaction, key: int) -> list[EventWithRun]:
    shared = sa.select(partition_share.c.event).select_from(_SHARES).where(asset_partition.c.run == key)
    return _sourced(tx, shared) or _sourced(tx, sa.select(delivery.c.event).where(delivery.c.run == key))


def count_triggering_events(tx: Transaction, key: int) -> int:
    return tx.scalar(sa.select(sa.func.count()).where(delivery.c.run == key)) or 0


def events_of_asset(tx: Transaction, key: str) -> list[EventWithRun]:
    return _sourced(tx, _with_key(key))


def latest_events(tx: Transaction, key: str, limit: int) -> list[EventWithRun]:
    """Newest first."""
    # Wrapped, since MySQL takes no LIMIT directly inside IN.
    newest = _with_key(key).order_by(asset_event_key.c.event.desc()).limit(limit).subquery()
    return _sourced(tx, sa.select(newest.c.event))[::-1]


def events_by_id(tx: Transaction, event: int) -> list[EventWithRun]:
    return _sourced(tx, sa.select(asset_event.c.id).where(asset_event.c.id == event))


def delivery_statuses(tx: Transaction, event: int) -> list[tuple[str, DeliveryStatus, str | None]]:
    """For each consumer: its id, what became of the event, and the run that it went into; once for each run."""
    query = sa.select(delivery.c.dag_id, delivery.c.fate, run.c.run_id).outerjoin(run, delivery.c.run == run.c.id)
    found = tx.execute(query.where(delivery.c.event == event).order_by(delivery.c.dag_id)).all()
    shared = sa.select(run.c.dag_id, run.c.run_id).select_from(_SHARES.join(run)).order_by(run.c.id)
    made = defaultdict(list)
    for dag_id, run_id in tx.execute(shared.where(partition_share.c.event == event)):
        made[dag_id].append(run_id)
    return [(dag_id, DeliveryStatus(fate), each) for dag_id, fate, run_id in found for each in made[dag_id] or [run_id]]


def delivery_details(tx: Transaction, event: int) -> dict[str, str]:
    """By consumer: what its mapper or its gate said of the event."""
    query = sa.select(delivery.c.dag_id, delivery.c.detail).where(delivery.c.event == event)
    return {dag_id: detail for dag_id, detail in tx.execute(query) if detail}


def assets_with_events(tx: Transaction, key: str) -> list[AssetSpec]:
    """The assets that have had an event under a key, the most recently updated last."""
    query = sa.select(asset_event.c.uri, asset_event.c.name).where(asset_event.c.id.in_(_with_key(key)))
    query = query.group_by(asset_event.c.uri, asset_event.c.name).order_by(sa.func.max(asset_event.c.id))
    return [AssetSpec(uri, name) for uri, name in tx.execute(query)]


def undelivered_events(tx: Transaction, key: str, dag_id: str, since: datetime) -> list[EventWithRun]:
    delivered = sa.exists().where(delivery.c.event == asset_event.c.id, delivery.c.dag_id == dag_id)
    return _sourced(tx, _with_key(key), asset_event.c.created_at >= since, ~delivered)


def _with_key(key: str) -> sa.Select[tuple[int]]:
    return sa.select(asset_event_key.c.event).where(asset_event_key.c.digest == digest(key))


def _delivered(tx: Transaction, query: sa.Select[Any]) -> list[DeliveryWithEvent]:
    first = len(Delivery.__struct_fields__)
    return [(build(Delivery, row[:first]), *_with_source(row[first:])) for row in tx.execute(query)]


def _with_source(row: Sequence[Any]) -> EventWithRun:
    split = len(AssetEvent.__struct_fields__)
    return build(AssetEvent, row[:split]), build(Run, row[split:]) if row[split] is not None else None


def _sourced(tx: Transaction, ids: sa.Select[tuple[int]], *more: sa.ColumnElement[bool]) -> list[EventWithRun]:
    query = select(AssetEvent).add_columns(*select(Run).selected_columns).select_from(asset_event.outerjoin(run))
    query = query.where(asset_event.c.id.in_(ids), *more).order_by(asset_event.c.id)
    return [_with_source(row) for row in tx.execute(query)]


PartitionWithEvents = tuple[Partition, list[PartitionEvent]]

_NO_RUN = asset_partition.c.run.is_(None)


def waiting_partitions(
    tx: Transaction,
    dag_id: str,
    *,
    keys: Collection[str] | None = None,
    complete: bool = False,
    limit: int | None = None,
) -> list[PartitionWithEvents]:
    """Those without a run, oldest first."""
    query = select(Partition).where(asset_partition.c.dag_id == dag_id, _NO_RUN).order_by(asset_partition.c.id)
    query = (query.where(asset_partition.c.complete) if complete else query).limit(limit)
    queries = [query] if keys is None else [query.where(asset_partition.c.key.in_(some)) for some in batched(keys)]
    found = [partition for each in queries for partition in fetch(tx, Partition, each)]
    shares = defaultdict(list)
    for ids in batched([partition.id for partition in found]):
        of_these = (
            select(PartitionEvent).where(partition_share.c.partition.in_(ids)).order_by(*partition_share.primary_key)
        )
        for share in fetch(tx, PartitionEvent, of_these):
            shares[share.partition].append(share)
    return [(partition, shares[partition.id]) for partition in found]


def count_waiting_partitions(tx: Transaction, dag_id: str) -> int:
    return tx.execute(sa.select(sa.func.count()).where(asset_partition.c.dag_id == dag_id, _NO_RUN)).scalar_one()


def partitions_of_events(tx: Transaction, dag_id: str, events: Collection[int]) -> list[tuple[int, str, int | None]]:
    """Each event with the key of each partition that it counts for, and that one's run."""
    query = sa.select(partition_share.c.event, asset_partition.c.key, asset_partition.c.run)
    query = query.select_from(partition_share.join(asset_partition)).where(asset_partition.c.dag_id == dag_id)
    query = query.order_by(partition_share.c.event, asset_partition.c.id)
    rows = (row for some in batched(events) for row in tx.execute(query.where(partition_share.c.event.in_(some))))
    return [(event, key, made) for event, key, made in rows]


def deliveries_in_partitions(tx: Transaction, dag_id: str, events: Collection[int]) -> list[Delivery]:
    query = select(Delivery).where(delivery.c.dag_id == dag_id, delivery.c.fate == DeliveryStatus.IN_PARTITION)
    return [each for some in batched(events) for each in fetch(tx, Delivery, query.where(delivery.c.event.in_(some)))]
