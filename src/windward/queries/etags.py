"""Entity tags: each names one version of a Variable, connection, pool, user or note.

An edit carries the tag of the version that it started from, and the transaction that writes it compares that with the
current tag. Tags are sent to browsers, so they are keyed hashes, and cover a secret only as its ciphertext or its
salted hash. A tag cannot be used to check a guess of a secret.
"""

import sqlalchemy as sa

from windward.model.errors import StaleVersionError
from windward.model.i18n import Phrase
from windward.model.records import Pool
from windward.protocol import wire
from windward.store.db.columns import cipher_of
from windward.store.db.database import Transaction
from windward.store.db.schema import account, connection, variable


def variable_etag(tx: Transaction, key: str) -> str:
    """Return the tag of a Variable's stored version."""
    return _row_etag(tx, sa.select(variable).where(variable.c.key == key))


def connection_etag(tx: Transaction, conn_id: str) -> str:
    """Return the tag of a connection's stored version."""
    return _row_etag(tx, sa.select(connection).where(connection.c.conn_id == conn_id))


def user_etag(tx: Transaction, username: str) -> str:
    """Return the user's tag, which a login does not change."""
    columns = (account.c.password_hash, account.c.roles, account.c.email)
    return _row_etag(tx, sa.select(*columns).where(account.c.username == username))


def pool_etag(tx: Transaction, pool: Pool | None) -> str:
    """Return the tag of a pool, or of its absence."""
    return _etag(tx, pool)


def note_etag(tx: Transaction, note: str | None) -> str:
    """Return the tag of a run's or a task instance's note."""
    return _etag(tx, note or "")


def check(expected: str, current: str) -> None:
    """Raise if an edit started from another version than the current one."""
    if expected != current:
        raise StaleVersionError(Phrase("Someone changed this while you were editing it, so nothing was saved."))


def _row_etag(tx: Transaction, query: sa.Select) -> str:  # type: ignore[type-arg]
    return _etag(tx, [tuple(row) for row in tx.execute(query)])


def _etag(tx: Transaction, content: object) -> str:
    return cipher_of(tx).keyed_hash(wire.encode(content))
