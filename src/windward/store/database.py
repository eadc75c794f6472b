"""Opens the database, and hands out transactions."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.secrets.cipher import Cipher
from windward.settings import Settings
from windward.store import schema
from windward.store.backends import BUSY_SECONDS, FILE_NAME, Backend, Sqlite, backend_for
from windward.store.columns import CIPHERS

Transaction = sa.Connection


class StoreUnavailableError(WindwardError):
    """The database cannot be used just now, through no fault of what was asked of it."""


class Store:
    def __init__(self, backend: Backend, home: Path, cipher: Cipher) -> None:
        self.backend, self.home, self.cipher = backend, home, cipher
        self._write_failed = False
        self._engine = sa.create_engine(
            backend.url,
            connect_args=backend.connect_args,
            execution_options={"windward_home": home},
            hide_parameters=True,
            pool_size=10,
            max_overflow=-1,  # The scheduler must never queue for a connection behind requests.
        )
        CIPHERS[self._engine.dialect] = cipher
        sa.event.listen(self._engine, "connect", backend.configure)

    @classmethod
    def open(cls, settings: Settings) -> "Store":
        """Open the installation's database, creating or upgrading it if need be."""
        backend = backend_for(settings)
        try:
            settings.make_home()
            # Closing a file that SQLite has open would drop this process's locks on it.
            if isinstance(backend, Sqlite) and not backend.path.exists():
                os.close(os.open(backend.path, os.O_CREAT | os.O_WRONLY, 0o600))
        except OSError as error:
            raise WindwardError(
                f"Cannot use {settings.home} as the home: {error.strerror}. Set WINDWARD_HOME to a folder of your own."
            ) from None
        store = cls(backend, settings.home, _cipher(settings))
        store._bring_up_to_date()
        return store

    @classmethod
    def scratch(cls, folder: Path, settings: Settings) -> "Store":
        """A throwaway database, with the home's Variables and connections if there is a home."""
        has_home = cls.exists(settings)
        store = cls(
            Sqlite(folder / FILE_NAME), folder, _cipher(settings) if has_home else Cipher(folder / "fernet.key")
        )
        with store.write() as tx:
            schema.metadata.create_all(tx)
            tx.execute(schema.owner.insert().values(id=1, epoch=0, sequence=0, last_id=0, secrets=0))
            if has_home:
                with cls.open(settings) as home, home.read() as source:
                    for table in (schema.variable, schema.connection):
                        for row in source.execute(sa.select(table)).mappings():
                            tx.execute(table.insert().values(dict(row)))
        return store

    @staticmethod
    def exists(settings: Settings) -> bool:
        return bool(settings.database.sql_alchemy_conn) or (settings.home / FILE_NAME).exists()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self) -> contextlib.AbstractContextManager[Transaction]:
        """One consistent view. It never waits for a writer."""
        return self._connection(self.backend.begin_read)

    @contextlib.contextmanager
    def write(self, patience: float = BUSY_SECONDS) -> Iterator[Transaction]:
        """`patience` is how many seconds to wait for other writers."""
        try:
            with self._connection(lambda tx: self.backend.begin_write(tx, patience)) as tx:
                try:
                    yield tx
                    tx.commit()
                finally:
                    tx.rollback()
                    if not tx.invalidated:
                        self.backend.end_write(tx)
        except StoreUnavailableError:
            self._write_failed = True
            raise

    def jot(self) -> contextlib.AbstractContextManager[Transaction]:
        """For writes that stand alone, such as a sign of life. On a server, they wait for no other writer."""
        return self._connection(self.backend.begin_jot)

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
    def _connection(self, begin: Callable[[Transaction], None]) -> Iterator[Transaction]:
        try:
            with self._engine.connect() as tx:
                try:
                    begin(tx)
                except sa.exc.DBAPIError as error:
                    if not error.connection_invalidated:
                        raise
                    tx.rollback()  # It had died in the pool, and the next statement gets a new one.
                    begin(tx)
                yield tx
                tx.commit()
        except sa.exc.DBAPIError as error:
            # Subclasses such as IntegrityError are the statement's fault; a damaged file raises the base class.
            outside = isinstance(error, sa.exc.OperationalError) or type(error) is sa.exc.DatabaseError
            if not (outside or error.connection_invalidated):
                raise
            cause = str(error.orig).partition("\n")[0].rstrip(".")
            raise StoreUnavailableError(f"The database {self.backend} cannot be used: {cause}.") from error

    def _bring_up_to_date(self) -> None:
        with self.read() as tx:
            if revision_of(tx) == schema.REVISION:
                return
        from windward.store import migrations  # Alembic is slow to import, and rarely needed.

        migrations.upgrade(self)


def home_of(tx: Transaction) -> Path:
    """For a throwaway database, its own folder."""
    home: Path = tx.get_execution_options()["windward_home"]
    return home


def revision_of(tx: Transaction) -> str | None:
    if not sa.inspect(tx).has_table("windward_version"):
        return None
    revision: str | None = tx.scalar(sa.text("SELECT version_num FROM windward_version"))
    return revision


def _cipher(settings: Settings) -> Cipher:
    return Cipher(settings.home / "fernet.key", settings.core.fernet_key)
