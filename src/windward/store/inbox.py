"""Commands from other processes, and the replies to them. Both are encrypted, since either can hold a secret."""

from collections.abc import Collection
from datetime import datetime, timedelta

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.columns import cipher_of
from windward.store.database import Transaction
from windward.store.expressions import Now
from windward.store.schema import inbox

_UNANSWERED = inbox.c.reply.is_(None)


def clock(tx: Transaction) -> datetime:
    """Rows expire by the database's, since a sender's may be minutes apart from the scheduler's."""
    return tx.execute(sa.select(Now())).scalar_one()


def tidy(tx: Transaction, now: datetime) -> None:
    """A sender that was killed never collects its reply."""
    tx.execute(inbox.delete().where(inbox.c.expires_at < now - timedelta(hours=1)))


def post(tx: Transaction, name: str, command: bytes, actor: str, now: datetime, expires_at: datetime) -> None:
    sealed = cipher_of(tx).encrypt(command)
    tx.execute(inbox.insert().values(id=name, command=sealed, actor=actor[:250], created_at=now, expires_at=expires_at))


def waiting(tx: Transaction) -> list[tuple[str, bytes, str]]:
    """Each row's id, command and actor."""
    query = sa.select(inbox).where(_UNANSWERED, inbox.c.expires_at > Now()).order_by(inbox.c.created_at)
    return [(row.id, _readable(tx, row.command), row.actor) for row in tx.execute(query)]


def is_waiting(tx: Transaction, name: str) -> bool:
    return tx.scalar(sa.select(inbox.c.id).where(inbox.c.id == name, _UNANSWERED)) is not None


def answer(tx: Transaction, name: str, reply: bytes) -> None:
    tx.execute(inbox.update().where(inbox.c.id == name).values(reply=cipher_of(tx).encrypt(reply)))


def withdraw(tx: Transaction, name: str) -> bytes | None:
    """Remove the row, and return its reply if there was one by then."""
    reply = tx.scalar(sa.select(inbox.c.reply).where(inbox.c.id == name))
    tx.execute(inbox.delete().where(inbox.c.id == name))
    return None if reply is None else cipher_of(tx).decrypt(reply, "The server's reply")


def replies(tx: Transaction, names: Collection[str]) -> dict[str, bytes]:
    query = sa.select(inbox.c.id, inbox.c.reply).where(inbox.c.id.in_(names), ~_UNANSWERED)
    return {name: _readable(tx, reply) for name, reply in tx.execute(query)}


def discard(tx: Transaction, names: Collection[str]) -> None:
    tx.execute(inbox.delete().where(inbox.c.id.in_(names)))


def _readable(tx: Transaction, token: bytes) -> bytes:
    """A sender with another key must not stop the server, which refuses what it cannot decode."""
    try:
        return cipher_of(tx).decrypt(token, "A command")
    except WindwardError:
        return b""
