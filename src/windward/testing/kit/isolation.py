"""Keeps a test away from the user's home, and leaves the process as it was."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from windward.sdk import runtime
from windward.testing.dialects import dialect_of
from windward.testing.files import imports_undone

#: Settings that point at an installation's own storage and secrets.
_ELSEWHERE = (
    "WINDWARD__LOGGING__BASE_LOG_FOLDER",
    *(f"{prefix}__STORAGE__{key}_PATH" for prefix in ("WINDWARD", "AIRFLOW") for key in ("XCOM", "SCRATCH")),
    *(f"{prefix}__{key}BACKEND" for prefix in ("WINDWARD", "AIRFLOW") for key in ("SECRETS__", "WORKERS__SECRETS_")),
)


@contextlib.contextmanager
def own_home() -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix="windward-test-") as home,
        setting("WINDWARD_HOME", home),
        hidden(_ELSEWHERE),
        imports_undone(),
    ):
        yield Path(home)


@contextlib.contextmanager
def hidden(names: Iterable[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(setting(name, None))
        yield


@contextlib.contextmanager
def setting(name: str, value: str | None) -> Iterator[None]:
    """Set a variable of the environment, or with None hide it."""
    before = os.environ.get(name)
    _put(name, value)
    try:
        yield
    finally:
        _put(name, before)


def read_settings_again() -> None:
    runtime.settings.cache_clear()
    dialect_of.cache_clear()


def _put(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
    read_settings_again()
