"""Prepare and end the processes that a task starts with `multiprocessing` or joblib.

With the `spawn` and `forkserver` start methods, a function is sent to a new process by the name of its module. A DAG
file's module is on no import path, so the process is told where to find it. It also gets the task's channel, for
Variables and connections, as a fork would.
"""

import importlib.util
import multiprocessing.context
import multiprocessing.process
import operator
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from windward.code_copy import SameCode

#: By module name, the arguments of `dag_files.run_in_spawned_process`.
dag_files: dict[str, tuple[Any, ...]] = {}
#: Each is called when a process is spawned, and returns a function for the new process to call first.
preparers: list[Callable[[], Callable[[], object]]] = []

_POOL_MODULES = ("concurrent.futures.process", "joblib.externals.loky.process_executor", "loky.process_executor")


def shut_down_pools() -> None:
    """End the process pools that are still open, or the exit handler of `multiprocessing` would wait for ever.

    Python does this as it waits for all threads at exit. A task does not wait for its threads, as in Airflow.
    """
    for name in _POOL_MODULES:
        if name in sys.modules:
            sys.modules[name]._python_exit()


class _OriginalDirectory(str):
    """The directory name that `multiprocessing` and joblib send to a new process. Unpickling sets the process up."""

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:
            return str, (str(self),)
        # Unpickle both objects, and keep the second. `SameCode` must be first, since the new process imports Windward
        # as soon as it reads the name of one of its functions.
        return operator.getitem, ((SameCode(), _Preparation(str(self))), -1)


class _Preparation:
    """Unpickling this calls `_prepare_process`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare_process, (self._directory, dag_files, [preparer() for preparer in preparers])


def _prepare_process(directory: str, files: dict[str, tuple[Any, ...]], steps: list[Callable[[], object]]) -> str:
    """Set up a spawned process. This runs there, as `_OriginalDirectory` is unpickled."""
    dag_files.update(files)
    sys.meta_path.append(_DagFileImporter())
    for step in steps:
        step()
    return _OriginalDirectory(directory)


class _DagFileImporter:
    """Imports a DAG file by its module name in a spawned process."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in dag_files:
            return None
        return importlib.util.spec_from_loader(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make the module. `exec_module` replaces it in `sys.modules`."""

    def exec_module(self, module: ModuleType) -> None:
        # By name, so that a process that runs only a library's functions never imports the SDK.
        pkgutil.resolve_name("windward.runner.dag_files:run_in_spawned_process")(*dag_files[module.__name__])


vars(multiprocessing.process)["ORIGINAL_DIR"] = _OriginalDirectory(vars(multiprocessing.process)["ORIGINAL_DIR"] or "")
