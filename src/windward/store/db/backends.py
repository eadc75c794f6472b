"""The interface to a database, its SQLite implementation, and the choice of a backend from a URL."""

import importlib.util
import pkgutil
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.settings import Settings

LOCK_TIMEOUT = 30
#: How long a database server's machine may be silent before the connection is given up.
NETWORK_TIMEOUT = 10
#: A writer asks anew for the lock this often. Else each thread of a frozen process would get it, and keep it, in turn.
LOCK_RETRY_INTERVAL = 1
URL_SETTING = "[database] sql_alchemy_conn"


class Backend:
    #: Whether other machines can use it too.
    is_shared = True

    def __init__(self, url: sa.URL) -> None:
        self.url = url

    def __str__(self) -> str:
        return self.url.set(drivername=self.url.get_backend_name(), query={}).render_as_string(hide_password=True)

    def engine(self, **options: Any) -> sa.Engine:
        raise NotImplementedError

    def check_disk_is_local(self) -> None:
        """Raise if the database is a file on a network file system."""

    def begin_read(self, tx: sa.Connection) -> None:
        raise NotImplementedError

    def begin_write(self, tx: sa.Connection, patience: float, silence: float) -> None:
        """A server cuts off a writer that says nothing for `silence` seconds, so that a frozen one blocks no other."""
        raise NotImplementedError

    def begin_unlocked_write(self, tx: sa.Connection) -> None:
        """A server's connection commits each statement by itself."""

    def end_write(self, tx: sa.Connection) -> None:
        """After the commit or the rollback, and also if `begin_write` raised."""

    def is_outage(self, error: Any) -> bool:
        """Whether a driver's error, on a connection that lives, would have come of any other statement too."""
        raise NotImplementedError

    def cause(self, error: Any) -> str:
        """A driver's error in a few words."""
        return str(error).partition("\n")[0].rstrip(".")

    def load(self, tx: sa.Connection, table: sa.TableClause, rows: Sequence[Sequence[Any]]) -> None:
        """Insert many rows, in the quickest way."""
        names = table.c.keys()
        tx.execute(table.insert(), [dict(zip(names, row, strict=True)) for row in rows])

    def count_on(self, tx: sa.Connection, column: sa.Column[Any]) -> None:
        """Have an automatic id go on from the highest that was loaded."""

    def analyse(self, tx: sa.Connection, table: sa.Table) -> None:
        """Tell the planner of what was loaded. Outside a transaction."""


SQLITE_FILE = "windward.db"

#: As Linux and macOS name them. WAL mode needs memory that all processes share, and locks that these do not ensure.
_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "davfs", "sshfs"),
    *("beegfs", "ceph", "ceph-fuse", "gfs2", "glusterfs", "gpfs", "juicefs", "lustre", "ocfs2", "wekafs"),
    *("blobfuse", "blobfuse2", "gcsfuse", "mountpoint-s3", "rclone", "s3fs"),
}


class Sqlite(Backend):
    is_shared = False

    def __init__(self, path: Path) -> None:
        super().__init__(sa.URL.create("sqlite", database=str(path)))
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def engine(self, **options: Any) -> sa.Engine:
        engine = sa.create_engine(self.url, connect_args={"timeout": LOCK_TIMEOUT}, **options)
        sa.event.listen(engine, "connect", _configure)
        return engine

    def check_disk_is_local(self) -> None:
        import psutil  # Slow to import, and most commands never get here.

        path = self.path.resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
        # The deepest mount holds the file. Of two at one place, as with an automounter, the later one does.
        mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
        if mount and mount.fstype.removeprefix("fuse.") in _NETWORK_FILE_SYSTEMS:
            raise WindwardError(
                f"{self.path} is on a network file system ({mount.fstype} at {mount.mountpoint}), where SQLite can "
                f"lose data. Set WINDWARD_HOME to a folder on a local disk, or set {URL_SETTING} to "
                "sqlite:////a/local/folder/windward.db, PostgreSQL or MySQL. "
                "To keep existing data, run `windward db backup` before the change and `db restore` after it."
            )

    def begin_read(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("BEGIN")

    def begin_write(self, tx: sa.Connection, patience: float, silence: float) -> None:
        if patience != LOCK_TIMEOUT:
            tx.detach()  # The pool must not get back a connection with this timeout.
            tx.exec_driver_sql(f"PRAGMA busy_timeout = {round(patience * 1000)}")
        # Taking the write lock first makes writers queue; upgrading a read would fail at once with "locked".
        tx.exec_driver_sql("BEGIN IMMEDIATE")

    def begin_unlocked_write(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("BEGIN IMMEDIATE")

    def is_outage(self, error: Any) -> bool:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR:
            return str(error).startswith(("no such table", "no such column"))
        # Subclasses such as IntegrityError are the statement's fault; a damaged file raises the base class.
        return type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # We say BEGIN ourselves.
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")


__all__ = [
    "LOCK_TIMEOUT",
    "SQLITE_FILE",
    "URL_SETTING",
    "Backend",
    "Sqlite",
    "backend_from_settings",
    "backend_from_url",
]

#: Each with its driver and the extra that installs that. Whatever driver a URL names, it gets ours.
_SERVERS = {
    "postgresql": ("windward.store.db.postgres:Postgres", "psycopg", "postgres"),
    "postgres": ("windward.store.db.postgres:Postgres", "psycopg", "postgres"),
    "mysql": ("windward.store.db.mysql:MySql", "pymysql", "mysql"),
    "mariadb": ("windward.store.db.mysql:MySql", "pymysql", "mysql"),
}


def backend_from_settings(settings: Settings) -> Backend:
    given = settings.database.sql_alchemy_conn
    return backend_from_url(given, settings.home, URL_SETTING) if given else Sqlite(settings.home / SQLITE_FILE)


def backend_from_url(given: str, home: Path, what: str) -> Backend:
    """No refusal quotes the URL, which may hold a password."""
    try:
        url = sa.make_url(given)
    except (sa.exc.ArgumentError, ValueError):
        raise WindwardError(f"{what} is not a URL. Write it as postgresql://user:password@host/database.") from None
    if not url.database or url.database == ":memory:":
        raise WindwardError(f"{what} names no database. End it with one, as in postgresql://host/windward.")
    if url.get_backend_name() == "sqlite":
        return Sqlite(home / url.database)
    if url.get_backend_name() not in _SERVERS:
        raise WindwardError(f"{what} is for {url.get_backend_name()}. Use postgresql://, mysql:// or sqlite://.")
    if "@" in f"{url.host}{url.database}":  # The rest of a password.
        raise WindwardError(f"{what} has more than one @. Write one in a password as %40.")
    if not 0 < (url.port or 1) < 1 << 16:
        raise WindwardError(f"{what} has a port that is not from 1 to 65535.")
    kind, driver, extra = _SERVERS[url.get_backend_name()]
    if not importlib.util.find_spec(driver):
        raise WindwardError(f"{what} needs {driver}. Install Windward with its extra: windward[{extra}].")
    try:
        backend: Backend = pkgutil.resolve_name(kind)(url)
    except ImportError:  # Such as psycopg with no libpq.
        raise WindwardError(f"{what} needs {driver}, which fails to load. Install windward[{extra}].") from None
    return backend
