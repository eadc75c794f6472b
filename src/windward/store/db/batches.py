"""Write many rows by their primary keys, with few statements and little work for each row.

The scheduler's loop spends most of its time here, so the SQL is built once as text, and not by SQLAlchemy each time.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from enum import Enum, auto
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from windward.store.db import schema
from windward.store.db.database import Transaction

#: Values by column name.
Row = dict[str, Any]

#: `str` encodes subclasses of str and datetime, which msgspec does not know.
_JSON = msgspec.json.Encoder(enc_hook=str)


class _Verb(Enum):
    DELETE = auto()
    INSERT = auto()
    UPDATE = auto()


class WriteBatch:
    """Rows that wait to be written. In each table, deletes come first, then inserts and then updates.

    All rows that are inserted into one table must have the same columns, and so must all that are updated.
    """

    def __init__(self) -> None:
        self._deleted = defaultdict[sa.Table, list[Row]](list)
        self._inserted = defaultdict[sa.Table, list[Row]](list)
        #: By table and primary key, so that the last version of a row wins.
        self._replaced = defaultdict[sa.Table, dict[object, Row]](dict)
        self._updated = defaultdict[sa.Table, dict[object, Row]](dict)

    def delete(self, table: sa.Table, row: Row) -> None:
        """Delete the row that has this row's primary key, if there is one."""
        self._deleted[table].append(row)

    def insert(self, table: sa.Table, row: Row) -> None:
        self._inserted[table].append(row)

    def replace(self, table: sa.Table, row: Row) -> None:
        """Insert a row, after deleting any that has its primary key."""
        self._replaced[table][_key_getter(table)(row)] = row

    def update(self, table: sa.Table, row: Row) -> None:
        """Set the given columns of the row that has this row's primary key, if there is one."""
        self._updated[table][_key_getter(table)(row)] = row

    def replacements(self, table: sa.Table) -> Collection[Row]:
        """Return the rows that `replace` was given for a table, and that are not written yet."""
        return self._replaced.get(table, {}).values()

    def write(self, tx: Transaction) -> None:
        """Execute the writes in a transaction, and empty the batch."""
        writes = self._take()
        if tx.dialect.name == "postgresql":
            # The parts of one statement run in no defined order, so the deletes need a statement of their own.
            _write_as_one(tx, [(statement, rows) for statement, rows in writes if statement.verb is _Verb.DELETE])
            _write_as_one(tx, [(statement, rows) for statement, rows in writes if statement.verb is not _Verb.DELETE])
            return
        for statement, rows in writes:
            prepared = _prepare(tx, statement)
            tx.exec_driver_sql(prepared.sql, list(map(tuple, prepared.encode(rows))))

    def _take(self) -> list[tuple["_Statement", list[Row]]]:
        """Empty the batch, and return its statements with their rows. A table comes before those that refer to it."""
        parts = self._deleted, self._inserted, self._replaced, self._updated
        writes = []
        for table in sorted({table for part in parts for table in part}, key=_position):
            replaced = self._replaced.pop(table, {}).values()
            if deleted := [*self._deleted.pop(table, ()), *replaced]:
                writes.append((_Statement(_Verb.DELETE, table, _key_columns(table)), deleted))
            if inserted := [*self._inserted.pop(table, ()), *replaced]:
                writes.append((_Statement(_Verb.INSERT, table, tuple(inserted[0])), inserted))
            if updated := list(self._updated.pop(table, {}).values()):
                writes.append((_Statement(_Verb.UPDATE, table, tuple(updated[0])), updated))
        return writes


class _Statement(NamedTuple):
    verb: _Verb
    table: sa.Table
    columns: tuple[str, ...]


class _Prepared:
    """A statement's SQL for one kind of database, and the conversion of rows to its parameters."""

    def __init__(self, statement: _Statement, dialect: sa.Dialect) -> None:
        keys = _key_columns(statement.table)
        others = tuple(name for name in statement.columns if name not in keys)
        #: In the order of the parameters.
        self.columns = others + keys
        build_sql = _json_sql if dialect.name == "postgresql" else _row_sql
        quote = dialect.identifier_preparer.quote
        self.sql = build_sql(
            statement.verb, quote(statement.table.name), list(map(quote, keys)), list(map(quote, others)), dialect
        )
        encoders = (_encoder(statement.table.c[name], dialect) for name in self.columns)
        self._encoders = [(position, encode) for position, encode in enumerate(encoders) if encode]

    def encode(self, rows: Iterable[Row]) -> list[list[Any]]:
        """Return each row's values as the database takes them."""
        encoded = []
        for row in rows:
            values = [row[name] for name in self.columns]
            for position, encode in self._encoders:
                if values[position] is not None:
                    values[position] = encode(values[position])
            encoded.append(values)
        return encoded


def _prepare(tx: Transaction, statement: _Statement) -> _Prepared:
    # The cache is kept with the pooled connection, since an encoder belongs to one store's cipher.
    prepared: _Prepared | None = tx.info.get(statement)
    if prepared is None:
        prepared = tx.info[statement] = _Prepared(statement, tx.dialect)
    return prepared


def _write_as_one(tx: Transaction, writes: list[tuple[_Statement, list[Row]]]) -> None:
    """Send writes to PostgreSQL as one statement. A round trip costs more than many rows do."""
    parts, parameters = list[str](), list[object]()
    for statement, rows in writes:
        prepared = _prepare(tx, statement)
        parts.append(f"part_{len(parts)} AS ({prepared.sql})")
        objects = [dict(zip(prepared.columns, values, strict=True)) for values in prepared.encode(rows)]
        parameters += _JSON.encode(objects).decode(), len(rows)
    if parts:
        tx.exec_driver_sql(f"WITH {', '.join(parts)} SELECT", tuple(parameters))


def _row_sql(verb: _Verb, table: str, keys: list[str], others: list[str], dialect: sa.Dialect) -> str:
    """Return SQL that takes the values of one row."""
    mark = "?" if dialect.paramstyle == "qmark" else "%s"
    where = " AND ".join(f"{name} = {mark}" for name in keys)
    match verb:
        case _Verb.DELETE:
            return f"DELETE FROM {table} WHERE {where}"
        case _Verb.INSERT:
            columns = others + keys
            return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join([mark] * len(columns))})"
        case _Verb.UPDATE:
            return f"UPDATE {table} SET {', '.join(f'{name} = {mark}' for name in others)} WHERE {where}"


def _json_sql(verb: _Verb, table: str, keys: list[str], others: list[str], dialect: sa.Dialect) -> str:
    """Return SQL for PostgreSQL that takes all rows as a JSON array, and then their number."""
    columns = ", ".join(others + keys)
    # Without the limit the planner expects 100 rows, and may scan a whole table to find one.
    given = f"SELECT {columns} FROM json_populate_recordset(NULL::{table}, %s) LIMIT %s"
    where = " AND ".join(f"{table}.{name} = given.{name}" for name in keys)
    match verb:
        case _Verb.DELETE:
            return f"DELETE FROM {table} USING ({given}) given WHERE {where}"
        case _Verb.INSERT:
            return f"INSERT INTO {table} ({columns}) {given}"
        case _Verb.UPDATE:
            assignments = ", ".join(f"{name} = given.{name}" for name in others)
            return f"UPDATE {table} SET {assignments} FROM ({given}) given WHERE {where}"


def _encoder(column: sa.Column[Any], dialect: sa.Dialect) -> Callable[[Any], object] | None:
    """Return the function that converts a column's values for the database, or None if they need none."""
    kind = column.type.dialect_impl(dialect)
    if dialect.name == "postgresql" and isinstance(kind, sa.LargeBinary):
        return lambda value: f"\\x{value.hex()}"
    return kind.bind_processor(dialect)


@cache
def _key_columns(table: sa.Table) -> tuple[str, ...]:
    return tuple(column.name for column in table.primary_key)


@cache
def _key_getter(table: sa.Table) -> Callable[[Row], object]:
    return itemgetter(*_key_columns(table))


@cache
def _position(table: sa.Table) -> int:
    return schema.metadata.sorted_tables.index(table)
