"""Execute a DAG file and the user's modules that it imports, and record which code ran."""

import contextlib
import gc
import marshal
import os
import re
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib import machinery, util
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

from windward.compat.finder import activate_airflow_shim
from windward.model.dialects import YAML_SUFFIXES, Dialect
from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.model.spec import Policy
from windward.protocol.fork_server import CODE_CACHE_VARIABLE
from windward.protocol.jobs import CodeSnapshot, SetTimeout
from windward.protocol.task_api import BeginPolicyImport, EndPolicyImport
from windward.runner import spawned_processes
from windward.runner.channel import Channel, Reporter
from windward.runner.failures import sendable_text
from windward.sdk import parse_context, policies, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.parse_context import InvalidDagError, ParseContext, is_user_file, search_path
from windward.sdk.web_placeholders import UI_ALERTS, web_placeholders

#: Nearly every object that a DAG file creates stays alive, so frequent garbage collection only slows the parse.
GC_THRESHOLD = 100_000
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9]")

#: The source of every user file that this process has executed, by path.
executed_files: dict[str, bytes] = {}
#: The executed files that the cluster policies imported, which say nothing about a DAG's dialect.
policy_files: set[str] = set()
#: The packages whose policies a command must not import into its own process, since a runner could not.
skipped_policy_packages: set[str] = set()
#: Turned off by a command that promises to store nothing.
cache_bytecode = True


class ExecutedFile(NamedTuple):
    """A DAG file that has been executed, before the cluster policies are applied."""

    context: ParseContext
    #: In the order of creation, parents first.
    dags: list[DAG]


#: Set in the fork server of a DAG file, and so in its runners.
preloaded: ExecutedFile | None = None


def context_for(path: str, dialect: Dialect, target: tuple[str, str]) -> ParseContext:
    """Return the context in which to execute a file for a task. That of a preloaded file has its DAGs already."""
    if not preloaded:
        return ParseContext(path, dialect, target=target)
    preloaded.context.target = target
    spawned_processes.dag_files[module_name(path)] = path, dialect, target
    return preloaded.context


def execute_dag_file(context: ParseContext, *more_folders: str, reporter: Reporter | None = None) -> list[DAG]:
    """Execute the file of the active parse context, and return the DAGs that the cluster policies do not skip.

    `reporter` is told the file's time limit, if a cluster policy sets it.
    """
    file = preloaded if preloaded and preloaded.context is context else run_file(context, more_folders, reporter)
    wanted_id = context.target and context.target[0]
    return [
        dag
        for dag in file.dags
        if (wanted_id and dag.dag_id != wanted_id) or policies.apply_policies(dag, context.dialect)
    ]


def run_file(context: ParseContext, more_folders: Sequence[str] = (), reporter: Reporter | None = None) -> ExecutedFile:
    """Execute the file of the active parse context."""
    path = context.path
    if path.endswith(".zip"):
        raise WindwardError("DAGs in a zip file are not loaded. Unpack it into the DAG folder.")
    prepare_imports(*search_path(path), *more_folders)
    if not policies.is_defined(Policy.IMPORT_TIMEOUT):
        reporter = None
    if reporter:
        reporter.tell(SetTimeout(policies.import_timeout(server_path(path)), Policy.IMPORT_TIMEOUT))
    name = module_name(path)
    spawned_processes.dag_files[name] = path, context.dialect, context.target
    loader = FreshLoader(name, path)
    spec = util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = util.module_from_spec(spec)
    depth = len(parse_context.open_groups)
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        loader.exec_module(module)
    finally:
        gc.set_threshold(*thresholds)
        del parse_context.open_groups[depth:]
    if reporter:
        reporter.tell(SetTimeout(timedelta(seconds=runtime.settings().core.dagbag_import_timeout)))
    in_globals = [value for value in list(vars(module).values()) if issubclass(type(value), DAG)]
    roots = [dag for dag in (*context.dags, *in_globals) if not dag.parent_task]
    return ExecutedFile(context, list(dict.fromkeys(dag for root in roots for dag in (root, *root.subdags))))


def module_name(path: str) -> str:
    """Return the name of a DAG file's module. It is the same in every process, since an XCom can name its classes."""
    stem = _NOT_IN_A_NAME.sub("_", os.path.splitext(os.path.basename(path))[0])
    return f"windward_dag_{digest(server_path(path))[:12]}_{stem}"


def find_dag(context: ParseContext, dag_id: str, reporter: Reporter | None = None) -> DAG:
    """Execute the context's file and return one DAG. Raise if it is missing or violates a cluster policy."""
    for dag in reversed(execute_dag_file(context, reporter=reporter)):
        if dag.dag_id == dag_id:
            if dag.policy_violation:
                raise InvalidDagError(*dag.policy_violation)
            dag.dialect = context.dialect
            return dag
    raise WindwardError(f"{context.path} no longer defines DAG {dag_id!r}.")


def run_in_spawned_process(path: str, dialect: Dialect, wanted: tuple[str, str] | None) -> None:
    """Execute a DAG file in a process that its task has spawned, so that its functions can be unpickled."""
    with parse_context.parsing(ParseContext(path, dialect, target=wanted)) as context:
        execute_dag_file(context)


def prepare_imports(*folders: str) -> None:
    """Make the folders importable, and load the cluster policies."""
    activate_airflow_shim()
    install_loader()
    sys.path += [folder for folder in folders if folder not in sys.path]
    before = set(executed_files)
    try:
        policies.load_policies(folders, _guard_policy_import)
    finally:
        policy_files.update(executed_files.keys() - before)


def _guard_policy_import(package: str, load: Callable[[], str | None]) -> str | None:
    """Load a package's policies. A supervisor is told, so that it knows the cause if this process hangs or dies."""
    channel = runtime.current()
    if not isinstance(channel, Channel):
        return "They do not load in a process of their own." if package in skipped_policy_packages else load()
    if why := channel.ask(BeginPolicyImport(package)):
        return why
    error = load()
    channel.tell(EndPolicyImport(package, error and sendable_text(error)))
    return error


def snapshot() -> CodeSnapshot:
    """Return the user files that this process has executed, with a hash of them as their version."""
    files = {server_path(path): content for path, content in executed_files.items()}
    return CodeSnapshot(digest("".join(path + digest(files[path]) for path in sorted(files))), files)


def server_path(path: str) -> str:
    """Return the path that a file in a worker's code cache has on the server."""
    return path.removeprefix(os.environ.get(CODE_CACHE_VARIABLE, ""))


def candidate_paths(module: str, dag_file: str) -> list[str]:
    """Return the paths at which a missing local module could appear, also in a plugins folder not yet made."""
    settings = runtime.settings()
    plugins = (settings.plugins_folder, settings.dags_folder / "plugins", settings.dags_folder.parent / "plugins")
    stems = {os.path.join(root, *module.split(".")) for root in (*search_path(dag_file), *map(str, plugins))}
    return sorted(stem + suffix for stem in stems for suffix in ("", ".py"))


def cache_folder() -> Path:
    """Return the folder that holds the bytecode of user files."""
    return runtime.settings().home / "cache"


class FreshLoader(machinery.SourceFileLoader):
    """Loads user files, caching bytecode by content. Python's cache goes by size and second, and misses quick edits."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path.endswith(YAML_SUFFIXES):
            from windward.runner.yaml_dags import load_dags  # Few files need the YAML library.

            source = executed_files[self.path] = self.get_data(self.path)
            load_dags(self.path, source)
            return
        code = self.get_code(module.__name__)
        source = executed_files[self.path]
        with contextlib.ExitStack() as stack:
            if b"AirflowPlugin" in source:
                stack.enter_context(web_placeholders(os.path.join(runtime.settings().plugins_folder, "")))
            if b"UIAlert" in source:
                stack.enter_context(web_placeholders(self.path, UI_ALERTS))
            exec(code, vars(module))

    def get_code(self, fullname: str) -> CodeType:
        source = executed_files[self.path] = self.get_data(self.path)
        header = util.MAGIC_NUMBER + util.source_hash(source)
        cache = cache_folder() / digest(self.path)
        with contextlib.suppress(OSError, EOFError, ValueError):
            cached = cache.read_bytes()
            if cached.startswith(header):
                code: CodeType = marshal.loads(cached[len(header) :])
                return code
        code = compile(source, self.path, "exec", dont_inherit=True)
        if cache_bytecode:
            with contextlib.suppress(OSError):
                cache.parent.mkdir(mode=0o700, exist_ok=True)
                draft = cache.with_suffix(f".{os.getpid()}")
                draft.write_bytes(header + marshal.dumps(code))
                draft.replace(cache)
        return code


def install_loader() -> None:
    """Import user files with `FreshLoader` from now on."""
    if _finder_for not in sys.path_hooks:
        sys.path_hooks.insert(0, _finder_for)
        _forget_finders()


def remove_loader() -> None:
    """Undo `install_loader`."""
    if _finder_for in sys.path_hooks:
        sys.path_hooks.remove(_finder_for)
        _forget_finders()


def _forget_finders() -> None:
    for folder in list(sys.path_importer_cache):
        if is_user_file(os.path.join(folder, "")):
            del sys.path_importer_cache[folder]


def _finder_for(folder: str) -> machinery.FileFinder:
    if not is_user_file(os.path.join(folder, "")) or not os.path.isdir(folder):
        raise ImportError("left to the usual finders")
    return machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (FreshLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
