"""Questions about asset events and their deliveries."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from windward.model.assets import AssetSpec
from windward.model.ids import digest
from windward.model.records import HELD, AssetEvent, Delivery, Fate, Observation, Run
from windward.model.states import ACTIVE, RunState
from windward.store.database import Transaction
from windward.store.expressions import among
from windward.store.records import build, fetch, fetch_one, select
from windward.store.schema import (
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
Sourced = tuple[AssetEvent, Run | None]

#: A delivery, its event, and the run that produced that.
Delivered = tuple[Delivery, AssetEvent, Run | None]

_DELIVERED = (
    select(Delivery)
    .add_columns(*select(AssetEvent).selected_columns, *select(Run).selected_columns)
    .select_from(delivery.join(asset_event).outerjoin(run, asset_event.c.run == run.c.id))
)
_WAITING = delivery.c.fate.in_([Fate.PENDING, Fate.IN_PARTITION])
_SHARES = partition_share.join(asset_partition)


def pending(tx: Transaction) -> list[Delivery]:
    return fetch(tx, Delivery, select(Delivery).where(delivery.c.fate == Fate.PENDING).order_by(*delivery.primary_key))


def updated_keys(tx: Transaction, dag_id: str) -> set[str]:
    """The parts of a consumer's condition that have an event waiting."""
    query = sa.select(delivery.c["keys"]).where(delivery.c.dag_id == dag_id, delivery.c.fate == Fate.PENDING).distinct()
    return {key for keys in tx.scalars(query) for key in keys}


def pending_for(tx: Transaction, dag_id: str) -> list[Sourced]:
    return _sourced(tx, sa.select(delivery.c.event).where(delivery.c.dag_id == dag_id, _WAITING))


def queued_for(tx: Transaction, dag_id: str) -> list[AssetEvent]:
    """Those that are pending, and those that may yet be."""
    query = select(AssetEvent).join(delivery).where(delivery.c.dag_id == dag_id, _WAITING | delivery.c.fate.in_(HELD))
    return fetch(tx, AssetEvent, query.order_by(asset_event.c.id))


def writers(tx: Transaction, dag_ids: Collection[str], start: datetime, end: datetime) -> list[Run]:
    """The runs of some DAGs that were under way at any time from `start` to `end`."""
    since = run.c.state.in_(ACTIVE) | (run.c.state.in_(set(RunState) - ACTIVE) & (run.c.ended_at >= start))
    return fetch(tx, Run, select(Run).where(among(run.c.dag_id, dag_ids), run.c.started_at <= end, since))


def task_starts(tx: Transaction, events: Collection[int]) -> dict[int, datetime]:
    """Return, for each of the events that a task emitted, when that task last started."""
    same_task = [asset_event.c[name] == task_instance.c[name] for name in ("run", "task_id", "map_index")]
    query = sa.select(asset_event.c.id, task_instance.c.started_at).where(*same_task, asset_event.c.id.in_(events))
    return {event: started_at for event, started_at in tx.execute(query) if started_at}


def unmapped(tx: Transaction, dag_id: str, limit: int | None = None) -> list[AssetEvent]:
    """The oldest of the events that wait for a consumer and are in none of its partitions."""
    query = select(AssetEvent).join(delivery).where(delivery.c.dag_id == dag_id, delivery.c.fate == Fate.PENDING)
    return fetch(tx, AssetEvent, query.order_by(asset_event.c.id).limit(limit))


def with_fate(
    tx: Transaction,
    fates: Collection[Fate],
    *,
    dag_id: str | None = None,
    source: int | None = None,
    watched: bool = False,
) -> list[Delivered]:
    """Oldest first. `source` is the run that emitted them."""
    query = _DELIVERED.where(delivery.c.fate.in_(fates)).order_by(*delivery.primary_key)
    query = query if dag_id is None else query.where(delivery.c.dag_id == dag_id)
    query = query.where(asset_event.c.watcher.is_not(None)) if watched else query
    return _delivered(tx, query if source is None else query.where(asset_event.c.run == source))


def latest_for(tx: Transaction, dag_id: str, limit: int) -> list[Delivered]:
    """Newest first."""
    return _delivered(tx, _DELIVERED.where(delivery.c.dag_id == dag_id).order_by(delivery.c.event.desc()).limit(limit))


def observed(tx: Transaction, key: str) -> Observation | None:
    return fetch_one(tx, Observation, select(Observation).where(observation.c.id == key))


def troubled(tx: Transaction) -> list[Observation]:
    """Without their positions, which can be long."""
    columns = [sa.null() if each is observation.c.position else each for each in select(Observation).selected_columns]
    query = sa.select(*columns).where(observation.c.problem.is_not(None))
    return fetch(tx, Observation, query.order_by(observation.c.since, observation.c.id))


def that_triggered(tx: Transaction, key: int) -> list[Sourced]:
    shared = sa.select(partition_share.c.event).select_from(_SHARES).where(asset_partition.c.run == key)
    return _sourced(tx, shared) or _sourced(tx, sa.select(delivery.c.event).where(delivery.c.run == key))


def count_behind(tx: Transaction, key: int) -> int:
    return tx.scalar(sa.select(sa.func.count()).where(delivery.c.run == key)) or 0


def of_asset(tx: Transaction, key: str) -> list[Sourced]:
    return _sourced(tx, _with_key(key))


def latest(tx: Transaction, key: str, limit: int) -> list[Sourced]:
    """Newest first."""
    # Wrapped, since MySQL takes no LIMIT directly inside IN.
    newest = _with_key(key).order_by(asset_event_key.c.event.desc()).limit(limit).subquery()
    return _sourced(tx, sa.select(newest.c.event))[::-1]


def by_id(tx: Transaction, event: int) -> list[Sourced]:
    return _sourced(tx, sa.select(asset_event.c.id).where(asset_event.c.id == event))


def fates(tx: Transaction, event: int) -> list[tuple[str, Fate, str | None]]:
    """For each consumer: its id, what became of the event, and the run that it went into; once for each run."""
    query = sa.select(delivery.c.dag_id, delivery.c.fate, run.c.run_id).outerjoin(run, delivery.c.run == run.c.id)
    found = tx.execute(query.where(delivery.c.event == event).order_by(delivery.c.dag_id)).all()
    shared = sa.select(run.c.dag_id, run.c.run_id).select_from(_SHARES.join(run)).order_by(run.c.id)
    made = defaultdict(list)
    for dag_id, run_id in tx.execute(shared.where(partition_share.c.event == event)):
        made[dag_id].append(run_id)
    return [(dag_id, Fate(fate), each) for dag_id, fate, run_id in found for each in made[dag_id] or [run_id]]


def details(tx: Transaction, event: int) -> dict[str, str]:
    """By consumer: what its mapper or its gate said of the event."""
    query = sa.select(delivery.c.dag_id, delivery.c.detail).where(delivery.c.event == event)
    return {dag_id: detail for dag_id, detail in tx.execute(query) if detail}


def updated_under(tx: Transaction, key: str) -> list[AssetSpec]:
    """The assets that have had an event under a key, the most recently updated last."""
    query = sa.select(asset_event.c.uri, asset_event.c.name).where(asset_event.c.id.in_(_with_key(key)))
    query = query.group_by(asset_event.c.uri, asset_event.c.name).order_by(sa.func.max(asset_event.c.id))
    return [AssetSpec(uri, name) for uri, name in tx.execute(query)]


def undelivered_since(tx: Transaction, key: str, dag_id: str, since: datetime) -> list[Sourced]:
    delivered = sa.exists().where(delivery.c.event == asset_event.c.id, delivery.c.dag_id == dag_id)
    return _sourced(tx, _with_key(key), asset_event.c.created_at >= since, ~delivered)


def _with_key(key: str) -> sa.Select[tuple[int]]:
    return sa.select(asset_event_key.c.event).where(asset_event_key.c.digest == digest(key))


def _delivered(tx: Transaction, query: sa.Select[Any]) -> list[Delivered]:
    first = len(Delivery.__struct_fields__)
    return [(build(Delivery, row[:first]), *_with_source(row[first:])) for row in tx.execute(query)]


def _with_source(row: Sequence[Any]) -> Sourced:
    split = len(AssetEvent.__struct_fields__)
    return build(AssetEvent, row[:split]), build(Run, row[split:]) if row[split] is not None else None


def _sourced(tx: Transaction, ids: sa.Select[tuple[int]], *more: sa.ColumnElement[bool]) -> list[Sourced]:
    query = select(AssetEvent).add_columns(*select(Run).selected_columns).select_from(asset_event.outerjoin(run))
    query = query.where(asset_event.c.id.in_(ids), *more).order_by(asset_event.c.id)
    return [_with_source(row) for row in tx.execute(query)]
