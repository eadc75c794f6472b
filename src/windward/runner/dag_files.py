"""Execute a DAG file and the user's modules that it imports, and record which code ran."""

import contextlib
import gc
import marshal
import os
import re
import sys
from importlib import machinery, util
from pathlib import Path
from types import CodeType

from windward.compat.finder import activate_airflow_shim
from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.model.ids import digest
from windward.protocol.fork_server import CODE_CACHE_VARIABLE
from windward.protocol.jobs import CodeSnapshot
from windward.runner import spawned_processes
from windward.sdk import extensions, parse_context, runtime
from windward.sdk.definitions.dag import DAG
from windward.sdk.parse_context import ParseContext
from windward.sdk.serialization import InvalidDagError
from windward.sdk.user_files import is_user_file, search_path

#: Every file of the user's that this process has run.
executed_files: dict[str, bytes] = {}
#: Those of them that the cluster policies brought, which say nothing of a DAG's dialect.
policy_files: set[str] = set()
#: Off for a command that promises to store nothing.
cache_bytecode = True


def candidate_paths(module: str, dag_file: str) -> list[str]:
    """Where a local module that is missing could turn up, also in a plugins folder that is not there yet."""
    settings = runtime.settings()
    plugins = (settings.plugins_folder, settings.dags_folder / "plugins", settings.dags_folder.parent / "plugins")
    stems = {os.path.join(root, *module.split(".")) for root in (*search_path(dag_file), *map(str, plugins))}
    return sorted(stem + ending for stem in stems for ending in ("", ".py"))


def cache_folder() -> Path:
    return runtime.settings().home / "cache"


class FreshLoader(machinery.SourceFileLoader):
    """Python trusts a .pyc by its source's size and second, and so misses a quick edit. This goes by content."""

    def get_code(self, fullname: str) -> CodeType:
        source = executed_files[self.path] = self.get_data(self.path)
        stamp = util.MAGIC_NUMBER + util.source_hash(source)
        cache = cache_folder() / digest(self.path)
        with contextlib.suppress(OSError, EOFError, ValueError):
            if (cached := cache.read_bytes()).startswith(stamp):
                code: CodeType = marshal.loads(cached[len(stamp) :])
                return code
        code = compile(source, self.path, "exec", dont_inherit=True)
        if not cache_bytecode:
            return code
        with contextlib.suppress(OSError):
            cache.parent.mkdir(mode=0o700, exist_ok=True)
            draft = cache.with_suffix(f".{os.getpid()}")
            draft.write_bytes(stamp + marshal.dumps(code))
            draft.replace(cache)
        return code


def install_loader() -> None:
    if _finder_for not in sys.path_hooks:
        sys.path_hooks.insert(0, _finder_for)
        _forget_finders()


def remove_loader() -> None:
    if _finder_for in sys.path_hooks:
        sys.path_hooks.remove(_finder_for)
        _forget_finders()


def _forget_finders() -> None:
    for folder in [each for each in sys.path_importer_cache if is_user_file(os.path.join(each, ""))]:
        del sys.path_importer_cache[folder]


def snapshot() -> CodeSnapshot:
    files = {server_path(path): content for path, content in executed_files.items()}
    return CodeSnapshot(digest("".join(path + digest(files[path]) for path in sorted(files))), files)


def server_path(path: str) -> str:
    return path.removeprefix(os.environ.get(CODE_CACHE_VARIABLE, ""))


def _finder_for(folder: str) -> machinery.FileFinder:
    if not is_user_file(os.path.join(folder, "")) or not os.path.isdir(folder):
        raise ImportError("left to the usual finders")
    return machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (FreshLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


#: Nearly all that a DAG file makes is kept, so looking for garbage as often as usual is wasted on a large one.
GC_THRESHOLD = 100_000
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9]")


def prepare_imports(*folders: str) -> None:
    """Make the folders importable, and put the cluster policies in force."""
    activate_airflow_shim()
    install_loader()
    sys.path += [folder for folder in folders if folder not in sys.path]
    before = set(executed_files)
    try:
        extensions.load_policies(folders)
    finally:
        policy_files.update(executed_files.keys() - before)


def execute_dag_file(reading: ParseContext, *more_folders: str) -> list[DAG]:
    """To be called within `reading`. The DAGs come in the order in which they were made."""
    path = reading.path
    if path.endswith(".zip"):
        raise WindwardError("DAGs in a zip file are not loaded. Unpack it into the DAG folder.")
    prepare_imports(*search_path(path), *more_folders)
    stem = _NOT_IN_A_NAME.sub("_", os.path.splitext(os.path.basename(path))[0])
    # The same in every process, since an XCom can name a class of this file.
    name = f"windward_dag_{digest(server_path(path))[:12]}_{stem}"
    spawned_processes.dag_files[name] = path, reading.dialect, reading.target
    loader = FreshLoader(name, path)
    spec = util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = util.module_from_spec(spec)
    depth = len(parse_context.open_groups)
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        exec(loader.get_code(name), vars(module))
    finally:
        gc.set_threshold(*thresholds)
        del parse_context.open_groups[depth:]
    held = (value for value in list(vars(module).values()) if issubclass(type(value), DAG))
    wanted = reading.target and reading.target[0]
    made = dict.fromkeys((*reading.dags, *held))
    return [dag for dag in made if (wanted and dag.dag_id != wanted) or extensions.apply_policies(dag, reading.dialect)]


def run_in_spawned_process(path: str, dialect: Dialect, wanted: tuple[str, str] | None) -> None:
    with parse_context.parsing(ParseContext(path, dialect, target=wanted)) as reading:
        execute_dag_file(reading)


def find_dag(reading: ParseContext, dag_id: str) -> DAG:
    for dag in reversed(execute_dag_file(reading)):
        if dag.dag_id == dag_id:
            if dag.policy_violation:
                raise InvalidDagError(*dag.policy_violation)
            dag.dialect = reading.dialect
            return dag
    raise WindwardError(f"{reading.path} no longer defines DAG {dag_id!r}.")
