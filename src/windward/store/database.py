"""Opens the database, and hands out transactions."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.secrets.cipher import Cipher
from windward.settings import Settings
from windward.store import schema
from windward.store.columns import CIPHERS

Transaction = sa.Connection

FILE_NAME = "windward.db"
_BUSY_SECONDS = 30


class StoreUnavailableError(WindwardError):
    """The database cannot be used just now, through no fault of what was asked of it."""


class Store:
    def __init__(self, path: Path, cipher: Cipher) -> None:
        self.path = path
        self.cipher = cipher
        self._write_failed = False
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)),
            connect_args={"timeout": _BUSY_SECONDS},
            hide_parameters=True,
            max_overflow=-1,  # The scheduler must never queue for a connection behind requests.
        )
        CIPHERS[self._engine.dialect] = cipher
        sa.event.listen(self._engine, "connect", _configure_sqlite)

    @classmethod
    def open(cls, settings: Settings) -> "Store":
        """Open the home's database, creating or upgrading it if need be."""
        path = settings.home / FILE_NAME
        try:
            settings.make_home()
            if not path.exists():  # Closing a file that SQLite has open would drop this process's locks on it.
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        except OSError as error:
            raise WindwardError(
                f"Cannot use {settings.home} as the home: {error.strerror}. Set WINDWARD_HOME to a folder of your own."
            ) from None
        store = cls(path, _cipher(settings))
        store._bring_up_to_date()
        return store

    @classmethod
    def scratch(cls, folder: Path, settings: Settings) -> "Store":
        """A throwaway database, with the home's Variables and connections if there is a home."""
        has_home = cls.exists(settings)
        store = cls(folder / FILE_NAME, _cipher(settings) if has_home else Cipher(folder / "fernet.key"))
        with store.write() as tx:
            schema.metadata.create_all(tx)
            tx.execute(schema.owner.insert().values(id=1, epoch=0, sequence=0, last_id=0))
            if has_home:
                with cls.open(settings) as home, home.read() as source:
                    for table in (schema.variable, schema.connection):
                        for row in source.execute(sa.select(table)).mappings():
                            tx.execute(table.insert().values(dict(row)))
        return store

    @staticmethod
    def exists(settings: Settings) -> bool:
        return (settings.home / FILE_NAME).exists()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self) -> contextlib.AbstractContextManager[Transaction]:
        """One consistent view. It never waits for a writer."""
        return self._transaction("BEGIN")

    @contextlib.contextmanager
    def write(self, patience: float | None = None) -> Iterator[Transaction]:
        """`patience` is how many seconds to wait for other writers."""
        try:
            # Taking the write lock first makes writers queue; upgrading a read would fail at once with "locked".
            with self._transaction("BEGIN IMMEDIATE", patience) as tx:
                yield tx
        except StoreUnavailableError:
            self._write_failed = True
            raise

    def takes_writes(self, patience: float) -> bool:
        """It only takes the lock, which costs no disk, unless a write has failed since it last said yes."""
        sequence, epoch = sa.select(schema.owner.c.sequence), schema.owner.c.epoch
        try:
            with self.read() as tx:
                before = tx.scalar(sequence)
            with contextlib.suppress(StoreUnavailableError):
                with self.write(patience) as tx:
                    if self._write_failed:  # There and back, since SQLite does not write a row that is unchanged.
                        tx.execute(schema.owner.update().values(epoch=epoch + 1))
                        tx.execute(schema.owner.update().values(epoch=epoch - 1))
                self._write_failed = False
                return True
            with self.read() as tx:  # A busy scheduler can keep others from the lock.
                return bool(tx.scalar(sequence) != before)
        except StoreUnavailableError:
            return False

    def copy_to(self, path: Path) -> None:
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except OSError as error:
            raise WindwardError(f"{path} cannot be made: {error.strerror}. Give the name of a new file.") from None
        try:
            with self._engine.connect() as connection:
                connection.exec_driver_sql("VACUUM INTO ?", (str(path.absolute()),))
        except sa.exc.DatabaseError as error:
            path.unlink()
            raise WindwardError(f"The database was not copied to {path}: {error.orig}.") from None

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _transaction(self, begin: str, patience: float | None = None) -> Iterator[Transaction]:
        try:
            with self._engine.connect() as tx:
                if patience is not None:
                    tx.detach()  # The pool must not get back a connection with this timeout.
                    tx.exec_driver_sql(f"PRAGMA busy_timeout = {round(patience * 1000)}")
                tx.exec_driver_sql(begin)
                yield tx
                tx.commit()
        except sa.exc.DatabaseError as error:
            # Subclasses such as IntegrityError are the statement's fault; a damaged file raises the base class.
            if type(error) not in (sa.exc.OperationalError, sa.exc.DatabaseError):
                raise
            raise StoreUnavailableError(f"The database {self.path} cannot be used: {error.orig}.") from error

    def _bring_up_to_date(self) -> None:
        with self.read() as tx:
            if revision_of(tx) == schema.REVISION:
                return
        from windward.store import migrations  # Alembic is slow to import, and rarely needed.

        migrations.upgrade(self)


def home_of(tx: Transaction) -> Path:
    """For a throwaway database, its own folder."""
    return Path(str(tx.engine.url.database)).parent


def revision_of(tx: Transaction) -> str | None:
    if not sa.inspect(tx).has_table("windward_version"):
        return None
    revision: str | None = tx.scalar(sa.text("SELECT version_num FROM windward_version"))
    return revision


def _cipher(settings: Settings) -> Cipher:
    return Cipher(settings.home / "fernet.key", settings.core.fernet_key)


def _configure_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.isolation_level = None  # We say BEGIN ourselves.
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")
