"""What every long-running command asks of its process."""

import asyncio
import contextlib
import logging
import resource
import signal
from collections.abc import Callable


def log_to_terminal() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s  %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("windward").setLevel(logging.INFO)


def on_stop(callback: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # Under nohup, a hang-up is not meant to stop it.
            asyncio.get_running_loop().add_signal_handler(number, callback)


def allow_many_files() -> None:
    """Each running task holds three descriptors, and macOS starts with room for 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(8192, hard) if hard > 0 else 8192), hard))
