"""Quarantine stored values that cannot be decoded, so that one bad row does not break every read of its table.

The row is copied to the `set_aside` table, and the value gets a placeholder. If there is none, the row is deleted.
"""

import json
import logging
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, get_origin

import sqlalchemy as sa

from windward.model.dialects import Dialect
from windward.model.nodes import ExecutorName
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import DeliveryStatus, Reprocess
from windward.model.states import ACTIVE_RUN_STATES, TERMINAL_STATES, RunState, RunType, TaskState
from windward.store.db import schema
from windward.store.db.columns import EnumText, StructJson, UnreadableValueError, UserJson, UtcDateTime, decoder_of

log = logging.getLogger(__name__)

#: A column, and the primary key of a row.
Cell = tuple[sa.Column[Any], tuple[Any, ...]]

_NO_PLACEHOLDER = object()
_ENUM_PLACEHOLDERS = {
    RunState: RunState.FAILED,
    TaskState: TaskState.FAILED,
    RunType: RunType.MANUAL,
    Dialect: Dialect.TWO,
    Reprocess: Reprocess.MISSING,
    DeliveryStatus: DeliveryStatus.DROPPED,
    ExecutorName: ExecutorName.LOCAL,
}
_RUN_CHILD_TABLES = (schema.task_instance, schema.attempt, schema.launch, schema.wait)


def find_unreadable(tx: sa.Connection, decoder: object = None) -> list[Cell]:
    """Return the undecodable cells, in columns with that decoder or in all. It scans tables, so use a read."""
    cells = []
    for table in schema.metadata.sorted_tables:
        for column in table.c:
            column_decoder = decoder_of(column.type)
            if column_decoder and decoder in (None, column_decoder):
                cells += [(column, key) for key in _unreadable_keys(tx, column)]
    return cells


def quarantine_values(tx: sa.Connection, cells: list[Cell]) -> int:
    """Replace the values that are still unreadable, and return their number.

    It can fail runs, so the caller must be the only writer of run state, and must read that state again.
    """
    count = 0
    for column, key in cells:
        table = column.table
        this_row = sa.and_(*(part == value for part, value in zip(table.primary_key, key, strict=True)))
        if not list(_unreadable_keys(tx, column, this_row)):  # Another process has replaced it.
            continue
        row = dict(tx.execute(sa.select(*map(_undecoded, table.c)).where(this_row)).mappings().one())
        now, place = datetime.now(UTC), describe((column, key))
        tx.execute(schema.set_aside.insert().values(at=now, place=place, content=json.dumps(row, default=repr)))
        placeholder = _placeholder(column, now)
        if placeholder is _NO_PLACEHOLDER:
            tx.execute(table.delete().where(this_row))
        else:
            changes = {column.name: placeholder}
            if column.name == "state":
                changes["ended_at"] = sa.func.coalesce(table.c.ended_at, sa.literal(now, UtcDateTime()))
            tx.execute(table.update().where(this_row).values(changes))
        # A run or a backfill must not continue from a placeholder.
        if table is schema.run or table in _RUN_CHILD_TABLES:
            _fail_run(tx, row["id" if table is schema.run else "run"], place, now, column is schema.run.c.state)
        elif table is schema.backfill:
            tx.execute(table.update().where(this_row, table.c.ended_at.is_(None)).values(cancelled=True, ended_at=now))
        log.warning("The stored %s cannot be read. It has been moved to the table set_aside.", place)
        count += 1
    return count


def describe(cell: Cell) -> str:
    """Return a cell's table, column and row key, as text for a message."""
    column, key = cell
    return f"{column.table.name}.{column.name} of row {', '.join(map(str, key))}"


def _fail_run(tx: sa.Connection, key: int, place: str, now: datetime, even_if_finished: bool) -> None:
    run, task, reason = schema.run, schema.task_instance, Reason(ReasonCode.UNREADABLE, detail=f"{place} was set aside")
    failing = run.update().where(run.c.id == key)
    if not even_if_finished:
        failing = failing.where(run.c.state.in_(ACTIVE_RUN_STATES))
    if tx.execute(failing.values(state=RunState.FAILED, reason=reason, ended_at=now)).rowcount:
        unfinished = task.update().where(task.c.run == key, task.c.state.in_(set(TaskState) - set(TERMINAL_STATES)))
        tx.execute(unfinished.values(state=TaskState.FAILED, reason=reason, ended_at=now))
        tx.execute(schema.wait.delete().where(schema.wait.c.run == key))


def _placeholder(column: sa.Column[Any], now: datetime) -> object:
    match column.type:
        case UtcDateTime():  # With NULL in these two, a run would be unfinished, and a token would never expire.
            return None if column.nullable and column.name not in ("ended_at", "expires_at") else now
        case UserJson():
            return {}
        case EnumText(kind=kind):
            return _ENUM_PLACEHOLDERS.get(kind, _NO_PLACEHOLDER)
        case StructJson(kind=kind) if container := get_origin(kind):
            return container() if container in (list, dict) else _NO_PLACEHOLDER
    return None if column.nullable else _NO_PLACEHOLDER


def _unreadable_keys(
    tx: sa.Connection, column: sa.Column[Any], *where: sa.ColumnElement[bool]
) -> Iterator[tuple[Any, ...]]:
    decode = column.type.dialect_impl(tx.dialect).result_processor(tx.dialect, None)
    assert decode
    query = sa.select(_undecoded(column), *column.table.primary_key).where(*where)
    with tx.execute(query.execution_options(yield_per=200)) as rows:
        for value, *key in rows:
            try:
                decode(value)
            except UnreadableValueError:
                yield tuple(key)


def _undecoded(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.type_coerce(column, sa.types.NullType()).label(column.name)
