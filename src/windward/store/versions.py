"""The numbered versions of each DAG's code."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from windward.store.database import Transaction
from windward.store.records import in_parts
from windward.store.schema import attempt, code_version, dag_version, source


class Version(NamedTuple):
    dag_id: str
    number: int
    #: The hash of the file and its local imports.
    version: str
    created_at: datetime


class Use(NamedTuple):
    """One run's use of one code version: when the first and the last attempt that ran it started."""

    run: int
    version: str
    first: datetime
    last: datetime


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


def used_by(tx: Transaction, run_keys: Collection[int]) -> list[Use]:
    """Return the code versions that the attempts of some runs ran."""
    started = sa.func.coalesce(attempt.c.started_at, attempt.c.queued_at)
    query = sa.select(attempt.c.run, attempt.c.code_version, sa.func.min(started), sa.func.max(started))
    query = query.where(attempt.c.code_version.is_not(None)).group_by(attempt.c.run, attempt.c.code_version)
    return [Use(*row) for keys in in_parts(run_keys) for row in tx.execute(query.where(attempt.c.run.in_(keys)))]


def dags_with(tx: Transaction, version: str) -> list[str]:
    """Return the ids of the DAGs that this code defined."""
    return list(tx.scalars(sa.select(dag_version.c.dag_id).distinct().where(dag_version.c.version == version)))


def files(tx: Transaction, version: str) -> dict[str, str]:
    """Each file's path, and the digest of its content. Empty once `db clean` has removed the version."""
    found = tx.scalar(sa.select(code_version.c.sources).where(code_version.c.version == version))
    return found if isinstance(found, dict) else {}


def content(tx: Transaction, name: str) -> bytes:
    return tx.scalar(sa.select(source.c.content).where(source.c.digest == name)) or b""
