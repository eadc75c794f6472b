"""Which files of a folder may hold DAGs."""

import contextlib
import functools
import logging
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pathspec

from windward.model.dialects import Dialect
from windward.model.errors import WindwardError
from windward.settings import Settings

log = logging.getLogger(__name__)

#: Takes a path below the ignore file's folder; a folder's ends in a slash.
Matcher = Callable[[str], bool]

_ONLY_A_REGEXP = re.compile(r"[\\^$|(+]|\.\*.|[^/]\.\*")
_ONLY_A_GLOB = re.compile(r"^!|(?<![.\])])\*")


@dataclass(frozen=True)
class IgnoreFile:
    folder: str
    matchers: dict[Dialect, Matcher]


def find_python_files(settings: Settings) -> dict[str, frozenset[Dialect]]:
    """Each file, with the dialects whose reading of `.airflowignore` leaves it out."""
    root = str(settings.dags_folder)
    plugins = {os.path.realpath(settings.plugins_folder)} - {os.path.realpath(root)}
    found = dict(_walk(settings, root, [], frozenset(), set(plugins)))
    # A plugin is loaded like a DAG file, so that a part of it which is not supported shows as an import error.
    in_plugins = _walk(settings, str(settings.plugins_folder), [], frozenset(), set()) if plugins and found else ()
    return found | {path: ignored for path, ignored in in_plugins if _defines_a_plugin(path)}


def _defines_a_plugin(path: str) -> bool:
    with contextlib.suppress(OSError):
        return path.endswith(".py") and b"AirflowPlugin)" in Path(path).read_bytes()
    return False


def may_hold_dags(path: str, settings: Settings) -> bool:
    """A helper module is not run on its own, unless it looks as if it defined DAGs."""
    try:
        if path.endswith(".zip"):
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith(".py") and "/" not in name for name in archive.namelist())
        # Without NULs, a file saved as UTF-16 is still found, and then told what is wrong with it.
        content = Path(path).read_bytes().lower().replace(b"\0", b"")
    except (FileNotFoundError, zipfile.BadZipFile):
        return False
    except OSError:
        return True  # Its load will say why it cannot be read.
    about_dags = (b"airflow" in content or b"windward" in content) and (b"dag" in content or b"asset" in content)
    return about_dags or b"airflowplugin)" in content or not settings.core.dag_discovery_safe_mode


def fingerprint(path: str) -> object:
    """A value that changes when the file, or the list of a folder's files, does. None if it is not there."""
    with contextlib.suppress(OSError):
        if os.path.isdir(path):
            return frozenset(os.listdir(path)) - {"__pycache__"}
        return stat_fingerprint(os.stat(path))
    return None


def stat_fingerprint(status: os.stat_result) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_watched(path: str, settings: Settings) -> bool:
    """A watch on the folder cannot be trusted to see through a symlink that leads out of it."""
    return os.path.realpath(path).startswith(os.path.join(os.path.realpath(settings.dags_folder), ""))


def _walk(
    settings: Settings, folder: str, rules: list[IgnoreFile], ignored: frozenset[Dialect], seen: set[str]
) -> Iterator[tuple[str, frozenset[Dialect]]]:
    if (real := os.path.realpath(folder)) in seen:  # Symlinks are followed, but not round in circles.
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
        is_code = name.endswith((".py", ".zip")) and os.path.isfile(entry.path)  # Reading a named pipe would block.
        if name.startswith(".") or name == "__pycache__" or not (is_folder or is_code):
            continue
        path = entry.path + "/" * is_folder
        left_out = ignored | {
            dialect for dialect in Dialect for each in rules if each.matchers[dialect](path[len(each.folder) + 1 :])
        }
        if len(left_out) == len(Dialect):
            continue
        if is_folder:
            yield from _walk(settings, entry.path, rules, left_out, seen)
        elif _is_text(entry.path):
            yield entry.path, left_out


@functools.cache  # So that it complains once.
def _is_text(path: str) -> bool:
    try:
        path.encode()
    except UnicodeEncodeError:
        log.warning("%s is left out, since its path is not UTF-8. Rename it.", path)
        return False
    return True


def _read_ignore_file(folder: str, settings: Settings) -> IgnoreFile:
    path = Path(folder, ".airflowignore")
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise WindwardError(f"{path} cannot be read ({error}). Save it as UTF-8.") from None
    lines = [line for raw in text.splitlines() if (line := re.sub(r"(^|\s)#.*", "", raw).strip())]
    configured = settings.core.dag_ignore_file_syntax
    return IgnoreFile(folder, {each: _matcher(lines, configured or each.rules.ignore_file_syntax) for each in Dialect})


def _matcher(lines: list[str], syntax: str) -> Matcher:
    """Every line is read in `syntax`. One that is plainly in the other syntax also does what its author meant."""
    as_regexp = [line for line in lines if syntax == "regexp" or _ONLY_A_REGEXP.search(line)]
    as_glob = [line for line in lines if syntax == "glob" or _ONLY_A_GLOB.search(line)]
    regexps = [re.compile(line) for line in as_regexp if _is_valid(re.compile, line)]
    globs = pathspec.GitIgnoreSpec.from_lines(
        line for line in as_glob if _is_valid(pathspec.GitIgnoreSpec.from_lines, [line])
    )
    return lambda path: globs.match_file(path) or any(each.search(path.rstrip("/")) for each in regexps)


def _is_valid(parse: Callable[[Any], object], pattern: object) -> bool:
    try:
        parse(pattern)
    except (re.error, ValueError, OverflowError):
        return False
    return True
