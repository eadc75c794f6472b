"""Copies every table to another database, in one transaction, with each value as it is stored."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.settings import Settings
from windward.store import blobs, places, schema
from windward.store.backends import Backend, Sqlite
from windward.store.database import Store, Transaction

#: Some tables can have rows of megabytes, and the long ones have not.
_LONG_TABLES = (schema.task_instance, schema.attempt, schema.run, schema.audit)
_MANY_ROWS, _FEW_ROWS = 2000, 100
#: In the home, unless `[storage] xcom_path` names another place.
_XCOMS = "xcoms"

Rows = Sequence[Sequence[Any]]


def copy(source: Store, target: Store, on_table: Callable[[str, int], None] = lambda *_: None) -> int:
    """Gives the number of rows. Unless they all read back the same, the target is left empty."""
    tables, total = schema.metadata.sorted_tables, 0
    with target.long_write() as into, source.read() as tx:
        for table in tables:
            if table is not schema.owner and into.scalar(sa.select(sa.literal(1)).select_from(table).limit(1)):
                raise WindwardError(f"{target.backend} already has data, in {table.name!r}. Give an empty database.")
        into.execute(schema.owner.delete())
        for table in tables:
            count = _copy_table(tx, into, target.backend, table)
            on_table(table.name, count)
            total += count
        if target.backend.is_shared:
            _take_in_xcoms(source.home, into)
    if target.backend.is_shared:
        with target.jot() as into:
            for table in tables:
                target.backend.analyse(into, table)
    return total


def back_up(source: Store, settings: Settings, path: Path) -> None:
    """To a new SQLite file, whichever database the source is."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except OSError as error:
        raise WindwardError(f"{path} cannot be made: {error.strerror}. Give the name of a new file.") from None
    try:
        if source.backend.is_shared:
            with Store.open(settings, Sqlite(path.absolute())) as target:
                copy(source, target)
        else:
            source.vacuum_into(path)
    except BaseException:
        path.unlink()
        raise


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
        # A restored backup may have come without its files.
        if location != f"{_XCOMS}/{name}" or not (home / location).is_file():
            continue
        content = places.read(str(home / location))
        for piece in blobs.pieces_of(name, content):
            into.execute(schema.blob_piece.insert(), piece)
        if blobs.read_pieces(into, name) != content:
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
