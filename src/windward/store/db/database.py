"""Open the database and provide transactions."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.secrets.cipher import KEY_FILE, Cipher
from windward.settings import Settings
from windward.store.db import schema
from windward.store.db.backends import LOCK_TIMEOUT, SQLITE_FILE, Backend, Sqlite, backend_from_settings
from windward.store.db.columns import CIPHERS, UnreadableValueError

Transaction = sa.Connection

_LONG_SECONDS = 600


class StoreUnavailableError(WindwardError):
    """The database cannot be used just now, through no fault of what was asked of it."""


class DamagedRowError(StoreUnavailableError):
    """A stored value cannot be decoded. Nothing has been changed, since only the scheduler and `db repair` do that."""

    def __init__(self, message: str, family: object = None) -> None:
        super().__init__(message)
        #: The kind of column that it is in, for `salvage.find`.
        self.decoder = family


class Store:
    def __init__(self, backend: Backend, home: Path, cipher: Cipher, silence: float = _LONG_SECONDS) -> None:
        """A writer that says nothing for `silence` seconds counts as frozen, and a database server cuts it off."""
        self.backend, self.home, self.cipher, self._silence = backend, home, cipher, silence
        self._write_failed = False
        #: A longer silence, and until when it is allowed.
        self._leeway = 0.0, 0.0
        self._engine = backend.engine(
            execution_options={"windward_home": home},
            hide_parameters=True,
            pool_size=10,
            max_overflow=-1,  # The scheduler must never queue for a connection behind requests.
        )
        CIPHERS[self._engine.dialect] = cipher

    @classmethod
    def open(cls, settings: Settings, backend: Backend | None = None) -> "Store":
        """Open the installation's database, or another under its key, creating or upgrading it if need be."""
        if not backend and not settings.database.sql_alchemy_conn:
            _check_default_is_current(settings)
        backend = backend or backend_from_settings(settings)
        try:
            settings.make_home()
            # Closing a file that SQLite has open would drop this process's locks on it.
            if isinstance(backend, Sqlite) and not backend.path.exists():
                backend.check_disk_is_local()
                os.close(os.open(backend.path, os.O_CREAT | os.O_WRONLY, 0o600))
        except OSError as error:
            if isinstance(backend, Sqlite) and backend.path.parent != settings.home and settings.home.is_dir():
                raise WindwardError(f"The database {backend} cannot be made: {error.strerror}.") from None
            raise WindwardError(
                f"Cannot use {settings.home} as the home: {error.strerror}. Set WINDWARD_HOME to a folder of your own."
            ) from None
        store = cls(backend, settings.home, cipher_for(settings), settings.scheduler.lease_timeout)
        try:
            store._bring_up_to_date()
        except BaseException:
            store.close()
            raise
        return store

    @classmethod
    def scratch(cls, folder: Path, settings: Settings) -> "Store":
        """A throwaway database, with the home's Variables, connections and pools if there is a home."""
        has_home = cls.exists(settings)
        store = cls(
            Sqlite(folder / SQLITE_FILE), folder, cipher_for(settings) if has_home else Cipher(folder / KEY_FILE)
        )
        with store.write() as tx:
            schema.metadata.create_all(tx)
            tx.execute(schema.owner.insert().values(id=1, epoch=0, sequence=0, last_id=0, secrets=0))
            if has_home:
                with cls.open(settings) as home, home.read() as source:
                    for table in (schema.variable, schema.connection, schema.pool):
                        for row in source.execute(sa.select(table)).mappings():
                            tx.execute(table.insert().values(dict(row)))
        return store

    @staticmethod
    def exists(settings: Settings) -> bool:
        is_elsewhere = settings.database.sql_alchemy_conn or read_database_pointer(settings)
        return bool(is_elsewhere) or (settings.home / SQLITE_FILE).exists()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self) -> contextlib.AbstractContextManager[Transaction]:
        """One consistent view. It never waits for a writer."""
        return self._connection(self.backend.begin_read)

    def write(self, patience: float = LOCK_TIMEOUT) -> contextlib.AbstractContextManager[Transaction]:
        """`patience` is how many seconds to wait for other writers."""
        longer, until = self._leeway
        return self._write(patience, longer if time.monotonic() < until else self._silence)

    def long_write(self) -> contextlib.AbstractContextManager[Transaction]:
        """For upkeep, which can be slow and has no server waiting to take over."""
        return self._write(_LONG_SECONDS if self.backend.is_shared else LOCK_TIMEOUT, _LONG_SECONDS)

    @contextlib.contextmanager
    def _write(self, patience: float, silence: float) -> Iterator[Transaction]:
        began = None
        try:
            with self._connection(lambda tx: self.backend.begin_write(tx, patience, silence), self._end_write) as tx:
                began = time.monotonic(), time.process_time()
                yield tx
        except StoreUnavailableError:
            self._write_failed = True
            if began:
                self._allow_for(time.monotonic() - began[0], time.process_time() - began[1])
            raise

    def _allow_for(self, seconds: float, of_work: float) -> None:
        """A writer that was cut off while it worked was not frozen. Without more time, it would never get through."""
        if seconds > self._silence and of_work > seconds / 5:
            self._leeway = 2 * seconds, time.monotonic() + max(60, 4 * seconds)

    def _end_write(self, tx: Transaction) -> None:
        try:
            tx.rollback()
            if not tx.invalidated:
                self.backend.end_write(tx)
        except BaseException as error:
            tx.invalidate()  # Closing it frees the lock too, and what has committed stays so.
            if not isinstance(error, sa.exc.DBAPIError):
                raise

    def write_unlocked(self) -> contextlib.AbstractContextManager[Transaction]:
        """For writes that stand alone, such as a sign of life. On a server, they wait for no other writer."""
        return self._connection(self.backend.begin_unlocked_write)

    def accepts_writes(self, patience: float) -> bool:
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

    def vacuum_into(self, path: Path) -> None:
        """SQLite only."""
        try:
            with self._engine.connect() as connection:
                connection.exec_driver_sql("VACUUM INTO ?", (str(path.absolute()),))
        except sa.exc.DatabaseError as error:
            raise WindwardError(f"The database was not copied to {path}: {error.orig}.") from None

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _connection(
        self, begin: Callable[[Transaction], None], end: Callable[[Transaction], None] = lambda _: None
    ) -> Iterator[Transaction]:
        connected = False
        try:
            with self._engine.connect() as tx:
                try:
                    try:
                        begin(tx)
                    except sa.exc.DBAPIError as error:
                        if not error.connection_invalidated:
                            raise
                        tx.rollback()  # It had died in the pool, and the next statement gets a new one.
                        begin(tx)
                    connected = True
                    yield tx
                    tx.commit()
                finally:
                    end(tx)
        except sa.exc.DBAPIError as error:
            if connected and not error.connection_invalidated and not self.backend.is_outage(error.orig):
                raise
            cause = self.backend.cause(error.orig)
            raise StoreUnavailableError(f"The database {self.backend} cannot be used: {cause}.") from error
        except UnreadableValueError as error:
            raise DamagedRowError(
                f"The database {self.backend} has a damaged value. Run `windward db repair` to find and replace it.",
                error.decoder,
            ) from None

    def _bring_up_to_date(self) -> None:
        with self.read() as tx:
            if schema.revision_of(tx) == schema.REVISION:
                return
        from windward.store import migrations  # Alembic is slow to import, and rarely needed.

        migrations.upgrade(self)


def home_of(tx: Transaction) -> Path:
    """For a throwaway database, its own folder."""
    home: Path = tx.get_execution_options()["windward_home"]
    return home


def cipher_for(settings: Settings) -> Cipher:
    return Cipher(settings.home / KEY_FILE, settings.core.fernet_key)


def write_database_pointer(settings: Settings, backend: Backend) -> None:
    if isinstance(backend, Sqlite) and backend.path == settings.home / SQLITE_FILE:
        _pointer_path(settings).unlink(missing_ok=True)
    else:
        _pointer_path(settings).write_text(f"{backend}\n", "utf-8", "replace")


def read_database_pointer(settings: Settings) -> str | None:
    """Without its password."""
    try:
        return _pointer_path(settings).read_text("utf-8", "replace").strip() or "another database"
    except OSError:
        return None


def _check_default_is_current(settings: Settings) -> None:
    if used := read_database_pointer(settings):
        raise WindwardError(
            f"The server of {settings.home} last used {used}, not {SQLITE_FILE}. Give that URL in "
            "WINDWARD__DATABASE__SQL_ALCHEMY_CONN, or for every command and task as [database] sql_alchemy_conn in "
            f"windward.cfg. To go back to {SQLITE_FILE}, delete {_pointer_path(settings)}."
        )


def _pointer_path(settings: Settings) -> Path:
    return settings.home / "database"
