"""Read and write the model's records. Each record type has a table with a column for each of its fields."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import sqlalchemy as sa

from windward.model import records
from windward.model.ids import digest
from windward.model.records import Record
from windward.store.db import schema
from windward.store.db.batches import Row, WriteBatch
from windward.store.db.columns import UnreadableJson
from windward.store.db.database import Transaction

if TYPE_CHECKING:  # Commands that only read do not need the engine.
    from windward.engine.state import Changes

R = TypeVar("R", bound=Record)


#: The table of each record type.
TABLES: dict[type[Record], sa.Table] = {
    records.DagFile: schema.dag_file,
    records.Plugin: schema.plugin,
    records.Event: schema.event,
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
_STAMPED = {kind for kind, table in TABLES.items() if "sequence" in table.c}


def save(batch: WriteBatch, changes: "Changes", sequence: int) -> None:
    """Add a step's added, changed and removed records to a batch, stamped with the commit's sequence number."""
    for record in changes.removed:
        batch.delete(TABLES[type(record)], _row(record, sequence))
    for record in changes.added:
        batch.insert(TABLES[type(record)], _row(record, sequence))
        if isinstance(record, records.AssetEvent):
            for key in record.keys:
                batch.insert(schema.asset_event_key, {"digest": digest(key), "event": record.id})
    for record in changes.changed:
        batch.update(TABLES[type(record)], _row(record, sequence))


@cache
def select(kind: type[Record]) -> sa.Select[Any]:
    """Return a SELECT of the columns of a record type."""
    table = TABLES[kind]
    return sa.select(*(table.c[name] for name in kind.__struct_encode_fields__))


def fetch(tx: Transaction, kind: type[R], query: sa.Select[Any] | None = None, **bound: object) -> list[R]:
    """Return the records from a query that starts with `select(kind)`, or the whole table if there is no query."""
    rows = tx.execute(_select_all(kind) if query is None else query, bound)
    return [build(kind, row) for row in rows]


def fetch_one(tx: Transaction, kind: type[R], query: sa.Select[Any], **bound: object) -> R | None:
    """Return the first record, or None. All rows are fetched, so a query that can match many needs a limit."""
    return next(iter(fetch(tx, kind, query, **bound)), None)


def build(kind: type[R], values: Iterable[Any]) -> R:
    """Return a record from column values. Undecodable JSON in a lenient column becomes None."""
    readable = (None if isinstance(value, UnreadableJson) else value for value in values)
    return kind(**dict(zip(kind.__struct_fields__, readable, strict=True)))


@cache
def _select_all(kind: type[Record]) -> sa.Select[Any]:
    return select(kind).order_by(*TABLES[kind].primary_key)


def _row(record: Record, sequence: int) -> Row:
    """Return a record's values by column. A field whose column has another name gives that in `field(name=...)`."""
    row = dict(zip(record.__struct_encode_fields__, msgspec.structs.astuple(record), strict=True))
    if type(record) in _STAMPED:
        row["sequence"] = sequence
    return row
