"""What a supervisor and a warm parent say to each other."""

from msgspec import Struct


class Kin(Struct, frozen=True):
    """How to know the processes of one job."""

    #: Its first process, which leads a session.
    leader: int
    #: Empty for a job that is no launch, such as a load.
    job: str
    #: The inode of the pipe that takes its output.
    output: int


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


class Present(Struct, frozen=True, tag=True):
    """Answers the oldest roll call."""


FromParent = Ready | Unfit | Spawned | NotSpawned | Exited | Present

#: A request for a process is this byte, carrying the job's socket and its output pipe.
#: A byte with the length of the job's id follows, and then the id.
SPAWN = b"s"
#: A parent that has been told to stop, or is ending its children, does not answer this.
ROLL_CALL = b"?"
#: Says that the leases of the parent's children have been renewed.
RENEWED = b"r"
#: If set, the seconds without that after which a parent ends its children: its supervisor is frozen or cut off.
PATIENCE_VARIABLE = "WINDWARD_RUNNER_PATIENCE"
#: On a worker, the folder below which it has the server's files, under the server's paths.
MIRROR_VARIABLE = "WINDWARD_MIRROR"

#: In every runner's environment, so that the survivors of a crash can be found: the server's home, and the job's id.
OWNER_VARIABLE = "WINDWARD_RUNNER_OF"
JOB_VARIABLE = "WINDWARD_JOB"
