"""Wakes the server when there is something in its inbox. It is only a hint: the server also polls."""

import contextlib
import os
from pathlib import Path


def install(home: Path) -> int | None:
    """A descriptor that becomes readable at each ring, or None on a file system without named pipes."""
    try:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(home / "bell", 0o600)
        # Open for writing too, or it would read as ended whenever nobody else has it open.
        return os.open(home / "bell", os.O_RDWR | os.O_NONBLOCK)
    except OSError:
        return None


def ring(home: Path) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(home / "bell", os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b".")
        finally:
            os.close(descriptor)
