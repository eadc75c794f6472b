"""The right to change run state. On SQLite it is a file lock, which the system frees however its holder ends.

On a shared database it belongs to the server that `owner` names, for as long as that gives signs of life.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from windward.model.errors import WindwardError
from windward.settings import Settings
from windward.store import cluster
from windward.store.db.backends import Sqlite
from windward.store.db.database import Store


@contextlib.contextmanager
def try_leader_lock(store: Store, settings: Settings) -> Iterator[bool]:
    """Whether a command may stand in for a server. On a shared database, a server can still take over meanwhile."""
    if store.backend.is_shared and server_is_up(store, settings):
        yield False
        return
    with _lock_file(store) as descriptor:
        yield _lock(descriptor, "")


def server_is_up(store: Store, settings: Settings) -> bool:
    if store.backend.is_shared:
        with store.read() as tx:
            return bool(cluster.live_servers(tx, settings.scheduler.lease_timeout))
    with try_leader_lock(store, settings) as held:
        return not held and bool(_holder(store))


@contextlib.contextmanager
def hold_leader_lock(store: Store, description: str) -> Iterator[None]:
    """Wait for a command that holds the lease, but not for another server. On a shared database, servers take turns."""
    if store.backend.is_shared:
        yield
        return
    with _lock_file(store) as descriptor:
        # A killed server's note stays in the file until the next holder has had a moment to replace it.
        sightings = 0
        while not _lock(descriptor, f"process {os.getpid()}, {description}"):
            holder = _holder(store)
            if (sightings := sightings + 1 if holder else 0) > 20:
                raise WindwardError(
                    f"A server is already running for {store.home} ({holder}). Stop it, or set WINDWARD_HOME. "
                    "Several servers need PostgreSQL or MySQL."
                )
            time.sleep(0.05)
        yield


@contextlib.contextmanager
def _lock_file(store: Store) -> Iterator[int]:
    descriptor = os.open(_path(store), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _lock(descriptor: int, note: str) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    os.ftruncate(descriptor, 0)
    os.write(descriptor, note.encode())
    return True


def _holder(store: Store) -> str:
    return _path(store).read_text("utf-8")


def _path(store: Store) -> Path:
    """Beside the file, which two homes could name."""
    return (store.backend.path.parent if isinstance(store.backend, Sqlite) else store.home) / "scheduler.lock"
