"""Reports about launches, triggers and offers. The scheduler rejects one from a launch that no longer owns its task."""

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
#: More of a rendered field is sent than is stored, so that it is masked before it is truncated.
MAX_FIELD_SENT, MAX_FIELD_KEPT = 1 << 16, 4096
#: The most characters from a task's own message that a reason includes.
MAX_IN_REASON = 300
#: A sensor that pokes more often than this reports only its first poke, since each report is a commit.
MIN_POKE_REPORTED = timedelta(seconds=5)


class RenderedField(Struct, frozen=True):
    """A templated field's template and result, each as JSON that may be truncated."""

    template: str
    rendered: str


class Rendering(Struct, frozen=True):
    """An attempt's rendered fields and extra links, for display."""

    fields: dict[str, RenderedField] = {}
    links: dict[str, str] = {}
    #: If rendering failed: the template of each field that has no result, as JSON.
    unrendered: dict[str, str] = {}


class RenderResult(Struct, frozen=True, tag="Previewed"):
    """The result of `RenderTemplates`. If a template failed, it has that error and the fields rendered before it."""

    rendering: Rendering = Rendering()
    error: Failure | None = None


class ConnectionTestResult(Struct, frozen=True, tag="ConnectionTried"):
    """The result of `TryConnection`."""

    works: bool
    message: str


class Rendered(Struct, frozen=True, tag="Rendered"):
    """An attempt has rendered its templates or its extra links."""

    launch: str
    content: Rendering


class Started(Struct, frozen=True, kw_only=True, tag="Started"):
    """The DAG file has been executed. The task's own code runs once this has been recorded."""

    launch: str
    hostname: str = ""
    #: When it started. The report may be stored a moment later, together with the next one.
    at: datetime | None = None
    code_version: str | None = None
    #: Sent only when the code on disk is newer than the server's last parse.
    snapshot: CodeSnapshot | None = None


class Outcome(StrEnum):
    """How an attempt has ended."""

    SUCCESS = "success"
    SKIPPED = "skipped"
    FAILED = "failed"
    #: Failed, with no retry.
    FAILED_FOR_GOOD = "failed_for_good"


class EmittedEvent(Struct, frozen=True):
    """An asset event that a task emits by succeeding."""

    asset: AssetSpec
    #: A JSON object.
    extra: bytes = b"{}"
    aliases: tuple[str, ...] = ()
    #: None means the run's partition key.
    partition_key: str | None = None


class GateDecision(Struct, frozen=True):
    """What the gate of a loop has decided, and the reason that its `until` function gave."""

    stop: bool
    reason: str = ""


class Finished(Struct, frozen=True, kw_only=True, tag="Finished"):
    """An attempt's result. All of it commits together, and the reply is the task's new state."""

    launch: str
    outcome: Outcome
    failure: Failure | None = None
    #: The message of its AirflowSkipException.
    skip_message: str = field(default="", name="excuse")
    xcoms: dict[str, bytes] = {}
    events: list[EmittedEvent] = []
    #: The downstream tasks to skip, as a branch did not choose them.
    skip: list[str] = []
    result_length: int | None = None
    #: The rendered `map_index_template`.
    label: str | None = None
    #: A retry policy's delay, which replaces the task's `retry_delay`.
    retry_delay: timedelta | None = None
    loop_decision: GateDecision | None = None
    #: The process stays to run callbacks, and `CallbacksDone` follows.
    runs_callbacks: bool = field(default=False, name="lingers")
    #: Its code called `sys.exit`, or caught the exception that told it to stop. During a stop, that is not a success.
    ended_early: bool = False
    #: When it ended, if the report had to wait for a server.
    at: datetime | None = None
    #: The secrets that only its launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS


class Suspended(Struct, frozen=True, kw_only=True, tag="Suspended"):
    """The attempt has given up its process to wait, and resumes in another when the wait is over."""

    launch: str
    awaited: WaitCondition
    state: TaskState
    #: What the attempt needs to resume. Only runners decode it.
    resume_state: bytes = field(name="notes")
    timeout_at: datetime | None = None
    #: The task keeps its named pool and explicit limits while it waits.
    holds_slots: bool = field(default=False, name="keeps_place")
    #: The secrets that only its launch knows. The supervisor fills this in.
    secrets: Secrets = NO_SECRETS


class SensorSleeping(Struct, frozen=True, tag="Dozing"):
    """A sensor has started to sleep between pokes and needs no slot, or has stopped poking (`interval` is None)."""

    launch: str
    #: The poke interval. None when the sensor has stopped poking.
    interval: timedelta | None


class TriggerFired(Struct, frozen=True, tag="Fired"):
    """A trigger has yielded an event, failed or been stopped."""

    wait: str
    #: The encoded event or error. Empty if the trigger was stopped.
    event: bytes = field(name="news")


class TriggerOutput(Struct, frozen=True, tag="Said"):
    """A trigger's output, for the supervisor to put in its task's log."""

    wait: str
    text: bytes


class NotStarted(Struct, frozen=True, tag="NotStarted"):
    """The process ended before it reached the task's code, so the attempt is not used up."""

    launch: str
    failure: Failure


class Interrupted(Struct, frozen=True, tag="Interrupted"):
    """The process was killed or lost through no fault of its own. That uses a try if the task had started."""

    launch: str
    why: str
    #: An orderly stop, which does not count toward the limit on relaunches.
    planned: bool = False


class OfferDelayed(Struct, frozen=True, tag="Delayed"):
    """An executor's reason why an offered launch has no process yet."""

    launch: str
    reason: Reason


class OfferRevoked(Struct, frozen=True, tag="Recalled"):
    """An executor withdraws an offered launch. This has no effect if a node has claimed it meanwhile."""

    launch: str
    report: NotStarted | Interrupted | Finished


class CallbacksDone(Struct, frozen=True, tag="Closed"):
    """A launch has called its callbacks, and its process has ended."""

    launch: str
    #: The failure of the first callback that failed.
    failure: Failure | None = None
    #: The times of the deadlines that the user's code computes, by name.
    deadlines: dict[str, datetime] = {}


Report = (
    Started | Rendered | SensorSleeping | Finished | Suspended | TriggerFired | NotStarted | Interrupted | CallbacksDone
)
