"""Open the database and provide transactions."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.version import VERSION
from windward.secrets.cipher import KEY_FILE, Cipher
from windward.settings import Settings
from windward.store.db import schema
from windward.store.db.backends import LOCK_TIMEOUT, SQLITE_FILE, Backend, Sqlite, backend_from_settings
from windward.store.db.columns import CIPHERS, UnreadableValueError

Transaction = sa.Connection

_MAINTENANCE_TIMEOUT = 600
#: A write first checks the schema, unless one has done so this recently. A migration holds the write lock for longer.
SCHEMA_CHECK_SECONDS = 0.25


class StoreUnavailableError(WindwardError):
    """The database cannot be used at the moment. The request itself is not at fault."""


class DamagedRowError(StoreUnavailableError):
    """A stored value cannot be decoded. Only the scheduler and `db repair` replace such a value."""

    def __init__(self, message: str, decoder: object = None) -> None:
        super().__init__(message)
        #: The kind of column that the value is in, for `maintenance.find_unreadable`.
        self.decoder = decoder


class Store(contextlib.AbstractContextManager["Store"]):
    """An open database. A database server disconnects a writer that is idle for `idle_timeout` seconds."""

    def __init__(
        self, backend: Backend, home: Path, cipher: Cipher, idle_timeout: float = _MAINTENANCE_TIMEOUT
    ) -> None:
        self.backend, self.home, self.cipher, self._idle_timeout = backend, home, cipher, idle_timeout
        self._write_failed = False
        #: A longer idle timeout, and the monotonic time until which it applies.
        self._extended_idle_timeout = 0.0, 0.0
        #: When a write last checked the schema, by whether it held the write lock. Empty for a temporary database.
        self._schema_checked_at: dict[bool, float] = {}
        self._engine = backend.engine(
            execution_options={"windward_home": home},
            hide_parameters=True,
            pool_size=10,
            max_overflow=-1,  # The scheduler must never queue for a connection behind requests.
        )
        CIPHERS[self._engine.dialect] = cipher

    @classmethod
    def open(cls, settings: Settings, backend: Backend | None = None, *, migrate: bool = True) -> "Store":
        """Open the configured database, or `backend` with the same key. Create it if necessary.

        One with an older schema is migrated if no server is using it. With `migrate=False`, that is left to the caller.
        """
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
                raise WindwardError(f"The database {backend} cannot be created: {error.strerror}.") from None
            raise WindwardError(
                f"Cannot use {settings.home} as the home: {error.strerror}. Set WINDWARD_HOME to a folder of your own."
            ) from None
        store = cls(backend, settings.home, cipher_for(settings), settings.scheduler.lease_timeout)
        try:
            store._prepare_schema(settings, migrate)
            store.cipher.may_create_key = not store.cipher.keys() and not store._has_encrypted_values()
        except BaseException:
            store.close()
            raise
        return store

    @classmethod
    def scratch(cls, folder: Path, settings: Settings) -> "Store":
        """Create a temporary database in `folder`, with the home's Variables, connections and pools, if any."""
        has_home = cls.exists(settings)
        cipher = cipher_for(settings) if has_home else Cipher(folder / KEY_FILE)
        store = cls(Sqlite(folder / SQLITE_FILE), folder, cipher)
        with store.write() as tx:
            schema.create_tables(tx)
            if has_home:
                with cls.open(settings) as home, home.read() as source:
                    cipher.may_create_key = home.cipher.may_create_key
                    for table in (schema.variable, schema.connection, schema.pool):
                        for row in source.execute(sa.select(table)).mappings():
                            tx.execute(table.insert().values(dict(row)))
        return store

    @staticmethod
    def exists(settings: Settings) -> bool:
        """Return whether the home has a database, or is configured to use one."""
        other_database = settings.database.sql_alchemy_conn or read_database_pointer(settings)
        return bool(other_database) or (settings.home / SQLITE_FILE).exists()

    def __exit__(self, *_: object) -> None:
        self.close()

    def is_up_to_date(self) -> bool:
        """Return whether the database has this version's schema. Raise if it has a newer one."""
        with self.read() as tx:
            return self.check_schema(tx) == schema.REVISION

    def check_schema(self, tx: Transaction) -> str | None:
        """Return the database's last migration, or None if it has had none. Raise if it is from a newer version."""
        revision = schema.revision_of(tx)
        if problem := self._newer_schema_problem(revision):
            raise WindwardError(problem)
        return revision

    def read(self) -> contextlib.AbstractContextManager[Transaction]:
        """Begin a read-only transaction on a consistent snapshot. It never waits for a writer."""
        return self._connection(self.backend.begin_read)

    def read_statements(self) -> contextlib.AbstractContextManager[Transaction]:
        """Read without a transaction, which saves two round trips. Each statement has a snapshot of its own."""
        return self._connection(lambda _: None)

    def write(self, timeout: float = LOCK_TIMEOUT) -> contextlib.AbstractContextManager[Transaction]:
        """Begin a transaction that holds the write lock. Wait up to `timeout` seconds for other writers."""
        extended, until = self._extended_idle_timeout
        return self._write(timeout, extended if time.monotonic() < until else self._idle_timeout)

    def long_write(self) -> contextlib.AbstractContextManager[Transaction]:
        """Begin a write with long timeouts, for maintenance. No standby is waiting to take over from it."""
        return self._write(_MAINTENANCE_TIMEOUT if self.backend.is_shared else LOCK_TIMEOUT, _MAINTENANCE_TIMEOUT)

    @contextlib.contextmanager
    def _write(self, timeout: float, idle_timeout: float) -> Iterator[Transaction]:
        begin = functools.partial(self.backend.begin_write, timeout=timeout, idle_timeout=idle_timeout)
        started = None
        try:
            with self._connection(begin, self._end_write) as tx:
                started, cpu_started = time.monotonic(), time.process_time()
                self._check_schema_for_write(tx, is_locked=True)
                yield tx
        except StoreUnavailableError:
            self._write_failed = True
            if started is not None:
                self._extend_idle_timeout(time.monotonic() - started, time.process_time() - cpu_started)
            raise

    def _extend_idle_timeout(self, seconds: float, cpu_seconds: float) -> None:
        """Allow more time after a writer was disconnected while it was computing. It would never finish otherwise."""
        if seconds > self._idle_timeout and cpu_seconds > seconds / 5:
            self._extended_idle_timeout = 2 * seconds, time.monotonic() + max(60, 4 * seconds)

    def _end_write(self, tx: Transaction) -> None:
        try:
            tx.rollback()
            if not tx.invalidated:
                self.backend.end_write(tx)
        except BaseException as error:
            tx.invalidate()  # Closing the connection releases the lock too, and does not undo a commit.
            if not isinstance(error, sa.exc.DBAPIError):
                raise

    @contextlib.contextmanager
    def write_unlocked(self) -> Iterator[Transaction]:
        """Begin an independent write, such as a heartbeat. On a database server it waits for no other writer."""
        with self._connection(self.backend.begin_unlocked_write) as tx:
            self._check_schema_for_write(tx, is_locked=False)
            yield tx

    def accepts_writes(self, timeout: float) -> bool:
        """Return whether the database can be written. Unless a write has failed lately, it only takes the lock."""
        sequence, epoch = sa.select(schema.owner.c.sequence), schema.owner.c.epoch
        try:
            with self.read() as tx:
                before = tx.scalar(sequence)
            with contextlib.suppress(StoreUnavailableError):
                with self.write(timeout) as tx:
                    if self._write_failed:  # Two updates, since SQLite skips one that changes nothing.
                        tx.execute(schema.owner.update().values(epoch=epoch + 1))
                        tx.execute(schema.owner.update().values(epoch=epoch - 1))
                self._write_failed = False
                return True
            with self.read() as tx:  # Read first: a busy scheduler can hog the write lock.
                return bool(tx.scalar(sequence) != before)
        except StoreUnavailableError:
            return False

    def vacuum_into(self, path: Path) -> None:
        """Copy a SQLite database to a new file."""
        try:
            with self._engine.connect() as connection:
                connection.exec_driver_sql("VACUUM INTO ?", (str(path.absolute()),))
        except sa.exc.DatabaseError as error:
            raise WindwardError(f"The database was not copied to {path}: {error.orig}.") from None

    def close(self) -> None:
        """Close all pooled connections."""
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
                        tx.rollback()  # The pooled connection was dead. The next statement gets a new one.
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

    def _has_encrypted_values(self) -> bool:
        from windward.store.db import maintenance  # It imports this module.

        with self.read() as tx:
            return bool(maintenance.sample_ciphertexts(tx))

    def _prepare_schema(self, settings: Settings, migrate: bool) -> None:
        with self.read() as tx:
            revision = self.check_schema(tx)
        if revision != schema.REVISION:
            from windward.store import upgrade  # It imports this module.

            if revision is None:
                upgrade.create(self)
            if migrate:
                upgrade.migrate_if_no_server(self, settings)
        self._schema_checked_at = dict.fromkeys([True, False], -math.inf)

    def _check_schema_for_write(self, tx: Transaction, *, is_locked: bool) -> None:
        """Raise if a newer version has migrated the database since it was opened, as when this process was frozen."""
        now = time.monotonic()
        if now - self._schema_checked_at.get(is_locked, now) >= SCHEMA_CHECK_SECONDS:
            if problem := self._newer_schema_problem(schema.stored_revision(tx)):
                raise StoreUnavailableError(problem)
            self._schema_checked_at[is_locked] = now

    def _newer_schema_problem(self, revision: str | None) -> str | None:
        if revision is None or revision <= schema.REVISION:
            return None
        return (
            f"{self.backend} was written by a newer Windward: it has schema {revision}, and Windward {VERSION} has "
            f"{schema.REVISION}. Upgrade this one, or go back to a backup from before the upgrade."
        )


def home_of(tx: Transaction) -> Path:
    """Return the home of the store that a transaction belongs to. For a temporary store, that is its folder."""
    home: Path = tx.get_execution_options()["windward_home"]
    return home


def cipher_for(settings: Settings) -> Cipher:
    """Return the cipher that uses the configured Fernet key, or else the home's key file."""
    return Cipher(settings.home / KEY_FILE, settings.core.fernet_key)


def write_database_pointer(settings: Settings, backend: Backend) -> None:
    """Record in the home which database its server uses, for commands that run without the server's settings."""
    if isinstance(backend, Sqlite) and backend.path == settings.home / SQLITE_FILE:
        _pointer_path(settings).unlink(missing_ok=True)
    else:
        _pointer_path(settings).write_text(f"{backend}\n", "utf-8", "replace")


def read_database_pointer(settings: Settings) -> str | None:
    """Return the database that the home's server last used, without its password, or None for the default."""
    try:
        return _pointer_path(settings).read_text("utf-8", "replace").strip() or "another database"
    except OSError:
        return None


def _check_default_is_current(settings: Settings) -> None:
    """Raise if the home's server last used a database other than the default SQLite file."""
    if last_used := read_database_pointer(settings):
        raise WindwardError(
            f"The server of {settings.home} last used {last_used}, not {SQLITE_FILE}. Give that URL in "
            "WINDWARD__DATABASE__SQL_ALCHEMY_CONN, or for every command and task as [database] sql_alchemy_conn in "
            f"windward.cfg. To go back to {SQLITE_FILE}, delete {_pointer_path(settings)}."
        )


def _pointer_path(settings: Settings) -> Path:
    return settings.home / "database"
