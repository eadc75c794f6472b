"""Imports what every job needs, and a DAG file's libraries, before any process is forked."""

import contextlib
import importlib
import logging
import os
import stat
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

from windward.compat.finder import answer_for_airflow, modules_to_warm
from windward.model.errors import WindwardError
from windward.model.providers import provider_of
from windward.protocol.parents import Unfit
from windward.runner import sources
from windward.runner.rehearsal import rehearse
from windward.sdk import policies, providers, runtime

#: Most DAG files import some of these, and each would cost every task a few milliseconds.
_COMMON = "csv decimal glob hashlib pprint shutil sqlite3 statistics string textwrap _strptime urllib.request".split()  # noqa: SIM905
#: Too large to keep in every parent, for the few files that use them.
_ON_DEMAND = {"windward.sdk.storage"}
#: jemalloc, which pyarrow brings, stops and restarts this thread around a fork by itself.
_HARMLESS_THREADS = {"jemalloc_bg_thd"}
#: For each size. More than this saves nothing further.
_GAP_BYTES = 60_000


def warm_the_basics() -> None:
    answer_for_airflow()
    sources.install_loader()
    for module in (*_COMMON, *modules_to_warm()):
        if module not in _ON_DEMAND:
            importlib.import_module(module)
    policies.of_packages()
    rehearse()


def fill_gaps() -> list[bytes]:
    """Objects of each small size, to be kept in the gaps that imports have left in Python's heap.

    Otherwise a child's own objects land there, and it copies a shared page for each: 0.4 MB more for every task.
    """
    empty = sys.getsizeof(b"")
    return [bytes(size - empty) for size in range(48, 513, 16) for _ in range(_GAP_BYTES // size)]


def send_logs_to_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    level = runtime.settings().logging.logging_level
    logging.basicConfig(stream=sys.stdout, level=level, format="%(levelname)s - %(message)s")


def warm(library: str) -> Unfit | None:
    sockets, sealed = _sockets(), _Sealed()
    try:
        with runtime.using(sealed):
            importlib.import_module(library)
            if provider_of(library):
                providers.installed()  # Most hooks ask.
    except BaseException as error:
        return Unfit(library, sealed.why or f"it cannot be imported on its own ({type(error).__name__})")
    if why := sealed.why or (_sockets() - sockets and "it opens a socket") or (_has_threads() and "it starts a thread"):
        return Unfit(library, f"{why} when it is imported")
    return None


class _Sealed:
    """The runtime of a parent. What a library learnt from it would be stale in every later task."""

    why = ""

    def ask(self, *_: Any, **__: Any) -> NoReturn:
        self.why = "it reads a Variable or a connection"
        raise WindwardError(self.why)

    dialect_of = test = ask


def _sockets() -> set[int]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                found.add(descriptor)
    return found


def _has_threads() -> bool:
    if threading.active_count() > 1:
        return True
    # A library that is ready for a fork, such as OpenBLAS under NumPy, stops its threads at the first one.
    if _native_threads():
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    return _native_threads()


def _native_threads() -> bool:
    names = []
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            names += [(thread / "comm").read_text().strip()] * (thread.name != str(os.getpid()))
    return not _HARMLESS_THREADS.issuperset(names)
