"""Queries for bulk commands: the commands in the inbox that the scheduler has accepted, and applies in several steps.

The command and its reply stay in its inbox row. Its data is a numbered list of encrypted chunks, which the scheduler
only appends to.
"""

from typing import NamedTuple

import sqlalchemy as sa

from windward.store.db.columns import Now, cipher_of
from windward.store.db.database import Transaction
from windward.store.db.schema import bulk_chunk, bulk_command, inbox, owner

#: The chunk that holds the command's plans. The later ones hold its results.
_PLANS = 0


class Position(NamedTuple):
    """How far a bulk command has been applied."""

    #: The index of the current operation, and how many of its stages are done: its beginning, and then each item.
    operation: int = 0
    stage: int = 0
    #: The number of the last chunk.
    chunk: int = _PLANS
    #: Its progress, in the units of its operations. `total` is 0 until the command has been planned.
    done: int = 0
    total: int = 0


class Progress(NamedTuple):
    """What the sender of a bulk command can see while it waits."""

    #: The part that is done, from 0 to 1. None until the command has been planned.
    fraction: float | None
    #: The number of the scheduler's last commit. It rises for as long as any bulk command advances.
    sequence: int


_POSITION = [bulk_command.c[name] for name in Position._fields]
_UNFINISHED = (
    sa.select(inbox.c.id, inbox.c.actor, *_POSITION)
    .select_from(bulk_command.join(inbox))
    .where(inbox.c.reply.is_(None))
    .order_by(bulk_command.c.serial)
)


def add(tx: Transaction, command_id: str, serial: int) -> None:
    """Record that a command has been accepted. Its sender can no longer withdraw it, and it does not expire."""
    tx.execute(bulk_command.insert().values(id=command_id, serial=serial, **Position()._asdict()))


def unfinished(tx: Transaction) -> list[tuple[str, str, Position]]:
    """Return the id, actor and position of each bulk command that has no reply yet, in the order of acceptance."""
    return [(row.id, row.actor, Position(*row[2:])) for row in tx.execute(_UNFINISHED)]


def set_position(tx: Transaction, command_id: str, position: Position) -> None:
    """Store how far a command has been applied."""
    tx.execute(bulk_command.update().where(bulk_command.c.id == command_id).values(position._asdict()))


def finish(tx: Transaction, command_id: str, reply: bytes) -> None:
    """Store the encoded reply to a command. From now on it can expire."""
    token = cipher_of(tx).encrypt(reply)
    tx.execute(inbox.update().where(inbox.c.id == command_id).values(reply=token, expires_at=Now()))


def progress(tx: Transaction, command_id: str) -> Progress | None:
    """Return the progress of a command, or None if it has not been accepted as a bulk command."""
    query = sa.select(bulk_command.c.done, bulk_command.c.total, sa.select(owner.c.sequence).scalar_subquery())
    row = tx.execute(query.where(bulk_command.c.id == command_id)).first()
    if not row:
        return None
    done, total, sequence = row
    return Progress(min(done / total, 1.0) if total else None, sequence)


def put_plans(tx: Transaction, command_id: str, plans: bytes) -> None:
    """Store the encoded plans of a command's operations."""
    add_chunk(tx, command_id, _PLANS, plans)


def get_plans(tx: Transaction, command_id: str) -> bytes | None:
    """Return what `put_plans` stored, or None if the command has not been planned."""
    return next(iter(_read_chunks(tx, command_id, bulk_chunk.c.number == _PLANS)), None)


def add_chunk(tx: Transaction, command_id: str, number: int, content: bytes) -> None:
    """Append a chunk to a command's data."""
    tx.execute(bulk_chunk.insert().values(command=command_id, number=number, content=cipher_of(tx).encrypt(content)))


def results(tx: Transaction, command_id: str) -> list[bytes]:
    """Return the chunks that hold a command's results, in order."""
    return _read_chunks(tx, command_id, bulk_chunk.c.number > _PLANS)


def _read_chunks(tx: Transaction, command_id: str, condition: sa.ColumnElement[bool]) -> list[bytes]:
    query = sa.select(bulk_chunk.c.content).where(bulk_chunk.c.command == command_id, condition)
    return [cipher_of(tx).decrypt(token, "The command") for token in tx.scalars(query.order_by(bulk_chunk.c.number))]
