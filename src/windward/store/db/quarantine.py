"""Sets aside stored values that cannot be read, so that one bad row does not stop everything that reads its table.

The value is kept in `set_aside`, and a stand-in takes its place. A row that means nothing without it is moved whole.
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

_NOTHING = object()
_CHOICES = {
    RunState: RunState.FAILED,
    TaskState: TaskState.FAILED,
    RunType: RunType.MANUAL,
    Dialect: Dialect.TWO,
    Reprocess: Reprocess.MISSING,
    DeliveryStatus: DeliveryStatus.DROPPED,
    ExecutorName: ExecutorName.LOCAL,
}
_PARTS_OF_A_RUN = (schema.task_instance, schema.attempt, schema.launch, schema.wait)


def find_unreadable(tx: sa.Connection, family: object = None) -> list[Cell]:
    """In the columns of one family, or in all. It reads their tables whole, so give it a reader's transaction."""
    return [
        (column, key)
        for table in schema.metadata.sorted_tables
        for column in table.c
        if (own := decoder_of(column.type)) and family in (None, own)
        for key in _unreadable(tx, column)
    ]


def quarantine_values(tx: sa.Connection, places: list[Cell]) -> int:
    """Replace the values that are still unreadable, and return their number.

    It can fail runs, so the caller must be the only writer of run state, and must read that state again.
    """
    count = 0
    for column, key in places:
        table = column.table
        here = sa.and_(*(part == value for part, value in zip(table.primary_key, key, strict=True)))
        if not list(_unreadable(tx, column, here)):  # Another process has seen to it.
            continue
        row = dict(tx.execute(sa.select(*map(_undecoded, table.c)).where(here)).mappings().one())
        now, place = datetime.now(UTC), describe((column, key))
        tx.execute(schema.set_aside.insert().values(at=now, place=place, content=json.dumps(row, default=repr)))
        if (stand_in := _stand_in(column, now)) is _NOTHING:
            tx.execute(table.delete().where(here))
        else:
            ends = {"ended_at": sa.func.coalesce(table.c.ended_at, _instant(now))} if column.name == "state" else {}
            tx.execute(table.update().where(here).values({column.name: stand_in, **ends}))
        # Work must not go on from a value that was made up.
        if table is schema.run or table in _PARTS_OF_A_RUN:
            _fail_run(tx, row["id" if table is schema.run else "run"], place, now, column is schema.run.c.state)
        elif table is schema.backfill:
            tx.execute(table.update().where(here, table.c.ended_at.is_(None)).values(cancelled=True, ended_at=now))
        log.warning("The stored %s cannot be read. It has been moved to the table set_aside.", place)
        count += 1
    return count


def describe(place: Cell) -> str:
    column, key = place
    return f"{column.table.name}.{column.name} of row {', '.join(map(str, key))}"


def _fail_run(tx: sa.Connection, key: int, place: str, now: datetime, whatever_its_state: bool) -> None:
    run, task, reason = schema.run, schema.task_instance, Reason(ReasonCode.UNREADABLE, detail=f"{place} was set aside")
    failing = run.update().where(
        run.c.id == key, sa.true() if whatever_its_state else run.c.state.in_(ACTIVE_RUN_STATES)
    )
    if tx.execute(failing.values(state=RunState.FAILED, reason=reason, ended_at=now)).rowcount:
        unfinished = task.update().where(task.c.run == key, task.c.state.in_(set(TaskState) - set(TERMINAL_STATES)))
        tx.execute(unfinished.values(state=TaskState.FAILED, reason=reason, ended_at=now))
        tx.execute(schema.wait.delete().where(schema.wait.c.run == key))


def _stand_in(column: sa.Column[Any], now: datetime) -> object:
    match column.type:
        case UtcDateTime():  # With neither of these two, a run would not be over, and a token would never expire.
            return None if column.nullable and column.name not in ("ended_at", "expires_at") else now
        case UserJson():
            return {}
        case EnumText(kind=kind):
            return _CHOICES.get(kind, _NOTHING)
        case StructJson(kind=kind) if empty := get_origin(kind):
            return empty() if empty in (list, dict) else _NOTHING
    return None if column.nullable else _NOTHING


def _unreadable(tx: sa.Connection, column: sa.Column[Any], *where: sa.ColumnElement[bool]) -> Iterator[tuple[Any, ...]]:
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


def _instant(moment: datetime) -> sa.ColumnElement[datetime]:
    return sa.literal(moment, UtcDateTime())
