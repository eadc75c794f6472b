"""Inspect the state that imports leave in this process, and reseed its random generators between forks."""

import contextlib
import gc
import os
import random
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType, NoneType
from typing import Any

#: jemalloc, which pyarrow brings, stops and restarts this thread around a fork by itself.
_HARMLESS_THREADS = {"jemalloc_bg_thd"}
#: A runner sets its own handlers for these, before the DAG file runs.
_RUNNER_SIGNALS = (signal.SIGTERM, signal.SIGCHLD)
#: How many references are followed from a module's globals. This reaches a field of a model within a model.
_MAX_DEPTH = 5
_NEVER_SEARCHED = frozenset({str, bytes, bool, NoneType, ModuleType, FunctionType, BuiltinFunctionType, CodeType})
_own_reads = [0]


def open_descriptors() -> set[int]:
    """Return the numbers of all open file descriptors."""
    # Leave out the descriptor that `listdir` itself used, which is closed by now.
    return {int(name) for name in os.listdir("/dev/fd") if os.access(f"/dev/fd/{name}", os.F_OK)}


def thread_ids() -> set[int]:
    """Return the ids of all threads, those of C libraries included. Only Linux lists them."""
    return set(map(int, os.listdir("/proc/self/task"))) if sys.platform == "linux" else set()


def threads_unready_for_fork() -> set[int]:
    """Return the threads that a forked process would lack. Some, such as those of OpenBLAS, stop at a fork."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    unready = set()
    for thread in thread_ids():
        with contextlib.suppress(OSError):  # The thread has just ended.
            if Path(f"/proc/self/task/{thread}/comm").read_text().strip() not in _HARMLESS_THREADS:
                unready.add(thread)
    return unready


def mapped_files() -> set[str]:
    """Return the files that are mapped into memory, such as shared libraries. Only Linux lists them."""
    if sys.platform != "linux":
        return set()
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {line[line.index("/") :] for line in lines if "/" in line}
    return set(filter(os.path.isfile, paths))


def bytes_read() -> int:
    """Return how many bytes this process has read from files, apart from those that this function reads. Linux only."""
    descriptor = os.open("/proc/self/io", os.O_RDONLY)
    try:
        counters = os.read(descriptor, 4096)
    finally:
        os.close(descriptor)
    total = int(counters.split()[1]) - _own_reads[0]
    _own_reads[0] += len(counters)
    return total


def signal_handlers() -> list[object]:
    """Return the handlers of the signals that a runner handles itself."""
    return [signal.getsignal(number) for number in _RUNNER_SIGNALS]


def import_settings() -> tuple[object, ...]:
    """Return the environment, working folder and import path, which can all affect a later import."""
    environment = dict(os.environ._data)  # type: ignore[attr-defined]  # A copy of `os.environ` decodes every entry.
    return environment, os.getcwd(), list(sys.path)


def generator_states() -> dict[str, object]:
    """Return the state of each library's global random generator, which changes when it is seeded or drawn from."""
    states: dict[str, object] = {"random": random.getstate()}
    if get_state := _imported_attribute("numpy.random", "get_state"):
        _, keys, *position = get_state()
        states["numpy.random"] = keys.tobytes(), position
    if generator := _imported_attribute("torch", "default_generator"):
        states["torch"] = generator.get_state().tolist()
    return states


def reseed(generators: Iterable[random.Random]) -> None:
    """Seed `generators` and the global ones from entropy. Python does so for `random` at a fork by itself."""
    for generator in generators:
        random.Random.seed(generator)
    if seed := _imported_attribute("numpy.random", "seed"):
        seed()
    if torch_generator := _imported_attribute("torch", "default_generator"):
        torch_generator.seed()


def _imported_attribute(name: str, attribute: str) -> Any:
    """Return a module's attribute if its import has finished, or else None. A half-imported torch crashes."""
    module = sys.modules.get(name)
    if module is None or getattr(module.__spec__, "_initializing", False):
        return None
    return getattr(module, attribute, None)


def modules_holding_a_time(names: Iterable[str], since: float, ignored: object) -> Iterator[str]:
    """Yield the modules among `names` whose globals hold a timestamp between `since` and now.

    This finds clock reads in compiled code, such as Pydantic's `default_factory=datetime.now`, which the profiler
    misses. An object that several modules share counts only for the first. `ignored` is an object not to search: the
    caller, which can be reached through a copy of the built-ins.
    """
    period = _Period(since, time.time())
    namespaces = {name: module_globals(module) for name, module in list(sys.modules.items())}
    seen = {id(namespace) for namespace in namespaces.values()} | {id(ignored)}
    for name in names:
        if any(map(period.contains, _values_of(name, namespaces.get(name, {}), seen))):
            yield name


def new_objects_hold_a_time(since: float, ignored: object) -> bool:
    """Return whether an object that was made after `gc.freeze` holds a timestamp between `since` and now."""
    gc.collect()
    level = [value for value in gc.get_objects() if value is not ignored and type(value) is not FrameType]
    period = _Period(since, time.time())
    while level:
        values, level = gc.get_referents(*level), []
        for value in values:
            kind = type(value)
            if kind is dict or kind is tuple:
                if not gc.is_tracked(value):  # Those that hold only plain values are not listed.
                    level.append(value)
            elif issubclass(kind, (int, float, date)) and value is not since and period.contains(value):
                return True
    return False


def module_globals(module: object) -> dict[str, object]:
    """Return a module's globals without making a lazy module load."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, object] = ModuleType.__getattribute__(module, "__dict__")
    return namespace


def _values_of(module: str, namespace: dict[str, object], seen: set[int]) -> Iterator[object]:
    """Yield the numbers and dates that a module's globals lead to. No code of the objects on the way is run."""
    level = [value for name, value in namespace.items() if name not in ("__spec__", "__loader__")]
    for _ in range(_MAX_DEPTH):
        containers = []
        for value in level:
            kind = type(value)
            if type(kind) is type and kind in _NEVER_SEARCHED:  # Hashing another class could run its metaclass.
                continue
            if kind is int or kind is float or issubclass(kind, date):
                yield value
            elif not issubclass(kind, type) or _is_defined_in(module, value):
                identity = id(value)
                if identity not in seen:
                    seen.add(identity)
                    containers.append(value)
        level = gc.get_referents(*containers)


def _is_defined_in(module: str, kind: object) -> bool:
    owner = type.__getattribute__(kind, "__dict__").get("__module__")
    return type(owner) is str and owner == module


class _Period:
    """A span of time that recognises timestamps in seconds or nanoseconds, datetimes and dates."""

    def __init__(self, start: float, end: float) -> None:
        self._start, self._end = start, end
        # A time with no zone may be local or UTC.
        self._naive = [
            [datetime.fromtimestamp(moment, zone).replace(tzinfo=None) for moment in (start, end)]
            for zone in (None, UTC)
        ]

    def contains(self, value: object) -> bool:
        if isinstance(value, float):
            return self._start <= value <= self._end
        if isinstance(value, int):
            return self._start * 1e9 <= value <= self._end * 1e9
        if not isinstance(value, datetime):
            return any(end.date() == value for _, end in self._naive)
        if all(value.year != end.year for _, end in self._naive):  # Also pandas' NaT, and years that overflow.
            return False
        if value.tzinfo:
            return self._start <= value.timestamp() <= self._end
        return any(start <= value <= end for start, end in self._naive)
