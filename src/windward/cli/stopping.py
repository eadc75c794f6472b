"""Turn signals into requests to stop a server, and print what happens to its running tasks."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

from windward.cli import signals
from windward.cli.output import print_line
from windward.model.loops import Position
from windward.queries.formatting import pluralize
from windward.server.server import StopMode
from windward.store.cluster import LocalLaunch

MAX_LISTED = 20


def stops_from_signals(on_signal: Callable[[], None] = lambda: None) -> asyncio.Queue[StopMode]:
    """Return a queue that gets a `StopMode` for each signal.

    The first Ctrl-C waits for the running tasks, and the second stops them. Other signals leave the tasks running,
    except in a container's first process, where they act like Ctrl-C.
    """
    stops = asyncio.Queue[StopMode]()
    is_draining = False

    def request_stop(number: signal.Signals) -> None:
        nonlocal is_draining
        if number is signal.SIGINT or signals.is_first_in_container():
            stops.put_nowait(StopMode.STOP_TASKS if is_draining else StopMode.DRAIN)
            is_draining = True
        else:
            stops.put_nowait(StopMode.LEAVE_TASKS)
        on_signal()

    signals.on_stop(request_stop)
    return stops


def print_stopping(mode: StopMode, launches: list[LocalLaunch]) -> None:
    """Say that the server stops, and name the tasks that it leaves, waits for or stops."""
    count = pluralize(len(launches), "running task")
    if not launches:
        message = "Stopping the server."
    elif mode is StopMode.LEAVE_TASKS:
        message = f"Stopping the server, and leaving {count} for the next server to adopt:"
    elif mode is StopMode.DRAIN:
        message = f"Waiting for {count} before the server stops. A second Ctrl-C stops them, which uses a try of each:"
    else:
        message = f"Stopping {count}:"
    with contextlib.suppress(OSError):  # The terminal may have been closed.
        print_line((message, "bold"))
        for launch in launches[:MAX_LISTED]:
            index = Position.of(launch.map_index).suffix
            name = f"{launch.dag_id}.{launch.task_id}{index}" if launch.task_id else launch.dag_id
            print_line(f"  {name}  {launch.run_id}", "  (callback)" if launch.is_callback else "")
        if len(launches) > MAX_LISTED:
            print_line(f"  and {len(launches) - MAX_LISTED:,} more")
