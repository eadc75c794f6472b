"""The interface to a database, its SQLite implementation, and the choice of a backend from a URL.

On every backend, writers hold one lock in turn, and a reader has a consistent snapshot and never waits.
"""

import importlib.util
import pkgutil
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.settings import Settings

#: Seconds that a writer waits for the write lock, by default.
LOCK_TIMEOUT = 30
#: Seconds without an answer from the database server's machine, after which the connection is closed.
NETWORK_TIMEOUT = 10
#: A lock request is repeated this often. Otherwise each waiting thread of a frozen process would get the lock.
LOCK_RETRY_INTERVAL = 1
URL_SETTING = "[database] sql_alchemy_conn"

SQLITE_FILE = "windward.db"
#: The folder beside a SQLite file in which it is backed up before a migration.
UPGRADE_BACKUP_FOLDER = "upgrade-backups"

#: Network file systems, as Linux and macOS name them. They lack the shared memory and locks that WAL mode needs.
_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "davfs", "sshfs"),
    *("beegfs", "ceph", "ceph-fuse", "gfs2", "glusterfs", "gpfs", "juicefs", "lustre", "ocfs2", "wekafs"),
    *("blobfuse", "blobfuse2", "gcsfuse", "mountpoint-s3", "rclone", "s3fs"),
}

#: By URL scheme: the backend class, its driver, and the extra that installs it. A driver named in the URL is ignored.
_SERVERS = {
    "postgresql": ("windward.store.db.postgres:Postgres", "psycopg", "postgres"),
    "postgres": ("windward.store.db.postgres:Postgres", "psycopg", "postgres"),
    "mysql": ("windward.store.db.mysql:MySql", "pymysql", "mysql"),
    "mariadb": ("windward.store.db.mysql:MySql", "pymysql", "mysql"),
}


class Backend:
    """The operations that differ between SQLite, PostgreSQL and MySQL."""

    #: Whether other machines can use the database too.
    is_shared = True

    def __init__(self, url: sa.URL) -> None:
        self.url = url

    def __str__(self) -> str:
        return self.url.set(drivername=self.url.get_backend_name(), query={}).render_as_string(hide_password=True)

    def engine(self, **options: Any) -> sa.Engine:
        """Create the SQLAlchemy engine."""
        raise NotImplementedError

    def check_disk_is_local(self) -> None:
        """Raise if the database is a file on a network file system."""

    def begin_read(self, tx: sa.Connection) -> None:
        """Begin a read-only transaction on a consistent snapshot."""
        raise NotImplementedError

    def begin_write(self, tx: sa.Connection, timeout: float, idle_timeout: float) -> None:
        """Begin a transaction, and wait up to `timeout` seconds for the write lock.

        A database server disconnects a writer that is idle for `idle_timeout`, so that a frozen one blocks no other.
        """
        raise NotImplementedError

    def begin_unlocked_write(self, tx: sa.Connection) -> None:
        """Begin a write without the write lock. A database server commits each statement by itself."""

    def end_write(self, tx: sa.Connection) -> None:
        """Release the write lock. Called after the commit or rollback, and also if `begin_write` raised."""

    def is_outage(self, error: Any) -> bool:
        """Return whether a driver's error is the database's fault, so that any other statement would fail too."""
        raise NotImplementedError

    def cause(self, error: Any) -> str:
        """Return a short description of a driver's error."""
        return str(error).partition("\n")[0].rstrip(".")

    def bulk_insert(self, tx: sa.Connection, table: sa.TableClause, rows: Sequence[Sequence[Any]]) -> None:
        """Insert many rows, in the fastest way that the database has."""
        names = table.c.keys()
        tx.execute(table.insert(), [dict(zip(names, row, strict=True)) for row in rows])

    def reset_sequence(self, tx: sa.Connection, column: sa.Column[Any]) -> None:
        """Make an auto-increment column continue after its highest value."""

    def analyze(self, tx: sa.Connection, table: sa.Table) -> None:
        """Update the query planner's statistics for a table. Call it outside a transaction."""


class Sqlite(Backend):
    """A SQLite file, for one machine."""

    is_shared = False

    def __init__(self, path: Path) -> None:
        super().__init__(sa.URL.create("sqlite", database=str(path)))
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def engine(self, **options: Any) -> sa.Engine:
        engine = sa.create_engine(self.url, connect_args={"timeout": LOCK_TIMEOUT}, **options)
        sa.event.listen(engine, "connect", _configure_sqlite)
        return engine

    def check_disk_is_local(self) -> None:
        import psutil  # Slow to import, and most commands never get here.

        path = self.path.resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
        # The deepest mount holds the file. Of two at the same path, as with an automounter, the later one wins.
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

    def begin_write(self, tx: sa.Connection, timeout: float, idle_timeout: float) -> None:
        if timeout != LOCK_TIMEOUT:
            tx.detach()  # The pool must not get back a connection with this timeout.
            tx.exec_driver_sql(f"PRAGMA busy_timeout = {round(timeout * 1000)}")
        # Taking the write lock first makes writers queue; upgrading a read would fail at once with "locked".
        tx.exec_driver_sql("BEGIN IMMEDIATE")

    def begin_unlocked_write(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("BEGIN IMMEDIATE")

    def is_outage(self, error: Any) -> bool:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR:
            return str(error).startswith(("no such table", "no such column"))
        # Subclasses such as IntegrityError are the statement's fault; a damaged file raises the base class.
        return type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)

    def cause(self, error: Any) -> str:
        if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return f"{error}. The file is damaged, so restore it from a backup"
        return super().cause(error)


def backend_from_settings(settings: Settings) -> Backend:
    """Return the backend of the configured database, which is the home's SQLite file by default."""
    url_text = settings.database.sql_alchemy_conn
    return backend_from_url(url_text, settings.home, URL_SETTING) if url_text else Sqlite(settings.home / SQLITE_FILE)


def backend_from_url(url_text: str, home: Path, source: str) -> Backend:
    """Return the backend for a URL. Errors name its `source` and never quote the URL, which may hold a password."""
    try:
        url = sa.make_url(url_text)
    except (sa.exc.ArgumentError, ValueError):
        raise WindwardError(f"{source} is not a URL. Write it as postgresql://user:password@host/database.") from None
    if not url.database or url.database == ":memory:":
        raise WindwardError(f"{source} names no database. End it with one, as in postgresql://host/windward.")
    if url.get_backend_name() == "sqlite":
        return Sqlite(home / url.database)
    if url.get_backend_name() not in _SERVERS:
        raise WindwardError(f"{source} is for {url.get_backend_name()}. Use postgresql://, mysql:// or sqlite://.")
    if "@" in f"{url.host}{url.database}":  # Part of the password was parsed as the host.
        raise WindwardError(f"{source} has more than one @. Write one in a password as %40.")
    if not 0 < (url.port or 1) < 1 << 16:
        raise WindwardError(f"{source} has a port that is not from 1 to 65535.")
    class_path, driver, extra = _SERVERS[url.get_backend_name()]
    if not importlib.util.find_spec(driver):
        raise WindwardError(f"{source} needs {driver}. Install Windward with its extra: windward[{extra}].")
    try:
        backend: Backend = pkgutil.resolve_name(class_path)(url)
    except ImportError:  # Such as psycopg with no libpq.
        raise WindwardError(f"{source} needs {driver}, which fails to load. Install windward[{extra}].") from None
    return backend


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # The backend sends BEGIN itself.
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")
