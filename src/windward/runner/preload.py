"""Choose the libraries that a fork server may import for a DAG file, and import them before any runner is forked.

Only those that the file imports before it does anything else: a library may read, as it is imported, an
environment variable or a path that an earlier line has set. The syntax gives the candidates, and `ImportOrder` rules
out what the syntax cannot show. The parent then observes the imports themselves.
"""

import ast
import importlib
import importlib.util
import logging
import socket
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn

import msgspec

from windward.compat.finder import activate_airflow_shim, modules_to_preload
from windward.lint.syntax import local_files, modules_named, syntax_tree
from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.params import schema_problem
from windward.model.providers import provider_of
from windward.operators.standard.decorators import task
from windward.operators.standard.python import PythonOperator
from windward.protocol import wire
from windward.protocol.fork_server import CannotPreload
from windward.protocol.jobs import RunTask
from windward.protocol.reports import Finished
from windward.runner import dag_files
from windward.runner.attempt import run_task
from windward.runner.import_observer import ImportObserver, ObservedModule
from windward.sdk import extensions, parse_context, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.serialization import serialize_dag
from windward.sdk.user_files import is_library, is_user_file, search_path

#: Calls that only make a value.
_HARMLESS = frozenset(
    """
    Asset Dataset Decimal Path TypeVar ZoneInfo abspath compile dataclass date datetime days_ago dict dirname duration
    float frozenset get getLogger getenv int join list lower namedtuple now resolve set split str strip task timedelta
    timezone today tuple upper
    """.split()  # noqa: SIM905
)


class ImportOrder:
    """Watches a load for the first moment at which the user's own code could affect the import of a library."""

    def __init__(self) -> None:
        self._already_warm = set(sys.modules)
        self._imported_before: set[str] | None = None

    def on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._imported_before is not None:
            return
        if event in ("os.putenv", "os.unsetenv", "os.chdir"):
            # A cluster policy can do this, or any function that the file calls. A library's own import may.
            if not _libraries_being_imported():
                self._imported_before = set(sys.modules)
        elif event == "exec" and is_user_file(getattr(arguments[0], "co_filename", "")):
            # A library that imports the user's module, such as optional settings, would not find it in a parent.
            unfinished = _libraries_being_imported()
            if unfinished:
                self._imported_before = set(sys.modules) - unfinished

    def is_unaffected(self, module: str) -> bool:
        return self._imported_before is None or module in self._imported_before

    def is_new(self, module: str) -> bool:
        return module not in self._already_warm


def _libraries_being_imported() -> set[str]:
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code.co_name == "<module>"]
    names = {frame.f_globals.get("__name__", "") for frame in frames if is_library(frame.f_code.co_filename)}
    return names - {"__main__"}  # Windward's own, where that is installed.


def preloadable_libraries(path: str, order: ImportOrder) -> list[str]:
    """To be called once the file has run, so that `sys.modules` shows what each name turned out to be."""
    wanted: dict[str, None] = {}
    for module in _leading_imports(path, search_path(path), set()):
        if module is None:
            break
        if order.is_new(module) and is_library(getattr(sys.modules.get(module), "__file__", None) or ""):
            if not order.is_unaffected(module):
                break
            wanted[module] = None
    return [module for module in wanted if module.partition(".")[0] != "windward"]


def _leading_imports(path: str, roots: list[str], seen: set[str]) -> Iterator[str | None]:
    """Module names in the order of their import, and None where something else happens."""
    seen.add(path)
    for statement in _flattened(syntax_tree(path).body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for file in local_files(statement, path, roots):
                if file not in seen:
                    yield from _leading_imports(file, roots, seen)
            yield from () if getattr(statement, "level", 0) else modules_named(statement)
        elif not _is_inert(statement):
            yield None


def _flattened(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test):
            continue
        if isinstance(statement, ast.Try):
            yield from _flattened([*statement.body, *statement.orelse, *statement.finalbody])
        else:
            yield statement


def _is_inert(node: ast.AST) -> bool:
    match node:
        case ast.FunctionDef(decorator_list=decorators) | ast.AsyncFunctionDef(decorator_list=decorators):
            return all(map(_is_inert, decorators))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _HARMLESS:
            pass
        case ast.Call() | ast.Import() | ast.ImportFrom() | ast.With() | ast.Delete():
            return False
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return False
    return all(map(_is_inert, ast.iter_child_nodes(node)))


#: Most DAG files import some of these, and each would cost every task a few milliseconds.
_COMMON = "csv decimal glob hashlib pprint shutil sqlite3 statistics string textwrap _strptime urllib.request".split()  # noqa: SIM905
#: Too large to keep in every parent, for the few files that use them.
_ON_DEMAND = {"windward.sdk.storage"}
#: For each size. More than this saves nothing further.
_GAP_BYTES = 60_000


def import_sdk() -> None:
    activate_airflow_shim()
    dag_files.install_loader()
    for module in (*_COMMON, *modules_to_preload()):
        if module not in _ON_DEMAND:
            importlib.import_module(module)
    extensions.find_installed_policies()
    rehearse()


def fill_gaps() -> list[bytes]:
    """Objects of each small size, to be kept in the gaps that imports have left in Python's heap.

    Otherwise a child's own objects land there, and it copies a shared page for each: 0.4 MB more for every task.
    """
    empty = sys.getsizeof(b"")
    return [bytes(size - empty) for size in range(48, 513, 16) for _ in range(_GAP_BYTES // size)]


def configure_logging() -> None:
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
            if not observer.import_library(
                library, then=extensions.installed_providers if provider_of(library) else None
            ):
                break
    observer.finish()
    return observer


def cannot_preload_report(observer: ImportObserver) -> CannotPreload | None:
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
    return CannotPreload(volatile, tuple(instead), observer.inputs)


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


# Runs and describes a made-up DAG a few times in a warm parent.
#
# The first calls of any code fill caches and specialise its bytecode. Done here, that is done once, on shared pages,
# rather than in every task's process.


ROUNDS = 6
_DATE = datetime(2024, 1, 1, tzinfo=UTC)


class _Silent:
    def tell(self, news: object) -> None:
        wire.pack_frame(news)

    def settle(self, result: Finished) -> None:
        pass


def rehearse() -> None:
    logging.disable()
    for dialect in [*Dialect] * ROUNDS:
        with parse_context.parsing(parse_context.ParseContext(__file__, dialect, target=("rehearsal", ""))):
            with DAG("rehearsal", schedule="@daily", start_date=datetime(2024, 1, 1)) as dag:
                first = PythonOperator(task_id="first", python_callable=_echo, op_args=["{{ logical_date | ds }}"])
                first >> task(_echo)(1)
            for task_id in dag.task_ids:
                wire.pack_frame(run_task(_job(task_id, dialect), dag, _Silent()))
            wire.pack_frame(serialize_dag(dag))
        search_path(__file__)
        dag_files.snapshot()
        socket.gethostname()
    logging.disable(logging.NOTSET)
    _preload_param_validation()


def _preload_param_validation() -> None:
    """Import jsonschema, which each task of a DAG with typed Params would otherwise import for itself."""
    # jsonschema imports this optional package, which compiles a grammar. That would delay the first task of any DAG.
    if not importlib.util.find_spec("rfc3987_syntax"):
        schema_problem(1, {"type": "integer", "minimum": 0})


def _echo(value: object, ds: str | None = None) -> object:
    return {"value": value}


def _job(task_id: str, dialect: Dialect) -> RunTask:
    dates = dict.fromkeys(("logical_date", "interval_start", "interval_end", "run_after", "queued_at"), _DATE)
    run = {
        "dag_id": "rehearsal",
        "run_id": "",
        "run_type": "scheduled",
        "dialect": dialect,
        "state": "running",
        **dates,
    }
    task = {"task_id": task_id, "try_number": 1, "max_tries": 0}
    fields = {"id": "", "code": {"path": __file__}, "log": "", "run": run, "task": task}
    return msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=RunTask)
