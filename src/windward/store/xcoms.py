"""XComs. The store keeps their bytes and never decodes them."""

from datetime import datetime
from typing import Any

import sqlalchemy as sa

from windward.model.records import TaskKey
from windward.protocol.requests import GetXComs, XComRow
from windward.store.database import Transaction
from windward.store.schema import run, xcom

_OF_TASK = xcom.delete().where(*(xcom.c[name] == sa.bindparam(name) for name in TaskKey._fields))
_OF_KEY = _OF_TASK.where(xcom.c.key == sa.bindparam("key"))
_INSERT = xcom.insert()


def put(tx: Transaction, task: TaskKey, key: str, value: bytes, serial: int, now: datetime) -> None:
    where = task._asdict() | {"key": key}
    tx.execute(_OF_KEY, where)
    tx.execute(_INSERT, where | {"value": value, "serial": serial, "created_at": now})


def clear(tx: Transaction, task: TaskKey) -> None:
    tx.execute(_OF_TASK, task._asdict())


def find(tx: Transaction, wanted: GetXComs) -> list[XComRow]:
    query = _matching(wanted)
    if wanted.position is not None:
        query = query.order_by(xcom.c.map_index).offset(wanted.position).limit(1)
    else:
        query = query.order_by(run.c.logical_date.desc(), xcom.c.serial.desc()).limit(1 if wanted.only_one else None)
    if (
        wanted.key is not None
        and (wanted.every_run or not wanted.up_to)
        and not wanted.only_one
        and wanted.position is None
    ):
        return [XComRow(row.task_id, row.map_index, row.value) for row in tx.execute(query.add_columns(xcom.c.value))]
    # Keys first and values after, so that large values which lose to a newer one are never read.
    newest: dict[tuple[str, int], dict[str, object]] = {}
    for row in tx.execute(query):
        newest.setdefault((row.task_id, row.map_index), row._asdict())
    return [XComRow(*task, tx.execute(_VALUE, key).scalar_one()) for task, key in newest.items()]


def count(tx: Transaction, wanted: GetXComs) -> int:
    return tx.execute(sa.select(sa.func.count()).select_from(_matching(wanted).subquery())).scalar_one()


def _matching(wanted: GetXComs) -> sa.Select[Any]:
    in_reach = run.c.run_id == wanted.run_id
    if wanted.up_to:
        in_reach |= run.c.logical_date <= wanted.up_to
    query = sa.select(*xcom.primary_key).join(run).where(run.c.dag_id == wanted.dag_id, in_reach)
    if wanted.task_ids is not None:
        query = query.where(xcom.c.task_id.in_(wanted.task_ids))
    if wanted.map_indexes is not None:
        query = query.where(xcom.c.map_index.in_(wanted.map_indexes))
    return query if wanted.key is None else query.where(xcom.c.key == wanted.key)


def of_run(tx: Transaction, key: int) -> list[tuple[TaskKey, str, bytes]]:
    rows = tx.execute(sa.select(xcom).where(xcom.c.run == key).order_by(xcom.c.serial))
    return [(TaskKey(row.run, row.task_id, row.map_index), row.key, row.value) for row in rows]


_VALUE = sa.select(xcom.c.value).where(*(column == sa.bindparam(column.name) for column in xcom.primary_key))
