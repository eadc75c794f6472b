"""A time limit on a block of a task's own code."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from windward.sdk.exceptions import AirflowTaskTimeout


@contextlib.contextmanager
def timeout(seconds: float = 1, error_message: str = "Timeout") -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("timeout() works only in a task's main thread. In a trigger, use asyncio.timeout().")
    # A process has one timer, which the task's execution_timeout may be using.
    outer, began = signal.getitimer(signal.ITIMER_REAL)[0], time.monotonic()
    if not seconds or 0 < outer <= seconds:
        yield
        return

    def on_alarm(*_: object) -> None:
        raise AirflowTaskTimeout(error_message)

    before = signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        if outer:
            signal.setitimer(signal.ITIMER_REAL, max(outer - (time.monotonic() - began), 1e-3))
