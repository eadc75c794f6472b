"""A time limit for a process, which does not count the time that the process lost through no fault of its own."""

import asyncio
from collections.abc import Callable

#: Time is counted in steps of this length. A step that ends late, as this process was busy or frozen, counts no more.
STEP_SECONDS = 0.5
CATCH_UP_SECONDS = 0.1


class Timeout:
    def __init__(self, seconds: float, is_held_up: Callable[[], bool], on_expiry: Callable[[], None]) -> None:
        """A step does not count if `is_held_up` says, at its end, that the process has long waited for a reply."""
        self._is_held_up, self._on_expiry = is_held_up, on_expiry
        self._left = seconds
        self._start_step()

    def cancel(self) -> None:
        self._timer.cancel()

    def _start_step(self) -> None:
        step = min(self._left, STEP_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(step, self._end_step, step)

    def _end_step(self, step: float) -> None:
        if not self._is_held_up():
            self._left -= step
        if self._left > 0:
            self._start_step()
        else:
            # The loop may have been stalled. A result that arrived meanwhile is read first, and cancels this.
            self._timer = asyncio.get_running_loop().call_later(CATCH_UP_SECONDS, self._on_expiry)
