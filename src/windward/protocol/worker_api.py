"""Messages between servers and the nodes that run launches under leases.

An executor gets an `Offer` for a launch, and passes its token to a worker. The worker sends a `Claim`, which gives it
the lease and the job. It then sends a `TaskMessage` for all that the launch reports, and heartbeats to renew the lease.

A server accepts the workers of the previous release, so read "Changing the worker protocol" in docs/development.md
before you change these messages, or any that they contain.
"""

from typing import Any

from msgspec import Struct, field

from windward.model.nodes import ExecutorName, Node
from windward.model.records import DagFile
from windward.model.spec import DagSpec
from windward.model.version import VERSION
from windward.protocol import reports
from windward.protocol.commands import TaskCommand
from windward.protocol.jobs import RunTask
from windward.protocol.reports import CallbacksDone, Finished, Interrupted, NotStarted, Suspended
from windward.protocol.task_api import Query, Request

#: The number of this version's worker protocol, and of the oldest that its servers accept.
PROTOCOL = 1
OLDEST_PROTOCOL = 1

#: Every request of a worker goes below this path, and gives its `PROTOCOL` in this header.
PATH, PROTOCOL_HEADER = "/workers", "Windward-Protocol"
#: Gives the server's version in every response, which tells it from a proxy's.
VERSION_HEADER = "Windward-Version"
#: Names the launch, so that a server can reject a request before it reads a large body.
LAUNCH_HEADER = "Windward-Launch"
#: The serial for a launch's last report, if its earlier serials are not known.
LAST_SERIAL = 2**62

#: The messages by which a launch changes stored state.
TaskWrite = Finished | Suspended | NotStarted | Interrupted | CallbacksDone | TaskCommand
#: The reports that need no reply.
Progress = reports.Started | reports.Rendered | reports.SensorSleeping


def protocol_problem(protocol: int | str | None, sender: str = "worker") -> str | None:
    """Return why this server cannot accept messages of that protocol, or None if it can."""
    text = str(protocol)
    if not (text.isdecimal() and len(text) < 10):
        # Such a worker starts a task before its start is stored, so the task could run twice.
        return f"it is Windward {VERSION}, and the {sender} is from before protocol 1. Upgrade the {sender}"
    if OLDEST_PROTOCOL <= int(text) <= PROTOCOL:
        return None
    accepted = f"protocols {OLDEST_PROTOCOL} to {PROTOCOL}" if OLDEST_PROTOCOL < PROTOCOL else f"protocol {PROTOCOL}"
    fix = f"Upgrade the {sender}" if int(text) < OLDEST_PROTOCOL else "Upgrade every server first"
    return f"it is Windward {VERSION} and accepts {accepted}, and the {sender} uses protocol {text}. {fix}"


class Offer(Struct, frozen=True, kw_only=True):
    """A launch that waits for a node to claim it, as its executor knows it. Only `id` and `token` go to a worker."""

    id: str
    executor: ExecutorName
    #: Lets one node claim the launch, and grants nothing else.
    token: str
    #: True once a node has claimed it.
    claimed: bool = field(name="taken")
    queue: str
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    try_number: int
    #: The task's `executor_config`.
    config: dict[str, Any]
    #: Whether the installation has a `pod_mutation_hook`.
    mutates_pod: bool = False


class WorkerHeartbeat(Struct, frozen=True):
    """A Celery worker's heartbeat through the broker, which shows the queues that it serves."""

    node: Node
    #: It has had a free slot since its last heartbeat, so a message for its queues would have reached it.
    idle: bool = False
    #: It is shutting down.
    gone: bool = False


class RequiredFiles(Struct, frozen=True):
    """The files and folders on the server's disk that a DAG is known to use."""

    files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()

    @classmethod
    def of(cls, file: DagFile, spec: DagSpec) -> "RequiredFiles":
        """Return what a DAG needs, from its file and its spec."""
        return cls((file.path, *file.sources, *file.data_files), spec.template_folders)


class Claim(Request[tuple[RunTask, RequiredFiles] | None], frozen=True, omit_defaults=True, tag="Claim"):
    """A node's request for a launch's lease. The reply is None if another node has it, or it is no longer wanted."""

    reply_type = tuple[RunTask, RequiredFiles] | None
    launch: str
    #: The id of the claiming node. The server fills this in.
    holder: str = ""
    #: The offer's token. The server checks it, and does not pass it on to the scheduler.
    token: str = ""


class ClaimResponse(Struct, frozen=True, kw_only=True):
    """What a worker gets for a successful claim: the job, and all that it needs to run it."""

    job: RunTask
    lease_seconds: float
    #: The server's own folders, and a digest of the files that the launch needs.
    dags_folder: str
    plugins_folder: str
    config_folder: str
    files: str
    environment: dict[str, str]
    #: The addresses of all servers, since this one may be gone before the first heartbeat.
    servers: list[str]


class TaskMessage(Struct, frozen=True, kw_only=True, tag="Post"):
    """A launch's new log lines and progress, and at most one request that waits for a reply."""

    launch: str
    #: Rises with each message. A repeated message has no second effect, and gets the same reply.
    serial: int
    log: bytes = b""
    progress: list[Progress] = field(default_factory=list, name="told")
    request: TaskWrite | Query | None = field(default=None, name="asked")
    #: The id of the sending node. The server fills this in.
    holder: str = ""


class HeartbeatResponse(Struct, frozen=True):
    """A server's response to a node's heartbeat."""

    #: The launches that the node holds, each with the reason to stop it, or None.
    leases: dict[str, str | None]
    #: The addresses of all servers, for failover.
    servers: list[str] = []
    #: For a local worker on a shared database: the leader's epoch, or None while there is no leader.
    leader_epoch: int | None = None


class SyncRequest(Struct, frozen=True):
    """A worker's request for the code that its launches need."""

    launch: str
    #: The digest of each file that the worker has, by the server's path.
    have: dict[str, str]


class SyncedFile(Struct, frozen=True):
    """One file in a `SyncResponse`."""

    digest: str
    executable: bool
    #: None if the worker already has this version.
    content: bytes | None


class SyncResponse(Struct, frozen=True):
    """All files that a worker's launches need, by the server's path, with a digest of the whole."""

    digest: str
    files: dict[str, SyncedFile]
