"""What a supervisor and a warm parent say to each other."""

import os
import stat
from typing import NamedTuple

from msgspec import Struct


class ProcessTags(Struct, frozen=True):
    """How to know the processes of one job."""

    #: Its first process, which leads a session.
    leader: int
    #: Empty for a job that is no launch, such as a load.
    job: str
    #: The inode of the pipe that takes its output.
    output: int


class FileStamp(NamedTuple):
    """The state of a file or a folder, for telling whether it has changed. All zero if it is missing."""

    inode: int = 0
    #: These two are zero for a folder that was looked for and not listed.
    size: int = 0
    changed_at: int = 0


def file_stamp(path: str, *, content: bool = True) -> FileStamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return FileStamp()
    if stat.S_ISDIR(status.st_mode) and not content:
        return FileStamp(status.st_ino)
    return FileStamp(status.st_ino, status.st_size, status.st_ctime_ns)


class ImportInputs(Struct, frozen=True):
    """The files that libraries read, or looked for, as they were imported."""

    data_files: dict[str, FileStamp]
    #: The sources and metadata of packages, which are many and seldom change.
    package_files: dict[str, FileStamp]


class Ready(Struct, frozen=True, tag="Ready"):
    inputs: ImportInputs


class CannotPreload(Struct, frozen=True, tag="Unfit"):
    """The libraries cannot all be shared between tasks. The parent exits after saying so."""

    #: For each module that tasks must import for themselves, what it does.
    volatile: dict[str, str]
    #: The modules that can be preloaded all the same.
    instead: tuple[str, ...]
    inputs: ImportInputs


class Spawned(Struct, frozen=True, tag="Spawned"):
    """Answers the oldest request for a process."""

    pid: int


class NotSpawned(Struct, frozen=True, tag="NotSpawned"):
    why: str


class Exited(Struct, frozen=True, tag="Exited"):
    pid: int
    #: Negative for a signal.
    status: int


class Pong(Struct, frozen=True, tag="Present"):
    """Answers the oldest roll call."""


FromForkServer = Ready | CannotPreload | Spawned | NotSpawned | Exited | Pong

#: A request for a process is this byte, carrying the job's socket and its output pipe.
#: A byte with the length of the job's id follows, and then the id.
SPAWN = b"s"
#: A parent that has been told to stop, or is ending its children, does not answer this.
PING = b"?"
#: Says that the leases of the parent's children have been renewed.
RENEWED = b"r"
#: If set, the seconds without that after which a parent ends its children: its supervisor is frozen or cut off.
WATCHDOG_VARIABLE = "WINDWARD_RUNNER_PATIENCE"
#: On a worker, the folder below which it has the server's files, under the server's paths.
CODE_CACHE_VARIABLE = "WINDWARD_MIRROR"

#: In every runner's environment, so that the survivors of a crash can be found: the server's home, and the job's id.
OWNER_VARIABLE = "WINDWARD_RUNNER_OF"
JOB_VARIABLE = "WINDWARD_JOB"
