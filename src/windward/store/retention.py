"""Delete old runs and DAGs, and list the files that they leave orphaned."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from windward.model.records import HELD_BY_FILTER, DeliveryStatus
from windward.model.states import RunState
from windward.store import dags, logs
from windward.store.db import schema
from windward.store.db.columns import among
from windward.store.db.database import Transaction, home_of
from windward.store.db.schema import asset_event, attempt, backfill_item, blob, delivery, log_object, run, scratch
from windward.store.objects import object_storage

_ORPHANS = sa.union_all(
    sa.select(blob.c.id, blob.c.location).where(blob.c.run.is_(None), ~blob.c.pending),
    sa.select(scratch.c.id, scratch.c.location).where(scratch.c.run.is_(None)),
    sa.select(log_object.c.id, log_object.c.location).where(log_object.c.log.is_(None)),
)


class Orphan(NamedTuple):
    """A file or a folder whose XCom, log or run has been deleted."""

    id: str
    location: str


def prunable_runs(tx: Transaction, before: datetime, dag_ids: Sequence[str], limit: int | None) -> list[int]:
    """Return the keys of the runs that ended `before` a time and may be deleted.

    Each DAG keeps its latest run and its latest success, which `depends_on_past` and `prev_..._success` need.
    """
    later = run.alias()
    has_later = (
        sa.exists()
        .where(later.c.dag_id == run.c.dag_id, later.c.run_after > run.c.run_after, later.c.ended_at < before)
        .where((later.c.state == RunState.SUCCESS) | (run.c.state != RunState.SUCCESS))
    )
    not_in_use = [run.c.id.not_in(sa.select(table.c.run)) for table in (schema.launch, schema.callback)]
    active_backfills = sa.select(schema.backfill.c.id).where(schema.backfill.c.ended_at.is_(None))
    query = sa.select(run.c.id).where(run.c.ended_at < before, has_later, *not_in_use)
    query = query.where(run.c.backfill.is_(None) | run.c.backfill.not_in(active_backfills))
    if dag_ids:
        query = query.where(among(run.c.dag_id, dag_ids))
    return list(tx.scalars(query.limit(limit)))


def delete_runs(tx: Transaction, keys: Sequence[int]) -> list[str]:
    """Delete runs with all that belongs to them, and return the names of their logs."""
    names = _mark_logs_for_deletion(tx, sa.select(attempt.c.log).where(among(attempt.c.run, keys)))
    items = backfill_item.update().where(among(backfill_item.c.run, keys))
    tx.execute(items.values(run=None, left_alone="its run was deleted"))
    tx.execute(run.delete().where(among(run.c.id, keys)))
    return names


def delete_dag(tx: Transaction, dag_id: str) -> list[str]:
    """Delete a DAG with its history, and return the names of its logs."""
    names = _mark_logs_for_deletion(tx, sa.select(attempt.c.log).join(run).where(run.c.dag_id == dag_id))
    tx.execute(schema.dag.delete().where(schema.dag.c.dag_id == dag_id))
    return names


def delete_unused(tx: Transaction, before: datetime) -> None:
    """Delete old events that no DAG waits for, old audit entries, logs and backfills, and unused graphs and code."""
    still_open = delivery.c.fate.in_([DeliveryStatus.PENDING, *HELD_BY_FILTER])
    delivered = sa.select(delivery.c.event).where(still_open | delivery.c.run.is_not(None))
    awaited = delivered.union(sa.select(schema.partition_share.c.event))
    tx.execute(asset_event.delete().where(asset_event.c.created_at < before, asset_event.c.id.not_in(awaited)))
    tx.execute(schema.audit.delete().where(schema.audit.c.at < before))
    logs.mark_for_deletion(tx, logs.select_non_task_logs(before))
    tx.execute(schema.backfill.delete().where(schema.backfill.c.ended_at < before))
    dags.delete_unused_graphs(tx)
    versions = schema.code_version
    used = [attempt.c.code_version, schema.dag_file.c.version]
    unused = [versions.c.version.not_in(sa.select(column).where(column.is_not(None))) for column in used]
    tx.execute(versions.delete().where(versions.c.created_at < before, *unused))
    tx.execute(schema.dag_version.delete().where(schema.dag_version.c.version.not_in(sa.select(versions.c.version))))
    kept = {name for sources in tx.scalars(sa.select(versions.c.sources)) for name in sources.values()}
    for name in set(tx.scalars(sa.select(schema.source.c.digest))) - kept:
        tx.execute(schema.source.delete().where(schema.source.c.digest == name))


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


def _mark_logs_for_deletion(tx: Transaction, query: sa.Select[tuple[str]]) -> list[str]:
    logs.mark_for_deletion(tx, query)
    return list(tx.scalars(query))
