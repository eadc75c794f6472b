"""Queries for backfills and their dates. Each date is a `BackfillItem`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from windward.model.reasons import ReasonCode
from windward.model.records import Backfill, BackfillItem, BackfillProgress
from windward.model.states import ACTIVE_RUN_STATES, FAILED_STATES, RunState, RunType
from windward.store.db.columns import among
from windward.store.db.database import Transaction
from windward.store.db.records import build, fetch, fetch_one, select
from windward.store.db.schema import backfill, backfill_item, run, task_instance

#: A first and a last logical date, by DAG id.
DateRanges = Mapping[str, tuple[datetime, datetime]]

_item = backfill_item.c
_WAITING = sa.and_(_item.run.is_(None), _item.left_alone.is_(None))
_NEWEST_FIRST = select(Backfill).order_by(backfill.c.id.desc())
_ACTIVE = _NEWEST_FIRST.where(backfill.c.ended_at.is_(None))
_WITH_RUNS = backfill_item.outerjoin(run, _item.run == run.c.id)


def next_id(tx: Transaction) -> int:
    """Return the id for a new backfill. People type these ids, so they count from 1."""
    return (tx.scalar(sa.select(sa.func.max(backfill.c.id))) or 0) + 1


def by_id(tx: Transaction, backfill_id: int) -> Backfill | None:
    """Return a backfill, or None if there is none with that id."""
    return fetch_one(tx, Backfill, select(Backfill).where(backfill.c.id == min(backfill_id, 2**62)))


def list_backfills(tx: Transaction, dag_id: str | None = None, *, active: bool = False) -> list[Backfill]:
    """Return the backfills of one DAG or of all, newest first. With `active`, only those that have not ended."""
    query = _ACTIVE if active else _NEWEST_FIRST
    if dag_id is not None:
        query = query.where(backfill.c.dag_id == dag_id)
    return fetch(tx, Backfill, query)


def dates_with_states(tx: Transaction, job: Backfill) -> list[tuple[BackfillItem, str]]:
    """Return a backfill's dates in order, each with its state, which is a field name of `BackfillProgress`."""
    query = _items(job.id).add_columns(_date_state(job)).select_from(_WITH_RUNS)
    return [(build(BackfillItem, row[:-1]), row[-1]) for row in tx.execute(query)]


def run_keys(tx: Transaction, job: Backfill, date_state: str = "") -> list[int]:
    """Return the keys of the runs of a backfill's dates, or of its dates in one state, even if they were re-run."""
    query = sa.select(run.c.id).select_from(_WITH_RUNS).where(_item.backfill == job.id, run.c.id.is_not(None))
    return list(tx.scalars(query.where(_date_state(job) == date_state) if date_state else query))


def progress(tx: Transaction, job: Backfill) -> BackfillProgress:
    """Count a backfill's dates by state."""
    query = sa.select(_date_state(job).label("state")).select_from(_WITH_RUNS)
    states = query.where(_item.backfill == job.id).subquery()
    counts = tx.execute(sa.select(states.c.state, sa.func.count()).group_by(states.c.state))
    return BackfillProgress(**dict(counts.all()))


def waiting_dates(tx: Transaction, backfill_id: int, limit: int, *, despite_pause: bool = False) -> list[BackfillItem]:
    """Return the next dates to start. With `despite_pause`, only those that may start while it is paused."""
    query = _items(backfill_id).where(_WAITING).limit(limit)
    return fetch(tx, BackfillItem, query.where(_item.despite_pause) if despite_pause else query)


def dates_waiting_for_retry(tx: Transaction, backfill_id: int, limit: int) -> list[BackfillItem]:
    """Return the first dates that have failed and are waiting to run again."""
    return fetch(tx, BackfillItem, _items(backfill_id).where(_WAITING, _item.result.is_not(None)).limit(limit))


def retryable_dates(tx: Transaction, job: Backfill, limit: int | None = None) -> list[BackfillItem]:
    """Return the failed dates that have not been re-run successfully since."""
    query = _items(job.id).select_from(_WITH_RUNS).limit(limit)
    return fetch(tx, BackfillItem, query.where(_date_state(job) == "failed", _run_state(job) == "failed"))


def hold_retries(tx: Transaction, backfill_id: int) -> None:
    """Stop a backfill's retries from starting while it is paused."""
    tx.execute(_update_items(backfill_id).where(_item.despite_pause).values(despite_pause=False))


def skip_waiting_dates(tx: Transaction, backfill_id: int, reason: str) -> None:
    """Skip all of a backfill's dates that have not started."""
    tx.execute(_update_items(backfill_id).where(_WAITING).values(left_alone=reason))


def skip_date(tx: Transaction, backfill_id: int, run_key: int, reason: str) -> None:
    """Skip the date of a backfill that has this run."""
    tx.execute(_update_items(backfill_id).where(_item.run == run_key).values(left_alone=reason))


def record_results(tx: Transaction, run_key: int) -> None:
    """Store a run's result in each backfill that has it, before the run is used again for another purpose."""
    follows_run = sa.and_(_item.run == run_key, _item.result.is_(None), _item.left_alone.is_(None))
    query = select(Backfill).where(backfill.c.id.in_(sa.select(_item.backfill).where(follows_run)))
    for job in fetch(tx, Backfill, query):
        state = tx.execute(sa.select(_run_state(job)).select_from(run).where(run.c.id == run_key)).scalar_one()
        # Only a cancelled backfill releases a run that is still active.
        result = {"left_alone": "cancelled"} if state == "running" else {"result": RunState(state)}
        tx.execute(_update_items(job.id).where(follows_run).values(result))


def count_complete_runs(tx: Transaction, ranges: DateRanges) -> Counter[str]:
    """Count each DAG's backfill runs with a logical date in its range that leave nothing for catch-up to do."""
    is_excluded = has_reason(task_instance, ReasonCode.NOT_IN_BACKFILL)
    lacks_tasks = sa.exists().where(task_instance.c.run == run.c.id, is_excluded)
    incomplete = sa.and_(run.c.backfill.is_not(None), lacks_tasks | has_reason(run, ReasonCode.BACKFILL_CANCELLED))
    query = sa.select(run.c.dag_id, sa.func.count()).where(run.c.run_type == RunType.BACKFILL, ~incomplete)
    return Counter(dict(tx.execute(query.where(in_ranges(ranges)).group_by(run.c.dag_id)).all()))


def in_ranges(ranges: DateRanges) -> sa.ColumnElement[bool]:
    """Return the SQL condition for a run whose logical date is in the range of its DAG."""
    conditions = [(run.c.dag_id == dag_id) & run.c.logical_date.between(*ends) for dag_id, ends in ranges.items()]
    return sa.or_(sa.false(), *conditions)


def has_reason(table: sa.Table, code: ReasonCode) -> sa.ColumnElement[bool]:
    """Return the SQL condition for a row whose stored reason has this code."""
    text = sa.type_coerce(table.c.reason, sa.Text)
    return sa.and_(text.is_not(None), text.startswith(f'{{"why":"{code}"', autoescape=True))


def _items(backfill_id: int) -> sa.Select[Any]:
    return select(BackfillItem).where(_item.backfill == backfill_id).order_by(_item.position)


def _update_items(backfill_id: int) -> sa.Update:
    return backfill_item.update().where(_item.backfill == backfill_id)


def _date_state(job: Backfill) -> sa.ColumnElement[str]:
    return sa.case(
        (_item.left_alone.is_not(None), "left_alone"),
        (run.c.id.is_(None), "waiting"),
        (_item.result == RunState.SUCCESS, "success"),
        (_item.result == RunState.FAILED, "failed"),
        else_=_run_state(job),
    )


def _run_state(job: Backfill) -> sa.ColumnElement[str]:
    """Return the SQL for a run's current state. For a backfill of some tasks, only those tasks decide it."""
    failed = run.c.state == RunState.FAILED
    if job.task_ids:
        failed = _has_failed_task(job.task_ids) | (failed & ~_has_failed_task())
    return sa.case((run.c.state.in_(ACTIVE_RUN_STATES), "running"), (failed, "failed"), else_="success")


def _has_failed_task(task_ids: Sequence[str] = ()) -> sa.Exists:
    failed = sa.exists().where(task_instance.c.run == run.c.id, task_instance.c.state.in_(FAILED_STATES))
    return failed.where(among(task_instance.c.task_id, task_ids)) if task_ids else failed
