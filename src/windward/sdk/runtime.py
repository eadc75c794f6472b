"""The SDK's access to the outside: requests to the server, settings and the clock."""

import contextlib
import functools
import pkgutil
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Protocol, TypeVar

from windward.model.dialects import Dialect
from windward.protocol.task_api import Request
from windward.settings import Settings, load_settings

T = TypeVar("T")


class Runtime(Protocol):
    """The services that the SDK needs. A runner, the test kit and a plain script each supply their own."""

    def ask(self, request: Request[T], /) -> T:
        """Send a request to the server, and return its reply. Raises WindwardError if it is rejected."""

    def dialect_of(self, path: str) -> Dialect:
        """Return the dialect of a file that Windward did not parse, such as one that a script or a test imports."""

    def test(self, dag: Any, **options: Any) -> Any:
        """Run a DAG once for `dag.test()`, and return its DagRun."""


class Clock:
    """The real clock. The test kit replaces it with one that skips waits."""

    def now(self) -> datetime:
        return datetime.now(UTC)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


_runtimes: list[Runtime] = []
_clocks = [Clock()]


def current() -> Runtime:
    """Return the runtime in use. Outside a runner or a test, that is one which opens the database itself."""
    return _runtimes[-1] if _runtimes else _for_scripts()


def ask(request: Request[T]) -> T:
    """Send a request to the server, and return its reply. Raises WindwardError if it is rejected."""
    return current().ask(request)


def use(runtime: Runtime) -> None:
    """Use `runtime` for the rest of this process."""
    _runtimes.append(runtime)


@contextlib.contextmanager
def pushed(stack: list[T], item: T) -> Iterator[T]:
    """Keep an item on top of a stack within a `with` block."""
    stack.append(item)
    try:
        yield item
    finally:
        stack.pop()


def using(runtime: Runtime) -> contextlib.AbstractContextManager[Runtime]:
    """Use `runtime` within a `with` block."""
    return pushed(_runtimes, runtime)


@functools.cache
def settings() -> Settings:
    """Return the settings, which are loaded once per process."""
    return load_settings()


def now() -> datetime:
    """Return the current time of the clock in use."""
    return _clocks[-1].now()


def sleep(seconds: float) -> None:
    """Sleep on the clock in use."""
    _clocks[-1].sleep(seconds)


def using_clock(clock: Clock) -> contextlib.AbstractContextManager[Clock]:
    """Use `clock` within a `with` block."""
    return pushed(_clocks, clock)


@functools.cache
def _for_scripts() -> Runtime:
    # Imported by name: it opens the database, which the SDK and runners must not depend on.
    runtime: Runtime = pkgutil.resolve_name("windward.testing.dag_test:ScriptRuntime")()
    return runtime
