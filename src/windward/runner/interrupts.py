"""Raises a timeout or a stop inside the task, where its own `finally` blocks and callbacks can see it."""

import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Iterator
from datetime import datetime, timedelta

from windward.sdk import clock
from windward.sdk.exceptions import AirflowTaskTerminated, AirflowTaskTimeout


class _State:
    #: The process whose task may be interrupted. Its forks inherit the handler, and must just end.
    armed_in: int | None = None
    holding = False
    pending: BaseException | None = None


def listen() -> None:
    signal.signal(signal.SIGTERM, _on_term)
    # The stack is all that the supervisor will have to go on if this process cannot report.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)


@contextlib.contextmanager
def allowed(timeout: timedelta | None, deadline: datetime | None) -> Iterator[None]:
    def on_alarm(*_: object) -> None:
        _raise(AirflowTaskTimeout(f"it was still running after its execution_timeout of {timeout}"))

    timed = timeout is not None and threading.current_thread() is threading.main_thread()
    if deadline and deadline <= clock.now():
        on_alarm()
    if deadline and timed:
        before = signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, min(max((deadline - clock.now()).total_seconds(), 1e-3), 1e8))
    _State.armed_in = os.getpid()
    try:
        yield
    finally:
        _State.armed_in = None
        if timed:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Put an interruption off, so that no message is left half sent or half read."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _State.holding = True
    try:
        yield
    finally:
        _State.holding, pending, _State.pending = False, _State.pending, None
        if pending:
            raise pending


def _on_term(*_: object) -> None:
    if _State.armed_in == os.getpid():
        _raise(AirflowTaskTerminated("its process was told to stop (SIGTERM)"))
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _raise(error: BaseException) -> None:
    if not _State.holding:
        raise error
    _State.pending = error
