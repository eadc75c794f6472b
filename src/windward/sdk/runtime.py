"""The SDK's access to the outside: requests to the server, settings and the clock."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from windward.model.dialects import Dialect
from windward.protocol.task_api import Request
from windward.settings import Settings, load_settings

if TYPE_CHECKING:
    from windward.sdk.definitions.dag import DAG
    from windward.sdk.execution.instances import DagRun


T = TypeVar("T")


class Runtime(Protocol):
    def ask(self, question: Request[T]) -> T:
        """Raises WindwardError if it is refused."""

    def dialect_of(self, path: str) -> Dialect:
        """For a file that Windward did not load, such as one that a script or a test imports."""

    def test(self, dag: DAG, **options: Any) -> DagRun: ...


_runtimes: list[Runtime] = []


def current() -> Runtime:
    return _runtimes[-1] if _runtimes else _for_scripts()


def ask(question: Request[T]) -> T:
    return current().ask(question)


def use(runtime: Runtime) -> None:
    """Use `runtime` for the rest of this process."""
    _runtimes.append(runtime)


@contextlib.contextmanager
def using(runtime: Runtime) -> Iterator[None]:
    use(runtime)
    try:
        yield
    finally:
        _runtimes.pop()


@functools.cache
def settings() -> Settings:
    return load_settings()


@functools.cache
def _for_scripts() -> Runtime:
    # By name, since it opens the database, which the SDK and runners must not be able to reach by import.
    runtime: Runtime = pkgutil.resolve_name("windward.testing.script:ScriptRuntime")()
    return runtime


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


_clocks = [Clock()]


def now() -> datetime:
    return _clocks[-1].now()


def sleep(seconds: float) -> None:
    _clocks[-1].sleep(seconds)


@contextlib.contextmanager
def using_clock(clock: Clock) -> Iterator[None]:
    _clocks.append(clock)
    try:
        yield
    finally:
        _clocks.pop()
