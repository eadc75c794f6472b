"""The row that fences off a former scheduler, and numbers commits and new rows."""

from dataclasses import dataclass

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.database import Transaction
from windward.store.schema import owner


class LeaseLostError(WindwardError):
    pass


@dataclass
class Counters:
    sequence: int
    last_id: int

    def next_id(self) -> int:
        self.last_id += 1
        return self.last_id


def take_over(tx: Transaction) -> int:
    """Begin a new epoch, after which no earlier holder of the lease can commit."""
    tx.execute(owner.update().values(epoch=owner.c.epoch + 1))
    return int(tx.execute(sa.select(owner.c.epoch)).scalar_one())


def counters(tx: Transaction) -> Counters:
    return Counters(*tx.execute(sa.select(owner.c.sequence, owner.c.last_id)).one())


_SEAL = owner.update().where(owner.c.epoch == sa.bindparam("held"))


def seal(tx: Transaction, epoch: int, now_at: Counters) -> None:
    """The last statement of each of the scheduler's transactions."""
    if not tx.execute(_SEAL, {"held": epoch, "sequence": now_at.sequence, "last_id": now_at.last_id}).rowcount:
        raise LeaseLostError("Another process has taken over scheduling for this database.")
