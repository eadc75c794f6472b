"""Copy every table to another database, in one transaction, without decoding or decrypting any value."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.db import schema
from windward.store.db.backends import Backend
from windward.store.db.database import Store, Transaction
from windward.store.objects import blobs, object_storage

#: Tables with many small rows, which are copied in large batches. Rows of other tables can have megabytes.
_SMALL_ROW_TABLES = (schema.task_instance, schema.attempt, schema.run, schema.audit)
_LARGE_BATCH, _SMALL_BATCH = 2000, 100
_DEFAULT_XCOM_FOLDER = "xcoms"

Rows = Sequence[Sequence[Any]]


def copy_database(
    source: Store, target: Store, on_table: Callable[[str, int], None] = lambda *_: None, *, replace: bool = False
) -> int:
    """Copy every row, and return their number. If any row reads back differently, the target stays unchanged."""
    tables, total = schema.metadata.sorted_tables, 0
    with target.long_write() as target_tx, source.read() as source_tx:
        if not replace and (table_name := table_with_data(target_tx)):
            raise WindwardError(f"{target.backend} already has data, in {table_name!r}. Give an empty database.")
        for table in reversed(tables):
            target_tx.execute(table.delete())
        for table in tables:
            count = _copy_table(source_tx, target_tx, target.backend, table)
            on_table(table.name, count)
            total += count
        if target.backend.is_shared:
            _move_xcom_files_to_database(source.home, target_tx)
    if target.backend.is_shared:
        with target.write_unlocked() as target_tx:
            for table in tables:
                target.backend.analyze(target_tx, table)
    return total


def table_with_data(tx: Transaction) -> str | None:
    """Return the name of a table that has rows, or None if the database is empty."""
    for table in schema.metadata.sorted_tables:
        if table is not schema.owner and tx.scalar(sa.select(sa.literal(1)).select_from(table).limit(1)):
            return table.name
    return None


def _copy_table(source_tx: Transaction, target_tx: Transaction, backend: Backend, table: sa.Table) -> int:
    undecoded = sa.table(table.name, *(sa.column(column.name, _stored_type(column.type)) for column in table.c))
    batch_size = _LARGE_BATCH if table in _SMALL_ROW_TABLES else _SMALL_BATCH
    count = checksum = 0
    for rows in _batches(source_tx, undecoded, batch_size):
        try:
            backend.bulk_insert(target_tx, undecoded, rows)
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated or backend.is_outage(error.orig):
                raise
            cause = backend.cause(error.orig)
            raise WindwardError(f"{backend} rejects a row of {table.name!r}: {cause}. Nothing was copied.") from None
        count += len(rows)
        checksum += _checksum(rows)
    copied = [(len(rows), _checksum(rows)) for rows in _batches(target_tx, undecoded, batch_size)]
    if sum(size for size, _ in copied) != count or sum(part for _, part in copied) != checksum:
        raise WindwardError(f"The copy of {table.name!r} in {backend} differs from the original. Nothing was copied.")
    if table.autoincrement_column is not None:
        backend.reset_sequence(target_tx, table.autoincrement_column)
    return count


def _checksum(rows: Rows) -> int:
    """Return a checksum that does not depend on the order of the rows."""
    return sum(hash(tuple(row)) for row in rows)


def _move_xcom_files_to_database(home: Path, target_tx: Transaction) -> None:
    """Store the home's XCom files in the target database, since a server with another home cannot read them."""
    blob = schema.blob
    for name, location in target_tx.execute(sa.select(blob.c.id, blob.c.location).where(blob.c.run.is_not(None))).all():
        # A backup from 0.1.0 may have come without its files.
        if not location.startswith(f"{_DEFAULT_XCOM_FOLDER}/") or not (home / location).is_file():
            continue
        content = object_storage.read(str(home / location))
        for chunk in blobs.chunk_rows(name, content):
            target_tx.execute(schema.blob_piece.insert(), chunk)
        if blobs.read_chunks(target_tx, name) != content:
            raise WindwardError(f"The copy of {home / location} differs from the original. Nothing was copied.")
        target_tx.execute(blob.update().where(blob.c.id == name).values(location=f"{blobs.IN_DATABASE}/{name}"))


def _stored_type(kind: sa.types.TypeEngine[Any]) -> sa.types.TypeEngine[Any]:
    return kind.impl_instance if isinstance(kind, sa.TypeDecorator) else kind


def _batches(tx: Transaction, table: sa.TableClause, size: int) -> Iterator[Rows]:
    with tx.execute(sa.select(table).execution_options(yield_per=size)) as result:
        yield from result.partitions()
