"""Queries for the records of Airflow imports: which runs and events came from Airflow, and what has changed since.

An imported run or event is identified by a `name`, which is a digest of its identity in Airflow.
"""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from windward.logs.reader import IMPORTED_PREFIX, imported_log_path, imported_run_key
from windward.model.records import Attempt, Delivery, DeliveryStatus, ImportedRun, Run, TaskInstance
from windward.model.states import ACTIVE_RUN_STATES
from windward.store import runs
from windward.store.db import schema
from windward.store.db.columns import among, cipher_of
from windward.store.db.database import Transaction
from windward.store.db.records import fetch, fetch_one, select
from windward.store.db.schema import attempt, delivery, import_memo, imported_event, imported_run, run, xcom

_RUN_CHILD_TABLES = (
    *(schema.task_instance, attempt, xcom, schema.wait),
    *(schema.callback, schema.rendering, schema.task_state, schema.former_graph),
)


def get_state(tx: Transaction) -> bytes | None:
    """Return the encoded state that the last import left, or None if there has been no import."""
    token = tx.scalar(sa.select(import_memo.c.content))
    return token and cipher_of(tx).decrypt(token, "The record of the last import")


def put_state(tx: Transaction, content: bytes, *, awaits_cut_over: bool) -> None:
    """Store the encoded state for the next import."""
    tx.execute(import_memo.delete())
    token = cipher_of(tx).encrypt(content)
    tx.execute(import_memo.insert().values(id=1, awaits_cut_over=awaits_cut_over, content=token))


def awaits_cut_over(tx: Transaction) -> bool:
    """Return whether Airflow has been imported but still runs the DAGs."""
    return bool(tx.scalar(sa.select(import_memo.c.awaits_cut_over)))


def imported_runs(tx: Transaction, names: Collection[str]) -> dict[str, ImportedRun]:
    """Return the import records of those runs that have one, by name."""
    records = fetch(tx, ImportedRun, select(ImportedRun).where(among(imported_run.c.id, names)))
    return {record.id: record for record in records}


def imported_run_by_key(tx: Transaction, run_key: int) -> ImportedRun | None:
    """Return a run's import record, or None if the run did not come from Airflow."""
    return fetch_one(tx, ImportedRun, select(ImportedRun).where(imported_run.c.run == run_key))


def run_keys(tx: Transaction, names: Collection[str]) -> dict[str, int]:
    """Return the keys of those imported runs that still exist, by name."""
    query = sa.select(imported_run.c.id, run.c.id).join(run, run.c.id == imported_run.c.run)
    return dict(tx.execute(query.where(among(imported_run.c.id, names))).all())


def mark_seen(tx: Transaction, names: Collection[str], sequence: int) -> None:
    """Record that the import with this commit sequence has found these runs in Airflow."""
    tx.execute(imported_run.update().where(among(imported_run.c.id, names)).values(seen=sequence))


def conflicting_runs(tx: Transaction, dag_id: str, run_ids: Collection[str], dates: Collection[datetime]) -> list[Run]:
    """Return a DAG's runs that have one of these ids or logical dates. Two queries let each use its index."""
    of_dag = select(Run).where(run.c.dag_id == dag_id)
    found = fetch(tx, Run, of_dag.where(among(run.c.run_id, run_ids)))
    return found + fetch(tx, Run, of_dag.where(among(run.c.logical_date, dates), ~among(run.c.run_id, run_ids)))


def run_contents(tx: Transaction, run_key: int) -> tuple[list[TaskInstance], list[int]]:
    """Return a run's task instances, and the serials of its XComs."""
    return runs.task_instances(tx, run_key), list(tx.scalars(sa.select(xcom.c.serial).where(xcom.c.run == run_key)))


def delete_imported_run(tx: Transaction, run_key: int) -> None:
    """Delete a run's import record, but not the run."""
    tx.execute(imported_run.delete().where(imported_run.c.run == run_key))


def delete_run_contents(tx: Transaction, keys: Collection[int]) -> None:
    """Delete all that belongs to these runs, but keep the runs themselves and their links to asset events."""
    if keys:
        for table in _RUN_CHILD_TABLES:
            tx.execute(table.delete().where(among(table.c.run, keys)))


def count_unseen(tx: Transaction, sequence: int) -> int:
    """Count the imported runs that the import with this commit sequence did not find in Airflow."""
    return tx.execute(sa.select(sa.func.count()).select_from(run).where(_unseen(sequence))).scalar_one()


def unfinished_and_unseen(tx: Transaction, sequence: int) -> list[Run]:
    """Return the unfinished imported runs that the import with this commit sequence did not find in Airflow."""
    return fetch(tx, Run, select(Run).where(run.c.state.in_(ACTIVE_RUN_STATES), _unseen(sequence)).order_by(run.c.id))


def runs_changed_locally(tx: Transaction) -> list[tuple[Run, bool]]:
    """Return the runs that were created, run or ended in Windward, each with whether it came from Airflow."""
    is_imported = sa.exists().where(imported_run.c.run == run.c.id)
    ran_here = sa.exists().where(attempt.c.run == run.c.id, ~attempt.c.log.startswith(IMPORTED_PREFIX))
    ended_here = is_imported.where(imported_run.c.unfinished) & run.c.ended_at.is_not(None)
    query = select(Run).order_by(run.c.dag_id, run.c.run_after, run.c.id)
    created = fetch(tx, Run, query.where(~is_imported))
    continued = fetch(tx, Run, query.where(is_imported, ran_here | ended_here))
    return [(record, False) for record in created] + [(record, True) for record in continued]


def event_ids(tx: Transaction, names: Collection[str]) -> dict[str, int | None]:
    """Return the ids of imported asset events, by name. The id is None if the event has been deleted since."""
    event_id = schema.asset_event.c.id
    query = sa.select(imported_event.c.id, event_id).outerjoin(schema.asset_event, event_id == imported_event.c.event)
    return {row[0]: row[1] for row in tx.execute(query.where(among(imported_event.c.id, names)))}


def deliveries(tx: Transaction, events: Collection[int]) -> list[Delivery]:
    """Return the deliveries of these asset events."""
    return fetch(tx, Delivery, select(Delivery).where(among(delivery.c.event, events)))


def pending_deliveries(tx: Transaction) -> list[Delivery]:
    """Return the pending deliveries of events that came from Airflow."""
    is_imported = sa.exists().where(imported_event.c.event == delivery.c.event)
    return fetch(tx, Delivery, select(Delivery).where(delivery.c.fate == DeliveryStatus.PENDING, is_imported))


def log_location(tx: Transaction, name: str) -> str | None:
    """Return where Airflow wrote a log, or None if the log is not one of Airflow's."""
    run_key = imported_run_key(name)
    if run_key is None or not (record := imported_run_by_key(tx, run_key)):
        return None
    found = fetch_one(tx, Attempt, select(Attempt).where(attempt.c.run == run_key, attempt.c.log == name))
    return imported_log_path(record.logs, runs.by_id(tx, run_key), found) if found else None


def _unseen(sequence: int) -> sa.ColumnElement[bool]:
    return sa.exists().where(imported_run.c.run == run.c.id, imported_run.c.seen != sequence)
