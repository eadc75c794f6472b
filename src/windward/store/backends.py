"""What differs between SQLite, PostgreSQL and MySQL: how to connect, and how to begin a transaction.

On each, writers take turns, and a reader has one consistent view and never waits.
"""

import importlib.util
import sqlite3
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.settings import Settings

FILE_NAME = "windward.db"
BUSY_SECONDS = 30
#: How long a database server may be silent before the connection is given up.
_NETWORK_SECONDS = 10
_SETTING = "[database] sql_alchemy_conn"


class Backend:
    #: Whether other machines can use it too.
    is_shared = True
    connect_args: dict[str, Any]

    def __init__(self, url: sa.URL, idle_seconds: float = 0) -> None:
        """A writer that is silent for `idle_seconds` is cut off by the server, so a frozen one blocks no other."""
        self.url, self._idle_seconds = url, idle_seconds

    def __str__(self) -> str:
        return self.url.set(drivername=self.url.get_backend_name(), query={}).render_as_string(hide_password=True)

    def configure(self, connection: Any, _: object) -> None:
        """Called for each new connection."""

    def begin_read(self, tx: sa.Connection) -> None:
        raise NotImplementedError

    def begin_write(self, tx: sa.Connection, patience: float) -> None:
        raise NotImplementedError

    def begin_jot(self, tx: sa.Connection) -> None:
        """A server's connection commits each statement by itself."""

    def end_write(self, tx: sa.Connection) -> None:
        """After the commit or the rollback."""


class Sqlite(Backend):
    is_shared = False

    def __init__(self, path: Path) -> None:
        super().__init__(sa.URL.create("sqlite", database=str(path)))
        self.path, self.connect_args = path, {"timeout": BUSY_SECONDS}

    def __str__(self) -> str:
        return str(self.path)

    def configure(self, connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None  # We say BEGIN ourselves.
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA foreign_keys = ON")

    def begin_read(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("BEGIN")

    def begin_write(self, tx: sa.Connection, patience: float) -> None:
        if patience != BUSY_SECONDS:
            tx.detach()  # The pool must not get back a connection with this timeout.
            tx.exec_driver_sql(f"PRAGMA busy_timeout = {round(patience * 1000)}")
        # Taking the write lock first makes writers queue; upgrading a read would fail at once with "locked".
        tx.exec_driver_sql("BEGIN IMMEDIATE")

    def begin_jot(self, tx: sa.Connection) -> None:
        self.begin_write(tx, BUSY_SECONDS)


class Postgres(Backend):
    #: Any number that no other program in the database uses for an advisory lock.
    _LOCK = int.from_bytes(b"windward")

    def __init__(self, url: sa.URL, idle_seconds: float) -> None:
        super().__init__(url.set(drivername="postgresql+psycopg"), idle_seconds)
        defaults = {
            "connect_timeout": _NETWORK_SECONDS,
            "tcp_user_timeout": _NETWORK_SECONDS * 1000,
            "keepalives_idle": _NETWORK_SECONDS // 2,
            "keepalives_interval": 1,
            "application_name": "windward",
        }
        self.connect_args = {name: value for name, value in defaults.items() if name not in url.query}
        self.connect_args |= {"autocommit": True, "client_encoding": "utf8"}

    def begin_read(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")

    def begin_write(self, tx: sa.Connection, patience: float) -> None:
        tx.exec_driver_sql(
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = {round(self._idle_seconds * 1000)}; "
            f"SET LOCAL lock_timeout = {round(patience * 1000)}; "
            f"SELECT pg_advisory_xact_lock({self._LOCK})"
        )


class MySql(Backend):
    #: Names of locks are shared by all of a server's databases, and have at most 64 characters.
    _LOCK = "CONCAT('windward:', CRC32(DATABASE()))"

    def __init__(self, url: sa.URL, idle_seconds: float) -> None:
        super().__init__(url.set(drivername="mysql+pymysql").update_query_dict({"charset": "utf8mb4"}), idle_seconds)
        self.connect_args = {"autocommit": True, "connect_timeout": _NETWORK_SECONDS}

    def configure(self, connection: Any, _: object) -> None:
        with connection.cursor() as cursor:
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def begin_read(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        tx.exec_driver_sql("START TRANSACTION READ ONLY")

    def begin_write(self, tx: sa.Connection, patience: float) -> None:
        tx.exec_driver_sql(f"SET SESSION wait_timeout = {max(round(self._idle_seconds), 1)}")
        if not tx.exec_driver_sql(f"SELECT GET_LOCK({self._LOCK}, {patience:f})").scalar():
            raise sa.exc.OperationalError(None, None, TimeoutError("another writer holds it"))
        tx.exec_driver_sql("START TRANSACTION")

    def end_write(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("DO RELEASE_ALL_LOCKS()")
        tx.exec_driver_sql("SET SESSION wait_timeout = DEFAULT")


#: Each with its driver and the extra that installs that. Whatever driver a URL names, it gets ours.
_SERVERS = {
    "postgresql": (Postgres, "psycopg", "postgres"),
    "postgres": (Postgres, "psycopg", "postgres"),
    "mysql": (MySql, "pymysql", "mysql"),
    "mariadb": (MySql, "pymysql", "mysql"),
}


def backend_for(settings: Settings) -> Backend:
    if not (given := settings.database.sql_alchemy_conn):
        return Sqlite(settings.home / FILE_NAME)
    try:
        url = sa.make_url(given)
    except (sa.exc.ArgumentError, ValueError):  # Not quoted, since it may hold a password.
        raise WindwardError(f"{_SETTING} is not a URL. Write it as postgresql://user:password@host/database.") from None
    if not url.database or url.database == ":memory:":
        raise WindwardError(f"{_SETTING} names no database. End it with one, as in postgresql://host/windward.")
    if url.get_backend_name() == "sqlite":
        return Sqlite(settings.home / url.database)
    if url.get_backend_name() not in _SERVERS:
        raise WindwardError(f"{_SETTING} is for {url.get_backend_name()}. Use postgresql://, mysql:// or sqlite://.")
    kind, driver, extra = _SERVERS[url.get_backend_name()]
    if not importlib.util.find_spec(driver):
        raise WindwardError(f"{_SETTING} needs {driver}. Install Windward with its extra: windward[{extra}].")
    return kind(url, settings.scheduler.lease_timeout)
