"""The right to change run state. On SQLite it is a file lock, which the system frees however its holder ends."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from windward.model.errors import WindwardError


@contextlib.contextmanager
def try_lease(home: Path) -> Iterator[bool]:
    """Hold the lease for a moment, if nobody has it."""
    with _lock_file(home) as descriptor:
        yield _lock(descriptor, "")


def server_is_up(home: Path) -> bool:
    with try_lease(home) as held:
        return not held and bool(_holder(home))


@contextlib.contextmanager
def server_lease(home: Path, description: str) -> Iterator[None]:
    """Wait for a command that holds the lease, but not for another server."""
    with _lock_file(home) as descriptor:
        # A killed server's note stays in the file until the next holder has had a moment to replace it.
        sightings = 0
        while not _lock(descriptor, f"process {os.getpid()}, {description}"):
            holder = _holder(home)
            if (sightings := sightings + 1 if holder else 0) > 20:
                raise WindwardError(
                    f"A server is already running for {home} ({holder}). Stop it, or set WINDWARD_HOME."
                )
            time.sleep(0.05)
        yield


@contextlib.contextmanager
def _lock_file(home: Path) -> Iterator[int]:
    descriptor = os.open(home / "scheduler.lock", os.O_RDWR | os.O_CREAT, 0o600)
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


def _holder(home: Path) -> str:
    return (home / "scheduler.lock").read_text("utf-8")
