"""Imports the user's own files afresh, and remembers exactly what was run."""

import contextlib
import marshal
import os
import sys
from importlib import machinery, util
from pathlib import Path
from types import CodeType

from windward.model.ids import digest
from windward.protocol.jobs import Snapshot
from windward.protocol.parents import MIRROR_VARIABLE
from windward.runner.user_files import is_user_file, search_path
from windward.sdk import runtime

#: Every file of the user's that this process has run.
executed: dict[str, bytes] = {}
#: Those of them that the cluster policies brought, which say nothing of a DAG's dialect.
of_policies: set[str] = set()
#: Off for a command that promises to store nothing.
keeps_compiled = True


def places_for(module: str, dag_file: str) -> list[str]:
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
        source = executed[self.path] = self.get_data(self.path)
        stamp = util.MAGIC_NUMBER + util.source_hash(source)
        cache = cache_folder() / digest(self.path)
        with contextlib.suppress(OSError, EOFError, ValueError):
            if (cached := cache.read_bytes()).startswith(stamp):
                code: CodeType = marshal.loads(cached[len(stamp) :])
                return code
        code = compile(source, self.path, "exec", dont_inherit=True)
        if not keeps_compiled:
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


def snapshot() -> Snapshot:
    files = {as_on_server(path): content for path, content in executed.items()}
    return Snapshot(digest("".join(path + digest(files[path]) for path in sorted(files))), files)


def as_on_server(path: str) -> str:
    return path.removeprefix(os.environ.get(MIRROR_VARIABLE, ""))


def _finder_for(folder: str) -> machinery.FileFinder:
    if not is_user_file(os.path.join(folder, "")) or not os.path.isdir(folder):
        raise ImportError("left to the usual finders")
    return machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (FreshLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
