"""What has been taken from Airflow, and how it stands here now."""

from collections.abc import Collection, Iterable
from datetime import datetime

import sqlalchemy as sa

from windward.logs import airflow
from windward.model.records import Attempt, Delivery, DeliveryStatus, ImportedRun, Run, TaskInstance
from windward.model.states import ACTIVE_RUN_STATES
from windward.store import runs
from windward.store.db import schema
from windward.store.db.columns import cipher_of
from windward.store.db.database import Transaction
from windward.store.db.expressions import among
from windward.store.db.records import batched, fetch, fetch_one, select
from windward.store.db.schema import attempt, delivery, import_memo, imported_event, imported_run, run, xcom

_PARTS_OF_A_RUN = (
    *(schema.task_instance, attempt, xcom, schema.wait),
    *(schema.callback, schema.rendering, schema.task_state, schema.former_graph),
)


def get_state(tx: Transaction) -> bytes | None:
    token = tx.scalar(sa.select(import_memo.c.content))
    return token and cipher_of(tx).decrypt(token, "The record of the last import")


def put_state(tx: Transaction, content: bytes, *, awaits_cut_over: bool) -> None:
    tx.execute(import_memo.delete())
    token = cipher_of(tx).encrypt(content)
    tx.execute(import_memo.insert().values(id=1, awaits_cut_over=awaits_cut_over, content=token))


def awaits_cut_over(tx: Transaction) -> bool:
    return bool(tx.scalar(sa.select(import_memo.c.awaits_cut_over)))


def imported_runs(tx: Transaction, names: Iterable[str]) -> dict[str, ImportedRun]:
    queries = (select(ImportedRun).where(imported_run.c.id.in_(some)) for some in batched(names))
    return {each.id: each for query in queries for each in fetch(tx, ImportedRun, query)}


def imported_run_by_key(tx: Transaction, key: int) -> ImportedRun | None:
    return fetch_one(tx, ImportedRun, select(ImportedRun).where(imported_run.c.run == key))


def run_keys(tx: Transaction, names: Iterable[str]) -> dict[str, int]:
    """Less those that have been deleted."""
    query = sa.select(imported_run.c.id, run.c.id).join(run, run.c.id == imported_run.c.run)
    return {name: key for some in batched(names) for name, key in tx.execute(query.where(imported_run.c.id.in_(some)))}


def mark_seen(tx: Transaction, names: Collection[str], sequence: int) -> None:
    tx.execute(imported_run.update().where(among(imported_run.c.id, names)).values(seen=sequence))


def conflicting_runs(tx: Transaction, dag_id: str, run_ids: Collection[str], dates: Collection[datetime]) -> list[Run]:
    """The runs that have one of these ids or logical dates. Two queries, so that each uses its index."""
    own = select(Run).where(run.c.dag_id == dag_id)
    found = fetch(tx, Run, own.where(among(run.c.run_id, run_ids)))
    return found + fetch(tx, Run, own.where(among(run.c.logical_date, dates), ~among(run.c.run_id, run_ids)))


def run_contents(tx: Transaction, key: int) -> tuple[list[TaskInstance], list[int]]:
    """A run's tasks, and the serials of its XComs."""
    return runs.task_instances(tx, key), list(tx.scalars(sa.select(xcom.c.serial).where(xcom.c.run == key)))


def delete_imported_run(tx: Transaction, key: int) -> None:
    tx.execute(imported_run.delete().where(imported_run.c.run == key))


def delete_run_contents(tx: Transaction, keys: Collection[int]) -> None:
    """The runs themselves stay, and so do their ties to asset events."""
    for table in _PARTS_OF_A_RUN if keys else ():
        tx.execute(table.delete().where(among(table.c.run, keys)))


def _unseen(sequence: int) -> sa.ColumnElement[bool]:
    return sa.exists().where(imported_run.c.run == run.c.id, imported_run.c.seen != sequence)


def count_unseen(tx: Transaction, sequence: int) -> int:
    return tx.execute(sa.select(sa.func.count()).select_from(run).where(_unseen(sequence))).scalar_one()


def unfinished_and_unseen(tx: Transaction, sequence: int) -> list[Run]:
    return fetch(tx, Run, select(Run).where(run.c.state.in_(ACTIVE_RUN_STATES), _unseen(sequence)).order_by(run.c.id))


def runs_changed_locally(tx: Transaction) -> list[tuple[Run, bool]]:
    """The runs that Airflow lacks, and those that it has (True) which were run or ended here."""
    entry = imported_run.c.run == run.c.id
    tried = sa.exists().where(attempt.c.run == run.c.id, ~attempt.c.log.startswith(airflow.PREFIX))
    ended = sa.exists().where(entry, imported_run.c.unfinished)
    query = select(Run).order_by(run.c.dag_id, run.c.run_after, run.c.id)
    known = sa.exists().where(entry)
    return [
        *((each, False) for each in fetch(tx, Run, query.where(~known))),
        *((each, True) for each in fetch(tx, Run, query.where(known, tried | (ended & run.c.ended_at.is_not(None))))),
    ]


def event_ids(tx: Transaction, names: Collection[str]) -> dict[str, int | None]:
    """None for one that has been deleted here."""
    ours = schema.asset_event.c.id
    query = sa.select(imported_event.c.id, ours).outerjoin(schema.asset_event, ours == imported_event.c.event)
    return {row[0]: row[1] for row in tx.execute(query.where(among(imported_event.c.id, names)))}


def deliveries(tx: Transaction, of_events: Collection[int]) -> list[Delivery]:
    return fetch(tx, Delivery, select(Delivery).where(among(delivery.c.event, of_events)))


def pending_deliveries(tx: Transaction) -> list[Delivery]:
    """Of events that came from Airflow."""
    theirs = sa.exists().where(imported_event.c.event == delivery.c.event)
    return fetch(tx, Delivery, select(Delivery).where(delivery.c.fate == DeliveryStatus.PENDING, theirs))


def log_location(tx: Transaction, name: str) -> str | None:
    """Where Airflow wrote a log, if it is one of Airflow's."""
    if (key := airflow.run_key_of(name)) is None or not (entry := imported_run_by_key(tx, key)):
        return None
    found = fetch(tx, Attempt, select(Attempt).where(attempt.c.run == key, attempt.c.log == name))
    return airflow.log_path(entry.logs, runs.by_id(tx, key), found[0]) if found else None
