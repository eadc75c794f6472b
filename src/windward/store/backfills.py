"""Queries about backfills and their dates."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from windward.model.reasons import ReasonCode
from windward.model.records import Backfill, BackfillItem, BackfillProgress
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, RunState, RunType
from windward.store.db.database import Transaction
from windward.store.db.expressions import among
from windward.store.db.records import build, fetch, fetch_one, select
from windward.store.db.schema import backfill, backfill_item, run, task_instance

_item = backfill_item.c
_WAITING = sa.and_(_item.run.is_(None), _item.left_alone.is_(None))
_WITH_RUNS = backfill_item.outerjoin(run, _item.run == run.c.id)


def next_id(tx: Transaction) -> int:
    """People type these, so they count from 1 on their own."""
    return (tx.scalar(sa.select(sa.func.max(backfill.c.id))) or 0) + 1


def by_id(tx: Transaction, key: int) -> Backfill | None:
    return fetch_one(tx, Backfill, select(Backfill).where(backfill.c.id == min(key, 2**62)))


def list_backfills(tx: Transaction, dag_id: str | None = None, *, under_way: bool = False) -> list[Backfill]:
    """Newest first."""
    query = select(Backfill).order_by(backfill.c.id.desc())
    query = query.where(backfill.c.ended_at.is_(None)) if under_way else query
    return fetch(tx, Backfill, query if dag_id is None else query.where(backfill.c.dag_id == dag_id))


def dates_with_states(tx: Transaction, of: Backfill) -> list[tuple[BackfillItem, str]]:
    """Return the backfill's dates in their order, each with its state, which is the name of a field of `Progress`."""
    query = _items(of.id).add_columns(_date_state(of)).select_from(_WITH_RUNS)
    return [(build(BackfillItem, row[:-1]), row[-1]) for row in tx.execute(query)]


def run_keys(tx: Transaction, of: Backfill, date_state: str = "") -> list[int]:
    """Return the runs of the backfill's dates, or of those in one state, whoever has run them since."""
    query = sa.select(run.c.id).select_from(_WITH_RUNS).where(_item.backfill == of.id, run.c.id.is_not(None))
    return list(tx.scalars(query.where(_date_state(of) == date_state) if date_state else query))


def progress(tx: Transaction, of: Backfill) -> BackfillProgress:
    states = sa.select(_date_state(of).label("state")).select_from(_WITH_RUNS).where(_item.backfill == of.id).subquery()
    counts = tx.execute(sa.select(states.c.state, sa.func.count()).group_by(states.c.state))
    return BackfillProgress(**dict(counts.all()))


def waiting_dates(tx: Transaction, key: int, limit: int, *, despite_pause: bool = False) -> list[BackfillItem]:
    """Return the next dates to start. With `despite_pause`, only those that a pause does not hold."""
    query = _items(key).where(_WAITING).limit(limit)
    return fetch(tx, BackfillItem, query.where(_item.despite_pause) if despite_pause else query)


def dates_waiting_for_retry(tx: Transaction, key: int) -> list[BackfillItem]:
    return fetch(tx, BackfillItem, _items(key).where(_WAITING, _item.result.is_not(None)))


def retryable_dates(tx: Transaction, of: Backfill) -> list[BackfillItem]:
    """Return the failed dates that nobody has run again with success since."""
    query = _items(of.id).select_from(_WITH_RUNS)
    return fetch(tx, BackfillItem, query.where(_date_state(of) == "failed", _run_state(of) == "failed"))


def hold_retries(tx: Transaction, key: int) -> None:
    tx.execute(backfill_item.update().where(_item.backfill == key, _item.despite_pause).values(despite_pause=False))


def skip_waiting_dates(tx: Transaction, key: int, why: str) -> None:
    tx.execute(backfill_item.update().where(_item.backfill == key, _WAITING).values(left_alone=why))


def skip_date(tx: Transaction, key: int, run_key: int, why: str) -> None:
    tx.execute(backfill_item.update().where(_item.backfill == key, _item.run == run_key).values(left_alone=why))


def record_results(tx: Transaction, run_key: int) -> None:
    """Store what the run has come to in each backfill that has it, before it is run again for another purpose."""
    follows_run = sa.and_(_item.run == run_key, _item.result.is_(None), _item.left_alone.is_(None))
    owners = select(Backfill).where(backfill.c.id.in_(sa.select(_item.backfill).where(follows_run)))
    for owner in fetch(tx, Backfill, owners):
        state = tx.execute(sa.select(_run_state(owner)).select_from(run).where(run.c.id == run_key)).scalar_one()
        # Only a cancelled backfill gives up a run that is still active.
        kept = {"left_alone": "cancelled"} if state == "running" else {"result": RunState(state)}
        tx.execute(backfill_item.update().where(follows_run, _item.backfill == owner.id).values(kept))


def count_complete_runs(tx: Transaction, dag_id: str, start: datetime, end: datetime) -> int:
    """Count the backfill runs with a logical date in the range that leave nothing for catch-up to do."""
    lacks_tasks = sa.exists().where(
        task_instance.c.run == run.c.id, has_reason(task_instance, ReasonCode.NOT_IN_BACKFILL)
    )
    incomplete = sa.and_(run.c.backfill.is_not(None), lacks_tasks | has_reason(run, ReasonCode.BACKFILL_CANCELLED))
    query = sa.select(sa.func.count()).where(run.c.dag_id == dag_id, run.c.run_type == RunType.BACKFILL, ~incomplete)
    return tx.scalar(query.where(run.c.logical_date.between(start, end))) or 0


def _items(key: int) -> sa.Select[Any]:
    return select(BackfillItem).where(_item.backfill == key).order_by(_item.position)


def _date_state(of: Backfill) -> sa.ColumnElement[str]:
    return sa.case(
        (_item.left_alone.is_not(None), "left_alone"),
        (run.c.id.is_(None), "waiting"),
        (_item.result == RunState.SUCCESS, "success"),
        (_item.result == RunState.FAILED, "failed"),
        else_=_run_state(of),
    )


def _run_state(of: Backfill) -> sa.ColumnElement[str]:
    """Return how a run stands now. A backfill of some tasks goes by those, since others may decide the run's state."""
    failed = run.c.state == RunState.FAILED
    if of.task_ids:
        failed = _has_failed_task(of.task_ids) | (failed & ~_has_failed_task())
    return sa.case((run.c.state.in_(ACTIVE_RUN_STATES), "running"), (failed, "failed"), else_="success")


def _has_failed_task(task_ids: Sequence[str] = ()) -> sa.Exists:
    failed = sa.exists().where(task_instance.c.run == run.c.id, task_instance.c.state.in_(FAILED_STATES))
    return failed.where(among(task_instance.c.task_id, task_ids)) if task_ids else failed


def has_reason(table: sa.Table, why: ReasonCode) -> sa.ColumnElement[bool]:
    """Return the SQL test for a row whose stored reason has that code."""
    text = sa.type_coerce(table.c.reason, sa.Text)
    return sa.and_(text.is_not(None), text.startswith(f'{{"why":"{why}"', autoescape=True))
