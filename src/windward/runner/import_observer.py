"""Record what each module depends on while it is imported.

A preloaded module is imported once for many tasks. That is right only if every import would give the same result. A
module is *volatile* if it would not: it read the clock, say, or left a connection open.

Compiled code cannot be observed directly. It is seen by what it leaves behind (descriptors, threads, stored times,
mapped files and the state of the global random generators), and by the paths that Python code could have given it.
"""

import builtins
import contextlib
import functools
import importlib._bootstrap
import importlib.machinery
import importlib.util
import operator
import os
import random
import ssl
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date
from types import CodeType, FrameType
from typing import Any

from windward.protocol.fork_server import ImportInputs, file_stamp
from windward.runner import process_state
from windward.sdk import parse_context
from windward.sdk.parse_context import is_library, is_user_file

CLOCK = "reads the clock"
_ENTROPY = "draws a random value"
_PROCESS = "starts a process"
_THREAD = "starts a thread"
_CONNECTION = "opens a connection"
WRITE = "changes a file"
_PROCESS_ID = "reads its process id"
MACHINE = "reads the state of the machine"
_GLOBAL_GENERATOR = "seeds or draws from a global random generator"

#: Built-in functions and methods, by name, whose result differs from call to call.
_VOLATILE_CALLS = {
    **dict.fromkeys(("time", "time_ns", "localtime", "gmtime", "ctime", "asctime", "strftime"), CLOCK),
    **dict.fromkeys(("monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns"), CLOCK),
    **dict.fromkeys(("clock_gettime", "clock_gettime_ns", "process_time", "process_time_ns", "times"), CLOCK),
    **dict.fromkeys(("thread_time", "thread_time_ns", "getrusage", "gettimeofday"), CLOCK),
    **dict.fromkeys(("now", "utcnow", "today"), CLOCK),
    **dict.fromkeys(("urandom", "getrandom", "RAND_bytes", "generate_time_safe"), _ENTROPY),
    **dict.fromkeys(("getentropy", "RAND_priv_bytes", "arc4random", "arc4random_buf"), _ENTROPY),
    **dict.fromkeys(("randombytes", "randombytes_buf", "uuid1", "uuid4", "uuid6", "uuid7"), _ENTROPY),
    **dict.fromkeys(("generate_key", "generate_private_key"), _ENTROPY),
    **dict.fromkeys(("getpid", "getppid", "getpgrp", "getsid", "get_native_id"), _PROCESS_ID),
    **dict.fromkeys(("statvfs", "getloadavg"), MACHINE),
    **dict.fromkeys(("start_new_thread", "start_joinable_thread"), _THREAD),
    "load_cert_chain": "reads a private key",
    "fork_exec": _PROCESS,
}
_VOLATILE_AUDIT_EVENTS = {
    **dict.fromkeys(("os.system", "os.fork", "os.forkpty", "os.posix_spawn"), _PROCESS),
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg", "sqlite3.connect"), _CONNECTION),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"), "looks up a host"),
    **dict.fromkeys(("os.remove", "os.rename", "os.rmdir", "os.truncate", "os.utime", "os.link", "os.symlink"), WRITE),
    "mmap.__new__": "maps shared memory",
}
_AUDITED = frozenset(
    {*_VOLATILE_AUDIT_EVENTS, "ctypes.dlsym", "exec", "open", "os.listdir", "os.scandir", "os.mkdir", "os.chdir"}
)
_GENERATOR_READS = ("random", "getrandbits", "getstate")
#: Functions that make a volatile call but always return the same result, by module and name.
_STABLE_FUNCTIONS = {
    ("logging", "makeRecord"),
    ("_strptime", "__init__"),
    ("tempfile", "_get_default_tempdir"),
    ("ctypes.util", "find_library"),
    ("platform", "processor"),
    ("platform", "architecture"),
    ("importlib._bootstrap_external", "set_data"),
    ("windward.lint.dag_structure", "moving_start_dates"),  # It reports only files that read the clock themselves.
}
#: Submodules of common libraries that make a volatile call at import, with no effect on a task's result.
_STABLE_MODULES = {
    "numpy.random.mtrand": {_ENTROPY},  # Its global generator, which is reseeded for each task.
    "numpy.f2py.rules": {CLOCK},  # A date for a comment in generated code.
    "scipy.stats._new_distributions": {_ENTROPY},  # Examples for docstrings.
    "sklearn.ensemble._hist_gradient_boosting.grower": {_ENTROPY},  # A default that every estimator replaces.
    "sklearn.ensemble._hist_gradient_boosting.splitting": {_ENTROPY},  # The same.
    "joblib._multiprocessing_helpers": {_PROCESS_ID, _ENTROPY},  # The name of a semaphore that it makes and removes.
    "psutil": {MACHINE},  # The start of the first `cpu_percent()`, which it documents as meaningless.
    "psutil._pslinux": {_PROCESS_ID, MACHINE},  # It looks for features of the kernel.
    "rich.style": {_GLOBAL_GENERATOR},  # The first id of links in a terminal.
    "opentelemetry.context": {_ENTROPY},  # Keys that never leave the process.
    "opentelemetry.trace.propagation": {_ENTROPY},  # The same.
    "opentelemetry.baggage": {_ENTROPY},  # The same.
    "fastapi.telemetry._api": {_ENTROPY},  # The same.
    "openai.lib.bedrock": {_ENTROPY},  # The same.
    "bson.objectid": {_PROCESS_ID, _ENTROPY},  # It notices a fork by itself.
    "fsspec.spec": {_PROCESS_ID},  # The same.
    "fsspec.implementations.local": {_PROCESS_ID},  # The same.
}
#: Files under /proc and /dev that do not change while the machine is up.
_STABLE_SYSTEM_FILES = ("/dev/null", "/sys/", "/proc/cpuinfo", "/proc/version", "/proc/self/maps", "/proc/self/cgroup")
#: Functions of `os` that look at a path and raise no audit event.
PATH_FUNCTIONS = ("stat", "lstat", "access", "readlink")
#: A file that changed this recently may change again without a new timestamp, or with every task.
RECENT_CHANGE_SECONDS = 2.0
#: pandas and NumPy read the clock in compiled code when these are given "now" or "today".
_COMPILED_TIME_TYPES = frozenset({"Timestamp", "Period", "to_datetime", "date_range", "datetime64"})
_NOW = frozenset({"now", "utcnow", "today"})

_LOAD_MODULE: CodeType = importlib._bootstrap._load_unlocked.__code__  # type: ignore[attr-defined]
_FIND_MODULE: CodeType = importlib._bootstrap._gcd_import.__code__  # type: ignore[attr-defined]
_SEED = random.Random.seed.__code__
_GET_PARSING_CONTEXT = parse_context.get_parsing_context.__code__


@dataclass
class ObservedModule:
    """What is known about one module's import."""

    name: str
    #: The module that first imported this one. None for a library that a DAG file imports.
    importer: str | None
    #: The modules that it imports, whether or not they had been imported before.
    imports: set[str] = field(default_factory=set)
    #: What makes it volatile, such as "reads the clock".
    volatile: str | None = None
    #: If its import may affect later imports, the number of modules that had begun to load by then.
    affects_imports_from: int | None = None


class ImportObserver:
    """Imports libraries, and records their modules and the files that those read."""

    #: The names of the built-in functions and methods whose calls are examined.
    watched_built_ins = frozenset(
        {*_VOLATILE_CALLS, *_GENERATOR_READS, "seed", "setstate", "setprofile", "set_default_verify_paths"}
    )
    allows_user_code = False

    def __init__(self, inputs: ImportInputs) -> None:
        #: In the order in which their imports began.
        self.modules: dict[str, ObservedModule] = {}
        self.inputs = inputs
        #: Generators that were seeded from entropy, by id, since a subclass need not be hashable.
        self.generators: dict[int, random.Random] = {}
        self._started_at = time.time()
        self._stack: list[ObservedModule] = []
        #: The names of the modules, in the order in which their imports ended.
        self._finished: list[str] = []
        self._recording = False
        self._load_frames: list[FrameType] = []
        #: The modules in which calls of Python functions are examined.
        self._watched_modules = {importlib._bootstrap.__name__, random.__name__, parse_context.__name__}
        self._made_folders: set[str] = set()
        self._mentioned_paths: set[str] = set()
        #: Open descriptors and running threads, each with the module that opened or started it.
        self._descriptors: dict[int, ObservedModule | None] = dict.fromkeys(process_state.open_descriptors())
        self._threads: dict[int, ObservedModule | None] = dict.fromkeys(process_state.thread_ids())
        self._generator_states = process_state.generator_states()
        self._import_settings = process_state.import_settings()
        self._signal_handlers = process_state.signal_handlers()
        self._audit_hook = functools.partial(self._on_audit_event)
        sys.addaudithook(self._audit_hook)

    def import_library(self, name: str, then: Callable[[], object] | None = None) -> bool:
        """Import a library and call `then`, both under observation. Return whether they succeeded."""
        with self._hooks_installed():
            try:
                importlib.import_module(name)
                if then:
                    self._enter(name)
                    then()
                    self._leave()
            except BaseException as error:
                self._enter(name)
                self.mark_incomplete(f"raises {type(error).__name__} outside a task")
                return False
        return True

    def mark_incomplete(self, why: str) -> None:
        """Mark the current module as volatile, and record that the rest of its import could not be observed."""
        self._mark_volatile(why)
        self._mark_affects_imports()

    def finish(self) -> None:
        """Record what the imports have left behind, and stop observing."""
        # An audit hook cannot be removed. Pointed at a built-in function, it runs no Python code in tasks.
        self._audit_hook.__setstate__((operator.is_, (), None, None))  # type: ignore[attr-defined]
        for path in process_state.mapped_files():
            self.inputs.package_files.setdefault(path, file_stamp(path))
        for path in self._made_folders:
            self.inputs.data_files[path] = file_stamp(path, content=False)
        for descriptor in process_state.open_descriptors():
            if module := self._descriptors.get(descriptor):
                module.volatile = module.volatile or "leaves a file or a connection open"
        for thread in process_state.threads_unready_for_fork():
            if module := self._threads.get(thread):
                module.volatile = module.volatile or _THREAD
        libraries = [name for name in self._finished if not _is_stable(name, CLOCK)]
        for name in process_state.modules_holding_a_time(libraries, self._started_at, ignored=self):
            self.modules[name].volatile = self.modules[name].volatile or CLOCK

    @contextlib.contextmanager
    def _hooks_installed(self) -> Iterator[None]:
        originals: dict[str, Any] = {name: getattr(os, name) for name in PATH_FUNCTIONS}
        for name, function in originals.items():
            setattr(os, name, Wrapper(function, self._on_path_function))
        # The profiler is not told when compiled code calls this, but it is when the wrapper does.
        originals["urandom"] = os.urandom
        os.urandom = Wrapper(os.urandom, lambda *_: None)
        import_function = builtins.__import__
        builtins.__import__ = import_wrapper = Wrapper(import_function, self._on_import_statement)
        self._recording = True
        sys.setprofile(self._on_profile_event)
        try:
            yield
        finally:
            self._recording = False
            sys.setprofile(None)
            self._stack.clear()
            # A library may have put a wrapper of its own on top.
            if builtins.__import__ is import_wrapper:
                builtins.__import__ = import_function
            for name, function in originals.items():
                if isinstance(getattr(os, name), Wrapper):
                    setattr(os, name, function)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Keep the observer's own reads out of the record."""
        was_recording, self._recording = self._recording, False
        try:
            yield
        finally:
            self._recording = was_recording

    def _enter(self, name: str) -> None:
        self._compare_process_state()
        importer = self._stack[-1] if self._stack else None
        module = self.modules.setdefault(name, ObservedModule(name, importer.name if importer else None))
        if importer:
            importer.imports.add(name)
        self._stack.append(module)

    def _leave(self) -> None:
        for name, value in list(process_state.module_globals(sys.modules.get(self._stack[-1].name)).items()):
            if name not in ("__file__", "__cached__"):
                self._note_mentioned_path(value)
        self._compare_process_state()
        self._finished.append(self._stack.pop().name)

    def _compare_process_state(self) -> None:
        """Attribute to the current module whatever has changed since a module last began or ended."""
        with self._paused():
            current = self._stack[-1] if self._stack else None
            self._descriptors = {fd: self._descriptors.get(fd, current) for fd in process_state.open_descriptors()}
            self._threads = {thread: self._threads.get(thread, current) for thread in process_state.thread_ids()}
            states = process_state.generator_states()
            settings = process_state.import_settings()
            handlers = process_state.signal_handlers()
        if any(states.get(name) != state for name, state in self._generator_states.items()):
            self._mark_volatile(_GLOBAL_GENERATOR)
        if settings != self._import_settings:
            self._mark_affects_imports()
        if handlers != self._signal_handlers:
            self._mark_volatile("sets a signal handler")
        self._generator_states, self._import_settings, self._signal_handlers = states, settings, handlers

    def _mark_volatile(self, why: str) -> None:
        if not self._stack or self._stack[-1].volatile:
            return
        module = self._stack[-1]
        if _is_stable(module.name, why):
            return
        with self._paused():
            if not _is_within_stable_function():
                module.volatile = why

    def _mark_affects_imports(self) -> None:
        if self._stack and self._stack[-1].affects_imports_from is None:
            self._stack[-1].affects_imports_from = len(self.modules)

    def _on_profile_event(self, frame: FrameType, event: str, argument: Any) -> None:
        # This runs a million times for pandas, and reading `frame.f_code` is slow, since it raises an audit event.
        if event == "c_call":
            if argument.__name__ in self.watched_built_ins and self._recording:
                self._on_built_in_call(argument, frame)
        elif event == "call":
            if frame.f_globals.get("__name__") in self._watched_modules and self._recording:
                self._on_python_call(frame)
        elif self._load_frames and frame is self._load_frames[-1] and event == "return":
            self._load_frames.pop()
            self._leave()
        elif type(argument) is str and not str(frame.f_globals.get("__name__")).startswith("importlib."):
            self._note_mentioned_path(argument)  # A return value, as of `os.path.join` or `os.getenv`.

    def _on_python_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is _LOAD_MODULE:
            self._load_frames.append(frame)
            self._on_module_load(frame.f_locals["spec"])
        elif code is _FIND_MODULE:
            arguments = frame.f_locals
            self._note_import(arguments["name"], arguments["package"], arguments["level"], ())
        elif code is _SEED:
            generator = frame.f_locals["self"]
            self.generators.pop(id(generator), None)
            if frame.f_locals["a"] is None:
                self.generators[id(generator)] = generator
        elif code is _GET_PARSING_CONTEXT:
            self.mark_incomplete("asks which task it is loaded for")
        elif _asks_compiled_code_for_the_time(code):
            self._mark_volatile(CLOCK)

    def _on_built_in_call(self, function: Any, frame: FrameType) -> None:
        name = function.__name__
        if name in _VOLATILE_CALLS:
            only_formats = isinstance(function.__self__, date) and name not in _NOW
            if not only_formats:
                self._mark_volatile(_VOLATILE_CALLS[name])
        elif name in _GENERATOR_READS and id(function.__self__) in self.generators:
            self._mark_volatile(_ENTROPY)
        elif name == "seed" and type(function.__self__).__module__ == "torch._C":
            self._mark_volatile(f"{_ENTROPY} with torch")
        elif name == "setstate":
            self.generators.pop(id(function.__self__), None)
        elif name == "set_default_verify_paths":
            with self._paused():
                paths = ssl.get_default_verify_paths()
            self._note_read(paths.cafile)
            self._note_read(paths.capath)
        elif function is sys.setprofile:
            self.mark_incomplete("starts a profiler")

    def _on_module_load(self, spec: importlib.machinery.ModuleSpec) -> None:
        self._enter(spec.name)
        if spec.has_location and spec.origin:
            with self._paused():
                self.inputs.package_files.setdefault(spec.origin, file_stamp(spec.origin))
            if is_user_file(spec.origin) and not self.allows_user_code:
                self.mark_incomplete("runs code that is not installed")

    def _on_import_statement(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> None:
        if self._recording:
            self._note_import(name, (globals or {}).get("__package__"), level, fromlist or ())

    def _note_import(self, name: str, package: str | None, level: int, members: Any) -> None:
        if self._stack:
            with contextlib.suppress(ImportError):  # The import itself is about to raise it.
                module = importlib.util.resolve_name("." * level + name, package)
                self._stack[-1].imports.update([module, *(f"{module}.{member}" for member in members)])

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._recording and event in _AUDITED:
            self._examine_audit_event(event, arguments, sys._getframe(1))

    def _examine_audit_event(self, event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
        if event in _VOLATILE_AUDIT_EVENTS:
            self._mark_volatile(_VOLATILE_AUDIT_EVENTS[event])
        elif event == "ctypes.dlsym" and arguments[1] in _VOLATILE_CALLS:
            self._mark_volatile(_VOLATILE_CALLS[arguments[1]])
        elif event == "exec" and self._stack and isinstance(arguments[0], CodeType):
            self._watch_for_compiled_clocks(self._stack[-1].name, arguments[0])
            for constant in arguments[0].co_consts:
                self._note_mentioned_path(constant)
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            if arguments[0] != os.devnull and not isinstance(arguments[0], int):
                self._mark_volatile(WRITE)
        elif event == "open":
            self._note_read(arguments[0])
        elif event in ("os.listdir", "os.scandir") and not is_import_system(caller):
            self._note_read(arguments[0] or os.curdir)
        elif event == "os.chdir":
            self._note_read(arguments[0], content=False)
        elif event == "os.mkdir" and not is_import_system(caller):
            self._made_folders.add(os.path.abspath(os.fsdecode(arguments[0])))

    def _watch_for_compiled_clocks(self, module: str, code: CodeType) -> None:
        """Watch the module's function calls if any of its code may read the clock through pandas or NumPy."""
        if module.partition(".")[0] in ("pandas", "numpy"):
            return
        if _asks_compiled_code_for_the_time(code):
            self._watched_modules.add(module)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._watch_for_compiled_clocks(module, constant)

    def _on_path_function(self, path: Any = None, *_: Any, **__: Any) -> None:
        if self._recording:
            self._note_read(path, content=False)

    def _note_mentioned_path(self, value: object) -> None:
        """Record a value as an input if it is the absolute path of a file, since compiled code may read it unseen."""
        if type(value) is not str or not value.startswith("/") or value in self._mentioned_paths or not self._recording:
            return
        self._mentioned_paths.add(value)
        with self._paused():
            is_file = not _is_machine_state(value) and os.path.isfile(value)
        if is_file:
            self._note_read(value, content=False)

    def _note_read(self, target: Any, *, content: bool = True) -> None:
        """Record a file or a folder as an input. Without `content`, it was only looked for."""
        if not isinstance(target, str | bytes | os.PathLike):
            return
        with self._paused():
            path = os.path.abspath(os.fsdecode(target))
            stamp = file_stamp(path, content=content)
            has_just_changed = self._has_just_changed(stamp.changed_at)
            is_package_file = self._is_package_file(path, content)
        if path.endswith(".pyc") or path.startswith(_STABLE_SYSTEM_FILES):
            return
        if _is_machine_state(path):
            if content:
                self._mark_volatile(MACHINE)
        elif not path.isprintable():  # A message cannot hold a name that is not UTF-8.
            self.mark_incomplete(f"reads {path!a}")
        elif has_just_changed and not is_package_file:
            self.mark_incomplete(f"reads the changing file {path}")
        else:
            files = self.inputs.package_files if is_package_file else self.inputs.data_files
            # Keep the first stamp, so that a change between two reads is noticed.
            if path not in files or not files[path].changed_at:
                files[path] = stamp

    def _has_just_changed(self, changed_at: int) -> bool:
        return abs(time.time() - changed_at / 1e9) < RECENT_CHANGE_SECONDS

    def _is_package_file(self, path: str, content: bool) -> bool:
        """Return whether a file changes only with its package, unlike data such as a token."""
        if (path.endswith(".py") and not is_user_file(path)) or path in sys.path:
            return True
        is_metadata = ".dist-info" in path or ".egg-info" in path
        return is_library(path) and (is_metadata or not content or os.path.isdir(path))


class Wrapper:
    """Calls `before` ahead of a built-in function. Unlike a `def`, it does not bind as a method."""

    def __init__(self, function: Callable[..., Any], before: Callable[..., None]) -> None:
        self.__wrapped__, self.__name__, self._before = function, function.__name__, before

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._before(*arguments, **keywords)
        return self.__wrapped__(*arguments, **keywords)

    # For `os.stat in os.supports_dir_fd`.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _is_stable(module: str, why: str) -> bool:
    """Return whether the module is known to be safe to preload despite `why`, a behaviour seen during its import."""
    return why in _STABLE_MODULES.get(module, ()) or module.partition(".")[0] in sys.stdlib_module_names


def _is_machine_state(path: str) -> bool:
    return path.startswith(("/proc/", "/dev/")) and not path.startswith("/dev/shm/")


def is_import_system(frame: FrameType) -> bool:
    """Return whether a frame belongs to the code that finds and loads modules."""
    return frame.f_code.co_filename.startswith("<frozen importlib")


def _is_within_stable_function() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _STABLE_FUNCTIONS:
            return True
        if frame.f_code is _LOAD_MODULE:
            break
    return False


def _asks_compiled_code_for_the_time(code: CodeType) -> bool:
    """Return whether the code has a call like `pandas.Timestamp.now()`, which the profiler does not report."""
    if _COMPILED_TIME_TYPES.isdisjoint(code.co_names):
        return False
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]
    return not _NOW.isdisjoint([*code.co_names, *texts])
