"""Find the files and entry points that may define DAGs or plugins, honouring `.airflowignore`."""

import ast
import codecs
import contextlib
import functools
import json
import logging
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from windward.model.dialects import YAML_SUFFIXES, Dialect
from windward.model.errors import WindwardError
from windward.model.plugins import PluginSource
from windward.settings import Settings

log = logging.getLogger(__name__)

#: Tells whether to ignore a path, which is relative to the ignore file. A folder's path ends in a slash.
Matcher = Callable[[str], bool]

_ONLY_A_REGEXP = re.compile(r"[\\^$|(+]|\.\*.|[^/]\.\*")
_ONLY_A_GLOB = re.compile(r"^!|(?<![.\])])\*")
_YAML_DAG = re.compile(rb"""\$schema["']?\s*:\s*["']?https://airflow\.apache\.org/schemas/dag/""")
_YAML_BYTES_SEARCHED = 1 << 20
_IMPORTER_SETTINGS = (
    ("dag_processor", "dag_importer_configs"),
    ("dag_processor", "dag_bundle_config_list"),
    ("sdk", "coordinators"),
)
_CLASS_PATH = re.compile(r'"((?:\w+\.)+_?[A-Z]\w*)"')
_PLUGIN_CLASS = re.compile(rb"AirflowPlugin|^class \w+\([^)]*Plugin", re.MULTILINE)


@dataclass(frozen=True)
class IgnoreFile:
    """An `.airflowignore` file, compiled for each dialect because their default syntaxes differ."""

    folder: str
    matchers: dict[Dialect, Matcher]

    def ignores(self, path: str, dialect: Dialect) -> bool:
        return self.matchers[dialect](path[len(self.folder) + 1 :])


def find_python_files(settings: Settings) -> dict[str, frozenset[Dialect]]:
    """Return the Python, zip and YAML DAG files of the DAG folder, each with the dialects in which it is ignored."""
    root = str(settings.dags_folder)
    plugins = {os.path.realpath(settings.plugins_folder)} - {os.path.realpath(root)}
    found = dict(_walk(settings, root, [], frozenset(), set(plugins)))
    if plugins and found:
        # A plugin is parsed like a DAG file, so that its errors show as import errors, and in `windward check`.
        found |= {path: ignored for path, ignored in find_plugin_files(settings).items() if _defines_a_plugin(path)}
    return found


def find_plugin_files(settings: Settings) -> dict[str, frozenset[Dialect]]:
    """Return the code files of the plugins folder, each with the dialects in which it is ignored."""
    found = _walk(settings, str(settings.plugins_folder), [], frozenset(), set())
    return {path: ignored for path, ignored in found if not path.endswith(YAML_SUFFIXES)}


def find_plugin_sources(settings: Settings, *, with_side_effects: bool = True) -> list[PluginSource]:
    """Return the files and the entry points that may define plugins. This runs none of their code.

    Airflow imports every file of the plugins folder. That has no effect for a file which only defines names.
    """
    sources = []
    if os.path.realpath(settings.plugins_folder) == os.path.realpath(settings.dags_folder):
        with_side_effects = False
    for path in find_plugin_files(settings):
        with contextlib.suppress(OSError):
            code = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8) if path.endswith(".py") else b""
            has_side_effects = with_side_effects and _has_side_effects(code)
            if has_side_effects or _PLUGIN_CLASS.search(code):
                sources.append(PluginSource(os.path.relpath(path, settings.plugins_folder), None, has_side_effects))
    for entry in sorted(metadata.entry_points(group="airflow.plugins"), key=lambda entry: entry.value):
        package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.name
        sources.append(PluginSource(entry.value.partition("[")[0].strip(), package))
    return list({source.location: source for source in sources}.values())


def may_hold_dags(path: str, settings: Settings) -> bool:
    """Return whether a file looks as if it defines DAGs or a plugin. Other files are not run on their own."""
    try:
        if path.endswith(".zip"):
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith(".py") and "/" not in name for name in archive.namelist())
        # Drop NULs, so that a file saved as UTF-16 is still found and gets an import error.
        content = Path(path).read_bytes().lower().replace(b"\0", b"")
    except (FileNotFoundError, zipfile.BadZipFile):
        return False
    except OSError:
        return True  # Parsing it will report why it cannot be read.
    mentions_dags = (b"airflow" in content or b"windward" in content) and (b"dag" in content or b"asset" in content)
    return mentions_dags or b"airflowplugin)" in content or not settings.core.dag_discovery_safe_mode


def importer_notices(read_setting: Callable[[str, str], str | None]) -> dict[tuple[str, str], str]:
    """Return a notice for each of Airflow's settings that makes it load DAG files which are not found here."""
    notices = {}
    for section, key in _IMPORTER_SETTINGS:
        text = read_setting(section, key) or ""
        if key == "dag_bundle_config_list":
            text = _importers_of_bundles(text)
        names = {name for name in _CLASS_PATH.findall(text) if not name.startswith("airflow.sdk.importers.")}
        if names:
            notices[section, key] = (
                f"[{section}] {key} names {', '.join(sorted(names))}, which Windward does not call. "
                "The DAGs of such files are not loaded: build them in a Python file."
            )
    return notices


def _importers_of_bundles(text: str) -> str:
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        return json.dumps([bundle.get("importers") for bundle in json.loads(text)])
    return ""


def fingerprint(path: str) -> object:
    """Return a value that changes when a file, or a folder's list of files, does. None if the path is missing."""
    with contextlib.suppress(OSError):
        if os.path.isdir(path):
            return frozenset(os.listdir(path)) - {"__pycache__"}
        return stat_fingerprint(os.stat(path))
    return None


def stat_fingerprint(status: os.stat_result) -> object:
    """Return the fingerprint of a file from its `stat` result."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_watched(path: str, settings: Settings) -> bool:
    """Return whether file events cover a path. They are unreliable behind a link that leaves the DAG folder."""
    return os.path.realpath(path).startswith(os.path.join(os.path.realpath(settings.dags_folder), ""))


def _has_side_effects(code: bytes) -> bool:
    """Return whether a module calls a function for its effect as it is imported, or changes another object."""
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[ast.AST] = [*ast.parse(code).body]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    own_functions = {node.name for node in pending if isinstance(node, ast.FunctionDef)}
    while pending:
        match node := pending.pop():
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Lambda():
                pass
            case ast.If(test=ast.Compare(left=ast.Name("__name__"))):
                pending += node.orelse
            case ast.Expr(ast.Call()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return True
            case ast.Call(ast.Name(name)) if name in own_functions:
                return True
            case _:
                pending += ast.iter_child_nodes(node)
    return False


def _defines_a_plugin(path: str) -> bool:
    with contextlib.suppress(OSError):
        return path.endswith(".py") and b"AirflowPlugin)" in Path(path).read_bytes()
    return False


def _walk(
    settings: Settings, folder: str, rules: list[IgnoreFile], ignored: frozenset[Dialect], seen: set[str]
) -> Iterator[tuple[str, frozenset[Dialect]]]:
    """Yield the code files under a folder, each with the dialects that ignore it. Skip what both ignore."""
    real = os.path.realpath(folder)
    if real in seen:  # Symbolic links are followed, but not in a cycle.
        return
    seen.add(real)
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError:
        return
    if "pyvenv.cfg" in entries:
        return
    if ".airflowignore" in entries:
        rules = [*rules, _read_ignore_file(folder, settings)]
    for name, entry in sorted(entries.items()):
        is_folder = os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
        # Reading a named pipe would block.
        is_code = name.endswith((".py", ".zip", *YAML_SUFFIXES)) and os.path.isfile(entry.path)
        if name.startswith(".") or name == "__pycache__" or not (is_folder or is_code):
            continue
        path = f"{entry.path}/" if is_folder else entry.path
        ignored_in = ignored | {dialect for rule in rules for dialect in Dialect if rule.ignores(path, dialect)}
        if len(ignored_in) == len(Dialect):
            continue
        if is_folder:
            yield from _walk(settings, entry.path, rules, ignored_in, seen)
        elif name.endswith(YAML_SUFFIXES) and not _is_yaml_dag(entry.path, fingerprint(entry.path)):
            continue
        elif _is_utf8(entry.path):
            yield entry.path, ignored_in


@functools.lru_cache(50_000)
def _is_yaml_dag(path: str, _version: object) -> bool:
    """Return whether a YAML file names Airflow's schema for DAGs. Most are something else, such as dbt's."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return _YAML_DAG.search(file.read(_YAML_BYTES_SEARCHED)) is not None
    return False


@functools.cache  # So that it warns only once.
def _is_utf8(path: str) -> bool:
    try:
        path.encode()
    except UnicodeEncodeError:
        log.warning("%s is ignored, because its path is not UTF-8. Rename it.", path)
        return False
    return True


def _read_ignore_file(folder: str, settings: Settings) -> IgnoreFile:
    path = Path(folder, ".airflowignore")
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise WindwardError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None
    lines = [re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines()]
    patterns = [line for line in lines if line]
    syntax = settings.core.dag_ignore_file_syntax
    matchers = {dialect: _matcher(patterns, syntax or dialect.rules.ignore_file_syntax) for dialect in Dialect}
    return IgnoreFile(folder, matchers)


def _matcher(lines: list[str], syntax: str) -> Matcher:
    """Compile ignore patterns in `syntax`. A pattern that is clearly in the other syntax is also read in that one."""
    from pathspec import GitIgnoreSpec  # Slow to import, and most commands read no ignore file.

    as_regexp = [line for line in lines if syntax == "regexp" or _ONLY_A_REGEXP.search(line)]
    as_glob = [line for line in lines if syntax == "glob" or _ONLY_A_GLOB.search(line)]
    regexps = [re.compile(line) for line in as_regexp if _is_valid(re.compile, line)]
    globs = GitIgnoreSpec.from_lines(line for line in as_glob if _is_valid(GitIgnoreSpec.from_lines, [line]))
    return lambda path: globs.match_file(path) or any(regexp.search(path.rstrip("/")) for regexp in regexps)


def _is_valid(parse: Callable[[Any], object], pattern: object) -> bool:
    try:
        parse(pattern)
    except (re.error, ValueError, OverflowError):
        return False
    return True
