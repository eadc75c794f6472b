"""Process set-up for the long-running commands: logging, stop signals and the limit on open files."""

import asyncio
import contextlib
import logging
import resource
import signal
from collections.abc import Callable


def log_to_terminal() -> None:
    """Print Windward's log messages, and other libraries' warnings."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s  %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("windward").setLevel(logging.INFO)


def on_stop(callback: Callable[[], None]) -> None:
    """Call `callback` in the running event loop on each SIGINT, SIGTERM or SIGHUP."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # Under nohup, SIGHUP must stay ignored.
            asyncio.get_running_loop().add_signal_handler(number, callback)


def raise_open_file_limit() -> None:
    """Allow up to 8192 open files. Each running task needs three, and the default limit on macOS is 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(8192, hard) if hard > 0 else 8192
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
