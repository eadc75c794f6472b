"""Imports what every job needs, and a DAG file's libraries, before any process is forked."""

import importlib
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from windward.compat.finder import answer_for_airflow, modules_to_warm
from windward.model.errors import WindwardError
from windward.model.providers import provider_of
from windward.protocol.parents import Unfit
from windward.runner import sources
from windward.runner.import_observer import ImportObserver, ObservedModule
from windward.runner.rehearsal import rehearse
from windward.sdk import policies, providers, runtime

#: Most DAG files import some of these, and each would cost every task a few milliseconds.
_COMMON = "csv decimal glob hashlib pprint shutil sqlite3 statistics string textwrap _strptime urllib.request".split()  # noqa: SIM905
#: Too large to keep in every parent, for the few files that use them.
_ON_DEMAND = {"windward.sdk.storage"}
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
    handler = logging.StreamHandler(sys.stdout)
    # The supervisor reads the carriage return as the end of any unfinished line, such as a progress bar.
    handler.setFormatter(_RecordFormatter("\r%(levelname)s - %(message)s"))
    logging.basicConfig(handlers=[handler], level=runtime.settings().logging.logging_level)


class _RecordFormatter(logging.Formatter):
    """Indents the later lines of a warning or an error, so that the log's level filter keeps them with the first."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.levelno < logging.WARNING:
            return text
        return "\r" + "\t".join(text.removeprefix("\r").splitlines(keepends=True))


def preload(libraries: Sequence[str]) -> ImportObserver:
    """Import the libraries under observation, up to the first that fails."""
    observer = ImportObserver()
    with runtime.using(_Sealed(observer)):
        for library in libraries:
            # Most hooks ask which providers are installed.
            if not observer.import_library(library, then=providers.installed if provider_of(library) else None):
                break
    observer.finish()
    return observer


def unfit_report(observer: ImportObserver) -> Unfit | None:
    """Say which modules each task must import for itself, and which can be preloaded below them. None if all can."""
    modules = observer.modules
    volatile = {name: module.volatile for name, module in modules.items() if module.volatile}
    if not volatile:
        return None
    excluded = _with_dependents(volatile, modules)
    # A module that is imported later must find what an excluded one has done to the environment or the path.
    limits = [modules[name].affects_imports_from for name in excluded]
    limit = min((limit for limit in limits if limit is not None), default=len(modules))
    instead = []
    for module in list(modules.values())[:limit]:
        is_entry_point = module.importer is None or module.importer in excluded
        is_library = module.name in sys.modules and module.name.partition(".")[0] not in sys.stdlib_module_names
        if is_entry_point and is_library and module.name not in excluded:
            instead.append(module.name)
    return Unfit(volatile, tuple(instead), observer.inputs)


def _with_dependents(names: Iterable[str], modules: Mapping[str, ObservedModule]) -> set[str]:
    """Return `names`, and every module that cannot be imported without one of them."""
    dependents = defaultdict(list)
    for module in modules.values():
        for needed in (*module.imports, module.name.rpartition(".")[0]):
            dependents[needed].append(module.name)
    found, pending = set(), list(names)
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += dependents[name]
    return found


class _Sealed:
    """The runtime of a parent. What a library learnt from it would be stale in every later task."""

    def __init__(self, observer: ImportObserver) -> None:
        self._observer = observer

    def ask(self, *_: Any, **__: Any) -> NoReturn:
        self._observer.mark_cut_short("reads a Variable or a connection")
        raise WindwardError("A preloaded library cannot read a Variable or a connection.")

    def dialect_of(self, *_: Any, **__: Any) -> NoReturn:
        self._observer.mark_cut_short("defines a DAG or a task")
        raise WindwardError("A preloaded library cannot define a DAG or a task.")

    test = dialect_of
