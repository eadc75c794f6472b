"""What the SDK needs from outside. A runner supplies it, and so does a test."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from windward.model.dialects import Dialect
from windward.protocol.requests import Question
from windward.settings import Settings, load_settings

if TYPE_CHECKING:
    from windward.sdk.dag import DAG
    from windward.sdk.instances import DagRun

T = TypeVar("T")


class Runtime(Protocol):
    def ask(self, question: Question[T]) -> T:
        """Raises WindwardError if it is refused."""

    def dialect_of(self, path: str) -> Dialect:
        """For a file that Windward did not load, such as one that a script or a test imports."""

    def test(self, dag: DAG, **options: Any) -> DagRun: ...


_in_use: list[Runtime] = []


def current() -> Runtime:
    return _in_use[-1] if _in_use else _for_scripts()


def ask(question: Question[T]) -> T:
    return current().ask(question)


def use(runtime: Runtime) -> None:
    """Use `runtime` for the rest of this process."""
    _in_use.append(runtime)


@contextlib.contextmanager
def using(runtime: Runtime) -> Iterator[None]:
    use(runtime)
    try:
        yield
    finally:
        _in_use.pop()


@functools.cache
def settings() -> Settings:
    return load_settings()


@functools.cache
def _for_scripts() -> Runtime:
    # By name, since it opens the database, which the SDK and runners must not be able to reach by import.
    runtime: Runtime = pkgutil.resolve_name("windward.testing.script:ScriptRuntime")()
    return runtime
