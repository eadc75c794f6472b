"""Questions about asset events and their deliveries."""

from collections import defaultdict
from datetime import datetime

import sqlalchemy as sa

from windward.model.assets import AssetSpec
from windward.model.ids import digest
from windward.model.records import AssetEvent, Delivery, Fate, Run
from windward.store.database import Transaction
from windward.store.records import build, fetch, select
from windward.store.schema import asset_event, asset_event_key, asset_partition, delivery, partition_share, run

#: An event, and the run that produced it.
Sourced = tuple[AssetEvent, Run | None]

_WAITING = delivery.c.fate.in_([Fate.PENDING, Fate.IN_PARTITION])
_SHARES = partition_share.join(asset_partition)


def pending(tx: Transaction) -> list[Delivery]:
    return fetch(tx, Delivery, select(Delivery).where(delivery.c.fate == Fate.PENDING).order_by(delivery.c.event))


def updated_keys(tx: Transaction, dag_id: str) -> set[str]:
    """The parts of a consumer's condition that have an event waiting."""
    query = sa.select(delivery.c["keys"]).where(delivery.c.dag_id == dag_id, delivery.c.fate == Fate.PENDING).distinct()
    return {key for keys in tx.scalars(query) for key in keys}


def pending_for(tx: Transaction, dag_id: str) -> list[Sourced]:
    return _sourced(tx, sa.select(delivery.c.event).where(delivery.c.dag_id == dag_id, _WAITING))


def unmapped(tx: Transaction, dag_id: str, limit: int | None = None) -> list[AssetEvent]:
    """The oldest of the events that wait for a consumer and are in none of its partitions."""
    query = select(AssetEvent).join(delivery).where(delivery.c.dag_id == dag_id, delivery.c.fate == Fate.PENDING)
    return fetch(tx, AssetEvent, query.order_by(asset_event.c.id).limit(limit))


def refusals(tx: Transaction, dag_id: str, limit: int) -> list[tuple[AssetEvent, Fate, str | None]]:
    """Of a consumer's latest events, those that their key, or the lack of one, kept from it."""
    query = select(AssetEvent).add_columns(delivery.c.fate, delivery.c.detail).join(delivery)
    rows = tx.execute(query.where(delivery.c.dag_id == dag_id).order_by(delivery.c.event.desc()).limit(limit))
    kept_out = (Fate.KEY_REFUSED, Fate.KEY_MISSING, Fate.KEY_UNWANTED)
    return [(build(AssetEvent, row[:-2]), row.fate, row.detail) for row in rows if row.fate in kept_out]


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
    """By consumer: why its mapper refused the event."""
    query = sa.select(delivery.c.dag_id, delivery.c.detail).where(delivery.c.event == event)
    return {dag_id: detail for dag_id, detail in tx.execute(query) if detail}


def updated_under(tx: Transaction, key: str) -> list[AssetSpec]:
    """The assets that have had an event under a key, the most recently updated last."""
    query = sa.select(asset_event.c.uri, asset_event.c.name).where(asset_event.c.id.in_(_with_key(key)))
    query = query.group_by(asset_event.c.uri, asset_event.c.name).order_by(sa.func.max(asset_event.c.id))
    return [AssetSpec(uri, name) for uri, name in tx.execute(query)]


def undelivered_since(tx: Transaction, key: str, dag_id: str, since: datetime) -> list[AssetEvent]:
    delivered = sa.exists().where(delivery.c.event == asset_event.c.id, delivery.c.dag_id == dag_id)
    recent = select(AssetEvent).where(asset_event.c.id.in_(_with_key(key)), asset_event.c.created_at >= since)
    return fetch(tx, AssetEvent, recent.where(~delivered).order_by(asset_event.c.id))


def _with_key(key: str) -> sa.Select[tuple[int]]:
    return sa.select(asset_event_key.c.event).where(asset_event_key.c.digest == digest(key))


def _sourced(tx: Transaction, ids: sa.Select[tuple[int]]) -> list[Sourced]:
    query = select(AssetEvent).add_columns(*select(Run).selected_columns).select_from(asset_event.outerjoin(run))
    split = len(AssetEvent.__struct_fields__)
    return [
        (build(AssetEvent, row[:split]), build(Run, row[split:]) if row[split] is not None else None)
        for row in tx.execute(query.where(asset_event.c.id.in_(ids)).order_by(asset_event.c.id))
    ]
