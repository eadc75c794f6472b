"""Writes and reads the scheduler's records, each as the row of the same shape."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from windward.engine.state import Changes
from windward.model import records
from windward.model.ids import digest
from windward.model.records import Record
from windward.store.db import schema
from windward.store.db.columns import UnreadableJson
from windward.store.db.database import Transaction

R = TypeVar("R", bound=Record)
T = TypeVar("T")

#: Few enough for any database's limit on parameters.
_AT_ONCE = 500

#: Parents come before the rows that refer to them.
TABLES: dict[type[Record], sa.Table] = {
    records.DagFile: schema.dag_file,
    records.Dag: schema.dag,
    records.Pool: schema.pool,
    records.Backfill: schema.backfill,
    records.BackfillItem: schema.backfill_item,
    records.Run: schema.run,
    records.FormerGraph: schema.former_graph,
    records.TaskInstance: schema.task_instance,
    records.Attempt: schema.attempt,
    records.Launch: schema.launch,
    records.Lease: schema.lease,
    records.Wait: schema.wait,
    records.Callback: schema.callback,
    records.AssetEvent: schema.asset_event,
    records.Delivery: schema.delivery,
    records.AssetCursor: schema.observation,
    records.Partition: schema.asset_partition,
    records.PartitionEvent: schema.partition_share,
    records.ImportedRun: schema.imported_run,
    records.ImportedEvent: schema.imported_event,
}


def save(tx: Transaction, changes: Changes, sequence: int) -> None:
    removed, added, changed = _by_kind(changes.removed), _by_kind(changes.added), _by_kind(changes.changed)
    for kind, table in TABLES.items():
        if kind not in removed and kind not in added and kind not in changed:
            continue
        stamp = {"sequence": sequence} if "sequence" in table.c else {}
        insert, update, delete = _statements(table)
        if kind in removed:
            tx.execute(delete, list(_parameters(table, removed[kind], {}, with_values=False)))
        if kind in added:
            tx.execute(insert, [msgspec.structs.asdict(record) | stamp for record in added[kind]])
        if kind in changed:
            tx.execute(update, list(_parameters(table, changed[kind], stamp, with_values=True)))
    if events := added.get(records.AssetEvent):
        keys = [{"digest": digest(k), "event": e.id} for e in events for k in e.keys]
        tx.execute(schema.asset_event_key.insert(), keys)


@cache
def select(kind: type[Record]) -> sa.Select[Any]:
    table = TABLES[kind]
    return sa.select(*(table.c[name] for name in kind.__struct_fields__))


def fetch(tx: Transaction, kind: type[R], query: sa.Select[Any] | None = None, **bound: object) -> list[R]:
    """Run a query that began as `select(kind)`; with none, read the whole table."""
    rows = tx.execute(select(kind).order_by(*TABLES[kind].primary_key) if query is None else query, bound)
    return [build(kind, row) for row in rows]


def fetch_one(tx: Transaction, kind: type[R], query: sa.Select[Any], **bound: object) -> R | None:
    """All of the result is read, so a query that can match many rows needs its own limit."""
    return next(iter(fetch(tx, kind, query, **bound)), None)


def build(kind: type[R], values: Iterable[Any]) -> R:
    """A document that cannot be decoded becomes None: a note or a cached date is not worth the whole record."""
    readable = (None if isinstance(value, UnreadableJson) else value for value in values)
    return kind(**dict(zip(kind.__struct_fields__, readable, strict=True)))


def batched(values: Iterable[T]) -> list[list[T]]:
    listed = list(values)
    return [listed[at : at + _AT_ONCE] for at in range(0, len(listed), _AT_ONCE)]


def _by_kind(some: Iterable[Record]) -> dict[type[Record], list[Any]]:
    grouped = defaultdict(list)
    for record in some:
        grouped[type(record)].append(record)
    return grouped


@cache
def _statements(table: sa.Table) -> tuple[sa.Insert, sa.Update, sa.Delete]:
    by_key = [column == sa.bindparam(f"key_{column.name}") for column in table.primary_key]
    return table.insert(), table.update().where(*by_key), table.delete().where(*by_key)


def _parameters(
    table: sa.Table, some: list[Record], more: dict[str, int], *, with_values: bool
) -> Iterator[dict[str, Any]]:
    keys = [(column.name, f"key_{column.name}") for column in table.primary_key]
    for record in some:
        fields = msgspec.structs.asdict(record)
        key = {parameter: fields.pop(name) for name, parameter in keys}
        yield fields | key | more if with_values else key
