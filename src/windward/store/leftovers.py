"""The files and folders whose XCom, log or run has been deleted."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from windward.store import places
from windward.store.database import Transaction, home_of
from windward.store.schema import blob, log_object, scratch, stale_log

_UNOWNED = sa.union_all(
    sa.select(blob.c.id, blob.c.location).where(blob.c.run.is_(None), ~blob.c.pending),
    sa.select(scratch.c.id, scratch.c.location).where(scratch.c.run.is_(None)),
    sa.select(log_object.c.id, log_object.c.location).where(log_object.c.log.is_(None)),
)


class Leftover(NamedTuple):
    id: str
    place: str


def exist(tx: Transaction) -> bool:
    return any(tx.execute(query.limit(1)).first() for query in (_UNOWNED, sa.select(stale_log)))


def listed(tx: Transaction) -> list[Leftover]:
    return [Leftover(row.id, places.resolved(home_of(tx), row.location)) for row in tx.execute(_UNOWNED)]


def forget(tx: Transaction, ids: Sequence[str]) -> None:
    for table in (blob, scratch, log_object):
        tx.execute(table.delete().where(table.c.id.in_(ids)))
