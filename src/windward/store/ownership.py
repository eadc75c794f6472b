"""The row that fences off a former scheduler, and numbers commits and new rows."""

import uuid
from dataclasses import dataclass

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store import nodes
from windward.store.database import Transaction
from windward.store.schema import owner

_TAKEN = "Another process has taken over scheduling for this database."


class LeaseLostError(WindwardError):
    pass


@dataclass
class Counters:
    sequence: int
    last_id: int

    def next_id(self) -> int:
        self.last_id += 1
        return self.last_id


def take_over(tx: Transaction, server: str | None, timeout: float) -> int:
    """Begin a new epoch, after which no earlier holder of the lease can commit. A command has no `server`."""
    if any(each.schedules and each.node.id != server for each in nodes.live_servers(tx, timeout)):
        raise LeaseLostError(_TAKEN)
    named = sa.func.coalesce(owner.c.installation, uuid.uuid4().hex)
    tx.execute(owner.update().values(epoch=owner.c.epoch + 1, holder=server, installation=named))
    return int(tx.execute(sa.select(owner.c.epoch)).scalar_one())


def installation(tx: Transaction) -> str:
    """Only after `take_over`."""
    return str(tx.execute(sa.select(owner.c.installation)).scalar_one())


def counters(tx: Transaction) -> Counters:
    return Counters(*tx.execute(sa.select(owner.c.sequence, owner.c.last_id)).one())


_SEAL = owner.update().where(owner.c.epoch == sa.bindparam("held"))


def seal(tx: Transaction, epoch: int, now_at: Counters) -> None:
    """The last statement of each of the scheduler's transactions."""
    if not tx.execute(_SEAL, {"held": epoch, "sequence": now_at.sequence, "last_id": now_at.last_id}).rowcount:
        raise LeaseLostError(_TAKEN)


def last_commit(tx: Transaction, epoch: int) -> int:
    """Raises if that epoch is over."""
    if (sequence := tx.scalar(sa.select(owner.c.sequence).where(owner.c.epoch == epoch))) is None:
        raise LeaseLostError(_TAKEN)
    return int(sequence)


def secrets_changed(tx: Transaction) -> None:
    tx.execute(owner.update().values(secrets=owner.c.secrets + 1))


def secrets_version(tx: Transaction) -> int:
    return int(tx.execute(sa.select(owner.c.secrets)).scalar_one())
