"""Call listeners, so that one which raises or hangs affects neither the task nor the other listeners."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

from windward.compat.unsupported import Session
from windward.model.states import TaskState
from windward.protocol.jobs import CALLBACK_TIMEOUT, SetTimeout
from windward.runner import interrupts
from windward.runner.channel import Reporter
from windward.runner.failures import failure_from_exception, log_failure
from windward.sdk import plugins, runtime
from windward.sdk.exceptions import AirflowTaskTerminated, AirflowTaskTimeout
from windward.sdk.execution.task_instance import RuntimeTaskInstance, TaskInstance
from windward.sdk.listeners import get_listener_manager

log = logging.getLogger("airflow.task")

#: The hook for each state that an attempt can end in.
HOOK_FOR_STATE = {
    TaskState.SUCCESS: "on_task_instance_success",
    TaskState.SKIPPED: "on_task_instance_skipped",
    TaskState.FAILED: "on_task_instance_failed",
    TaskState.UP_FOR_RETRY: "on_task_instance_failed",
}
_KILL_DELAY = timedelta(seconds=2)


class TaskRunnerMarker:
    """The `component` that `on_starting` and `before_stopping` get in a task's process."""


def load_plugins(reporter: Reporter, locations: Iterable[str]) -> None:
    """Load these sources of plugins. Log and skip any that fails or takes too long."""
    seconds = runtime.settings().core.dagbag_import_timeout
    for location in locations:
        try:
            with _time_limit(reporter, seconds, "[core] dagbag_import_timeout"):
                plugins.load(location)
        except TimeoutError as error:
            plugins.give_up(location, error)
        for problem in plugins.load(location).errors:
            failure = failure_from_exception(problem)
            log.warning("Part of the plugin %s is skipped. %s", location, failure.with_location)


def has_listeners() -> bool:
    return get_listener_manager().has_listeners


def notify(reporter: Reporter, hook: str, **arguments: Any) -> None:
    """Call each listener that has this hook. Log the error of any that fails."""
    manager = get_listener_manager()
    listeners = manager.implementations(hook)
    if any(listener.wrapper or listener.hookwrapper for listener in listeners):  # Only pluggy can nest those.
        _call(reporter, hook, functools.partial(getattr(manager.hook, hook), **arguments))
        return
    for listener in listeners:
        name = f"{listener.function.__module__}.{getattr(listener.function, '__qualname__', hook)}"
        wanted = {key: arguments[key] for key in (*listener.argnames, *listener.kwargnames) if key in arguments}
        _call(reporter, name, functools.partial(listener.function, **wanted))


def notify_of_task(
    reporter: Reporter, hook: str, ti: TaskInstance, previous_state: TaskState | None, error: object = None
) -> None:
    """Call a task hook from the task's own process."""
    if has_listeners():
        # Listeners of Airflow 3 tell by this class that they run in the task's process.
        running = RuntimeTaskInstance.__new__(RuntimeTaskInstance)
        running.__dict__ = ti.__dict__
        notify(reporter, hook, previous_state=previous_state, task_instance=running, error=error, session=Session())


@contextlib.contextmanager
def component_running(reporter: Reporter, component: object) -> Iterator[None]:
    """Call `on_starting` before the block, and `before_stopping` after it."""
    notify(reporter, "on_starting", component=component)
    yield
    notify(reporter, "before_stopping", component=component)


def _call(reporter: Reporter, name: str, function: Callable[[], object]) -> None:
    try:
        with _time_limit(reporter, runtime.settings().core.listener_timeout, "[core] listener_timeout"):
            function()
    except (AirflowTaskTerminated, KeyboardInterrupt):
        raise
    except BaseException as error:
        log_failure(f"The listener {name} failed", error)


@contextlib.contextmanager
def _time_limit(reporter: Reporter, seconds: float, setting: str) -> Iterator[None]:
    """Raise TimeoutError if the block takes too long. If no exception can reach it, the supervisor ends the process."""
    timeout = timedelta(seconds=seconds)
    reporter.tell(SetTimeout(timeout + _KILL_DELAY))
    try:
        with interrupts.interruptible(timeout, runtime.now() + timeout):
            yield
    except AirflowTaskTimeout as error:
        late = TimeoutError(f"it was still running after {seconds:g} s. Speed it up, or raise {setting}.")
        raise late.with_traceback(error.__traceback__) from None
    finally:
        reporter.tell(SetTimeout(CALLBACK_TIMEOUT))
