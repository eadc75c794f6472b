"""What people ask the scheduler to change. From another process each travels as an inbox row."""

from datetime import datetime

from windward.model.connections import ConnectionSpec
from windward.protocol.jobs import RunInfo
from windward.protocol.requests import Question, SetVariable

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


Command = Trigger | SetPaused | SetPool | SetVariable | SetConnection
