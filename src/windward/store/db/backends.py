"""SQLite: a file, for one machine."""

import sqlite3
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.store.backends.base import BUSY_SECONDS, SETTING, Backend

FILE_NAME = "windward.db"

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
        engine = sa.create_engine(self.url, connect_args={"timeout": BUSY_SECONDS}, **options)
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
                f"lose data. Set WINDWARD_HOME to a folder on a local disk, or set {SETTING} to "
                "sqlite:////a/local/folder/windward.db, PostgreSQL or MySQL. "
                "To keep existing data, run `windward db backup` before the change and `db restore` after it."
            )

    def begin_read(self, tx: sa.Connection) -> None:
        tx.exec_driver_sql("BEGIN")

    def begin_write(self, tx: sa.Connection, patience: float, silence: float) -> None:
        if patience != BUSY_SECONDS:
            tx.detach()  # The pool must not get back a connection with this timeout.
            tx.exec_driver_sql(f"PRAGMA busy_timeout = {round(patience * 1000)}")
        # Taking the write lock first makes writers queue; upgrading a read would fail at once with "locked".
        tx.exec_driver_sql("BEGIN IMMEDIATE")

    def begin_jot(self, tx: sa.Connection) -> None:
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
