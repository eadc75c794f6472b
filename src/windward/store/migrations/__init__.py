"""Upgrade a database to the current schema, in one transaction.

MySQL commits at each schema change, so every migration after the first must be safe to run again. A migration skips
any value that it cannot convert, which is then reported and quarantined.
"""

import contextlib
import fcntl
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.db import maintenance, schema
from windward.store.db.backends import LOCK_TIMEOUT, Sqlite

if TYPE_CHECKING:
    from windward.store.db.database import Store

_OWN_DATABASE = "Give Windward a database of its own."


def upgrade(store: "Store", prepare: Callable[[sa.Connection, str], None] = lambda *_: None) -> None:
    """Create the tables, or run the migrations that the database has not had yet. `store.upgrade` decides when.

    `prepare` is called under the write lock before an existing database is changed, with its last migration.
    """
    # SQLite does not wait for its lock to change the journal mode, so concurrent first starts queue here instead.
    with (store.home / "windward.upgrade.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with store.read() as tx:
            if sa.inspect(tx).has_table("dag_run"):
                raise WindwardError(f"{store.backend} holds Airflow's tables. {_OWN_DATABASE}")
        _run_sqlite_pragma(store, "journal_mode = WAL")
        with store.long_write() as tx:
            before = store.check_schema(tx)
            if before == schema.REVISION:
                return
            if before is None:
                _drop_incomplete_schema(tx, str(store.backend))
            else:
                prepare(tx, before)
            if before is None and isinstance(store.backend, Sqlite):
                _create_current_schema(tx)
            else:
                _run_migrations(tx, str(store.backend))
            if before is not None:
                maintenance.quarantine_values(tx, maintenance.find_unreadable(tx))
        if before is not None:
            # A secret that a migration removed must not stay in the write-ahead log, or in the file behind it.
            _run_sqlite_pragma(store, "wal_checkpoint(TRUNCATE)")


def _create_current_schema(tx: sa.Connection) -> None:
    """Create the tables without Alembic, which would stay in the first server's memory and take 7 MB of it."""
    schema.create_tables(tx)
    key = sa.PrimaryKeyConstraint("version_num", name=f"{schema.VERSION_TABLE}_pkc")
    version = sa.Table(schema.VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32)), key)
    version.create(tx, checkfirst=True)
    tx.execute(version.insert().values(version_num=schema.REVISION))


def _run_migrations(tx: sa.Connection, name: str) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    config.attributes["connection"] = tx
    try:
        command.upgrade(config, "head")
    except CommandError as error:
        raise WindwardError(f"{name} has an unknown schema ({error}). {_OWN_DATABASE}") from None


def _run_sqlite_pragma(store: "Store", pragma: str) -> None:
    if isinstance(store.backend, Sqlite):
        with contextlib.closing(sqlite3.connect(store.backend.path, timeout=LOCK_TIMEOUT)) as connection:
            connection.execute(f"PRAGMA {pragma}")


def _drop_incomplete_schema(tx: sa.Connection, name: str) -> None:
    """Drop the empty tables that an interrupted first start has left on MySQL. Raise if they may hold data."""
    existing = sa.inspect(tx).get_table_names()
    for table in [table for table in reversed(schema.metadata.sorted_tables) if table.name in existing]:
        if schema.VERSION_TABLE not in existing:
            raise WindwardError(f"{name} has another program's table {table.name!r}. {_OWN_DATABASE}")
        if table is not schema.owner and tx.scalar(sa.select(sa.literal(1)).select_from(table).limit(1)):
            raise WindwardError(f"{name} has data, but {schema.VERSION_TABLE} is empty. Restore it from a backup.")
    schema.metadata.drop_all(tx)
