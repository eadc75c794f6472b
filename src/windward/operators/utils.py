"""Helpers for hooks and triggers: optional imports, and blocking calls in a thread."""

import asyncio
import contextvars
import importlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from windward.sdk.exceptions import AirflowOptionalProviderFeatureException


def import_if_installed(name: str) -> Any:
    """The module, or None. One that is there but broken shows its own error."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def import_required(name: str, needed_by: str, package: str | None = None) -> Any:
    if module := import_if_installed(name):
        return module
    raise AirflowOptionalProviderFeatureException(
        f"{needed_by} needs {name}, which is not installed. Run `pip install '{package or name}'` beside Windward."
    )


T = TypeVar("T")


async def run_in_daemon_thread(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, slow calls neither use up a shared pool nor keep the process from ending."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return await asyncio.wrap_future(outcome)
