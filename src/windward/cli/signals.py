"""Process set-up for the long-running commands: logging, stop signals and the limit on open files."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
from collections.abc import Callable

import psutil

#: Programs that run one command as a container's first process, and exit with it.
_CONTAINER_INITS = ("tini", "tini-static", "docker-init", "dumb-init", "catatonit", "podman-init")


def log_to_terminal() -> None:
    """Print Windward's log messages, and other libraries' warnings."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s  %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("windward").setLevel(logging.INFO)


def on_stop(callback: Callable[[signal.Signals], object]) -> None:
    """Call `callback` with each SIGINT, SIGTERM or SIGHUP, in the running event loop."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # Under nohup, SIGHUP must stay ignored.
            asyncio.get_running_loop().add_signal_handler(number, callback, number)


def is_first_in_container() -> bool:
    """Return whether this process's exit ends a container, and with it every process that it has started."""
    if os.getppid() == 1:
        with contextlib.suppress(psutil.Error):
            init = psutil.Process(1)
            # Its other children are orphans that it has adopted.
            return init.name() in _CONTAINER_INITS and min(child.pid for child in init.children()) == os.getpid()
    return os.getpid() == 1


def raise_open_file_limit() -> None:
    """Allow up to 8192 open files. Each running task needs three, and the default limit on macOS is 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(8192, hard) if hard > 0 else 8192
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
