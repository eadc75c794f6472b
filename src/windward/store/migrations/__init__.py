"""Brings a database to the current schema, in one transaction.

MySQL commits at each change of a table, so there every migration after the first must be safe to run again.
A migration leaves alone a value that it cannot convert, which is then reported and set aside.
"""

import contextlib
import fcntl
import sqlite3
from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from windward.model.errors import WindwardError
from windward.store.db import quarantine, schema
from windward.store.db.backends import LOCK_TIMEOUT, Sqlite

if TYPE_CHECKING:
    from windward.store.db.database import Store

_OWN_DATABASE = "Give Windward a database of its own."


def upgrade(store: "Store") -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    # SQLite does not wait its turn to change the journal mode, so first starts queue here instead.
    with (store.home / "windward.upgrade.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with store.read() as tx:
            if sa.inspect(tx).has_table("dag_run"):
                raise WindwardError(f"{store.backend} holds Airflow's tables. {_OWN_DATABASE}")
        if isinstance(store.backend, Sqlite):
            with contextlib.closing(sqlite3.connect(store.backend.path, timeout=LOCK_TIMEOUT)) as connection:
                connection.execute("PRAGMA journal_mode = WAL")
        with store.long_write() as tx:
            if (before := schema.revision_of(tx)) is None:
                _clear_the_way(tx, str(store.backend))
            config.attributes["connection"] = tx
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise WindwardError(
                    f"{store.backend} was written by a newer Windward ({error}). Upgrade this one."
                ) from None
            if before not in (None, schema.REVISION):
                quarantine.quarantine_values(tx, quarantine.find_unreadable(tx))
        if isinstance(store.backend, Sqlite) and before is not None:
            # A secret that a migration removed must not stay in the write-ahead log, or in the file behind it.
            with contextlib.closing(sqlite3.connect(store.backend.path, timeout=LOCK_TIMEOUT)) as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _clear_the_way(tx: sa.Connection, name: str) -> None:
    """A first start that was cut short on MySQL has left some tables, with nothing in them and no version."""
    present = sa.inspect(tx).get_table_names()
    for table in [each for each in reversed(schema.metadata.sorted_tables) if each.name in present]:
        if schema.VERSION_TABLE not in present:
            raise WindwardError(f"{name} has another program's table {table.name!r}. {_OWN_DATABASE}")
        if table is not schema.owner and tx.scalar(sa.select(sa.literal(1)).select_from(table).limit(1)):
            raise WindwardError(f"{name} has data, but {schema.VERSION_TABLE} is empty. Restore it from a backup.")
    schema.metadata.drop_all(tx)
