"""What the scheduler hears about a launch. It refuses a report from one that no longer owns its task."""

from datetime import datetime, timedelta
from enum import StrEnum

from msgspec import Struct, field

from windward.model.assets import AssetSpec
from windward.model.reasons import Failure, Reason
from windward.model.states import TaskState
from windward.model.waits import WaitCondition
from windward.protocol.jobs import CodeSnapshot
from windward.protocol.wire import NO_SECRETS, Secrets

STALE_LAUNCH = "This launch no longer owns its task."
MAX_EXTRA_BYTES = 1 << 20
#: A rendered field is sent longer than it is kept, so that the cut comes after masking.
MAX_FIELD_SENT, MAX_FIELD_KEPT = 1 << 16, 4096
#: How much of a task's own words a reason keeps.
MAX_IN_REASON = 300
#: A sensor that pokes more often than this reports only its first poke, since each report is a commit.
MIN_POKE_REPORTED = timedelta(seconds=5)


class RenderedField(Struct, frozen=True):
    """A templated field before and after, each as JSON, which may have been cut short."""

    template: str
    rendered: str


class Rendering(Struct, frozen=True):
    fields: dict[str, RenderedField] = {}
    links: dict[str, str] = {}
    #: If rendering failed: the template of each field that has no result, as JSON.
    unrendered: dict[str, str] = {}


class RenderResult(Struct, frozen=True, tag="Previewed"):
    """The result of a `Preview`. If a template failed, it has both that error and what was rendered before."""

    rendering: Rendering = Rendering()
    error: Failure | None = None


class ConnectionTestResult(Struct, frozen=True, tag="ConnectionTried"):
    works: bool
    message: str


class Rendered(Struct, frozen=True, tag="Rendered"):
    launch: str
    content: Rendering


class Started(Struct, frozen=True, kw_only=True, tag="Started"):
    """The file has loaded, and the task's own code is next."""

    launch: str
    hostname: str = ""
    #: It may be stored a moment later, together with what follows.
    at: datetime | None = None
    code_version: str | None = None
    #: Sent only when the code on disk is newer than the server's last load.
    snapshot: CodeSnapshot | None = None


class Outcome(StrEnum):
    SUCCESS = "success"
    SKIPPED = "skipped"
    FAILED = "failed"
    FAILED_FOR_GOOD = "failed_for_good"


class EmittedEvent(Struct, frozen=True):
    asset: AssetSpec
    #: A JSON object.
    extra: bytes = b"{}"
    aliases: tuple[str, ...] = ()
    #: None takes the run's.
    partition_key: str | None = None


class Finished(Struct, frozen=True, kw_only=True, tag="Finished"):
    """An attempt's result. All of it commits together, and the reply is the task's new state."""

    launch: str
    outcome: Outcome
    failure: Failure | None = None
    #: What it said as it skipped itself.
    skip_message: str = field(default="", name="excuse")
    xcoms: dict[str, bytes] = {}
    events: list[EmittedEvent] = []
    #: Downstream tasks that a branch has ruled out.
    skip: list[str] = []
    result_length: int | None = None
    label: str | None = None
    #: In place of the task's own.
    retry_delay: timedelta | None = None
    #: The process stays to run callbacks, and `Closed` follows.
    runs_callbacks: bool = field(default=False, name="lingers")
    #: Its code called `sys.exit`, or caught the exception that told it to stop. During a stop, that is no success.
    ended_early: bool = False
    #: The secrets that only its launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS


class Suspended(Struct, frozen=True, kw_only=True, tag="Suspended"):
    """The process is gone, and the attempt goes on in another once the wait is over."""

    launch: str
    awaited: WaitCondition
    state: TaskState
    notes: bytes
    timeout_at: datetime | None = None
    keeps_place: bool = False
    #: The secrets that only its launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS


class SensorSleeping(Struct, frozen=True, tag="Dozing"):
    """A sensor sleeps between pokes, and needs no slot meanwhile."""

    launch: str
    #: None when it has stopped poking.
    interval: timedelta | None


class TriggerFired(Struct, frozen=True, tag="Fired"):
    """A trigger has an event, or has ended without one."""

    wait: str
    news: bytes


class TriggerOutput(Struct, frozen=True, tag="Said"):
    """A trigger's output, for the supervisor to put in its task's log."""

    wait: str
    text: bytes


class NotStarted(Struct, frozen=True, tag="NotStarted"):
    """The process ended before it reached the task's code, so the attempt is not used up."""

    launch: str
    failure: Failure


class Interrupted(Struct, frozen=True, tag="Interrupted"):
    """The process was ended, or lost, through no fault of the task or callback. It is dead now."""

    launch: str
    why: str
    #: An orderly stop, which never counts against the task.
    planned: bool = False


class OfferDelayed(Struct, frozen=True, tag="Delayed"):
    """An executor says why a launch that it has on offer has no process yet."""

    launch: str
    reason: Reason


class OfferRevoked(Struct, frozen=True, tag="Recalled"):
    """An executor gives up a launch that it has on offer. If a node has claimed it meanwhile, this has no effect."""

    launch: str
    report: NotStarted | Interrupted | Finished


class CallbacksDone(Struct, frozen=True, tag="Closed"):
    """The process is gone, and the callbacks that it owed have been called."""

    launch: str
    #: The first of them to fail.
    failure: Failure | None = None
    #: When the run's deadlines are, by name, for those that the user's code works out.
    deadlines: dict[str, datetime] = {}


Report = (
    Started | Rendered | SensorSleeping | Finished | Suspended | TriggerFired | NotStarted | Interrupted | CallbacksDone
)
