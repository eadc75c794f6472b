"""Virtual time, in which waits are skipped: a clock for tasks and the scheduler, and an event loop for triggers."""

import asyncio
import selectors
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from windward.sdk.exceptions import AirflowFailException
from windward.sdk.runtime import Clock

#: This many waits of an attempt keep their length. Later ones double, or a week of pokes would take minutes to run.
EXACT_WAITS = 50
#: An attempt that waits more often than this fails.
MAX_WAITS = 100
_MAX_BACKOFF = timedelta(days=365)


class VirtualClock(Clock):
    """The real time plus all the time that has been skipped."""

    def __init__(self, sleep: Callable[[float], None]) -> None:
        self.skipped = timedelta()
        self._sleep = sleep

    def now(self) -> datetime:
        return super().now() + self.skipped

    def sleep(self, seconds: float) -> None:
        self._sleep(seconds)

    def skip_to(self, moment: datetime) -> None:
        """Move the clock forward to `moment`, unless that is in the past."""
        self.skipped += max(moment - self.now(), timedelta())


class WaitBackoff:
    """Lengthens the waits of one attempt, so that a long timeout is reached in few steps."""

    def __init__(self) -> None:
        self._waits, self._waited = 0, timedelta()

    def next_wait(self, wait: timedelta) -> timedelta:
        """Return how long a wait of the requested length lasts. Raise if the attempt has waited too often."""
        self._waits += 1
        if self._waits > MAX_WAITS:
            raise AirflowFailException(
                f"The task still waits after {self._waited.days:,} days of skipped time, so the test gave up on it. "
                "Provide what it waits for, or name it in replace=."
            )
        if self._waits > EXACT_WAITS:
            wait = max(wait, min(self._waited, _MAX_BACKOFF), timedelta(seconds=1))
        self._waited += wait
        return wait


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop on the virtual clock.

    When only timers are pending, it calls `on_idle` with the seconds until the first, and blocks until it is woken.
    """

    def __init__(self, clock: VirtualClock, on_idle: Callable[[float], None]) -> None:
        self._clock, self._on_idle = clock, on_idle
        self._busy_threads = 0
        super().__init__(_Selector(self._real_timeout))

    def time(self) -> float:
        return time.monotonic() + self._clock.skipped.total_seconds()

    def run_in_executor(self, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future: asyncio.Future[Any] = super().run_in_executor(*args)
        self._busy_threads += 1
        future.add_done_callback(self._on_thread_done)
        return future

    def _on_thread_done(self, _: object) -> None:
        self._busy_threads -= 1

    def _real_timeout(self, timeout: float | None, files: int) -> float | None:
        """Return how long the selector really blocks."""
        # One file is the loop's own. With more, or with a busy thread, a timer may be a timeout on real work.
        if not timeout or files > 1 or self._busy_threads:
            return timeout
        self._on_idle(timeout)
        return None


class _Selector(selectors.DefaultSelector):
    """A selector that lets the loop change its timeout when no file is ready."""

    def __init__(self, real_timeout: Callable[[float | None, int], float | None]) -> None:
        super().__init__()
        self._real_timeout = real_timeout

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(0) or super().select(self._real_timeout(timeout, len(self.get_map())))
