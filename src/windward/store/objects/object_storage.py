"""Read and write files outside the database, on a disk or in an object store. Any call here may be slow.

A location is an fsspec URL, an absolute path, or a path relative to the home, so that the home can be moved.
"""

import contextlib
import os
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from windward.async_utils import start_daemon_thread
from windward.model.errors import WindwardError
from windward.secrets.masking import mask_url_passwords

#: The size of a part of an upload. S3 accepts at most 10,000 parts, of at least 5 MiB.
_PART_BYTES = 8 << 20

T = TypeVar("T")

#: A caller waits for a free thread only if the store has answered another call within this many seconds.
_RESPONSIVE_SECONDS = 1.0


class MissingFileError(WindwardError):
    """A file or an object does not exist."""


class BoundedCaller:
    """Calls object storage with a timeout and a cap on threads, so that a store that hangs ties up only a few."""

    def __init__(self, timeout: float, max_threads: int = 12) -> None:
        self._timeout, self._slots, self._answered_at = timeout, threading.Semaphore(max_threads), -_RESPONSIVE_SECONDS

    def call(self, work: Callable[[], T]) -> T:
        """Run `work` in another thread and return its result, or raise if the store does not answer in time."""
        while not self._slots.acquire(timeout=_RESPONSIVE_SECONDS / 4):
            if time.monotonic() - self._answered_at > _RESPONSIVE_SECONDS:
                raise WindwardError("the store has not answered earlier requests yet")

        def run_in_slot() -> T:
            try:
                result = work()
                self._answered_at = time.monotonic()
                return result
            finally:
                self._slots.release()

        try:
            return start_daemon_thread(run_in_slot).result(self._timeout)
        except TimeoutError:
            raise WindwardError(f"the store has not answered within {self._timeout:g} s") from None


def resolve(home: Path, location: str) -> str:
    """Return a location as a URL or an absolute path, which is the form that the other functions take."""
    return location if _is_url(location) else str(home / location)


def check_url(url: str, what: str) -> None:
    """Raise unless the fsspec package for the URL's scheme is installed. The store itself is not contacted."""
    import fsspec  # type: ignore[import-untyped]

    try:
        fsspec.get_filesystem_class(url.partition("://")[0])
    except (ImportError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise WindwardError(f"{what} cannot be used: {cause}. It takes an fsspec URL, as in s3://bucket.") from None


def write(location: str, content: bytes) -> None:
    """Write a new file durably, so that it survives a power cut."""
    with _translate_errors("written", location):
        if _is_url(location):
            filesystem, key = _filesystem_for_writing(location)
            filesystem.pipe_file(key, content)
            return
        folder = Path(location).parent
        missing = [path for path in (folder, *folder.parents) if not path.exists()]
        for path in reversed(missing):
            path.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(location, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for path in (folder, *(new.parent for new in missing)):
            sync_folder(path)


def write_stream(url: str, parts: Iterable[bytes]) -> None:
    """Upload an object part by part. If this raises, an incomplete object may remain."""
    with _translate_errors("written", url):
        filesystem, path = _filesystem_for_writing(url)
        with filesystem.open(path, "wb", block_size=_PART_BYTES) as file:
            for part in parts:
                file.write(part)


def read_range(url: str, start: int, end: int) -> bytes:
    """Return the bytes of an object from `start` up to `end`."""
    with _translate_errors("read", url):
        filesystem, path = _filesystem(url)
        content = bytes(filesystem.cat_file(path, start=start, end=end))
        if len(content) != end - start:
            raise OSError("it is truncated")
        return content


def read(location: str) -> bytes:
    """Return the whole content of a file or an object."""
    with _translate_errors("read", location):
        if not _is_url(location):
            return Path(location).read_bytes()
        filesystem, path = _filesystem(location)
        return bytes(filesystem.cat_file(path))


def read_stream(location: str, size: int) -> Iterator[bytes]:
    """Yield the content of a file or an object in parts of `size` bytes."""
    with _translate_errors("read", location), contextlib.ExitStack() as stack:
        if _is_url(location):
            filesystem, path = _filesystem(location)
            file = stack.enter_context(filesystem.open(path, "rb", block_size=_PART_BYTES))
        else:
            file = stack.enter_context(open(location, "rb"))
        while part := file.read(size):
            yield part


def exists(location: str) -> bool:
    """Return whether a file, a folder or an object exists."""
    with _translate_errors("read", location):
        if not _is_url(location):
            return os.path.lexists(location)
        filesystem, path = _filesystem(location)
        return bool(filesystem.exists(path))


def walk(location: str) -> list[tuple[str, int]]:
    """Return the relative path and the mode of each file, folder and link below a folder, which need not exist."""
    with _translate_errors("read", location):
        if not _is_url(location):
            return list(_walk_folder(location, ""))
        filesystem, root = _filesystem(location)
        # Some tools mark a folder with an empty object whose name ends in a slash.
        paths = [path for path in filesystem.find(root) if not path.endswith("/")]
        return [(path.removeprefix(f"{root}/"), stat.S_IFREG | 0o600) for path in paths]


def create(location: str, mode: int, parts: Iterable[bytes]) -> None:
    """Create a file, folder or link as `walk` lists them, unless it exists. An object store gets only files."""
    if exists(location):
        return
    if _is_url(location):
        if stat.S_ISREG(mode):
            write_stream(location, parts)
        return
    with _translate_errors("written", location):
        Path(location).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if stat.S_ISDIR(mode):
            os.mkdir(location, stat.S_IMODE(mode) | stat.S_IRWXU)
        elif stat.S_ISLNK(mode):
            os.symlink(b"".join(parts), location)
        else:
            # Write and then rename, so that a crash cannot leave an incomplete file under the final name.
            draft = Path(location).with_name(".windward-draft")
            with open(draft, "wb") as file:
                os.fchmod(file.fileno(), mode & 0o777)
                file.writelines(parts)
            draft.replace(location)


def remove(location: str) -> None:
    """Delete a file, or a folder with its content, if it exists."""
    with _translate_errors("deleted", location), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if _is_url(location):
            filesystem, path = _filesystem(location)
            filesystem.invalidate_cache()  # Tasks have written there since this process last listed it.
            filesystem.rm(path, recursive=True)
            if filesystem.exists(path):  # A bulk delete can report success and still delete nothing.
                raise PermissionError("it still exists after the delete request")
        elif os.path.isdir(location) and not os.path.islink(location):
            _remove_folder(location)
        else:
            os.unlink(location)


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _walk_folder(folder: str, prefix: str) -> Iterator[tuple[str, int]]:
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(folder)):
            with contextlib.suppress(FileNotFoundError):
                mode = os.lstat(f"{folder}/{name}").st_mode
                if stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
                    yield prefix + name, mode
                if stat.S_ISDIR(mode):
                    yield from _walk_folder(f"{folder}/{name}", f"{prefix}{name}/")


def _remove_folder(folder: str) -> None:
    # Some tools leave read-only folders, from which nothing can be deleted.
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(path, 0o700)
    shutil.rmtree(folder)


def _is_url(location: str) -> bool:
    return "://" in location


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec  # Slow to import, and most homes never need it.

    filesystem, path = fsspec.url_to_fs(url)
    return filesystem, path


def _filesystem_for_writing(url: str) -> tuple[Any, str]:
    filesystem, path = _filesystem(url)
    # The asynchronous filesystems are the object stores, where creating a folder would create a misspelt bucket.
    if not filesystem.async_impl:
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    return filesystem, path


@contextlib.contextmanager
def _translate_errors(verb: str, location: str) -> Iterator[None]:
    """Turn any error of a storage library into a `WindwardError` that names the location."""
    try:
        yield
    except Exception as error:  # Each storage library raises its own error types.
        kind = MissingFileError if isinstance(error, FileNotFoundError) else WindwardError
        cause = (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
        raise kind(f"{mask_url_passwords(location)} cannot be {verb}: {cause}") from error
