"""Re-encrypt everything in the database with the first Fernet key."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from windward.store.db import schema
from windward.store.db.columns import ENCRYPTED_PREFIX, UserJson, UserText, cipher_of
from windward.store.db.database import Transaction

#: Each column that holds ciphertext, with the condition for the rows in which it does.
_ENCRYPTED = [
    *((column, sa.true()) for column in (schema.variable.c.value, schema.connection.c.value)),
    *((column, column.is_not(None)) for column in (schema.wait.c.notes, schema.wait.c.news, schema.lease.c.reply)),
    *((column, column.is_not(None)) for column in (schema.inbox.c.command, schema.inbox.c.reply)),
    *((column, sa.true()) for column in (schema.blob.c.file_key, schema.import_memo.c.content)),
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


def check_decryptable(tx: Transaction) -> None:
    """Raise if a Variable or a connection is encrypted with a missing key, since rotation would not recover it."""
    for table, what in ((schema.variable, "Variable"), (schema.connection, "Connection")):
        for row in tx.execute(sa.select(table)):
            cipher_of(tx).decrypt(row.value, f"{what} {row[0]!r}")


def sample_ciphertexts(tx: Transaction) -> list[bytes]:
    """Return some ciphertexts from each encrypted column, to test whether a key belongs to this database."""
    tokens: list[bytes] = []
    for column, is_encrypted in _ENCRYPTED:
        tokens += tx.scalars(sa.select(column).where(is_encrypted).limit(_SAMPLE_ROWS))
    for column in _SELF_ENCRYPTING:
        text = sa.type_coerce(column, sa.Text)
        encrypted = tx.scalars(sa.select(text).where(text.startswith(f"{ENCRYPTED_PREFIX}gAAAA")).limit(_SAMPLE_ROWS))
        tokens += [value.removeprefix(ENCRYPTED_PREFIX).encode() for value in encrypted]
    return tokens


def reencrypt(tx: Transaction) -> None:
    """Encrypt every encrypted value again, with the first key."""
    for column, is_encrypted in _ENCRYPTED:
        for row in _row_filters(tx, column.table, is_encrypted):
            token = tx.execute(sa.select(column).where(*row)).scalar_one()
            tx.execute(column.table.update().where(*row).values({column: cipher_of(tx).rotate(token)}))
    for column in _SELF_ENCRYPTING:
        for row in _row_filters(tx, column.table, sa.type_coerce(column, sa.Text).startswith(ENCRYPTED_PREFIX)):
            value = tx.execute(sa.select(column).where(*row)).scalar_one()
            tx.execute(column.table.update().where(*row).values({column: value}))


def _row_filters(tx: Transaction, table: sa.Table, is_encrypted: Any) -> Iterator[list[Any]]:
    """Yield a WHERE clause for each matching row, so that only one large value is in memory at a time."""
    for key in tx.execute(sa.select(*table.primary_key).where(is_encrypted)).all():
        yield [column == value for column, value in zip(table.primary_key, key, strict=True)]
