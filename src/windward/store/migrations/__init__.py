"""Brings a database to the current schema, in one transaction."""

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
from windward.store.backends import Sqlite

if TYPE_CHECKING:
    from windward.store.database import Store


def upgrade(store: "Store") -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    # SQLite does not wait its turn to change the journal mode, so first starts queue here instead.
    with (store.home / "windward.upgrade.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with store.read() as tx:
            if sa.inspect(tx).has_table("dag_run"):
                raise WindwardError(f"{store.backend} holds Airflow's tables. Give Windward a database of its own.")
        if isinstance(store.backend, Sqlite):
            with contextlib.closing(sqlite3.connect(store.backend.path, timeout=30)) as connection:
                connection.execute("PRAGMA journal_mode = WAL")
        with store.write() as tx:
            config.attributes["connection"] = tx
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise WindwardError(
                    f"{store.backend} was written by a newer Windward ({error}). Upgrade this one."
                ) from None
