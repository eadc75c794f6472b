"""Messages between servers and the local workers of their home, which share a Unix socket.

A launch reports with the `TaskMessage`s of `worker_api`, as on any worker. It needs no claim, because the commit that
creates it also gives the local worker its lease. A worker of the previous release may still be running after an
upgrade, so these messages are part of `worker_api.PROTOCOL`.
"""

from msgspec import Struct

from windward.model.plugins import PluginReport
from windward.model.reasons import Failure
from windward.protocol import jobs, reports
from windward.protocol.commands import WriteRequest
from windward.protocol.fork_server import VolatileFile
from windward.protocol.task_api import Query
from windward.protocol.wire import NO_SECRETS, Secrets
from windward.protocol.worker_api import TaskMessage

#: A job that has a single result, and so is neither a launch nor a triggerer.
ShortJob = (
    jobs.DetectDialects
    | jobs.CheckPolicies
    | jobs.CheckXComBackend
    | jobs.InspectPlugins
    | jobs.RunListeners
    | jobs.ParseFile
    | jobs.EvaluateTimetable
    | jobs.FilterEvents
    | jobs.MutateInstances
    | jobs.MutatePod
    | jobs.RenderTemplates
    | jobs.TryConnection
)
JobResult = (
    jobs.DetectedDialects
    | jobs.CheckResult
    | PluginReport
    | jobs.ListenersStopped
    | jobs.ParseResult
    | VolatileFile
    | jobs.TimetableResult
    | jobs.FilterResult
    | jobs.MutationResult
    | jobs.PodResult
    | reports.RenderResult
    | reports.ConnectionTestResult
)


class WorkerInfo(Struct, frozen=True, kw_only=True):
    """What a local worker's folder says about it, for the servers that come after its own."""

    protocol: int
    node_id: str
    #: Shows whether the machine has restarted since, and so may have lost files that were not yet on its disk.
    boot_id: str
    #: The inode of the folder's lock file, which differs in a copy of the home.
    lock_inode: int


# From a server to a worker.


class Attach(Struct, frozen=True, tag="Attach"):
    """The first message on a connection. A worker uses a relay only while no server answers."""

    is_relay: bool = False


class UpdateSecrets(Struct, frozen=True, tag="UpdateSecrets"):
    """Changes to the secrets that the server masks, and that the worker must mask too."""

    added: Secrets
    removed: Secrets


class StartLaunch(Struct, frozen=True, tag="StartLaunch"):
    """Run a task or a callback whose lease the worker has been given."""

    job: jobs.LaunchJob
    #: A time from before the lease began, on the machine's monotonic clock.
    leased_since: float


class StartTrigger(Struct, frozen=True, tag="StartTrigger"):
    """Run a trigger or an asset watcher for the leader with this epoch, unless it is running."""

    job: jobs.TriggerJob
    epoch: int


class AdoptTriggers(Struct, frozen=True, tag="AdoptTriggers"):
    """Run the deferred tasks' triggers for a new leader from now on. The reply lists their ids."""

    epoch: int


class RunShortJob(Struct, frozen=True, tag="RunShortJob"):
    """Run a job that has a single result. The reply is a `JobOutcome`."""

    #: Identifies the job in its `Ask` messages.
    id: int
    job: ShortJob
    #: Secrets to mask for this job only.
    secrets: Secrets


class JobOutcome(Struct, frozen=True):
    """A short job's result, or why its runner gave none."""

    result: JobResult | None = None
    failure: Failure | None = None
    #: The secrets that the job was given, or has read.
    secrets: Secrets = NO_SECRETS


class Drain(Struct, frozen=True, tag="Drain"):
    """Stop triggers and sleeping sensors, which lose nothing by that. The reply comes once no launch is left."""

    #: Stop all other launches too.
    stop_tasks: bool


ToWorker = Attach | UpdateSecrets | StartLaunch | StartTrigger | jobs.Stop | AdoptTriggers | RunShortJob | Drain


# From a worker to a server.


class Heartbeat(Struct, frozen=True, tag="Heartbeat"):
    """Renews the worker's leases. The reply is a `HeartbeatResponse`."""


class Ask(Struct, frozen=True, tag="Ask"):
    """A request from user code that has no launch: a short job, a trigger or an asset watcher."""

    request: Query | WriteRequest | reports.TriggerFired
    #: The id of the short job, if it is one.
    job: int | None = None


class AppendLog(Struct, frozen=True, tag="AppendLog"):
    """Lines for a trigger's log that is kept in the database."""

    name: str
    lines: bytes
    #: Identifies the lines, so that they are stored once.
    source: str


class ShareSecrets(Struct, frozen=True, tag="ShareSecrets"):
    """Secrets that a task wants masked everywhere."""

    secrets: Secrets


class LogLine(Struct, frozen=True, tag="LogLine"):
    """A line for the server's own output."""

    level: int
    text: str


#: The messages that are safe to repeat and must not be lost, which can therefore wait in the outbox.
Durable = TaskMessage | reports.TriggerFired | AppendLog
FromWorker = Durable | Heartbeat | Ask | ShareSecrets | LogLine
