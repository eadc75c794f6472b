"""What a supervisor and a warm parent say to each other."""

from msgspec import Struct


class Ready(Struct, frozen=True, tag=True):
    pass


class Unfit(Struct, frozen=True, tag=True):
    """A library cannot be shared between tasks. The parent exits after saying so."""

    library: str
    why: str


class Spawned(Struct, frozen=True, tag=True):
    """Answers the oldest request for a process."""

    pid: int


class NotSpawned(Struct, frozen=True, tag=True):
    why: str


class Exited(Struct, frozen=True, tag=True):
    pid: int
    #: Negative for a signal.
    status: int


FromParent = Ready | Unfit | Spawned | NotSpawned | Exited

#: A request for a process is this byte, carrying the job's socket and its output pipe.
SPAWN = b"s"
#: Says that the leases of the parent's children have been renewed.
RENEWED = b"r"
#: If set, the seconds without that after which a parent ends its children: its supervisor is frozen or cut off.
PATIENCE_VARIABLE = "WINDWARD_RUNNER_PATIENCE"
#: On a worker, the folder below which it has the server's files, under the server's paths.
MIRROR_VARIABLE = "WINDWARD_MIRROR"

#: In every runner's environment, so that the survivors of a crash can be found: the server's home, and the job's id.
OWNER_VARIABLE = "WINDWARD_RUNNER_OF"
JOB_VARIABLE = "WINDWARD_JOB"
