"""Messages between a supervisor and a fork server, and the environment variables of runners."""

import contextlib
import os
import stat
from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import NamedTuple

from msgspec import Struct

from windward.model.dialects import Dialect

#: Requests a runner. The byte carries the job's socket and output pipe. The length of the job's id and the id follow.
SPAWN = b"s"
#: Like `SPAWN`, but the new process gets a `PreloadFile`, and then becomes a fork server on the same socket.
PRELOAD = b"p"
#: Requests a `Pong`. A fork server that has been told to stop, or is killing its runners, does not answer.
PING = b"?"
#: Tells the fork server that the leases of its runners have been renewed.
RENEWED = b"r"

#: If set, a fork server kills its runners after this many seconds without `RENEWED`, as its supervisor is frozen.
WATCHDOG_VARIABLE = "WINDWARD_RUNNER_PATIENCE"
#: On a worker, the folder below which the server's files are copied, each under its path on the server.
CODE_CACHE_VARIABLE = "WINDWARD_MIRROR"
#: The folder of the node that started the runner. With the job's id, it identifies processes left by a crash.
OWNER_VARIABLE = "WINDWARD_RUNNER_OF"
JOB_VARIABLE = "WINDWARD_JOB"


class ProcessTags(Struct, frozen=True):
    """The properties by which all processes of one job are found."""

    #: The id of the job's first process, which leads a session.
    leader: int
    #: The launch's id. Empty for a job that is not a launch, such as a parse.
    job: str
    #: The inode of the pipe that takes the job's output.
    output: int


class FileStamp(NamedTuple):
    """The state of a file or a folder, used to detect a change. All zero if it is missing."""

    inode: int = 0
    #: These two are zero for a folder of which only the existence was checked.
    size: int = 0
    changed_at: int = 0


def file_stamp(path: str, *, content: bool = True) -> FileStamp:
    """Return the path's current stamp. Without `content`, a folder's stamp does not depend on its entries."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return FileStamp()
    if stat.S_ISDIR(status.st_mode) and not content:
        return FileStamp(status.st_ino)
    return FileStamp(status.st_ino, status.st_size, status.st_ctime_ns)


def has_any_changed(files: Mapping[str, FileStamp], *, reopen: bool = False) -> bool:
    """Return whether any path has another stamp now. NFS answers from a cache, unless `reopen` has it refresh that."""
    for path, stamp in files.items():
        if reopen and stamp.size:
            with contextlib.suppress(OSError):
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        if file_stamp(path, content=bool(stamp.changed_at)) != stamp:
            return True
    return False


def current_dates() -> tuple[date, date]:
    """Return the date in UTC and the local date. An observed result is not used after either has changed."""
    now = datetime.now(UTC)
    return now.date(), now.astimezone().date()


class ImportInputs(Struct, frozen=True):
    """The files that libraries read or looked for as they were imported. A supervisor first sends those it knows."""

    data_files: dict[str, FileStamp]
    #: The sources and metadata of packages, which are many and seldom change.
    package_files: dict[str, FileStamp]


class Ready(Struct, frozen=True, tag="Ready"):
    """The fork server has finished its imports and accepts requests."""


class CannotPreload(Struct, frozen=True, tag="Unfit"):
    """The libraries cannot all be shared between tasks. The fork server exits after sending this."""

    #: For each module that tasks must import for themselves, what it does that makes this necessary.
    volatile: dict[str, str]
    #: The modules that can still be preloaded.
    instead: tuple[str, ...]
    inputs: ImportInputs


class PreloadFile(Struct, frozen=True, tag="PreloadFile"):
    """Execute a DAG file under observation, for all of its tasks."""

    path: str
    dialect: Dialect
    #: The libraries to import after it, for the tasks that import them before they do anything else.
    task_libraries: tuple[str, ...]


class FilePreloaded(Struct, frozen=True, tag="FilePreloaded"):
    """The file's result can be shared between tasks."""


class VolatileFile(Struct, frozen=True, tag="VolatileFile"):
    """One execution of an observed DAG file cannot stand for another. The process exits after sending this."""

    #: What the file does, such as "reads the clock", and the user's line that does it if that is known.
    what: str
    path: str = ""
    line: int = 0


class Spawned(Struct, frozen=True, tag="Spawned"):
    """Answers the oldest `SPAWN` with the runner's process id."""

    pid: int


class NotSpawned(Struct, frozen=True, tag="NotSpawned"):
    """Answers the oldest `SPAWN` with the error that prevented a fork."""

    why: str


class Outdated(Struct, frozen=True, tag="Outdated"):
    """The reply to a `SPAWN` that started no runner, because a file that the preloaded libraries read has changed."""


class Exited(Struct, frozen=True, tag="Exited"):
    """A runner has exited."""

    pid: int
    #: Negative for a signal.
    status: int


class Pong(Struct, frozen=True, tag="Present"):
    """Answers the oldest `PING`."""


FromForkServer = Ready | CannotPreload | Spawned | NotSpawned | Outdated | Exited | Pong
