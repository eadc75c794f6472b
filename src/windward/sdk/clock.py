"""The time as tasks see it. A test puts in a clock that skips waits."""

import contextlib
import time
from collections.abc import Iterator
from datetime import UTC, datetime


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


_in_use = [Clock()]


def now() -> datetime:
    return _in_use[-1].now()


def sleep(seconds: float) -> None:
    _in_use[-1].sleep(seconds)


@contextlib.contextmanager
def using(clock: Clock) -> Iterator[None]:
    _in_use.append(clock)
    try:
        yield
    finally:
        _in_use.pop()
