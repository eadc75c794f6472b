"""Operations on all tables: copy a database, re-encrypt it with a new key, and quarantine damaged values.

A value that cannot be decoded would break every read of its table. Quarantine copies its row to the `set_aside` table,
and replaces the value with a placeholder. If there is no placeholder for it, the row is deleted.
"""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_origin

import sqlalchemy as sa

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.nodes import ExecutorName
from windward.model.reasons import Reason, ReasonCode
from windward.model.records import DeliveryStatus, Reprocess
from windward.model.states import ACTIVE_RUN_STATES, TERMINAL_STATES, RunState, RunType, TaskState
from windward.store.db import columns, schema
from windward.store.db.backends import Backend
from windward.store.db.columns import ENCRYPTED_PREFIX, EnumText, StructJson, UserJson, UserText, UtcDateTime, cipher_of
from windward.store.db.database import Store, Transaction
from windward.store.db.pages import Pages
from windward.store.objects import blobs, object_storage

#: Tables with many small rows, which are copied in large batches. Rows of other tables can have megabytes.
_SMALL_ROW_TABLES = (schema.task_instance, schema.attempt, schema.run, schema.audit)
_LARGE_BATCH, _SMALL_BATCH = 2000, 100
_DEFAULT_XCOM_FOLDER = "xcoms"

Rows = Sequence[Sequence[Any]]

#: Each column that holds ciphertext, with the condition for the rows in which it does.
_ENCRYPTED = [
    *((column, sa.true()) for column in (schema.variable.c.value, schema.connection.c.value)),
    *((column, column.is_not(None)) for column in (schema.wait.c.notes, schema.wait.c.news, schema.lease.c.reply)),
    *((column, column.is_not(None)) for column in (schema.inbox.c.command, schema.inbox.c.reply)),
    *((column, sa.true()) for column in (schema.blob.c.file_key, schema.import_memo.c.content)),
    (schema.bulk_chunk.c.content, sa.true()),
    *((table.c.value, table.c.sealed) for table in (schema.xcom, schema.task_state, schema.asset_state)),
]
#: The columns whose own type encrypts a value that holds a secret.
_SELF_ENCRYPTING = [
    column
    for table in schema.metadata.sorted_tables
    for column in table.c
    if isinstance(column.type, UserJson | UserText)
]
_SAMPLE_ROWS = 20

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


def copy_database(
    source: Store, target: Store, on_table: Callable[[str, int], None] = lambda *_: None, *, replace: bool = False
) -> int:
    """Copy every row as it is stored and return their number, or copy nothing if any reads back differently."""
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


def check_decryptable(tx: Transaction, rows: Pages) -> None:
    """Raise if the next page of `named_secrets` has a value whose key is missing, which rotation would not recover."""
    what = "Variable" if rows.table is schema.variable else "Connection"
    for row in tx.execute(sa.select(rows.table).where(*rows.next(tx))):
        cipher_of(tx).decrypt(row.value, f"{what} {row[0]!r}")


def named_secrets() -> list[Pages]:
    """Return all Variables and connections."""
    return [Pages(schema.variable), Pages(schema.connection)]


def sample_ciphertexts(tx: Transaction) -> list[bytes]:
    """Return some ciphertexts from each encrypted column, to test whether a key belongs to this database."""
    tokens: list[bytes] = []
    tables = sa.inspect(tx).get_table_names()  # A database that awaits its migration lacks the newer ones.
    for column, is_encrypted in _ENCRYPTED:
        if column.table.name in tables:
            tokens += tx.scalars(sa.select(column).where(is_encrypted).limit(_SAMPLE_ROWS))
    for column in _SELF_ENCRYPTING:
        text = sa.type_coerce(column, sa.Text)
        encrypted = tx.scalars(sa.select(text).where(text.startswith(f"{ENCRYPTED_PREFIX}gAAAA")).limit(_SAMPLE_ROWS))
        tokens += [value.removeprefix(ENCRYPTED_PREFIX).encode() for value in encrypted]
    return tokens


def encrypted_values() -> list[tuple[sa.Column[Any], Pages]]:
    """Return each column that can hold an encrypted value, with the rows in which it does."""
    marked = [(column, sa.type_coerce(column, sa.Text).startswith(ENCRYPTED_PREFIX)) for column in _SELF_ENCRYPTING]
    return [(column, Pages(column.table, only=[is_encrypted])) for column, is_encrypted in (*_ENCRYPTED, *marked)]


def next_keys(tx: Transaction, rows: Pages) -> list[tuple[Any, ...]]:
    """Return the primary keys of the next page of rows. Their values can be too large to read together."""
    return list(map(tuple, tx.execute(sa.select(*rows.table.primary_key).where(*rows.next(tx)))))


def reencrypt(tx: Transaction, cell: Cell) -> int:
    """Encrypt a value again with the first key, if it still exists, and return its size."""
    column, key = cell
    row = [part == value for part, value in zip(column.table.primary_key, key, strict=True)]
    value = tx.scalar(sa.select(column).where(*row))
    if value is None:
        return 0
    if isinstance(value, bytes):  # Otherwise the column's type encrypts it.
        value = cipher_of(tx).rotate(value)
    tx.execute(column.table.update().where(*row).values({column: value}))
    return len(value)


def find_unreadable(tx: sa.Connection, decoder: object = None) -> list[Cell]:
    """Return the undecodable cells, in columns with that decoder or in all. It scans tables, so use a read."""
    cells = []
    for table in schema.metadata.sorted_tables:
        for column in table.c:
            column_decoder = columns.decoder_of(column.type)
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
        now, place = datetime.now(UTC), describe_cell((column, key))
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


def describe_cell(cell: Cell) -> str:
    """Return a cell's table, column and row key, as text for a message."""
    column, key = cell
    return f"{column.table.name}.{column.name} of row {', '.join(map(str, key))}"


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
            except columns.UnreadableValueError:
                yield tuple(key)


def _undecoded(column: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    return sa.type_coerce(column, sa.types.NullType()).label(column.name)
