"""Where each run that has asked for one has its scratch folder."""

import uuid

import sqlalchemy as sa

from windward.store import places
from windward.store.database import Transaction, home_of
from windward.store.schema import scratch


def claim(tx: Transaction, run: int, root: str) -> str:
    """The same place for as long as the run exists, even if `root` changes."""
    if not (location := tx.scalar(sa.select(scratch.c.location).where(scratch.c.run == run))):
        name = uuid.uuid4().hex  # Not the run's id, which another home with the same root may have too.
        tx.execute(scratch.insert().values(id=name, run=run, location=(location := f"{root}/{name}")))
    return places.resolved(home_of(tx), location)


def disown_all(tx: Transaction) -> None:
    tx.execute(scratch.update().values(run=None))
