"""Delete old runs and DAGs, and list the files that they leave orphaned."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from windward.model.records import HELD_BY_FILTER, DeliveryStatus, Run
from windward.model.states import RunState
from windward.store import logs
from windward.store.db import schema
from windward.store.db.columns import among
from windward.store.db.database import Transaction, home_of
from windward.store.db.pages import Pages
from windward.store.db.records import fetch, fetch_one, select
from windward.store.db.schema import asset_event, attempt, backfill_item, blob, delivery, log_object, run, scratch
from windward.store.objects import object_storage

#: The tables that have rows for each task instance.
_TASK_TABLES = (attempt, schema.xcom, schema.rendering, schema.task_state, schema.task_instance)
_ORPHANS = sa.union_all(
    sa.select(blob.c.id, blob.c.location).where(blob.c.run.is_(None), ~blob.c.pending),
    sa.select(scratch.c.id, scratch.c.location).where(scratch.c.run.is_(None)),
    sa.select(log_object.c.id, log_object.c.location).where(log_object.c.log.is_(None)),
)


class Orphan(NamedTuple):
    """A file or a folder whose XCom, log or run has been deleted."""

    id: str
    location: str


def prunable_runs(tx: Transaction, before: datetime, dag_ids: Sequence[str], limit: int) -> list[Run]:
    """Return some of the runs that ended `before` a time and may be deleted."""
    return fetch(tx, Run, select(Run).where(*_is_prunable(before, dag_ids)).limit(limit))


def count_prunable_runs(tx: Transaction, before: datetime, dag_ids: Sequence[str]) -> int:
    """Count the runs that ended `before` a time and may be deleted."""
    return tx.scalar(sa.select(sa.func.count()).select_from(run).where(*_is_prunable(before, dag_ids))) or 0


def count_old_runs(tx: Transaction, before: datetime, dag_ids: Sequence[str]) -> int:
    """Count the runs that ended `before` a time. It is quick, since it includes the few that must be kept."""
    query = sa.select(sa.func.count()).where(
        run.c.state.in_([RunState.SUCCESS, RunState.FAILED]), run.c.ended_at < before
    )
    return tx.scalar(query.where(among(run.c.dag_id, dag_ids)) if dag_ids else query) or 0


def running_run(tx: Transaction, dag_id: str) -> Run | None:
    """Return a run of the DAG that is running or still has a process, if there is one."""
    of_dag = select(Run).where(run.c.dag_id == dag_id).order_by(run.c.id).limit(1)
    running = fetch_one(tx, Run, of_dag.where(run.c.state == RunState.RUNNING))
    return running or fetch_one(tx, Run, of_dag.where(run.c.id.in_(sa.select(schema.launch.c.run))))


def count_rows(tx: Transaction, keys: Sequence[int]) -> Counter[int]:
    """Count the rows that belong to each of some runs, by its key."""
    counts = Counter[int]()
    for table in _TASK_TABLES:
        query = sa.select(table.c.run, sa.func.count()).where(among(table.c.run, keys)).group_by(table.c.run)
        counts.update(dict(tx.execute(query).all()))
    return counts


def rows_of_run(key: int) -> list[Pages]:
    """Return the rows that `count_rows` counts for a run."""
    return [Pages(table, table.c.run == key) for table in _TASK_TABLES]


def rows_of_dag(dag_id: str) -> list[Pages]:
    """Return the rows that a DAG can have many of, besides its runs."""
    backfills = sa.select(schema.backfill.c.id).where(schema.backfill.c.dag_id == dag_id)
    tables = (delivery, schema.asset_partition, schema.imported_run)
    return [
        Pages(backfill_item, backfill_item.c.backfill.in_(backfills)),
        *(Pages(table, table.c.dag_id == dag_id) for table in tables),
    ]


def unused_rows(before: datetime) -> list[Pages]:
    """Return the old events that no DAG waits for, and the old audit entries and backfills."""
    still_open = delivery.c.fate.in_([DeliveryStatus.PENDING, *HELD_BY_FILTER]) | delivery.c.run.is_not(None)
    not_awaited = [
        ~sa.exists().where(delivery.c.event == asset_event.c.id, still_open),
        ~sa.exists().where(schema.partition_share.c.event == asset_event.c.id),
    ]
    return [
        Pages(asset_event, only=[asset_event.c.created_at < before, *not_awaited]),
        Pages(schema.audit, only=[schema.audit.c.at < before]),
        Pages(schema.backfill, schema.backfill.c.ended_at < before, size=1),  # Its dates go with it.
    ]


def delete_page(tx: Transaction, rows: Pages) -> int:
    """Delete the next page of some rows, and return their number."""
    conditions = rows.next(tx)
    if rows.table is attempt:
        logs.mark_for_deletion(tx, tx.scalars(sa.select(attempt.c.log).where(*conditions)))
    return tx.execute(rows.table.delete().where(*conditions)).rowcount


def delete_pending_work(tx: Transaction, key: int) -> None:
    """Delete a run's waits and callbacks."""
    for table in (schema.wait, schema.callback):
        tx.execute(table.delete().where(table.c.run == key))


def delete_runs(tx: Transaction, keys: Sequence[int]) -> None:
    """Delete runs with all that belongs to them."""
    logs.mark_for_deletion(tx, tx.scalars(sa.select(attempt.c.log).where(among(attempt.c.run, keys))))
    items = backfill_item.update().where(among(backfill_item.c.run, keys))
    tx.execute(items.values(run=None, left_alone="its run was deleted"))
    tx.execute(run.delete().where(among(run.c.id, keys)))


def delete_dag(tx: Transaction, dag_id: str) -> None:
    """Delete a DAG with all that belongs to it. Delete its runs first, or their logs are left behind."""
    tx.execute(schema.dag.delete().where(schema.dag.c.dag_id == dag_id))


class UnusedCode:
    """Finds and deletes the code versions from `before` a time that no attempt ran and no file has."""

    def __init__(self, tx: Transaction, before: datetime, now: datetime) -> None:
        versions = schema.code_version
        self._unused = set(tx.scalars(sa.select(versions.c.version).where(versions.c.created_at < before)))
        self._began_at, self._attempts = now, Pages(attempt)
        self._keep_current(tx)

    @property
    def needs_search(self) -> bool:
        """Whether an attempt that has not been read may have run one of them."""
        return bool(self._unused and self._attempts)

    def search_next_page(self, tx: Transaction) -> None:
        """Keep the versions that the next page of attempts ran."""
        query = sa.select(attempt.c.code_version).where(*self._attempts.next(tx))
        self._unused.difference_update(tx.scalars(query.distinct()))

    def delete(self, tx: Transaction) -> None:
        """Delete the versions that are left, and the source files that no other version has."""
        self._keep_current(tx)
        versions = schema.code_version
        tx.execute(versions.delete().where(among(versions.c.version, self._unused)))
        tx.execute(
            schema.dag_version.delete().where(schema.dag_version.c.version.not_in(sa.select(versions.c.version)))
        )
        kept = {name for sources in tx.scalars(sa.select(versions.c.sources)) for name in sources.values()}
        unused_sources = set(tx.scalars(sa.select(schema.source.c.digest))) - kept
        tx.execute(schema.source.delete().where(among(schema.source.c.digest, unused_sources)))

    def _keep_current(self, tx: Transaction) -> None:
        """Keep the versions that a file has, or has had since the search began. New attempts run only those."""
        recent = sa.select(schema.dag_version.c.version).where(schema.dag_version.c.created_at > self._began_at)
        self._unused.difference_update(tx.scalars(recent.union(sa.select(schema.dag_file.c.version))))


def has_orphans(tx: Transaction) -> bool:
    """Return whether garbage collection has any file or log to delete."""
    return any(tx.execute(query.limit(1)).first() for query in (_ORPHANS, sa.select(schema.stale_log)))


def list_orphans(tx: Transaction) -> list[Orphan]:
    """Return the files and folders that no longer have an owner."""
    return [Orphan(row.id, object_storage.resolve(home_of(tx), row.location)) for row in tx.execute(_ORPHANS)]


def delete_orphan_rows(tx: Transaction, ids: Sequence[str]) -> None:
    """Delete the rows that track these XCom blobs, scratch folders and log objects, once their files are deleted."""
    for table in (blob, scratch, log_object):
        tx.execute(table.delete().where(table.c.id.in_(ids)))


def _is_prunable(before: datetime, dag_ids: Sequence[str]) -> list[sa.ColumnElement[bool]]:
    """Each DAG keeps its latest run and its latest success, which `depends_on_past` and `prev_..._success` need."""
    later = run.alias()
    has_later = (
        sa.exists()
        .where(later.c.dag_id == run.c.dag_id, later.c.run_after > run.c.run_after, later.c.ended_at < before)
        .where((later.c.state == RunState.SUCCESS) | (run.c.state != RunState.SUCCESS))
    )
    not_in_use = [run.c.id.not_in(sa.select(table.c.run)) for table in (schema.launch, schema.callback)]
    active_backfills = sa.select(schema.backfill.c.id).where(schema.backfill.c.ended_at.is_(None))
    conditions = [run.c.ended_at < before, has_later, *not_in_use]
    conditions.append(run.c.backfill.is_(None) | run.c.backfill.not_in(active_backfills))
    if dag_ids:
        conditions.append(among(run.c.dag_id, dag_ids))
    return conditions
