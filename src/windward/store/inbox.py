"""Commands from other processes, and the replies to them."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from windward.store.database import Transaction
from windward.store.schema import inbox

_UNANSWERED = inbox.c.reply.is_(None)


def post(tx: Transaction, name: str, command: bytes, now: datetime, expires_at: datetime) -> None:
    # A sender that was killed never collects its reply.
    tx.execute(inbox.delete().where(inbox.c.expires_at < now - timedelta(hours=1)))
    tx.execute(inbox.insert().values(id=name, command=command, created_at=now, expires_at=expires_at))


def waiting(tx: Transaction, now: datetime) -> list[tuple[str, bytes]]:
    query = sa.select(inbox.c.id, inbox.c.command).where(_UNANSWERED, inbox.c.expires_at > now)
    return [(row.id, row.command) for row in tx.execute(query.order_by(inbox.c.created_at))]


def is_waiting(tx: Transaction, name: str) -> bool:
    return tx.scalar(sa.select(inbox.c.id).where(inbox.c.id == name, _UNANSWERED)) is not None


def answer(tx: Transaction, name: str, reply: bytes) -> None:
    tx.execute(inbox.update().where(inbox.c.id == name).values(reply=reply))


def reply_to(tx: Transaction, name: str) -> bytes | None:
    reply: bytes | None = tx.scalar(sa.select(inbox.c.reply).where(inbox.c.id == name))
    return reply


def withdraw(tx: Transaction, name: str) -> bytes | None:
    """Remove the row, and return its reply if there was one by then."""
    reply = reply_to(tx, name)
    tx.execute(inbox.delete().where(inbox.c.id == name))
    return reply
