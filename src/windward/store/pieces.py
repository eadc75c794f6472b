"""Long contents rest in the database as pieces, so that no statement carries or deletes much."""

import time

import sqlalchemy as sa

from windward.store.database import Store

PIECE_BYTES = 1 << 20

_BYTES_PER_DELETE, _ROWS_PER_DELETE = 16 * PIECE_BYTES, 2000
#: SQLite has one writer, and the others only try again now and then.
_GIVE_WAY_SECONDS = 0.03


def delete(store: Store, table: sa.Table, *which: sa.ColumnElement[bool]) -> None:
    """From the end backwards, so that what is left at any time has no gap."""
    start, rounds = table.c.start, 0
    while True:
        with store.read() as tx:
            last = list(tx.scalars(sa.select(start).where(*which).order_by(start.desc()).limit(_ROWS_PER_DELETE)))
        if not last:
            return
        if rounds and not store.backend.is_shared:
            time.sleep(_GIVE_WAY_SECONDS)
        with store.jot() as tx:
            tx.execute(table.delete().where(*which, start >= max(last[-1], last[0] - _BYTES_PER_DELETE)))
        rounds += 1
