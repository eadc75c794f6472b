"""Questions about backfills."""

from collections import Counter

import sqlalchemy as sa

from windward.model.records import Backfill, BackfillItem, Progress
from windward.model.states import RunState
from windward.store.database import Transaction
from windward.store.records import fetch, fetch_one, select
from windward.store.schema import backfill, backfill_item, run

_WAITING = sa.and_(backfill_item.c.run.is_(None), backfill_item.c.left_alone.is_(None))


def next_id(tx: Transaction) -> int:
    """People type these, so they count from 1 on their own."""
    return (tx.scalar(sa.select(sa.func.max(backfill.c.id))) or 0) + 1


def by_id(tx: Transaction, key: int) -> Backfill | None:
    return fetch_one(tx, Backfill, select(Backfill).where(backfill.c.id == min(key, 2**62)))


def listing(tx: Transaction, dag_id: str | None = None, *, under_way: bool = False) -> list[Backfill]:
    """Newest first."""
    query = select(Backfill).order_by(backfill.c.id.desc())
    query = query.where(backfill.c.ended_at.is_(None)) if under_way else query
    return fetch(tx, Backfill, query if dag_id is None else query.where(backfill.c.dag_id == dag_id))


def items(tx: Transaction, key: int) -> list[BackfillItem]:
    return fetch(tx, BackfillItem, _of(key))


def waiting(tx: Transaction, key: int, limit: int) -> list[BackfillItem]:
    return fetch(tx, BackfillItem, _of(key).where(_WAITING).limit(limit))


def drop_waiting(tx: Transaction, key: int, why: str) -> None:
    tx.execute(backfill_item.update().where(backfill_item.c.backfill == key, _WAITING).values(left_alone=why))


def requeue_failed(tx: Transaction, key: int) -> int:
    failed = sa.select(run.c.id).where(run.c.backfill == key, run.c.state == RunState.FAILED)
    again = backfill_item.update().where(backfill_item.c.backfill == key, backfill_item.c.run.in_(failed))
    return tx.execute(again.values(run=None)).rowcount


def progress(tx: Transaction, of: Backfill) -> Progress:
    left_alone = backfill_item.c.left_alone.is_not(None)
    query = sa.select(run.c.state, left_alone, sa.func.count())
    query = query.outerjoin_from(backfill_item, run, backfill_item.c.run == run.c.id)
    query = query.where(backfill_item.c.backfill == of.id).group_by(run.c.state, left_alone)
    counts = Counter[str]()
    for state, is_left_alone, count in tx.execute(query):
        of_run = "running" if state is RunState.QUEUED else state or "waiting"
        counts["left_alone" if is_left_alone else of_run] += count
    return Progress(**counts)


def _of(key: int) -> sa.Select[tuple[object, ...]]:
    return select(BackfillItem).where(backfill_item.c.backfill == key).order_by(backfill_item.c.position)
