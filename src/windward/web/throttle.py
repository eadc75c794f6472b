"""Slows down whoever guesses passwords."""

import math
import threading
from collections import deque

from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.phrases import Phrase

WINDOW_SECONDS = 300
#: Failures allowed in that time. One address cannot lock a user out, and many cannot guess without end.
PER_USER_AND_ADDRESS, PER_USER, PER_ADDRESS = 5, 20, 50


class TooManyAttemptsError(WindwardError):
    def __init__(self, seconds: int) -> None:
        super().__init__(Phrase("Too many failed logins. Try again in {seconds} s.", seconds=seconds))
        self.seconds = seconds


class Throttle:
    def __init__(self) -> None:
        self._failures: deque[tuple[float, str, str]] = deque()
        self._lock = threading.Lock()

    def attempt(self, username: str, address: str, now: float) -> None:
        """It counts as a failure until `succeeded`, so that guesses made side by side count too."""
        user = digest(username)
        with self._lock:
            while self._failures and self._failures[0][0] <= now - WINDOW_SECONDS:
                self._failures.popleft()
            for limit, times in (
                (PER_USER_AND_ADDRESS, [at for at, *who in self._failures if who == [user, address]]),
                (PER_USER, [at for at, name, _ in self._failures if name == user]),
                (PER_ADDRESS, [at for at, _, place in self._failures if place == address]),
            ):
                if len(times) >= limit:
                    raise TooManyAttemptsError(math.ceil(times[-limit] + WINDOW_SECONDS - now))
            self._failures.append((now, user, address))

    def succeeded(self, username: str, address: str) -> None:
        who = (digest(username), address)
        with self._lock:
            self._failures = deque(each for each in self._failures if each[1:] != who)
