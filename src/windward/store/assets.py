"""Questions about asset events and their deliveries."""

from datetime import datetime

import sqlalchemy as sa

from windward.model.assets import AssetSpec
from windward.model.ids import digest
from windward.model.records import AssetEvent, Delivery, Fate, Run
from windward.store.database import Transaction
from windward.store.records import build, fetch, select
from windward.store.schema import asset_event, asset_event_key, delivery, run

#: An event, and the run that produced it.
Sourced = tuple[AssetEvent, Run | None]


def pending(tx: Transaction) -> list[Delivery]:
    return fetch(tx, Delivery, select(Delivery).where(delivery.c.fate == Fate.PENDING).order_by(delivery.c.event))


def updated_keys(tx: Transaction, dag_id: str) -> set[str]:
    """The parts of a consumer's condition that have an event waiting."""
    query = sa.select(delivery.c["keys"]).where(delivery.c.dag_id == dag_id, delivery.c.fate == Fate.PENDING).distinct()
    return {key for keys in tx.scalars(query) for key in keys}


def pending_for(tx: Transaction, dag_id: str) -> list[Sourced]:
    waiting = sa.select(delivery.c.event).where(delivery.c.dag_id == dag_id, delivery.c.fate == Fate.PENDING)
    return _sourced(tx, waiting)


def that_triggered(tx: Transaction, key: int) -> list[Sourced]:
    return _sourced(tx, sa.select(delivery.c.event).where(delivery.c.run == key))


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
    """For each consumer: its id, what became of the event, and the run that it went into."""
    query = sa.select(delivery.c.dag_id, delivery.c.fate, run.c.run_id).outerjoin(run, delivery.c.run == run.c.id)
    found = tx.execute(query.where(delivery.c.event == event).order_by(delivery.c.dag_id))
    return [(dag_id, Fate(fate), run_id) for dag_id, fate, run_id in found]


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
