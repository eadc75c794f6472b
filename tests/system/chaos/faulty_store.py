"""A real store whose next commit can be made to fail."""

import contextlib
import sqlite3
from enum import Enum, auto

import sqlalchemy as sa

from windward.secrets.cipher import Cipher
from windward.store.db import schema
from windward.store.db.backends import SQLITE_FILE, Sqlite
from windward.store.db.database import Store, StoreUnavailableError


class CommitFault(Enum):
    """A way in which a commit fails."""

    CRASH_BEFORE = auto()
    CRASH_AFTER = auto()
    REFUSED = auto()
    #: The commit succeeds, but the connection drops before it is confirmed.
    UNCONFIRMED = auto()
    #: An error that is not an outage, so the scheduler may blame it on a message.
    GLITCH = auto()


class Crash(BaseException):
    pass


class GlitchError(Exception):
    pass


_BEFORE = {CommitFault.CRASH_BEFORE: Crash, CommitFault.REFUSED: StoreUnavailableError, CommitFault.GLITCH: GlitchError}
_AFTER = {CommitFault.CRASH_AFTER: Crash, CommitFault.UNCONFIRMED: StoreUnavailableError}


class FaultyStore(Store):
    """A store that applies `fault` to its next write. Histories share one, since compiling its SQL is slow."""

    def __init__(self, folder):
        super().__init__(Sqlite(folder / SQLITE_FILE), folder, Cipher(folder / "fernet.key"))
        # The tests do not need durability.
        sa.event.listen(self._engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF"))
        self.fault = None
        #: Lets the checks read the database without any of Windward's code.
        self.raw_connection = sqlite3.connect(folder / SQLITE_FILE, isolation_level=None)
        self.raw_connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF")
        with self.write() as tx:
            schema.metadata.create_all(tx)

    def empty(self):
        self.fault = None
        self.raw_connection.executescript("".join(f'DELETE FROM "{name}";' for name in schema.metadata.tables))
        with self.write() as tx:
            tx.execute(schema.owner.insert().values(id=1, epoch=0, sequence=0, last_id=0, secrets=0))

    def close(self):
        self.raw_connection.close()
        super().close()

    @contextlib.contextmanager
    def write(self, *timeout):
        fault, self.fault = self.fault, None
        with super().write(*timeout) as tx:
            yield tx
            if fault in _BEFORE:
                raise _BEFORE[fault]("on purpose")
        if fault in _AFTER:
            raise _AFTER[fault]("on purpose")
