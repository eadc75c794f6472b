"""`Stats`: the metrics of tasks and providers, which go to StatsD if `[metrics] statsd_on` is set."""

import contextlib
import socket
import time
from datetime import timedelta
from typing import Any, Self

from windward.sdk.configuration import conf


class Timer:
    #: In milliseconds.
    duration: float | None = None

    def __init__(self, stat: str | None) -> None:
        self._stat = stat

    def start(self) -> Self:
        self._began = time.perf_counter()
        return self

    def stop(self, send: bool = True) -> None:
        self.duration = 1000 * (time.perf_counter() - self._began)
        if send and self._stat:
            Stats.timing(self._stat, self.duration)

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()


class Stats:
    """Plain StatsD has no tags, and nothing is sampled."""

    @staticmethod
    def incr(stat: str, count: int = 1, rate: float = 1, **_: Any) -> None:
        _send(stat, f"{count}|c")

    @staticmethod
    def decr(stat: str, count: int = 1, rate: float = 1, **_: Any) -> None:
        _send(stat, f"{-count}|c")

    @staticmethod
    def gauge(stat: str, value: float, rate: float = 1, delta: bool = False, **_: Any) -> None:
        if value < 0 and not delta:  # A sign makes it a change.
            _send(stat, "0|g")
        _send(stat, f"{value:+}|g" if delta else f"{value}|g")

    @staticmethod
    def timing(stat: str, dt: timedelta | float, **_: Any) -> None:
        _send(stat, f"{dt.total_seconds() * 1000 if isinstance(dt, timedelta) else dt}|ms")

    @staticmethod
    def timer(stat: str | None = None, **_: Any) -> Timer:
        return Timer(stat)


def _send(stat: str, reading: str) -> None:
    if conf.getboolean("metrics", "statsd_on", False):
        address = conf.get("metrics", "statsd_host", "localhost"), conf.getint("metrics", "statsd_port", 8125)
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as line:
            line.sendto(f"{conf.get('metrics', 'statsd_prefix', 'airflow')}.{stat}:{reading}".encode(), address)
