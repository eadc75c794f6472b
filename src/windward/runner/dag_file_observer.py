"""Record what a DAG file depends on while it is executed, to decide whether one execution can serve many tasks.

A file is *volatile* if another execution could give another result, or has a side effect. This adds to what
`ImportObserver` records about libraries. The user's own code gets stricter rules, since it often reads data.
"""

import dis
import itertools
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from stat import S_ISDIR, S_ISREG, S_ISSOCK
from types import CodeType, FrameType
from typing import Any, TypeVar

from windward.compat.shims import days_ago
from windward.protocol.fork_server import JOB_VARIABLE, ImportInputs, VolatileFile
from windward.runner import dag_files, process_state
from windward.runner.import_observer import (
    CLOCK,
    MACHINE,
    PATH_FUNCTIONS,
    WRITE,
    ImportObserver,
    Wrapper,
    is_import_system,
)
from windward.sdk.execution import context
from windward.sdk.parse_context import is_user_file

T = TypeVar("T")

#: Calls whose effect every task must have, or that a fork does not pass on.
_SIDE_EFFECTS = {
    **dict.fromkeys(("alarm", "setitimer"), "sets a timer"),
    **dict.fromkeys(("chmod", "chown", "lchown", "mkfifo", "mknod", "setxattr", "removexattr"), WRITE),
    **dict.fromkeys(("flock", "lockf"), "locks a file"),
    **dict.fromkeys(("kill", "killpg"), "sends a signal"),
    "syslog": "writes to the system's log",
}
#: Functions that call `os.stat` only to learn whether a path exists, and what kind it is.
_EXISTENCE_CHECKS = frozenset(
    "exists lexists isdir isfile islink is_dir is_file is_symlink realpath _joinrealpath resolve".split()  # noqa: SIM905
)
#: Calls that libraries make harmlessly as they are imported, but that the user's code may rely on in each task.
_USER_SIDE_EFFECTS = {"register_at_fork": "registers a handler for forks", "signal": "sets a signal handler"}
#: Compiled code reads the clock unseen if it is given one of these words, or a function with that name.
_CLOCK_NAMES = frozenset({"now", "utcnow", "today", "time_ns"})
#: Packages whose compiled code only computes, or gets its files and entropy through Python.
_OBSERVABLE_PACKAGES = frozenset(
    "charset_normalizer markupsafe msgspec numpy orjson pandas pendulum simplejson sqlalchemy yaml".split()  # noqa: SIM905
)
_ENTRY_METHODS = ("stat", "is_dir", "is_file")
#: A file system that records fractions of a second gives a new timestamp to a change that comes this much later.
_FINE_TIMESTAMP_SECONDS = 0.05
#: Compiled code that has connected to a server has taken at least this long.
_CONNECT_SECONDS = 50e-6


class DagFileObserver(ImportObserver):
    """Observes one execution of a DAG file. `on_volatile` is called before the first act that makes it volatile."""

    watched_built_ins = ImportObserver.watched_built_ins | {
        *_SIDE_EFFECTS, *PATH_FUNCTIONS, *_ENTRY_METHODS, *_USER_SIDE_EFFECTS
    }  # fmt: skip
    allows_user_code = True

    def __init__(
        self,
        path: str,
        inputs: ImportInputs,
        generators: Iterable[random.Random],
        on_volatile: Callable[[VolatileFile], object],
    ) -> None:
        """Set up the observer. `inputs` and `generators` come from the libraries that are already imported."""
        super().__init__(inputs)
        self.generators = {id(generator): generator for generator in generators}
        self._module_name = dag_files.module_name(path)
        self._watched_modules |= {self._module_name, os.__name__, *_libraries_that_may_use_numpy()}
        #: The user's modules and functions that have run, each with its globals.
        self._user_code: dict[CodeType, dict[str, object]] = {}
        self._is_for_task = False
        self._last_event_at = time.perf_counter()
        self._on_volatile = on_volatile
        self._cache = os.path.join(dag_files.cache_folder(), "")
        #: The bytes that this process had read when a module last began or ended.
        self._bytes_read = process_state.bytes_read()
        #: The bytes that the user's code has read, less the sizes of the files that it has opened through Python.
        self._unexplained_bytes = 0

    def observe(self, execute: Callable[[], T]) -> T:
        """Call the function that executes the DAG file, and return its result."""
        with self._hooks_installed():
            self._enter(self._module_name)
            result = execute()
            # A new file in one of these could be imported in place of another module, or of a missing one.
            for folder in list(sys.path_importer_cache):
                if is_user_file(os.path.join(folder, "")):
                    self._note_read(folder)
            self._leave()
        self.finish()
        for module in self.modules.values():
            if module.volatile:
                self._on_volatile(VolatileFile(module.volatile))
        compiled = _compiled_packages() - _OBSERVABLE_PACKAGES
        for code, namespace in self._user_code.items():
            if use := _first_use_of(compiled, code, namespace):
                self._on_volatile(use)
        if process_state.new_objects_hold_a_time(self._started_at, ignored=self):
            self._on_volatile(VolatileFile(CLOCK))
        return result

    def import_for_task(self, libraries: Iterable[str]) -> None:
        """Import libraries ahead of a task, which would have had its context set. Call this within `observe`."""
        self._is_for_task = True
        self._watched_modules |= {context.__name__}
        for library in libraries:
            module, _, member = library.partition(":")
            __import__(module, fromlist=[member] if member else [])

    @property
    def _is_in_user_code(self) -> bool:
        """Whether the innermost module that is being executed is the user's."""
        name = self._stack[-1].name if self._stack else ""
        path = process_state.module_globals(sys.modules.get(name)).get("__file__")
        return name == self._module_name or is_user_file(str(path))

    def _mark_volatile(self, why: str) -> None:
        with self._paused():
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            if why == CLOCK and any(frame.f_code is days_ago.__code__ for frame in frames):
                return  # It depends only on the date, and no result is used after that has changed.
            super()._mark_volatile(why)
            if self._stack and self._stack[-1].volatile:
                self._on_volatile(_at_user_line(why, frames))

    def _compare_process_state(self) -> None:
        """Also detect a file that compiled code has read, as more bytes than Python has opened."""
        with self._paused():
            before, self._bytes_read = self._bytes_read, process_state.bytes_read()
        if self._is_in_user_code:
            self._unexplained_bytes += self._bytes_read - before
        if self._unexplained_bytes > 0:
            self._mark_volatile("reads a file in compiled code")
        super()._compare_process_state()

    def _on_profile_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if time.perf_counter() - self._last_event_at > _CONNECT_SECONDS and self._recording:
            self._look_for_sockets()
        super()._on_profile_event(frame, event, argument)
        self._last_event_at = time.perf_counter()

    def _look_for_sockets(self) -> None:
        """Detect a connection that compiled code has opened, such as a database driver. It raises no audit event."""
        with self._paused():
            opened = process_state.open_descriptors() - self._descriptors.keys() if self._is_in_user_code else ()
            has_socket = any(S_ISSOCK(os.fstat(descriptor).st_mode) for descriptor in opened)
        if has_socket:
            self._mark_volatile("opens a connection")

    def _on_module_load(self, spec: ModuleSpec) -> None:
        super()._on_module_load(spec)
        if is_user_file(spec.origin or ""):
            self._watched_modules.add(spec.name)

    def _on_python_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is os._Environ.__getitem__.__code__ and JOB_VARIABLE in repr(frame.f_locals["key"]):
            self._mark_volatile("asks which task it is loaded for")
        elif self._is_for_task and _reads_task_context(frame):
            self._mark_volatile("imports a library that reads the context of its task")
        elif not is_user_file(code.co_filename):
            super()._on_python_call(frame)
        elif code not in self._user_code:
            self._user_code[code] = frame.f_globals
            words = [constant for constant in code.co_consts if isinstance(constant, str)]
            if not _CLOCK_NAMES.isdisjoint([*code.co_names, *words]):
                self._mark_volatile(CLOCK)

    def _on_built_in_call(self, function: Any, frame: FrameType) -> None:
        name, owner = function.__name__, function.__self__
        if isinstance(owner, os.DirEntry):
            with self._paused():
                depends_on_target = name == "stat" or owner.is_symlink()
            if depends_on_target:
                self._note_read(owner.path, content=name == "stat")
        elif name in PATH_FUNCTIONS:
            self._on_path_call(name, frame)
        elif name in _SIDE_EFFECTS:
            self._mark_volatile(_SIDE_EFFECTS[name])
        elif name in _USER_SIDE_EFFECTS:
            if self._is_in_user_code:
                self._mark_volatile(_USER_SIDE_EFFECTS[name])
        else:
            super()._on_built_in_call(function, frame)

    def _on_path_call(self, function_name: str, frame: FrameType) -> None:
        """Record a path that `os.stat` or a similar function is about to be given."""
        if frame.f_code is Wrapper.__call__.__code__:
            arguments, keywords = frame.f_locals["arguments"], frame.f_locals["keywords"]
            callers = {caller.f_code.co_name for caller in itertools.islice(_callers_of(frame), 2)}
            wants_content = self._is_in_user_code and callers.isdisjoint(_EXISTENCE_CHECKS)
            if keywords.get("dir_fd") is not None:
                self._mark_volatile("reads a folder by its descriptor")
            path = arguments[0] if arguments else keywords.get("path")
            self._note_read(path, content=wants_content)
            if wants_content and function_name == "readlink":  # A link can be changed only by replacing it.
                self._note_read(os.path.dirname(path) or os.curdir)
        elif self._is_in_user_code and not is_import_system(frame):
            self._mark_volatile("looks at a path in a way that cannot be observed")

    def _on_path_function(self, path: Any = None, *_: Any, **__: Any) -> None:
        """Do nothing. `_on_path_call` also sees the wrappers that preloaded libraries have kept."""

    def _examine_audit_event(self, event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
        if event == "open":
            self._on_open(arguments[0], arguments[2])
        elif event == "os.mkdir" and not is_import_system(caller):
            with self._paused():
                is_new = not os.path.isdir(arguments[0])
            if is_new:
                self._mark_volatile(WRITE)
        elif event in ("os.listdir", "os.scandir") and isinstance(arguments[0], int):
            self._mark_volatile("reads a folder by its descriptor")
        elif event == "ctypes.dlsym" and self._is_in_user_code:
            self._mark_volatile("calls a C function")
        super()._examine_audit_event(event, arguments, caller)

    def _on_open(self, target: Any, flags: int) -> None:
        if isinstance(target, int) or target == os.devnull:
            return
        with self._paused():
            status = os.stat(target) if os.path.exists(target) else None
            is_system_file = os.path.abspath(os.fsdecode(target)).startswith(("/proc/", "/sys/"))
        if status is None:
            if flags & os.O_CREAT:
                self._mark_volatile(WRITE)
        elif self._is_in_user_code and (is_system_file or not (S_ISREG(status.st_mode) or S_ISDIR(status.st_mode))):
            self._mark_volatile(MACHINE)
        elif self._is_in_user_code and S_ISREG(status.st_mode):
            self._unexplained_bytes -= status.st_size

    def _note_read(self, target: Any, *, content: bool = True) -> None:
        if not (isinstance(target, str) and target.startswith(self._cache)):  # Bytecode is checked against its source.
            super()._note_read(target, content=content)

    def _is_package_file(self, path: str, content: bool) -> bool:
        return not is_user_file(os.path.join(path, "")) and super()._is_package_file(path, content)

    def _has_just_changed(self, changed_at: int) -> bool:
        if changed_at % 1_000_000_000:
            return abs(time.time() - changed_at / 1e9) < _FINE_TIMESTAMP_SECONDS
        return super()._has_just_changed(changed_at)


def _libraries_that_may_use_numpy() -> set[str]:
    """Return the imported modules whose functions could read the clock through NumPy or pandas."""
    if "numpy" not in sys.modules:
        return set()
    others = {"numpy", "pandas", "windward", *sys.stdlib_module_names}
    return {name for name in sys.modules if name.partition(".")[0] not in others}


def _compiled_packages() -> set[str]:
    """Return the installed packages that have loaded an extension module."""
    packages = set()
    for module in list(sys.modules.values()):
        if str(process_state.module_globals(module).get("__file__")).endswith(".so"):
            packages.add(_package_of(module))
    return packages - sys.stdlib_module_names


def _first_use_of(packages: set[str], code: CodeType, namespace: dict[str, object]) -> VolatileFile | None:
    """Return where the code uses one of the packages, whose inputs the profiler cannot see."""
    package_by_name = {name: _package_of(namespace[name]) for name in code.co_names if name in namespace}
    is_function = code.co_name != "<module>"
    imported = {name.partition(".")[0] for name in code.co_names} if is_function else set()
    if packages.isdisjoint({*package_by_name.values(), *imported}):
        return None
    for instruction in dis.get_instructions(code):
        package = None
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            package = package_by_name.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME" and is_function:  # A function imports only what it is about to use.
            package = instruction.argval.partition(".")[0]
        if package in packages:
            line = instruction.positions.lineno if instruction.positions else None
            return VolatileFile(f"uses the compiled library {package}", code.co_filename, line or 0)
    return None


def _package_of(value: object) -> str:
    name = process_state.module_globals(value).get("__name__")
    if name is None:
        name = getattr(value, "__module__", "") if callable(value) else type(value).__module__
    return str(name).partition(".")[0]


def _reads_task_context(frame: FrameType) -> bool:
    """Return whether a call that has just begun reads the task's context, or its `AIRFLOW_CTX_*` variables."""
    code = frame.f_code
    if code is os._Environ.__getitem__.__code__:
        return "AIRFLOW_CTX_" in repr(frame.f_locals["key"])
    return code in (os._Environ.__iter__.__code__, context.get_current_context.__code__)


def _callers_of(frame: FrameType) -> Iterable[FrameType]:
    """Yield a frame's callers, innermost first, without the observers' wrappers."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code is not Wrapper.__call__.__code__:
            yield caller


def _at_user_line(what: str, frames: Iterable[FrameType]) -> VolatileFile:
    for frame in frames:
        if is_user_file(path := frame.f_code.co_filename) and path.isprintable():
            return VolatileFile(what, path, frame.f_lineno)
    return VolatileFile(what)
