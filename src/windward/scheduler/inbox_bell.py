"""Wakes the server when there is something in its inbox. It is only a hint: the server also polls."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def listening(home: Path, on_ring: Callable[[], None]) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        if (descriptor := _install(home)) is not None:
            stack.callback(os.close, descriptor)
            stack.callback(loop.remove_reader, descriptor)
            loop.add_reader(descriptor, _hear, descriptor, on_ring)
        yield


def _hear(descriptor: int, on_ring: Callable[[], None]) -> None:
    with contextlib.suppress(BlockingIOError):  # A server that has yet to notice that its term is over had it first.
        os.read(descriptor, 4096)
    on_ring()


def _install(home: Path) -> int | None:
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
