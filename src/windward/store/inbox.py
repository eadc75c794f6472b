"""Commands from other processes, and the replies to them. Both are encrypted, since either can hold a secret."""

from collections.abc import Collection
from datetime import datetime, timedelta

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.ids import MAX_ID_LENGTH
from windward.store.db.columns import cipher_of
from windward.store.db.database import Transaction
from windward.store.db.expressions import Now, among
from windward.store.db.schema import inbox

_UNANSWERED = inbox.c.reply.is_(None)
_COMMAND = sa.select(inbox.c.command).where(inbox.c.id == sa.bindparam("name"))


def database_time(tx: Transaction) -> datetime:
    """Rows expire by the database's, since a sender's may be minutes apart from the scheduler's."""
    return tx.execute(sa.select(Now())).scalar_one()


def delete_expired(tx: Transaction, now: datetime) -> None:
    """A sender that was killed never collects its reply."""
    tx.execute(inbox.delete().where(inbox.c.expires_at < now - timedelta(hours=1)))


def add_command(tx: Transaction, name: str, command: bytes, actor: str, now: datetime, expires_at: datetime) -> None:
    sealed, actor = cipher_of(tx).encrypt(command), actor[:MAX_ID_LENGTH]
    tx.execute(inbox.insert().values(id=name, command=sealed, actor=actor, created_at=now, expires_at=expires_at))


def unanswered_commands(tx: Transaction, taken: Collection[str] = ()) -> list[tuple[str, bytes, str]]:
    """Each row's id, command and actor. A command can have megabytes, so those that are `taken` are not read again."""
    query = sa.select(inbox.c.id, inbox.c.actor).where(_UNANSWERED, inbox.c.expires_at > Now())
    found = tx.execute(query.order_by(inbox.c.created_at)).all()
    return [(name, _command(tx, name), actor) for name, actor in found if name not in taken]


def is_unanswered(tx: Transaction, name: str) -> bool:
    return tx.scalar(sa.select(inbox.c.id).where(inbox.c.id == name, _UNANSWERED)) is not None


def set_reply(tx: Transaction, name: str, reply: bytes) -> None:
    tx.execute(inbox.update().where(inbox.c.id == name).values(reply=cipher_of(tx).encrypt(reply)))


def withdraw(tx: Transaction, name: str) -> bytes | None:
    """Remove the row, and return its reply if there was one by then."""
    reply = tx.scalar(sa.select(inbox.c.reply).where(inbox.c.id == name))
    tx.execute(inbox.delete().where(inbox.c.id == name))
    return None if reply is None else cipher_of(tx).decrypt(reply, "The server's reply")


def replies(tx: Transaction, names: Collection[str]) -> dict[str, bytes]:
    query = sa.select(inbox.c.id, inbox.c.reply).where(among(inbox.c.id, names), ~_UNANSWERED)
    return {name: _readable(tx, reply) for name, reply in tx.execute(query)}


def delete_commands(tx: Transaction, names: Collection[str]) -> None:
    tx.execute(inbox.delete().where(among(inbox.c.id, names)))


def _command(tx: Transaction, name: str) -> bytes:
    """One that does not fit into memory is refused, like one that cannot be decoded."""
    try:
        return _readable(tx, tx.execute(_COMMAND, {"name": name}).scalar_one())
    except MemoryError:
        return b""


def _readable(tx: Transaction, token: bytes) -> bytes:
    """A sender with another key must not stop the server, which refuses what it cannot decode."""
    try:
        return cipher_of(tx).decrypt(token, "A command")
    except WindwardError:
        return b""
