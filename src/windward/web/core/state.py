"""State that all requests to one server share, including the limit on failed logins."""

import math
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import NamedTuple

from windward.model.errors import WindwardError
from windward.model.i18n import Phrase
from windward.model.ids import digest
from windward.queries.log_reader import LogReader
from windward.server.server import Server
from windward.settings import Settings
from windward.store.db.database import Store
from windward.store.objects.object_storage import BoundedCaller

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


class LoginThrottle:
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


#: The scheduler's loop comes round every few seconds even when it is idle.
STALLED_SECONDS = 30
#: How long a request waits for a part of a log in object storage.
LOG_TIMEOUT = 15


@dataclass(frozen=True)
class AppState:
    settings: Settings
    store: Store
    server: Server
    throttle: LoginThrottle = field(default_factory=LoginThrottle)
    closing: threading.Event = field(default_factory=threading.Event)
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @cached_property
    def _impatience(self) -> BoundedCaller:
        return BoundedCaller(min(self.settings.storage.timeout, LOG_TIMEOUT))

    def log(self, name: str) -> LogReader:
        return LogReader(self.store, self.settings, name, self._impatience)

    @property
    def silence(self) -> timedelta:
        """How long ago the scheduler last came round with nothing wrong."""
        return timedelta(seconds=time.monotonic() - self.server.heartbeat)

    @property
    def is_scheduling(self) -> bool:
        return not self.server.scheduler_error and self.silence.total_seconds() < STALLED_SECONDS
