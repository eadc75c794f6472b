"""Use Windward from outside the server: send scheduler commands, and parse DAG files when no server is running."""

import asyncio
import contextlib
import getpass
import os
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import PurePath
from typing import Any, TypeVar

import msgspec

from windward.dag_processor.processor import DagProcessor
from windward.engine import run_creation
from windward.model.errors import WindwardError
from windward.model.records import Dag
from windward.model.schedules import Custom, Interval
from windward.model.states import RunType
from windward.protocol import wire
from windward.protocol.commands import WriteRequest
from windward.protocol.jobs import CountDue, DagCode, DueRuns, EvaluateTimetable, TimetableResult
from windward.protocol.reports import Report
from windward.protocol.task_api import Query, Reply, Request, SetVariable
from windward.queries import lookups, plans
from windward.queries.task_api import answer
from windward.scheduler import admin
from windward.scheduler.messages import FileParsed, FileRemoved, InboxMessage, Message
from windward.scheduler.scheduler import Scheduler
from windward.scheduler.step import OFFLINE
from windward.server import leader_inbox
from windward.server.leader_lock import try_leader_lock
from windward.settings import Settings
from windward.store import inbox
from windward.store.cluster import LeadershipLostError
from windward.store.db.database import DamagedRowError, Store, StoreUnavailableError
from windward.worker.supervisor.supervisor import Supervisor

T = TypeVar("T")

COMMAND_TIMEOUT = timedelta(seconds=60)
RETRY_SECONDS = 0.25
#: Ends the name of an actor who has no login. No username can have brackets.
COMMAND_LINE_SUFFIX = "(command line)"


def send(store: Store, settings: Settings, command: Request[T], actor: str | None = None) -> T:
    """Apply a command exactly once, or raise and leave it unapplied. `actor` is for the audit log."""
    admin.check_sizes(command)
    try:
        body = wire.encode(command)
    except (UnicodeEncodeError, OverflowError) as error:
        raise WindwardError(
            f"It holds a number that is too large, or text that is not valid Unicode ({type(error).__name__})."
        ) from None
    row, actor = uuid.uuid4().hex, actor or local_user()
    reply, trouble, is_sent = None, None, False
    try:
        with store.write() as tx:
            inbox.delete_expired(tx, now := inbox.database_time(tx))
            inbox.add_command(tx, row, body, actor, now, now + COMMAND_TIMEOUT)
            is_sent = True
    except StoreUnavailableError as error:
        if not is_sent:
            raise
        trouble = error  # The commit may have arrived all the same, and then the command will be applied.
    leader_inbox.wake_leader(settings.home)
    try:
        reply = _awaited(store, settings, InboxMessage.decode(row, body, actor))
    finally:
        try:
            with store.write() as tx:
                reply = inbox.withdraw(tx, row) or reply
        except StoreUnavailableError as error:
            if reply is None:
                raise StoreUnavailableError(f"{error} The change may yet be made: look before you repeat it.") from None
    if reply is None:
        raise trouble or WindwardError(
            f"The server did not answer in {COMMAND_TIMEOUT.seconds} s, so nothing was changed. See its output."
        )
    value: T = msgspec.msgpack.decode(reply, type=Reply).unwrap(command.reply_type)
    return value


def _awaited(store: Store, settings: Settings, message: InboxMessage) -> bytes | None:
    """Its reply, or None if its row is not there or the time is up."""
    deadline = time.monotonic() + COMMAND_TIMEOUT.total_seconds()
    while time.monotonic() < deadline:
        try:
            with store.read() as tx:
                if not inbox.is_unanswered(tx, message.row):
                    return inbox.replies(tx, [message.row]).get(message.row)
            apply_if_no_server(store, settings, [message])
            time.sleep(0.004)
        except DamagedRowError:
            raise
        except StoreUnavailableError:
            time.sleep(RETRY_SECONDS)
    return None


def local_user() -> str:
    try:
        return f"{getpass.getuser()} {COMMAND_LINE_SUFFIX}"
    except (KeyError, OSError):  # A container may run as an id that has no name.
        return f"user {os.getuid()} {COMMAND_LINE_SUFFIX}"


def apply_if_no_server(store: Store, settings: Settings, messages: Sequence[Message]) -> bool:
    with try_leader_lock(store, settings) as held, contextlib.suppress(LeadershipLostError):
        if held:
            clerk = Scheduler(store, settings, OFFLINE)
            for message in messages:
                clerk.submit(message)
            while clerk.has_work(now := datetime.now(UTC)):
                clerk.step(now)
        return held
    return False


def sync_dag_folder(store: Store, settings: Settings, dag_id: str | None = None, only: str | None = None) -> None:
    """Bring the store up to date with the folder, or with as little of it as it takes to find one DAG.

    No file is run unless it is `only`, or below it.
    """
    news = asyncio.run(parse_dag_folder(store, settings, dag_id, only))
    # If a server has come up meanwhile, it is doing the same.
    apply_if_no_server(store, settings, news)


async def parse_dag_folder(
    store: Store, settings: Settings, dag_id: str | None, only: str | None
) -> list[FileParsed | FileRemoved]:
    news: list[FileParsed | FileRemoved] = []

    async def collect(message: FileParsed | FileRemoved) -> None:
        news.append(message)

    def allowed(path: str) -> bool:
        return only is None or PurePath(path).is_relative_to(only)

    def found() -> bool:
        loads = (each.result for each in news if isinstance(each, FileParsed))
        return any(dag.dag_id == dag_id and not dag.borrowed for loaded in loads for dag in loaded.dags)

    supervisor = Supervisor(settings, OfflineLink(store, settings), owner="a command")
    with store.read() as tx:
        stored, likely = lookups.stored_files(tx), _likely_to_hold(dag_id, lookups.dag_file_path(tx, dag_id or ""))
    try:
        async with asyncio.TaskGroup() as group:
            folder = DagProcessor(supervisor, group, collect, stored)
            await folder.scan(only=lambda path: allowed(path) and likely(path))
            await folder.settle(until=found)
            for path in [] if found() else [path for path in folder.files if allowed(path) and not likely(path)]:
                folder.load(path)
            await folder.settle(until=found)
            folder.close()
    except* WindwardError as errors:
        raise errors.exceptions[0] from None
    finally:
        supervisor.fork_servers.close()
    return news


def _likely_to_hold(dag_id: str | None, last_path: str | None) -> Callable[[str], bool]:
    def likely(path: str) -> bool:
        if dag_id is None or last_path:
            return dag_id is None or path == last_path
        try:
            with open(path, "rb") as file:
                return dag_id.encode(errors="replace") in file.read()
        except OSError:
            return False

    return likely


class OfflineLink:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        if isinstance(message, Query):
            return answer(self._store, message)
        assert isinstance(message, SetVariable), "a file that is only being loaded has no launch"
        try:
            return Reply.of(send(self._store, self._settings, message))
        except WindwardError as error:
            return Reply(error=str(error))

    def tell(self, report: Report) -> None:
        raise AssertionError("a file that is only being loaded has no launch")


def timetable_intervals(store: Store, settings: Settings, dag: Dag, start: datetime, end: datetime) -> list[Interval]:
    """The runs of a user's own timetable in a range."""
    return _consult(store, settings, dag, last=None, span=(start, end)).span


def due_runs(store: Store, settings: Settings, dag: Dag, wanted: CountDue) -> DueRuns:
    """Return the runs that a custom timetable has due."""
    return _consult(store, settings, dag, last=dag.last_interval, due=wanted).due or DueRuns()


def upcoming_intervals(store: Store, settings: Settings, dag: Dag, count: int) -> list[Interval]:
    if isinstance(dag.spec.timing.schedule, Custom) and run_creation.allows_run_type(dag, RunType.SCHEDULED):
        return _consult(store, settings, dag, last=dag.last_interval, ahead=count).ahead
    return list(islice(plans.upcoming_intervals(dag, datetime.now(UTC)), count))


def _consult(store: Store, settings: Settings, dag: Dag, **about: Any) -> TimetableResult:
    """With a runner of the caller's own."""
    question = EvaluateTimetable(code=DagCode(path=dag.path), dag_id=dag.dag_id, dialect=dag.spec.dialect, **about)

    async def ask() -> TimetableResult:
        supervisor = Supervisor(settings, OfflineLink(store, settings), owner="a command")
        with contextlib.closing(supervisor.fork_servers):
            return await supervisor.evaluate_timetable(question)

    if error := (answered := asyncio.run(ask())).error:
        raise WindwardError(f"The timetable of DAG {dag.dag_id!r} fails. {error.location}: {error}")
    return answered
