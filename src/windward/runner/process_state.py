"""Reads the state of this process that an import can change, and reseeds its random generators between forks."""

import contextlib
import os
import random
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

#: jemalloc, which pyarrow brings, stops and restarts this thread around a fork by itself.
_HARMLESS_THREADS = {"jemalloc_bg_thd"}
#: A runner sets its own handlers for these, before the DAG file runs.
_RUNNER_SIGNALS = (signal.SIGTERM, signal.SIGCHLD)


def open_descriptors() -> set[int]:
    # The listing shows its own descriptor, which is closed by now.
    return {int(name) for name in os.listdir("/dev/fd") if os.access(f"/dev/fd/{name}", os.F_OK)}


def thread_ids() -> set[int]:
    """Return the ids of all threads, those of C libraries included. Only Linux lists them."""
    return set(map(int, os.listdir("/proc/self/task"))) if sys.platform == "linux" else set()


def threads_unready_for_fork() -> set[int]:
    """Return the threads that a child would miss. OpenBLAS, for one, stops its threads at a fork."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    unready = set()
    for thread in thread_ids():
        with contextlib.suppress(OSError):  # It has just ended.
            if Path(f"/proc/self/task/{thread}/comm").read_text().strip() not in _HARMLESS_THREADS:
                unready.add(thread)
    return unready


def signal_handlers() -> list[object]:
    return [signal.getsignal(number) for number in _RUNNER_SIGNALS]


def import_settings() -> tuple[object, ...]:
    """Return what can change the result of a later import."""
    environment = dict(os.environ._data)  # type: ignore[attr-defined]  # A copy of `os.environ` decodes every entry.
    return environment, os.getcwd(), list(sys.path)


def generator_states() -> dict[str, object]:
    """Return the state of each library's global random generator, which changes when it is seeded or drawn from."""
    states: dict[str, object] = {"random": random.getstate()}
    if get_state := _defined_in("numpy.random", "get_state"):
        _, keys, *position = get_state()
        states["numpy.random"] = keys.tobytes(), position
    if generator := _defined_in("torch", "default_generator"):
        states["torch"] = generator.get_state().tolist()
    return states


def reseed(generators: Iterable[random.Random]) -> None:
    """Seed `generators` and the global ones from entropy. Python does so for `random` at a fork by itself."""
    for generator in generators:
        random.Random.seed(generator)
    if seed := _defined_in("numpy.random", "seed"):
        seed()
    if torch_generator := _defined_in("torch", "default_generator"):
        torch_generator.seed()


def _defined_in(name: str, attribute: str) -> Any:
    """Return an attribute of a module, if that is wholly imported. Half of torch crashes when it is used."""
    module = sys.modules.get(name)
    if module is None or getattr(module.__spec__, "_initializing", False):
        return None
    return getattr(module, attribute, None)
