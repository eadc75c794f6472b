"""Read and write files outside the database, on a disk or in an object store.

A location is an fsspec URL, an absolute path, or a path below the home, which thus can be moved.
"""

import concurrent.futures
import contextlib
import os
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from windward.model.errors import WindwardError
from windward.secrets.masking import mask_url_passwords

#: S3 takes none below 5 MiB, and at most 10,000 of them.
_PART_BYTES = 8 << 20


class MissingFileError(WindwardError):
    pass


def resolve(home: Path, location: str) -> str:
    return location if _is_url(location) else str(home / location)


def check_url(url: str, what: str) -> None:
    """Raises unless a package for that kind of store is installed. It does not reach out to the store."""
    import fsspec  # type: ignore[import-untyped]

    try:
        fsspec.get_filesystem_class(url.partition("://")[0])
    except (ImportError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise WindwardError(f"{what} cannot be used: {cause}. It takes an fsspec URL, as in s3://bucket.") from None


def write(place: str, content: bytes) -> None:
    """Once this returns, a power cut cannot take the file."""
    with _explained("written", place):
        if _is_url(place):
            files, path = _ready_for(place)
            files.pipe_file(path, content)
            return
        folder = Path(place).parent
        made = [each for each in (folder, *folder.parents) if not each.exists()]
        for each in reversed(made):
            each.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for each in (folder, *(new.parent for new in made)):
            sync_folder(each)


def write_stream(url: str, parts: Iterable[bytes]) -> None:
    """If this raises, a fragment may be there."""
    with _explained("written", url):
        files, path = _ready_for(url)
        with files.open(path, "wb", block_size=_PART_BYTES) as file:
            for part in parts:
                file.write(part)


def read_range(url: str, start: int, end: int) -> bytes:
    with _explained("read", url):
        files, path = _remote(url)
        if len(content := bytes(files.cat_file(path, start=start, end=end))) != end - start:
            raise OSError("it has been cut short")
        return content


def read(place: str) -> bytes:
    with _explained("read", place):
        if not _is_url(place):
            return Path(place).read_bytes()
        files, path = _remote(place)
        return bytes(files.cat_file(path))


def read_stream(place: str, size: int) -> Iterator[bytes]:
    with _explained("read", place), contextlib.ExitStack() as stack:
        if _is_url(place):
            files, path = _remote(place)
            file = stack.enter_context(files.open(path, "rb", block_size=_PART_BYTES))
        else:
            file = stack.enter_context(open(place, "rb"))
        while part := file.read(size):
            yield part


def exists(place: str) -> bool:
    with _explained("read", place):
        if not _is_url(place):
            return os.path.lexists(place)
        files, path = _remote(place)
        return bool(files.exists(path))


def walk(place: str) -> list[tuple[str, int]]:
    """Return the relative path and the mode of each file, folder and link below a folder, which need not exist."""
    with _explained("read", place):
        if not _is_url(place):
            return list(_walk_folder(place, ""))
        files, root = _remote(place)
        # Some tools mark a folder with an empty object whose name ends in a slash.
        paths = [path for path in files.find(root) if not path.endswith("/")]
        return [(path.removeprefix(f"{root}/"), stat.S_IFREG | 0o600) for path in paths]


def _walk_folder(folder: str, prefix: str) -> Iterator[tuple[str, int]]:
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(folder)):
            with contextlib.suppress(FileNotFoundError):
                mode = os.lstat(f"{folder}/{name}").st_mode
                if stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
                    yield prefix + name, mode
                if stat.S_ISDIR(mode):
                    yield from _walk_folder(f"{folder}/{name}", f"{prefix}{name}/")


def create(place: str, mode: int, parts: Iterable[bytes]) -> None:
    """Make what `walk` has listed, unless the place is taken. An object store takes only files."""
    if exists(place):
        return
    if _is_url(place):
        if stat.S_ISREG(mode):
            write_stream(place, parts)
        return
    with _explained("written", place):
        Path(place).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if stat.S_ISDIR(mode):
            os.mkdir(place, stat.S_IMODE(mode) | stat.S_IRWXU)
        elif stat.S_ISLNK(mode):
            os.symlink(b"".join(parts), place)
        else:
            # Renamed into place, or a part of a file would pass for the whole after a crash.
            draft = Path(place).with_name(".windward-draft")
            with open(draft, "wb") as file:
                os.fchmod(file.fileno(), mode & 0o777)
                file.writelines(parts)
            draft.replace(place)


def remove(place: str) -> None:
    """A file, or a folder with all that is in it. It need not exist."""
    with _explained("deleted", place), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if _is_url(place):
            files, path = _remote(place)
            files.invalidate_cache()  # Tasks have written there since this process last looked.
            files.rm(path, recursive=True)
            if files.exists(path):  # A bulk delete can succeed as a whole, and refuse each file.
                raise PermissionError("the store has kept it")
        elif os.path.isdir(place) and not os.path.islink(place):
            _remove_folder(place)
        else:
            os.unlink(place)


def _remove_folder(folder: str) -> None:
    # Tools leave read-only folders, out of which nothing can be deleted.
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path) and not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(path, 0o700)
    shutil.rmtree(folder)


def _is_url(location: str) -> bool:
    return "://" in location


def _remote(url: str) -> tuple[Any, str]:
    import fsspec  # Slow to import, and most homes never need it.

    files, path = fsspec.url_to_fs(url)
    return files, path


def _ready_for(url: str) -> tuple[Any, str]:
    files, path = _remote(url)
    if _has_folders(files):
        files.makedirs(path.rpartition("/")[0], exist_ok=True)
    return files, path


def _has_folders(files: Any) -> bool:
    """The object stores are the asynchronous ones. There, making a folder would make a misspelt bucket."""
    return not files.async_impl


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _explained(verb: str, place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each store's library has errors of its own.
        kind = MissingFileError if isinstance(error, FileNotFoundError) else WindwardError
        cause = (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
        raise kind(f"{mask_url_passwords(place)} cannot be {verb}: {cause}") from error


T = TypeVar("T")

#: A caller queues for its turn only if the store has answered another this lately.
_LIVELY_SECONDS = 1.0


class BoundedCaller:
    def __init__(self, seconds: float, at_once: int = 12) -> None:
        self._seconds, self._turns, self._answered_at = seconds, threading.Semaphore(at_once), -_LIVELY_SECONDS

    def call(self, work: Callable[[], T]) -> T:
        while not self._turns.acquire(timeout=_LIVELY_SECONDS / 4):
            if time.monotonic() - self._answered_at > _LIVELY_SECONDS:
                raise WindwardError("the store has not answered earlier requests yet")

        def take_turn() -> T:
            try:
                result = work()
                self._answered_at = time.monotonic()
                return result
            finally:
                self._turns.release()

        try:
            return run_in_daemon_thread(take_turn).result(self._seconds)
        except TimeoutError:
            raise WindwardError(f"the store has not answered within {self._seconds:g} s") from None


def run_in_daemon_thread(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Not in a pool, whose threads are joined at exit: a store that hangs must not keep the server from stopping."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="storage", daemon=True).start()
    return future
