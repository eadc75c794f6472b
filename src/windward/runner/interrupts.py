"""Raise a timeout or a stop inside the task, where its own `finally` blocks and callbacks can see it."""

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator
from datetime import datetime, timedelta

from windward.protocol.jobs import SLOW_REPLY_SECONDS
from windward.sdk import runtime
from windward.sdk.exceptions import AirflowTaskTerminated, AirflowTaskTimeout


class _State:
    #: The process whose task may be interrupted. Its forks inherit the handler, but must simply exit.
    armed_in: int | None = None
    #: While this is set, an interruption is kept in `pending` and not raised.
    holding = False
    pending: BaseException | None = None
    was_terminated = False
    #: When the execution_timeout ends, on the monotonic clock.
    alarm_at: float | None = None


def was_terminated() -> bool:
    """Return whether SIGTERM has been raised in the task as an exception."""
    return _State.was_terminated


def install_handlers() -> None:
    """Handle SIGTERM, and dump the stack on it and on a crash."""
    signal.signal(signal.SIGTERM, _on_sigterm)
    # If this process crashes or hangs, the stack dump is the supervisor's only information.
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)


@contextlib.contextmanager
def interruptible(timeout: timedelta | None, deadline: datetime | None) -> Iterator[None]:
    """Let SIGTERM and the execution timeout interrupt the block. `timeout` ends at `deadline`."""

    def on_alarm(*_: object) -> None:
        _raise(AirflowTaskTimeout(f"it was still running after its execution_timeout of {timeout}"))

    uses_alarm = timeout is not None and threading.current_thread() is threading.main_thread()
    if deadline and deadline <= runtime.now():
        on_alarm()
    if deadline and uses_alarm:
        previous_handler = signal.signal(signal.SIGALRM, on_alarm)
        _set_alarm(time.monotonic() + (deadline - runtime.now()).total_seconds())
    _State.armed_in = os.getpid()
    try:
        yield
    finally:
        _State.armed_in = _State.alarm_at = None
        if uses_alarm:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous_handler)


@contextlib.contextmanager
def uninterruptible() -> Iterator[None]:
    """Delay interruptions during the block, so that no message is left half sent or half read.

    If the server is slow to reply, that time is added to the task's execution_timeout.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _State.holding, began = True, time.monotonic()
    try:
        yield
    finally:
        waited = time.monotonic() - began
        if waited > SLOW_REPLY_SECONDS and _State.alarm_at and _State.armed_in == os.getpid():
            _set_alarm(_State.alarm_at + waited)
            if isinstance(_State.pending, AirflowTaskTimeout):
                _State.pending = None
        _State.holding, pending, _State.pending = False, _State.pending, None
        if pending:
            raise pending


def _set_alarm(at: float) -> None:
    _State.alarm_at = at
    signal.setitimer(signal.ITIMER_REAL, min(max(at - time.monotonic(), 1e-3), 1e8))


def _on_sigterm(*_: object) -> None:
    if _State.armed_in == os.getpid():
        _State.was_terminated = True
        _raise(AirflowTaskTerminated("its process was told to stop (SIGTERM)"))
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _raise(error: BaseException) -> None:
    if not _State.holding:
        raise error
    if not isinstance(_State.pending, AirflowTaskTerminated):
        _State.pending = error
