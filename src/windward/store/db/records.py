"""Read and write the model's records. Each record type has a table with a column for each of its fields."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import sqlalchemy as sa

from windward.model import records
from windward.model.ids import digest
from windward.model.records import Record
from windward.store.db import schema
from windward.store.db.columns import UnreadableJson
from windward.store.db.database import Transaction

if TYPE_CHECKING:  # Commands that only read do not need the engine.
    from windward.engine.state import Changes

R = TypeVar("R", bound=Record)


#: The table of each record type. A table comes before those that refer to it.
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


def save(tx: Transaction, changes: "Changes", sequence: int) -> None:
    """Write a step's added, changed and removed records, and stamp them with the commit's sequence number."""
    removed, added, changed = _by_kind(changes.removed), _by_kind(changes.added), _by_kind(changes.changed)
    for kind, table in TABLES.items():
        if kind not in removed and kind not in added and kind not in changed:
            continue
        stamp = {"sequence": sequence} if "sequence" in table.c else {}
        insert, update, delete = _statements(table)
        if kind in removed:
            tx.execute(delete, list(_parameters(table, removed[kind], with_values=False)))
        if kind in added:
            tx.execute(insert, [_row(record) | stamp for record in added[kind]])
        if kind in changed:
            tx.execute(update, [row | stamp for row in _parameters(table, changed[kind], with_values=True)])
    if events := added.get(records.AssetEvent):
        keys = [{"digest": digest(key), "event": event.id} for event in events for key in event.keys]
        tx.execute(schema.asset_event_key.insert(), keys)


@cache
def select(kind: type[Record]) -> sa.Select[Any]:
    """Return a SELECT of the columns of a record type."""
    table = TABLES[kind]
    return sa.select(*(table.c[name] for name in kind.__struct_encode_fields__))


def fetch(tx: Transaction, kind: type[R], query: sa.Select[Any] | None = None, **bound: object) -> list[R]:
    """Return the records from a query that starts with `select(kind)`, or the whole table if there is no query."""
    rows = tx.execute(select(kind).order_by(*TABLES[kind].primary_key) if query is None else query, bound)
    return [build(kind, row) for row in rows]


def fetch_one(tx: Transaction, kind: type[R], query: sa.Select[Any], **bound: object) -> R | None:
    """Return the first record, or None. All rows are fetched, so a query that can match many needs a limit."""
    return next(iter(fetch(tx, kind, query, **bound)), None)


def build(kind: type[R], values: Iterable[Any]) -> R:
    """Return a record from column values. Undecodable JSON in a lenient column becomes None."""
    readable = (None if isinstance(value, UnreadableJson) else value for value in values)
    return kind(**dict(zip(kind.__struct_fields__, readable, strict=True)))


def _row(record: Record) -> dict[str, Any]:
    """Return a record's values by column. A field whose column has another name gives that in `field(name=...)`."""
    return dict(zip(record.__struct_encode_fields__, msgspec.structs.astuple(record), strict=True))


def _by_kind(items: Iterable[Record]) -> dict[type[Record], list[Any]]:
    grouped = defaultdict(list)
    for record in items:
        grouped[type(record)].append(record)
    return grouped


@cache
def _statements(table: sa.Table) -> tuple[sa.Insert, sa.Update, sa.Delete]:
    by_key = [column == sa.bindparam(f"key_{column.name}") for column in table.primary_key]
    return table.insert(), table.update().where(*by_key), table.delete().where(*by_key)


def _parameters(table: sa.Table, items: list[Record], *, with_values: bool) -> Iterator[dict[str, Any]]:
    keys = [(column.name, f"key_{column.name}") for column in table.primary_key]
    for record in items:
        fields = _row(record)
        key = {parameter: fields.pop(name) for name, parameter in keys}
        yield fields | key if with_values else key
