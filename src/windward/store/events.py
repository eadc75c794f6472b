"""Read the event stream by cursor, and prune it. The scheduler appends to it as it does with other records."""

from datetime import timedelta

import sqlalchemy as sa

from windward.model.records import Event
from windward.store.db import records
from windward.store.db.columns import Now
from windward.store.db.database import Store, Transaction
from windward.store.db.schema import event, event_cursor

#: An event is deleted after this long, even if a consumer has not read it.
MAX_AGE = timedelta(days=7)
_ROWS_PER_DELETE = 1000


def position_of(tx: Transaction, consumer: str) -> int:
    """Return the id of the last event that a consumer has handled, or 0 if it has handled none."""
    return int(tx.scalar(sa.select(event_cursor.c.position).where(event_cursor.c.consumer == consumer)) or 0)


def read_after(tx: Transaction, position: int, limit: int) -> list[Event]:
    """Return the oldest events that follow a position. Ids are in the order of their commits."""
    query = records.select(Event).where(event.c.id > position).order_by(event.c.id).limit(limit)
    return records.fetch(tx, Event, query)


def set_position(store: Store, consumer: str, position: int) -> None:
    """Store a consumer's cursor, and delete the events that every consumer has handled."""
    with store.write() as tx:
        tx.execute(event_cursor.delete().where(event_cursor.c.consumer == consumer))
        tx.execute(event_cursor.insert().values(consumer=consumer, position=position))
        slowest = tx.scalar(sa.select(sa.func.min(event_cursor.c.position)))
    _delete(store, event.c.id <= slowest)


def last_id(tx: Transaction) -> int:
    """Return the id of the newest event, or 0 if there is none."""
    return int(tx.scalar(sa.select(sa.func.max(event.c.id))) or 0)


def delete_expired(store: Store) -> int:
    """Delete the events that are older than `MAX_AGE`, and return how many that was."""
    with store.read() as tx:
        now = tx.execute(sa.select(Now())).scalar_one()
    return _delete(store, event.c.created_at < now - MAX_AGE)


def _delete(store: Store, condition: sa.ColumnElement[bool]) -> int:
    """Delete matching events in small transactions, so that the scheduler can commit in between."""
    deleted = 0
    while True:
        with store.read() as tx:
            ids = list(tx.scalars(sa.select(event.c.id).where(condition).order_by(event.c.id).limit(_ROWS_PER_DELETE)))
        if ids:
            with store.write() as tx:
                tx.execute(event.delete().where(condition, event.c.id <= ids[-1]))
        deleted += len(ids)
        if len(ids) < _ROWS_PER_DELETE:
            return deleted
