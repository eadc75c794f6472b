"""Time that passes by being skipped: a clock for tasks and the scheduler, and an event loop for triggers."""

import asyncio
import selectors
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from windward.sdk.exceptions import AirflowFailException
from windward.sdk.runtime import Clock

#: A task's first waits are as long as it asks. The rest double, or a week of pokes would take minutes.
EXACT_WAITS = 50
MAX_WAITS = 100
_LONGEST = timedelta(days=365)


class VirtualClock(Clock):
    def __init__(self, sleep: Callable[[float], None]) -> None:
        self.skipped = timedelta()
        self._sleep = sleep

    def now(self) -> datetime:
        return super().now() + self.skipped

    def sleep(self, seconds: float) -> None:
        self._sleep(seconds)

    def skip_to(self, moment: datetime) -> None:
        self.skipped += max(moment - self.now(), timedelta())


class WaitBackoff:
    """How long one attempt has waited."""

    def __init__(self) -> None:
        self._waits, self._waited = 0, timedelta()

    def stretched(self, wait: timedelta) -> timedelta:
        self._waits += 1
        if self._waits > MAX_WAITS:
            raise AirflowFailException(
                f"It still waits after {self._waited.days:,} days of skipped time, so the test gave up on it. "
                "Provide what it waits for, or name it in replace=."
            )
        if self._waits > EXACT_WAITS:
            wait = max(wait, min(self._waited, _LONGEST), timedelta(seconds=1))
        self._waited += wait
        return wait


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """With nothing left but timers, it tells `on_idle` how far off the first is, and sleeps until it is woken."""

    def __init__(self, clock: VirtualClock, on_idle: Callable[[float], None]) -> None:
        self._clock, self._on_idle = clock, on_idle
        self._in_threads = 0
        super().__init__(_Selector(self._real_timeout))

    def time(self) -> float:
        return time.monotonic() + self._clock.skipped.total_seconds()

    def run_in_executor(self, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future: asyncio.Future[Any] = super().run_in_executor(*args)
        self._in_threads += 1
        future.add_done_callback(self._back_from_thread)
        return future

    def _back_from_thread(self, _: object) -> None:
        self._in_threads -= 1

    def _real_timeout(self, timeout: float | None, files: int) -> float | None:
        # One file is the loop's own. With another, or a thread at work, a timer may be the limit on real work.
        if not timeout or files > 1 or self._in_threads:
            return timeout
        self._on_idle(timeout)
        return None


class _Selector(selectors.DefaultSelector):
    def __init__(self, real_timeout: Callable[[float | None, int], float | None]) -> None:
        super().__init__()
        self._real_timeout = real_timeout

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(0) or super().select(self._real_timeout(timeout, len(self.get_map())))
