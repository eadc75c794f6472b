"""Slows down whoever guesses passwords."""

import math
import threading
from typing import NamedTuple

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


class _Failure(NamedTuple):
    at: float
    #: A digest, since the name that was typed may be very long, or a password.
    user: str
    address: str
    password_hash: str | None


class Throttle:
    def __init__(self) -> None:
        self._failures: list[_Failure] = []
        self._lock = threading.Lock()

    def attempt(self, username: str, address: str, now: float, password_hash: str | None = None) -> None:
        """Count a login as failed until `succeeded`, so that concurrent guesses count too. Raise if it is one too many.

        `password_hash` is the user's stored one. Failures against an earlier password are forgotten, so a reset
        lifts the lock on every server, whichever process made it.
        """
        user = digest(username)
        with self._lock:
            recent = [failure for failure in self._failures if failure.at > now - WINDOW_SECONDS]
            self._failures = [
                failure for failure in recent if failure.user != user or failure.password_hash == password_hash
            ]
            of_user = [failure for failure in self._failures if failure.user == user]
            for limit, failures in (
                (PER_USER_AND_ADDRESS, [failure for failure in of_user if failure.address == address]),
                (PER_USER, of_user),
                (PER_ADDRESS, [failure for failure in self._failures if failure.address == address]),
            ):
                if len(failures) >= limit:
                    raise TooManyAttemptsError(math.ceil(failures[-limit].at + WINDOW_SECONDS - now))
            self._failures.append(_Failure(now, user, address, password_hash))

    def succeeded(self, username: str, address: str) -> None:
        who = (digest(username), address)
        with self._lock:
            self._failures = [failure for failure in self._failures if (failure.user, failure.address) != who]
