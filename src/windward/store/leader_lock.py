"""The leader lock: the right to change run state.

On SQLite it is a file lock, which the system releases however its holder ends. On a shared database it belongs to the
server that the `owner` table names, while that server sends heartbeats: see `server.leader_election`.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from windward.model.errors import WindwardError
from windward.settings import Settings
from windward.store import cluster
from windward.store.db import schema
from windward.store.db.backends import Sqlite
from windward.store.db.database import Store

#: A killed server's name stays in the lock file until the next holder replaces it, so it counts only after 1 s.
_TRIES, _RETRY_SECONDS = 20, 0.05
#: Follows a server's name in the lock file.
_SCHEMA_LINE = f"\nschema {schema.REVISION}"


@contextlib.contextmanager
def try_leader_lock(store: Store, settings: Settings) -> Iterator[bool]:
    """Try to take the lock for a command, and yield whether it is held.

    On a shared database, a server can still take over during the block.
    """
    if store.backend.is_shared and server_is_up(store, settings):
        yield False
        return
    with _open_lock_file(store) as file:
        yield _try_lock(file, holder="")


def server_is_up(store: Store, settings: Settings) -> bool:
    """Return whether any server is running on this database."""
    if store.backend.is_shared:
        with store.read() as tx:
            return bool(cluster.live_servers(tx, settings.scheduler.lease_timeout))
    with try_leader_lock(store, settings) as held:
        return not held and bool(_lock_path(store).read_text("utf-8"))


@contextlib.contextmanager
def hold_leader_lock(store: Store, description: str) -> Iterator[None]:
    """Hold SQLite's lock for a server. Wait if a command has it, and raise if another server does."""
    if store.backend.is_shared:
        yield
        return
    with _open_lock_file(store) as file:
        times_seen = 0
        while not _try_lock(file, f"process {os.getpid()}, {description}{_SCHEMA_LINE}"):
            holder = _lock_path(store).read_text("utf-8").partition("\n")[0]
            times_seen = times_seen + 1 if holder else 0
            if times_seen > _TRIES:
                raise WindwardError(
                    f"A server is already running for {store.home} ({holder}). Stop it, or set WINDWARD_HOME. "
                    "Several servers need PostgreSQL or MySQL."
                )
            time.sleep(_RETRY_SECONDS)
        yield


def older_server(store: Store) -> str | None:
    """Return the server that holds SQLite's lock, unless it is of a version with this schema."""
    with _open_lock_file(store) as file:
        for _ in range(_TRIES):
            holder = "" if _try_lock(file, holder="") else _lock_path(store).read_text("utf-8")
            if not holder or holder.endswith(_SCHEMA_LINE):
                return None
            time.sleep(_RETRY_SECONDS)
    return holder.partition("\n")[0]


def _open_lock_file(store: Store) -> FileIO:
    return FileIO(os.open(_lock_path(store), os.O_RDWR | os.O_CREAT, 0o600), "r+")


def _try_lock(file: FileIO, holder: str) -> bool:
    """Lock the file and write `holder` into it, or return False if it is locked. Only a server gives a `holder`."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    file.truncate(0)
    file.write(holder.encode())
    return True


def _lock_path(store: Store) -> Path:
    # The lock file is beside the SQLite file, because two homes could name the same database.
    folder = store.backend.path.parent if isinstance(store.backend, Sqlite) else store.home
    return folder / "scheduler.lock"
