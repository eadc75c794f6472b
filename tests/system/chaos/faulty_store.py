"""A real store, whose next commit can be made to go wrong."""

import contextlib
import sqlite3
from enum import Enum, auto

import sqlalchemy as sa

from windward.secrets.cipher import Cipher
from windward.store.db import schema
from windward.store.db.backends import SQLITE_FILE, Sqlite
from windward.store.db.database import Store, StoreUnavailableError


class CommitFault(Enum):
    CRASH_BEFORE = auto()
    CRASH_AFTER = auto()
    REFUSED = auto()
    #: It commits, and the link drops before that is confirmed.
    UNCONFIRMED = auto()
    #: An error that is no outage, and so may be some message's fault.
    GLITCH = auto()


class Crash(BaseException):
    pass


class GlitchError(Exception):
    pass


_BEFORE = {CommitFault.CRASH_BEFORE: Crash, CommitFault.REFUSED: StoreUnavailableError, CommitFault.GLITCH: GlitchError}
_AFTER = {CommitFault.CRASH_AFTER: Crash, CommitFault.UNCONFIRMED: StoreUnavailableError}


class FaultyStore(Store):
    """One serves many histories, since compiling its statements takes longer than a history does."""

    def __init__(self, folder):
        super().__init__(Sqlite(folder / SQLITE_FILE), folder, Cipher(folder / "fernet.key"))
        # No machine loses power here.
        sa.event.listen(self._engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF"))
        self.mishap = None
        #: For the checks, which go round all of Windward's own reading.
        self.side_door = sqlite3.connect(folder / SQLITE_FILE, isolation_level=None)
        self.side_door.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF")
        with self.write() as tx:
            schema.metadata.create_all(tx)

    def empty(self):
        self.mishap = None
        self.side_door.executescript("".join(f'DELETE FROM "{name}";' for name in schema.metadata.tables))
        with self.write() as tx:
            tx.execute(schema.owner.insert().values(id=1, epoch=0, sequence=0, last_id=0, secrets=0))

    def close(self):
        self.side_door.close()
        super().close()

    @contextlib.contextmanager
    def write(self, *patience):
        mishap, self.mishap = self.mishap, None
        with super().write(*patience) as tx:
            yield tx
            if mishap in _BEFORE:
                raise _BEFORE[mishap]("on purpose")
        if mishap in _AFTER:
            raise _AFTER[mishap]("on purpose")
