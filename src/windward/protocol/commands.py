"""What people ask the scheduler to change. From another process each travels as an inbox row."""

from datetime import datetime

from windward.model.connections import ConnectionSpec
from windward.model.records import UNMAPPED
from windward.protocol.jobs import RunInfo
from windward.protocol.requests import PushXCom, Question, SetVariable

MAX_CONF_BYTES = 1 << 20


class Trigger(Question[RunInfo], frozen=True, kw_only=True):
    answer = RunInfo
    dag_id: str
    run_id: str | None = None
    logical_date: datetime | None = None
    #: A JSON object.
    conf: bytes = b"{}"
    keep_microseconds: bool = False
    #: Treat the run as triggered at its logical date, as a test run is.
    backdated: bool = False
    run_after: datetime | None = None
    note: str | None = None
    #: The launch that asks, if a task does.
    launch: str | None = None


class ResetRun(Question[None], frozen=True):
    """Run all of a run's tasks again."""

    dag_id: str
    run_id: str
    launch: str | None = None


class Respond(Question[None], frozen=True, kw_only=True):
    """Answer a task that waits for a person."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = UNMAPPED
    options: list[str]
    #: A JSON object.
    params: bytes = b"{}"
    user: str


class SetPaused(Question[None], frozen=True):
    dag_ids: list[str]
    paused: bool


class SetPool(Question[None], frozen=True):
    name: str
    #: None deletes it.
    slots: int | None
    description: str = ""


class SetConnection(Question[None], frozen=True):
    conn_id: str
    #: None deletes it.
    connection: ConnectionSpec | None


Command = Trigger | ResetRun | Respond | SetPaused | SetPool | SetVariable | SetConnection
#: What a task may ask the scheduler to change.
Write = SetVariable | PushXCom | Trigger | ResetRun
