"""Calls to an object store, made so that one which hangs keeps only a few threads, and none that matters."""

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from windward.model.errors import WindwardError

T = TypeVar("T")

#: A caller queues for its turn only if the store has answered another this lately.
_LIVELY_SECONDS = 1.0


class Impatience:
    def __init__(self, seconds: float, at_once: int = 12) -> None:
        self._seconds, self._turns, self._answered_at = seconds, threading.Semaphore(at_once), -_LIVELY_SECONDS

    def call(self, work: Callable[[], T]) -> T:
        while not self._turns.acquire(timeout=_LIVELY_SECONDS / 4):
            if time.monotonic() - self._answered_at > _LIVELY_SECONDS:
                raise WindwardError("the store has not answered earlier requests yet")

        def take_turn() -> T:
            try:
                result = work()
                self._answered_at = time.monotonic()
                return result
            finally:
                self._turns.release()

        try:
            return in_thread(take_turn).result(self._seconds)
        except TimeoutError:
            raise WindwardError(f"the store has not answered within {self._seconds:g} s") from None


def in_thread(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Not in a pool, whose threads are joined at exit: a store that hangs must not keep the server from stopping."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="storage", daemon=True).start()
    return future
