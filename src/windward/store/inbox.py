"""The inbox: scheduler commands from other processes, and the replies. Both are encrypted, as they can hold secrets."""

from collections.abc import Collection, Mapping
from datetime import datetime, timedelta

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.ids import MAX_ID_LENGTH
from windward.protocol.sender import add_sender
from windward.store.db.batches import Row, WriteBatch
from windward.store.db.columns import Now, among, cipher_of
from windward.store.db.database import Transaction
from windward.store.db.schema import bulk_command, inbox

_UNANSWERED = inbox.c.reply.is_(None)
#: It has not been accepted as a bulk command either, so its sender can still withdraw it.
_WAITING = _UNANSWERED & ~sa.exists().where(bulk_command.c.id == inbox.c.id)
_IN_PROGRESS = _UNANSWERED & sa.exists().where(bulk_command.c.id == inbox.c.id)
_COMMAND = sa.select(inbox.c.command).where(inbox.c.id == sa.bindparam("name"))
_IS_WAITING = sa.select(inbox.c.id).where(inbox.c.id == sa.bindparam("name"), _WAITING)
_UPDATE = inbox.update().where(inbox.c.id == sa.bindparam("name"))
#: A smaller command is read at every poll until it is answered. That costs less than a statement for each.
SMALL_COMMAND_BYTES = 32 << 10
_COMMAND_IF_SMALL = sa.case((sa.func.length(inbox.c.command) <= SMALL_COMMAND_BYTES, inbox.c.command))
_WAITING_COMMANDS = (
    sa.select(inbox.c.id, _COMMAND_IF_SMALL, inbox.c.actor)
    .where(_WAITING, inbox.c.expires_at > Now())
    .order_by(inbox.c.created_at)
)


def database_time(tx: Transaction) -> datetime:
    """Return the database's time, by which commands expire. A sender's clock may differ from the leader's."""
    return tx.execute(sa.select(Now())).scalar_one()


def delete_expired(tx: Transaction, now: datetime) -> None:
    """Delete the commands that expired over an hour ago. A sender that was killed never collects its reply."""
    tx.execute(inbox.delete().where(inbox.c.expires_at < now - timedelta(hours=1), ~_IN_PROGRESS))


def add_command(
    tx: Transaction, command_id: str, command: bytes, actor: str, now: datetime, expires_at: datetime
) -> None:
    """Add an encoded command for the leader."""
    tx.execute(inbox.insert(), _new_row(tx, command_id, command, actor, now, expires_at))


def add_forwarded(tx: Transaction, commands: Mapping[str, bytes], valid_for: timedelta) -> None:
    """Add encoded messages from workers for the leader, by id."""
    now, batch = database_time(tx), WriteBatch()
    for command_id, command in commands.items():
        batch.insert(inbox, _new_row(tx, command_id, command, "", now, now + valid_for))
    batch.write(tx)


def unanswered_commands(tx: Transaction, taken: Collection[str] = ()) -> list[tuple[str, bytes, str]]:
    """Return (id, command, actor) for each waiting command but those `taken`, since one can have megabytes."""
    found = []
    for command_id, token, actor in tx.execute(_WAITING_COMMANDS).all():
        if command_id not in taken:
            command = read_command(tx, command_id) if token is None else _decrypt_or_empty(tx, token)
            found.append((command_id, command, actor))
    return found


def is_unanswered(tx: Transaction, command_id: str) -> bool:
    """Return whether a command is still in the inbox and has no reply."""
    return tx.scalar(sa.select(inbox.c.id).where(inbox.c.id == command_id, _UNANSWERED)) is not None


def is_waiting(tx: Transaction, command_id: str) -> bool:
    """Return whether a command is still in the inbox, and the scheduler has neither answered nor accepted it."""
    return tx.scalar(_IS_WAITING, {"name": command_id}) is not None


def set_reply(tx: Transaction, command_id: str, reply: bytes) -> None:
    """Store the encoded reply to a command."""
    tx.execute(_UPDATE, {"name": command_id, "reply": cipher_of(tx).encrypt(reply)})


def set_reply_in_batch(tx: Transaction, batch: WriteBatch, command_id: str, reply: bytes) -> None:
    """Have a batch store the encoded reply to a command."""
    batch.update(inbox, {"id": command_id, "reply": cipher_of(tx).encrypt(reply)})


def withdraw(tx: Transaction, command_id: str) -> bytes | None:
    """Delete a command, and return its reply if it had one by then. A bulk command stays until it has ended."""
    reply = tx.scalar(sa.select(inbox.c.reply).where(inbox.c.id == command_id))
    tx.execute(inbox.delete().where(inbox.c.id == command_id, ~_IN_PROGRESS))
    return None if reply is None else cipher_of(tx).decrypt(reply, "The server's reply")


def replies(tx: Transaction, command_ids: Collection[str]) -> dict[str, bytes]:
    """Return the encoded replies to those commands that have one, by id."""
    query = sa.select(inbox.c.id, inbox.c.reply).where(among(inbox.c.id, command_ids), ~_UNANSWERED)
    return {command_id: _decrypt_or_empty(tx, reply) for command_id, reply in tx.execute(query)}


def delete_commands(tx: Transaction, command_ids: Collection[str]) -> None:
    """Delete commands and their replies."""
    tx.execute(inbox.delete().where(among(inbox.c.id, command_ids)))


def _new_row(tx: Transaction, command_id: str, command: bytes, actor: str, now: datetime, expires_at: datetime) -> Row:
    token, actor = cipher_of(tx).encrypt(add_sender(command)), actor[:MAX_ID_LENGTH]
    return {"id": command_id, "command": token, "actor": actor, "created_at": now, "expires_at": expires_at}


def read_command(tx: Transaction, command_id: str) -> bytes:
    """Return a command, or empty bytes if it is gone or does not fit into memory. The leader rejects an empty one."""
    try:
        return _decrypt_or_empty(tx, tx.scalar(_COMMAND, {"name": command_id}) or b"")
    except MemoryError:
        return b""


def _decrypt_or_empty(tx: Transaction, token: bytes) -> bytes:
    """Decrypt a token, or return empty bytes if another key encrypted it, which must not stop the server."""
    try:
        return cipher_of(tx).decrypt(token, "A command")
    except WindwardError:
        return b""
