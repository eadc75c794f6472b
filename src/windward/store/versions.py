"""The numbered versions of each DAG's code."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from windward.store.database import Transaction
from windward.store.schema import code_version, dag_version, source


class Version(NamedTuple):
    dag_id: str
    number: int
    #: The hash of the file and its local imports.
    version: str
    created_at: datetime


def note(tx: Transaction, dag_id: str, version: str, now: datetime) -> None:
    """Going back to earlier code is a new version too."""
    query = sa.select(dag_version).where(dag_version.c.dag_id == dag_id).order_by(dag_version.c.number.desc())
    latest = tx.execute(query.limit(1)).first()
    if not latest or latest.version != version:
        new = Version(dag_id, latest.number + 1 if latest else 1, version, now)
        tx.execute(dag_version.insert().values(new._asdict()))


def of_dag(tx: Transaction, dag_id: str) -> list[Version]:
    """Oldest first."""
    query = sa.select(dag_version).where(dag_version.c.dag_id == dag_id).order_by(dag_version.c.number)
    return [Version(*row) for row in tx.execute(query)]


def files(tx: Transaction, version: str) -> dict[str, str]:
    """Each file's path, and the digest of its content. Empty once `db clean` has removed the version."""
    found = tx.scalar(sa.select(code_version.c.sources).where(code_version.c.version == version))
    return found if isinstance(found, dict) else {}


def content(tx: Transaction, name: str) -> bytes:
    return tx.scalar(sa.select(source.c.content).where(source.c.digest == name)) or b""
