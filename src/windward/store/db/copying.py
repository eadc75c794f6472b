"""Copies every table to another database, in one transaction, with each value as it is stored."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.db import schema
from windward.store.db.backends import Backend
from windward.store.db.database import Store, Transaction
from windward.store.objects import blobs, object_storage

#: Some tables can have rows of megabytes, and the long ones have not.
_LONG_TABLES = (schema.task_instance, schema.attempt, schema.run, schema.audit)
_MANY_ROWS, _FEW_ROWS = 2000, 100
#: In the home, unless `[storage] xcom_path` names another place.
_XCOMS = "xcoms"

Rows = Sequence[Sequence[Any]]


def copy_database(
    source: Store, target: Store, on_table: Callable[[str, int], None] = lambda *_: None, *, replace: bool = False
) -> int:
    """Copy every row, and return their number. Unless they all read back the same, the target is left as it was."""
    tables, total = schema.metadata.sorted_tables, 0
    with target.long_write() as into, source.read() as tx:
        if not replace and (used := table_with_data(into)):
            raise WindwardError(f"{target.backend} already has data, in {used!r}. Give an empty database.")
        for table in reversed(tables):
            into.execute(table.delete())
        for table in tables:
            count = _copy_table(tx, into, target.backend, table)
            on_table(table.name, count)
            total += count
        if target.backend.is_shared:
            _take_in_xcoms(source.home, into)
    if target.backend.is_shared:
        with target.write_unlocked() as into:
            for table in tables:
                target.backend.analyse(into, table)
    return total


def table_with_data(tx: Transaction) -> str | None:
    """Return the name of a table that has rows, or None if the database is as new."""
    for table in schema.metadata.sorted_tables:
        if table is not schema.owner and tx.scalar(sa.select(sa.literal(1)).select_from(table).limit(1)):
            return table.name
    return None


def _copy_table(tx: Transaction, into: Transaction, backend: Backend, table: sa.Table) -> int:
    undecoded = sa.table(table.name, *(sa.column(each.name, _stored_type(each.type)) for each in table.c))
    at_once, sent = _MANY_ROWS if table in _LONG_TABLES else _FEW_ROWS, _Tally()
    for rows in _batches(tx, undecoded, at_once):
        try:
            backend.load(into, undecoded, rows)
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated or backend.is_outage(error.orig):
                raise
            cause = backend.cause(error.orig)
            raise WindwardError(f"{backend} refuses a row of {table.name!r}: {cause}. Nothing was copied.") from None
        sent.add(rows)
    arrived = _Tally()
    for rows in _batches(into, undecoded, at_once):
        arrived.add(rows)
    if vars(arrived) != vars(sent):
        raise WindwardError(f"{table.name!r} reads back from {backend} unlike what was written. Nothing was copied.")
    if table.autoincrement_column is not None:
        backend.count_on(into, table.autoincrement_column)
    return sent.count


def _take_in_xcoms(home: Path, into: Transaction) -> None:
    """Those that are files in the home, which a server with a home of its own could not read."""
    blob = schema.blob
    for name, location in into.execute(sa.select(blob.c.id, blob.c.location).where(blob.c.run.is_not(None))).all():
        # A backup from 0.1.0 may have come without its files.
        if not location.startswith(f"{_XCOMS}/") or not (home / location).is_file():
            continue
        content = object_storage.read(str(home / location))
        for piece in blobs.chunk_rows(name, content):
            into.execute(schema.blob_piece.insert(), piece)
        if blobs.read_chunks(into, name) != content:
            raise WindwardError(f"{home / location} reads back unlike what was written. Nothing was copied.")
        into.execute(blob.update().where(blob.c.id == name).values(location=f"{blobs.IN_DATABASE}/{name}"))


class _Tally:
    """Of rows in any order."""

    def __init__(self) -> None:
        self.count = self.checksum = 0

    def add(self, rows: Rows) -> None:
        self.count += len(rows)
        self.checksum += sum(hash(tuple(row)) for row in rows)


def _stored_type(kind: sa.types.TypeEngine[Any]) -> sa.types.TypeEngine[Any]:
    return kind.impl_instance if isinstance(kind, sa.TypeDecorator) else kind


def _batches(tx: Transaction, table: sa.TableClause, size: int) -> Iterator[Rows]:
    with tx.execute(sa.select(table).execution_options(yield_per=size)) as result:
        yield from result.partitions()
