"""Keep a long-running process and its children on the code that it started with.

`pip install -U` deletes and rewrites the package's files, while a server goes on importing modules, reading templates
and starting fork servers. Such a process therefore runs from a copy of the package in the home, which is made of hard
links where possible. Every process that uses a copy holds a shared lock on it, so that it is not deleted.
"""

import contextlib
import fcntl
import importlib.util
import logging
import os
import runpy
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from windward.model.ids import digest
from windward.model.version import VERSION

log = logging.getLogger(__name__)

#: The folder of copies in the home. It is hidden, so that it is never searched for DAGs or sent to workers.
FOLDER = ".versions"
#: The folder around a copied package. The name makes its files count as an installed library's, as the originals do.
_SITE = "site-packages"
#: Python runs this when it is given the folder around a copy, which is then first on its path.
_MAIN = """\
from windward.code_copy import enter

enter(run_module=__name__ == "__main__")
"""

#: The folder around the copy that this process uses, if it uses one.
_site: Path | None = None


def keep_code(home: Path) -> None:
    """Switch this process to a copy of the installed package, and delete the copies that are no longer used.

    Call it early: a traceback shows the installed file for a module that has already been imported. An editable install
    is not copied, since its files are meant to be edited.
    """
    package = Path(__file__).parent
    if _site or not any(package.parent.glob("windward-*.dist-info")):
        return
    try:
        files = dict(_files_of(package))
        identity = sorted((name, status.st_ino, status.st_size, status.st_mtime_ns) for name, status in files.items())
        copy = home / FOLDER / f"{VERSION}-{digest(repr(identity))[:12]}"
        with _exclusive_access(home):
            _delete_unused(home / FOLDER, keep=copy)
            _add_missing_files(copy / _SITE, package, files)
            _use_copy(copy / _SITE)
    except OSError as error:
        if home.is_dir():  # Otherwise the command reports that it cannot use the home.
            message = "Windward cannot copy its code to %s: %s. Stop this process before you install another version."
            log.warning(message, home / FOLDER, error.strerror)
        return
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "windward" and "__path__" in vars(module):
            module.__path__[:] = [str(copy.joinpath(_SITE, *name.split(".")))]


def python_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs one of Windward's modules, as `python -m` does, on the code of this process."""
    return [sys.executable, "-P", str(_site) if _site else "-m", module, *arguments]


class SameCode:
    """Unpickling this in a new interpreter makes it import Windward from where the sending process does."""

    def __reduce__(self) -> tuple[Any, ...]:
        if _site:
            return runpy.run_path, (str(_site),)
        return tuple, ()  # Without a copy there is nothing to do.


def enter(*, run_module: bool) -> None:
    """Set up a process that has imported this module from a copy, and run the module that its command line names."""
    _use_copy(Path(__file__).parents[1])
    if run_module:
        del sys.path[0], sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def _files_of(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yield the relative path and the status of each file of the package, except bytecode and type stubs."""
    for entry in os.scandir(folder):
        if not entry.is_dir():
            if not entry.name.endswith(".pyi"):
                yield prefix + entry.name, entry.stat()
        elif entry.name != "__pycache__":
            yield from _files_of(entry.path, f"{prefix}{entry.name}/")


@contextlib.contextmanager
def _exclusive_access(home: Path) -> Iterator[None]:
    """Wait until no other process is creating or deleting a copy in this home."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / FOLDER).mkdir(mode=0o700, exist_ok=True)
    with open(home / FOLDER / "lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _add_missing_files(site: Path, package: Path, files: dict[str, os.stat_result]) -> None:
    """Add the files that a copy lacks. It may be new, or a crash may have left it incomplete."""
    target = site / package.name
    target.mkdir(parents=True, exist_ok=True)
    sizes = {name: status.st_size for name, status in _files_of(target)}
    for name, status in files.items():
        if sizes.get(name) != status.st_size:
            original, copy = f"{package}/{name}", f"{target}/{name}"
            _link_or_copy(original, copy)
            if name.endswith(".py") and os.path.exists(bytecode := importlib.util.cache_from_source(original)):
                _link_or_copy(bytecode, importlib.util.cache_from_source(copy))
    main = site / "__main__.py"
    if not main.exists() or main.read_text("utf-8") != _MAIN:
        main.write_text(_MAIN, "utf-8")


def _link_or_copy(original: str, copy: str) -> None:
    os.makedirs(os.path.dirname(copy), exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(copy)
    try:
        os.link(os.path.realpath(original) if os.path.islink(original) else original, copy)
    except OSError:  # The home is on another file system, or the file belongs to another user.
        shutil.copy2(original, copy)  # This keeps the modification time, by which bytecode is checked.


def _use_copy(site: Path) -> None:
    """Record that this process uses a copy, and lock it until the process and its forks have exited."""
    global _site
    fcntl.flock(os.open(site.parent / "lock", os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)
    _site = site


def _delete_unused(folder: Path, keep: Path) -> None:
    for copy in folder.iterdir():
        if copy != keep and copy.is_dir():
            with contextlib.suppress(OSError), open(copy / "lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(copy)
