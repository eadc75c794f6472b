"""Queries for asset events, their deliveries and partitions.

A delivery is one event for one consumer DAG. An asset `key` identifies an asset or an alias by URI or by name.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from windward.model import records
from windward.model.assets import AssetSpec
from windward.model.ids import digest
from windward.model.records import AssetCursor, AssetEvent, Delivery, DeliveryStatus, Partition, PartitionEvent, Run
from windward.model.states import ACTIVE_RUN_STATES, RunState
from windward.store.db import schema
from windward.store.db.columns import among
from windward.store.db.database import Transaction
from windward.store.db.records import build, fetch, fetch_one, select
from windward.store.db.schema import asset_event, asset_event_key, asset_partition, delivery, partition_share, run

#: An event, and the run that produced it.
EventWithRun = tuple[AssetEvent, Run | None]

#: A delivery, its event, and the run that produced the event.
DeliveryWithEvent = tuple[Delivery, AssetEvent, Run | None]
PartitionWithEvents = tuple[Partition, list[PartitionEvent]]

#: The query for rows that `event_with_run` takes.
EVENTS_WITH_RUNS = select(AssetEvent).add_columns(*select(Run).selected_columns).select_from(asset_event.outerjoin(run))
_DELIVERIES_WITH_EVENTS = (
    select(Delivery)
    .add_columns(*select(AssetEvent).selected_columns, *select(Run).selected_columns)
    .select_from(delivery.join(asset_event).outerjoin(run, asset_event.c.run == run.c.id))
)
_PENDING = delivery.c.fate == DeliveryStatus.PENDING
_PENDING_DELIVERIES = select(Delivery).where(_PENDING).order_by(*delivery.primary_key)
_WITH_STATUS = _DELIVERIES_WITH_EVENTS.where(delivery.c.fate.in_(sa.bindparam("statuses", expanding=True))).order_by(
    *delivery.primary_key
)
_WAITING = delivery.c.fate.in_([DeliveryStatus.PENDING, DeliveryStatus.IN_PARTITION])
_PARTITION_EVENTS = partition_share.join(asset_partition)
_NO_RUN = asset_partition.c.run.is_(None)


def pending_deliveries(tx: Transaction) -> list[Delivery]:
    """Return the pending deliveries of all consumers, oldest first."""
    return fetch(tx, Delivery, _PENDING_DELIVERIES)


def updated_keys(tx: Transaction, dag_id: str) -> set[str]:
    """Return the keys of the assets for which a consumer has a pending event."""
    query = sa.select(delivery.c["keys"]).where(delivery.c.dag_id == dag_id, _PENDING).distinct()
    return {key for keys in tx.scalars(query) for key in keys}


def pending_events(tx: Transaction, dag_id: str) -> list[EventWithRun]:
    """Return the events that wait for a consumer's next run, including those in its partitions."""
    return _events_with_runs(tx, sa.select(delivery.c.event).where(delivery.c.dag_id == dag_id, _WAITING))


def queued_events(tx: Transaction, dag_id: str) -> list[AssetEvent]:
    """Return the events that wait for a consumer's next run, including those that an event filter still holds."""
    query = select(AssetEvent).join(delivery).where(_WAITING | delivery.c.fate.in_(records.HELD_BY_FILTER))
    return fetch(tx, AssetEvent, query.where(delivery.c.dag_id == dag_id).order_by(asset_event.c.id))


def runs_active_between(tx: Transaction, dag_ids: Collection[str], start: datetime, end: datetime) -> list[Run]:
    """Return the runs of these DAGs that were running at any time from `start` to `end`."""
    ended_later = run.c.state.in_(set(RunState) - ACTIVE_RUN_STATES) & (run.c.ended_at >= start)
    query = select(Run).where(among(run.c.dag_id, dag_ids), run.c.started_at <= end)
    return fetch(tx, Run, query.where(run.c.state.in_(ACTIVE_RUN_STATES) | ended_later))


def producer_start_times(tx: Transaction, events: Collection[int]) -> dict[int, datetime]:
    """Return, for each of the events that a task emitted, when that task last started."""
    task = schema.task_instance
    same_task = [asset_event.c[name] == task.c[name] for name in ("run", "task_id", "map_index")]
    query = sa.select(asset_event.c.id, task.c.started_at).where(*same_task, asset_event.c.id.in_(events))
    return {event: started_at for event, started_at in tx.execute(query) if started_at}


def unpartitioned_events(tx: Transaction, dag_id: str, limit: int | None = None) -> list[AssetEvent]:
    """Return the oldest events that are pending for a consumer and are in none of its partitions yet."""
    query = select(AssetEvent).join(delivery).where(delivery.c.dag_id == dag_id, _PENDING)
    return fetch(tx, AssetEvent, query.order_by(asset_event.c.id).limit(limit))


def deliveries_with_status(
    tx: Transaction,
    statuses: Collection[DeliveryStatus],
    *,
    dag_id: str | None = None,
    source: int | None = None,
    watched: bool = False,
) -> list[DeliveryWithEvent]:
    """Return deliveries, oldest first. `source` selects the events of one run, and `watched` those of watchers."""
    query = _WITH_STATUS
    if dag_id is not None:
        query = query.where(delivery.c.dag_id == dag_id)
    if watched:
        query = query.where(asset_event.c.watcher.is_not(None))
    if source is not None:
        query = query.where(asset_event.c.run == source)
    return _deliveries_with_events(tx, query, statuses=list(statuses))


def latest_deliveries(tx: Transaction, dag_id: str, limit: int) -> list[DeliveryWithEvent]:
    """Return a consumer's latest deliveries, newest first."""
    query = _DELIVERIES_WITH_EVENTS.where(delivery.c.dag_id == dag_id).order_by(delivery.c.event.desc())
    return _deliveries_with_events(tx, query.limit(limit))


def get_cursor(tx: Transaction, key: str) -> AssetCursor | None:
    """Return the stored position and status of a watcher or an event filter, by its id."""
    return fetch_one(tx, AssetCursor, select(AssetCursor).where(schema.observation.c.id == key))


def failing_cursors(tx: Transaction) -> list[AssetCursor]:
    """Return the cursors that have a problem, without their positions, which can be long."""
    cursor = schema.observation.c
    columns = [sa.null() if column is cursor.position else column for column in select(AssetCursor).selected_columns]
    query = sa.select(*columns).where(cursor.problem.is_not(None))
    return fetch(tx, AssetCursor, query.order_by(cursor.since, cursor.id))


def triggering_events(tx: Transaction, run_key: int) -> list[EventWithRun]:
    """Return the events that triggered a run."""
    in_partition = sa.select(partition_share.c.event).select_from(_PARTITION_EVENTS)
    events = _events_with_runs(tx, in_partition.where(asset_partition.c.run == run_key))
    return events or _events_with_runs(tx, sa.select(delivery.c.event).where(delivery.c.run == run_key))


def count_triggering_events(tx: Transaction, run_keys: Collection[int]) -> Counter[int]:
    """Count the events that were delivered to each of some runs."""
    query = sa.select(delivery.c.run, sa.func.count()).where(among(delivery.c.run, run_keys)).group_by(delivery.c.run)
    return Counter(dict(tx.execute(query).all()))


def events_of_asset(tx: Transaction, key: str) -> list[EventWithRun]:
    """Return all events of an asset, oldest first."""
    return _events_with_runs(tx, _event_ids_of(key))


def latest_events(tx: Transaction, key: str, limit: int) -> list[EventWithRun]:
    """Return the latest events of an asset, newest first."""
    # A subquery, since MySQL allows no LIMIT directly inside IN.
    newest = _event_ids_of(key).order_by(asset_event_key.c.event.desc()).limit(limit).subquery()
    return _events_with_runs(tx, sa.select(newest.c.event))[::-1]


def events_by_id(tx: Transaction, event: int) -> list[EventWithRun]:
    """Return the event with this id as a list, which is empty if there is no such event."""
    return _events_with_runs(tx, sa.select(asset_event.c.id).where(asset_event.c.id == event))


def deliveries_of_events(tx: Transaction, events: Collection[int]) -> list[tuple[Delivery, Run | None]]:
    """Return the deliveries of some events by DAG id, each with the run that it triggered, once for each such run."""
    shares = select(Run).add_columns(partition_share.c.event).select_from(_PARTITION_EVENTS.join(run))
    partition_runs: dict[tuple[int, str], list[Run | None]] = defaultdict(list)
    for *columns, event in tx.execute(shares.where(among(partition_share.c.event, events)).order_by(run.c.id)):
        created = build(Run, columns)
        partition_runs[event, created.dag_id].append(created)
    query = select(Delivery).where(among(delivery.c.event, events)).order_by(delivery.c.dag_id)
    deliveries = fetch(tx, Delivery, query)
    of_deliveries = select(Run).where(among(run.c.id, {item.run for item in deliveries if item.run}))
    by_key: dict[int | None, Run] = {created.id: created for created in fetch(tx, Run, of_deliveries)}
    found: list[tuple[Delivery, Run | None]] = []
    for item in deliveries:
        found += [(item, its_run) for its_run in partition_runs[item.event, item.dag_id] or [by_key.get(item.run)]]
    return found


def assets_with_events(tx: Transaction, key: str) -> list[AssetSpec]:
    """Return the assets that have had an event under a key, such as an alias, most recently updated last."""
    query = sa.select(asset_event.c.uri, asset_event.c.name).where(asset_event.c.id.in_(_event_ids_of(key)))
    query = query.group_by(asset_event.c.uri, asset_event.c.name).order_by(sa.func.max(asset_event.c.id))
    return [AssetSpec(uri, name) for uri, name in tx.execute(query)]


def undelivered_events(tx: Transaction, key: str, dag_id: str, since: datetime) -> list[EventWithRun]:
    """Return an asset's events since a time that were not delivered to a consumer."""
    delivered = sa.exists().where(delivery.c.event == asset_event.c.id, delivery.c.dag_id == dag_id)
    return _events_with_runs(tx, _event_ids_of(key), asset_event.c.created_at >= since, ~delivered)


def waiting_partitions(
    tx: Transaction,
    dag_id: str,
    *,
    keys: Collection[str] | None = None,
    complete: bool = False,
    limit: int | None = None,
) -> list[PartitionWithEvents]:
    """Return a consumer's partitions that have no run yet, oldest first, each with its events."""
    query = select(Partition).where(asset_partition.c.dag_id == dag_id, _NO_RUN).order_by(asset_partition.c.id)
    if complete:
        query = query.where(asset_partition.c.complete)
    if keys is not None:
        query = query.where(among(asset_partition.c.key, list(keys)))
    partitions = fetch(tx, Partition, query.limit(limit))
    events: dict[int, list[PartitionEvent]] = {partition.id: [] for partition in partitions}
    if partitions:
        query = select(PartitionEvent).where(among(partition_share.c.partition, list(events)))
        for event in fetch(tx, PartitionEvent, query.order_by(*partition_share.primary_key)):
            events[event.partition].append(event)
    return [(partition, events[partition.id]) for partition in partitions]


def count_waiting_partitions(tx: Transaction) -> Counter[str]:
    """Count each consumer's partitions that have no run yet."""
    query = sa.select(asset_partition.c.dag_id, sa.func.count()).where(_NO_RUN).group_by(asset_partition.c.dag_id)
    return Counter(dict(tx.execute(query).all()))


def partitions_of_events(tx: Transaction, dag_id: str, events: Collection[int]) -> list[tuple[int, str, int | None]]:
    """Return (event id, partition key, the partition's run) for each partition that one of the events counts for."""
    query = sa.select(partition_share.c.event, asset_partition.c.key, asset_partition.c.run)
    query = query.select_from(_PARTITION_EVENTS).order_by(partition_share.c.event, asset_partition.c.id)
    rows = tx.execute(query.where(asset_partition.c.dag_id == dag_id, among(partition_share.c.event, list(events))))
    return [(row.event, row.key, row.run) for row in rows]


def deliveries_in_partitions(tx: Transaction, dag_id: str, events: Collection[int]) -> list[Delivery]:
    """Return a consumer's deliveries of these events that are waiting in a partition."""
    query = select(Delivery).where(delivery.c.dag_id == dag_id, delivery.c.fate == DeliveryStatus.IN_PARTITION)
    return fetch(tx, Delivery, query.where(among(delivery.c.event, list(events))))


def _event_ids_of(key: str) -> sa.Select[tuple[int]]:
    return sa.select(asset_event_key.c.event).where(asset_event_key.c.digest == digest(key))


def _deliveries_with_events(tx: Transaction, query: sa.Select[Any], **bound: object) -> list[DeliveryWithEvent]:
    split = len(Delivery.__struct_fields__)
    return [(build(Delivery, row[:split]), *event_with_run(row[split:])) for row in tx.execute(query, bound)]


def event_with_run(row: Sequence[Any]) -> EventWithRun:
    """Return an event and its run from their columns."""
    split = len(AssetEvent.__struct_fields__)
    return build(AssetEvent, row[:split]), build(Run, row[split:]) if row[split] is not None else None


def _events_with_runs(
    tx: Transaction, ids: sa.Select[tuple[int]], *conditions: sa.ColumnElement[bool]
) -> list[EventWithRun]:
    query = EVENTS_WITH_RUNS.where(asset_event.c.id.in_(ids), *conditions).order_by(asset_event.c.id)
    return [event_with_run(row) for row in tx.execute(query)]
