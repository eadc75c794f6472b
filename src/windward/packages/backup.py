"""Put an environment back as it was if an installation fails."""

import contextlib
import csv
import fcntl
import os
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

from windward.model.errors import WindwardError
from windward.packages.target import Target

#: The folder in site-packages that holds the backup. It is left behind only if an installation is killed.
FOLDER = ".windward-backup"
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


@contextlib.contextmanager
def undone_on_error(target: Target) -> Iterator[None]:
    """Lock an environment against other installations, and restore its files if the block raises."""
    backup = target.site_packages / FOLDER
    with contextlib.ExitStack() as stack:
        try:
            target.site_packages.mkdir(parents=True, exist_ok=True)
            lock = os.open(target.site_packages, os.O_RDONLY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if backup.exists():
                _forget_incomplete_packages(target.site_packages)
                shutil.rmtree(backup)
            backup.mkdir()
            stack.callback(shutil.rmtree, backup, ignore_errors=True)
            saved = _save(target.folders, backup)
        except OSError as error:
            raise WindwardError(
                f"{target.site_packages} cannot be changed: {error.strerror}. "
                "Run the command as its owner, or in a virtual environment of your own."
            ) from None
        try:
            yield
        except BaseException:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            _restore(target.folders, saved)
            raise


def _walk(folders: list[Path]) -> Iterator[os.DirEntry[str]]:
    """Yield everything in some folders but bytecode and the backup, each folder before its content."""
    pending = [str(folder) for folder in folders if folder.is_dir()]
    while pending:
        for entry in list(os.scandir(pending.pop())):
            if entry.name not in ("__pycache__", FOLDER):
                yield entry
                if entry.is_dir(follow_symlinks=False) and os.path.isdir(entry.path):
                    pending.append(entry.path)


def _save(folders: list[Path], backup: Path) -> dict[str, str | None]:
    """Back up the files, and return the path of each file's backup, and None for each folder."""
    # Installers replace files instead of editing them, so a hard link is a backup. But in a container image,
    # a link would copy the file into the new layer and leave it there.
    can_link = not _is_on_overlay(backup)
    saved: dict[str, str | None] = {}
    for number, entry in enumerate(_walk(folders)):
        if entry.is_dir(follow_symlinks=False):
            saved[entry.path] = None
            continue
        copy = saved[entry.path] = f"{backup}/{number}"
        if can_link:
            with contextlib.suppress(OSError):
                os.link(entry.path, copy, follow_symlinks=False)
                continue
        shutil.copy2(entry.path, copy, follow_symlinks=False)
    return saved


def _restore(folders: list[Path], saved: dict[str, str | None]) -> None:
    for entry in _walk(folders):
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.path in saved and is_folder == (saved[entry.path] is None):
            continue
        if is_folder:
            shutil.rmtree(entry.path)
        else:
            os.unlink(entry.path)
    for path, copy in saved.items():
        if copy is None:
            os.makedirs(path, exist_ok=True)
        elif _size_and_mtime(path) != _size_and_mtime(copy):
            Path(path).unlink(missing_ok=True)
            shutil.move(copy, path)


def _size_and_mtime(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def _is_on_overlay(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
        kinds = {place: kind for _, place, kind, *_ in mounts if folder.is_relative_to(place)}
        return kinds[max(kinds, key=len)] == "overlay" if kinds else False
    return False


def _forget_incomplete_packages(site_packages: Path) -> None:
    """Delete the metadata of packages that a killed installer left incomplete, so that they count as missing."""
    for folder in site_packages.glob("*.dist-info"):
        try:
            rows = csv.reader((folder / "RECORD").read_text("utf-8").splitlines())
            is_complete = all((site_packages / row[0]).exists() for row in rows if row and not row[0].endswith(".pyc"))
        except FileNotFoundError:  # A system's package manager may leave out this file.
            is_complete = (folder / "INSTALLER").exists() and (folder / "METADATA").exists()
        if not is_complete and not folder.name.startswith("windward-"):
            shutil.rmtree(folder)
