"""Choose the libraries that a fork server may import for a DAG file, and import them before any runner is forked.

Only libraries that the file imports before it does anything else qualify, because a library may read an environment
variable or a path that an earlier line has set. The syntax gives the candidates, and `ImportOrder` rules out what the
syntax cannot show. The fork server then observes the imports themselves.
"""

import ast
import importlib
import itertools
import logging
import os
import random
import socket
import sys
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn

import msgspec

from windward.compat.finder import activate_airflow_shim, modules_to_preload
from windward.compat.names import provider_of
from windward.engine.graph import reachable
from windward.lint.syntax import local_files, modules_named, syntax_tree
from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.operators.standard.decorators import task
from windward.operators.standard.python import PythonOperator
from windward.protocol import wire
from windward.protocol.fork_server import CannotPreload, ImportInputs
from windward.protocol.jobs import RunTask
from windward.runner import dag_files
from windward.runner.attempt import run_task
from windward.runner.channel import NullReporter
from windward.runner.import_observer import ImportObserver, ObservedModule
from windward.sdk import extensions, parse_context, policies, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.execution import xcom_backends
from windward.sdk.parse_context import is_library, is_user_file, search_path
from windward.sdk.serialization import serialize_dag

#: Functions that only make a value, and so cannot affect a later import.
_PURE_CALLS = frozenset(
    """
    Asset Dataset Decimal Path TypeVar ZoneInfo abspath compile dataclass date datetime days_ago dict dirname duration
    float frozenset get getLogger getenv int join list lower namedtuple now resolve set split str strip task timedelta
    timezone today tuple upper
    """.split()  # noqa: SIM905
)
#: Most DAG files import some of these, and each would cost every task a few milliseconds.
_COMMON = "csv decimal glob hashlib pprint shutil sqlite3 statistics string textwrap _strptime urllib.request".split()  # noqa: SIM905
#: Too large to keep in every fork server, for the few files that use them.
_ON_DEMAND = {"windward.sdk.storage"}
#: How much filler is made for each object size. More than this saves nothing further.
_GAP_BYTES = 60_000
_WARM_UP_ROUNDS = 6

#: The files that all the code which this process was forked with has read.
inputs = ImportInputs({}, {})
#: Its random generators that were seeded from entropy. Each runner seeds them again.
generators: list[random.Random] = []
#: The modules that every fork server has.
_sdk_modules: set[str] = set()


class ImportOrder:
    """Watches a parse or a plugin's import for the first moment at which user code could affect a library's import."""

    def __init__(self) -> None:
        self._preloaded = _sdk_modules or set(sys.modules)
        self._import_settings = dict(os.environ), os.getcwd(), list(sys.path)
        #: The modules imported before the file first did something that can affect imports. None until it does.
        self._unaffected: set[str] | None = None

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._unaffected is not None:
            return
        if event in ("os.putenv", "os.unsetenv", "os.chdir"):
            # A cluster policy can do this, or any function that the file calls. Only a library's own import may.
            if not _libraries_being_imported():
                self._unaffected = set(sys.modules)
        elif event == "exec" and is_user_file(getattr(arguments[0], "co_filename", "")):
            # A library that imports a user's module, such as optional settings, would not find it in a fork server.
            unfinished = _libraries_being_imported()
            if unfinished:
                self._unaffected = set(sys.modules) - unfinished

    def keeps_import_settings(self, folders: Iterable[str] = ()) -> bool:
        """Return whether the environment, working folder and import path are as they were, apart from `folders`."""
        environment, working_folder, path = self._import_settings
        if self._unaffected is not None:
            return False
        return (dict(os.environ), os.getcwd()) == (environment, working_folder) and {*sys.path} <= {*path, *folders}

    def libraries_of_file(self, path: str) -> list[str]:
        """Return the libraries that may be preloaded for a DAG file or a plugin's file. Call this once it has run."""
        # The packages that have cluster policies are imported before every file.
        modules = itertools.chain(policies.package_modules, _leading_imports(path, search_path(path), set()))
        return self.preloadable(modules)

    def preloadable(self, modules: Iterable[str | None]) -> list[str]:
        """Return the libraries among these imports, up to a None or to the first that user code may have affected."""
        libraries: dict[str, None] = {}
        for module in modules:
            if module is None:
                break
            if module not in self._preloaded and is_library(getattr(sys.modules.get(module), "__file__", None) or ""):
                if self._unaffected is not None and module not in self._unaffected:
                    break
                libraries[module] = None
        return [module for module in libraries if module.partition(".")[0] != "windward"]


def _libraries_being_imported() -> set[str]:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code.co_name == "<module>"]
    names = {frame.f_globals.get("__name__", "") for frame in frames if is_library(frame.f_code.co_filename)}
    return names - {"__main__"}  # Windward's own, where that is installed.


def _leading_imports(path: str, roots: list[str], seen: set[str]) -> Iterator[str | None]:
    """Yield the modules that a file imports, in order, and None for each statement that may have a side effect."""
    seen.add(path)
    for statement in _executed_statements(syntax_tree(path).body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for file in local_files(statement, path, roots):
                if file not in seen:
                    yield from _leading_imports(file, roots, seen)
            if not getattr(statement, "level", 0):
                yield from modules_named(statement)
        elif not _is_pure(statement):
            yield None


def _executed_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements, with `try` blocks unpacked and `if TYPE_CHECKING` blocks left out."""
    for statement in body:
        if isinstance(statement, ast.Try):
            yield from _executed_statements([*statement.body, *statement.orelse, *statement.finalbody])
        elif not (isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test)):
            yield statement


def _is_pure(node: ast.AST) -> bool:
    """Return whether the code only defines names and makes values."""
    match node:
        case ast.FunctionDef(decorator_list=decorators) | ast.AsyncFunctionDef(decorator_list=decorators):
            return all(map(_is_pure, decorators))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _PURE_CALLS:
            pass
        case ast.Call() | ast.Import() | ast.ImportFrom() | ast.With() | ast.Delete():
            return False
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return False
    return all(map(_is_pure, ast.iter_child_nodes(node)))


def configure_logging() -> None:
    """Send log records to standard output, which the supervisor writes to the job's log."""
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


def import_sdk() -> None:
    """Import and warm up what every job needs."""
    activate_airflow_shim()
    dag_files.install_loader()
    for module in (*_COMMON, *modules_to_preload()):
        if module not in _ON_DEMAND:
            importlib.import_module(module)
    policies.find_installed_policies()
    warm_up()
    _sdk_modules.update(sys.modules)


def preload(libraries: Sequence[str], inputs: ImportInputs) -> ImportObserver:
    """Import the libraries under observation, up to the first that fails. Add the files they read to `inputs`."""
    observer = ImportObserver(inputs)
    with runtime.using(_PreloadRuntime(observer)):
        for library in libraries:
            # Most hooks ask which providers are installed.
            if not observer.import_library(
                library, then=extensions.installed_providers if provider_of(library) else None
            ):
                break
    observer.finish()
    return observer


def cannot_preload_report(observer: ImportObserver) -> CannotPreload | None:
    """Return the message that says which modules are volatile, and which to preload instead. None if none is."""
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
        is_installed = module.name in sys.modules and module.name.partition(".")[0] not in sys.stdlib_module_names
        if is_entry_point and is_installed and module.name not in excluded:
            instead.append(module.name)
    return CannotPreload(volatile, tuple(instead), observer.inputs)


def _with_dependents(names: Collection[str], modules: Mapping[str, ObservedModule]) -> set[str]:
    """Return `names`, and every module that cannot be imported without one of them."""
    dependents = defaultdict(list)
    for module in modules.values():
        for needed in (*module.imports, module.name.rpartition(".")[0]):
            dependents[needed].append(module.name)
    return {*names, *reachable(names, dependents)}


class _PreloadRuntime:
    """The SDK's runtime during preloading. It answers nothing, since any answer would be stale in later tasks."""

    def __init__(self, observer: ImportObserver) -> None:
        self._observer = observer

    def ask(self, *_: Any, **__: Any) -> NoReturn:
        self._observer.mark_incomplete("reads a Variable or a connection")
        raise WindwardError("A preloaded library cannot read a Variable or a connection.")

    def dialect_of(self, *_: Any, **__: Any) -> NoReturn:
        self._observer.mark_incomplete("defines a DAG or a task, or reads a setting that depends on the dialect")
        raise WindwardError("A preloaded library cannot depend on the dialect of a DAG file.")

    test = dialect_of


def fill_heap_gaps() -> list[bytes]:
    """Return objects of each small size, which fill the gaps that imports have left in Python's heap.

    Otherwise a runner's own objects land there, and it copies a shared page for each: 0.4 MB more for every task.
    """
    overhead = sys.getsizeof(b"")
    return [bytes(size - overhead) for size in range(48, 513, 16) for _ in range(_GAP_BYTES // size)]


def warm_up() -> None:
    """Run and serialize a sample DAG a few times, so that all runners share warm caches and specialised bytecode."""
    disabled_level = logging.root.manager.disable
    logging.disable()
    for dialect in [*Dialect] * _WARM_UP_ROUNDS:
        with parse_context.parsing(parse_context.ParseContext(__file__, dialect, target=("warm_up", ""))):
            with DAG("warm_up", schedule="@daily", start_date=datetime(2024, 1, 1)) as dag:
                first = PythonOperator(task_id="first", python_callable=_echo, op_args=["{{ logical_date | ds }}"])
                first >> task(_echo)(1)
            for task_id in dag.task_ids:
                with xcom_backends.bypassed():
                    wire.pack_frame(run_task(_sample_job(task_id, dialect), dag, NullReporter()))
            wire.pack_frame(serialize_dag(dag))
        search_path(__file__)
        dag_files.snapshot()
        socket.gethostname()
    logging.disable(disabled_level)


def _echo(value: object, ds: str | None = None) -> object:
    return {"value": value}


def _sample_job(task_id: str, dialect: Dialect) -> RunTask:
    """Return a job for the sample DAG. It is decoded from MessagePack, to warm up the decoder too."""
    dates = ("logical_date", "interval_start", "interval_end", "run_after", "queued_at")
    run = {"dag_id": "warm_up", "run_id": "", "run_type": "scheduled", "dialect": dialect, "state": "running"}
    fields = {
        "id": "",
        "code": {"path": __file__},
        "log": "",
        "run": run | dict.fromkeys(dates, datetime(2024, 1, 1, tzinfo=UTC)),
        "task": {"task_id": task_id, "try_number": 1, "max_tries": 0},
    }
    return msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=RunTask)
