"""Use Windward from outside the server: send scheduler commands, and parse DAG files when no server is running."""

import asyncio
import contextlib
import getpass
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from windward.engine import run_creation
from windward.model.actors import COMMAND_LINE_SUFFIX
from windward.model.errors import WindwardError
from windward.model.plugins import PluginReport, PluginSource
from windward.model.reasons import Failure
from windward.model.records import Dag
from windward.model.schedules import Custom, Interval
from windward.model.states import RunType
from windward.protocol import wire
from windward.protocol.commands import Command, WriteRequest
from windward.protocol.jobs import CountDue, DagCode, DueRuns, EvaluateTimetable, TimetableResult
from windward.protocol.reports import Report
from windward.protocol.task_api import Query, Reply, Request, SetVariable
from windward.queries import lookups, plans
from windward.queries.task_api import answer
from windward.scheduler import admin, bulk
from windward.scheduler.messages import FileParsed, FileRemoved, InboxMessage, Message
from windward.scheduler.scheduler import BULK_PAUSE_SECONDS, Scheduler
from windward.scheduler.step import OFFLINE
from windward.settings import Settings
from windward.store import bulk_commands, inbox
from windward.store.cluster import LeadershipLostError
from windward.store.db.database import DamagedRowError, Store, StoreUnavailableError
from windward.store.leader_lock import try_leader_lock
from windward.worker.supervisor.short_jobs import ShortJobs
from windward.worker.supervisor.supervisor import Supervisor

T = TypeVar("T")

COMMAND_TIMEOUT = timedelta(seconds=60)
RETRY_SECONDS = 0.25
#: How often a sender looks for its reply, and how often once its command is known to take several steps.
POLL_SECONDS, BULK_POLL_SECONDS = 0.004, 0.05
#: A sender takes over its bulk command, if no server is running, once no other process has advanced it for this long.
TAKE_OVER_SECONDS = 1.0
#: The named pipe in the home that wakes the leader. A wake-up is only a hint: the leader also polls its inbox.
WAKEUP_PIPE = "bell"


#: Called repeatedly while a bulk command runs, with the part that is done: from 0 to 1, or None if that is unknown.
OnProgress = Callable[[float | None], None]


class BulkCommandInterrupt(KeyboardInterrupt):
    """Ctrl-C has ended the wait for a bulk command. The command itself stays stored, and will be finished."""


def send(
    store: Store,
    settings: Settings,
    command: Request[T],
    actor: str | None = None,
    on_progress: OnProgress = lambda _: None,
) -> T:
    """Have the scheduler apply a command exactly once, and return its reply. `actor` is for the audit log.

    The command goes through the inbox table. If no server is running, this process applies it.
    """
    admin.check_sizes(command)
    try:
        body = wire.encode(command)
    except (UnicodeEncodeError, OverflowError) as error:
        message = f"The command contains an integer over 64 bits or invalid Unicode ({type(error).__name__})."
        raise WindwardError(message) from None
    row, actor = uuid.uuid4().hex, actor or local_user()
    reply, commit_error, is_sent = None, None, False
    try:
        with store.write() as tx:
            now = inbox.database_time(tx)
            inbox.delete_expired(tx, now)
            inbox.add_command(tx, row, body, actor, now, now + COMMAND_TIMEOUT)
            is_sent = True
    except StoreUnavailableError as error:
        if not is_sent:
            raise
        commit_error = error  # The commit may have arrived all the same, and then the command will be applied.
    wake_leader(settings.home)
    waiter = _ReplyWaiter(store, settings, InboxMessage.decode(row, body, actor), on_progress)
    is_bulk, chunks = False, None
    try:
        try:
            reply, chunks = waiter.wait()
        finally:
            try:
                with store.write() as tx:
                    is_bulk = bulk_commands.progress(tx, row) is not None
                    if is_bulk and chunks is None:  # It may have ended just now.
                        chunks = bulk_commands.results(tx, row)
                    reply = inbox.withdraw(tx, row) or reply
            except StoreUnavailableError as error:
                if reply is None:
                    message = f"{error} The change may still be applied: check before you repeat it."
                    raise StoreUnavailableError(message) from None
    except KeyboardInterrupt:
        if is_bulk and reply is None:
            raise BulkCommandInterrupt from None
        raise
    if reply is None and is_bulk:
        raise WindwardError(
            f"The command has made no progress for {COMMAND_TIMEOUT.seconds} s. It has been accepted, and continues "
            "when the scheduler does, so do not repeat it. See the server's output."
        )
    if reply is None:
        raise commit_error or WindwardError(
            f"The server did not answer in {COMMAND_TIMEOUT.seconds} s, so nothing was changed. See its output."
        )
    decoded = msgspec.msgpack.decode(reply, type=Reply)
    if chunks and decoded.error is None:
        decoded = bulk.merged_reply(cast(Command, command), chunks)
    value: T = decoded.unwrap(command.reply_type)
    return value


def local_user() -> str:
    """Return the name that the audit log records for the user who runs this process."""
    try:
        return f"{getpass.getuser()} {COMMAND_LINE_SUFFIX}"
    except (KeyError, OSError):  # A container may run as an id that has no name.
        return f"user {os.getuid()} {COMMAND_LINE_SUFFIX}"


def apply_if_no_server(
    store: Store, settings: Settings, messages: Sequence[Message], after_bulk_step: Callable[[], object] = lambda: None
) -> bool:
    """Commit messages with a scheduler that launches nothing. Return False if another process is the leader.

    It also finishes the bulk commands that are stored, and meanwhile applies the commands of other processes.
    """
    with try_leader_lock(store, settings) as held, contextlib.suppress(LeadershipLostError):
        if held:
            scheduler = Scheduler(store, settings, OFFLINE)
            for message in messages:
                scheduler.submit(message)
            while scheduler.has_work(now := datetime.now(UTC)):
                scheduler.step(now)
                if scheduler.has_work(now) and not scheduler.has_urgent_work(now):
                    after_bulk_step()
                    time.sleep(BULK_PAUSE_SECONDS)
                    _submit_inbox(store, scheduler)
        return held
    return False


def sync_dag_folder(
    store: Store, settings: Settings, dag_id: str | None = None, only: str | None = None
) -> list[FileParsed | FileRemoved]:
    """Parse the DAG folder, and store and return the results. See `parse_dag_folder` for the arguments."""
    messages = asyncio.run(parse_dag_folder(store, settings, dag_id, only))
    # If a server has started meanwhile, it parses the folder itself.
    apply_if_no_server(store, settings, messages)
    return messages


async def parse_dag_folder(
    store: Store, settings: Settings, dag_id: str | None, only: str | None
) -> list[FileParsed | FileRemoved]:
    """Parse the DAG folder without a server, and return the messages for the scheduler.

    With `dag_id`, stop as soon as that DAG is found. With `only`, run just that file or the files below it.
    """
    from windward.dag_processor.processor import DagProcessor  # Most commands parse nothing.

    messages: list[FileParsed | FileRemoved] = []

    async def collect(message: FileParsed | FileRemoved) -> None:
        messages.append(message)

    def allowed(path: str) -> bool:
        return only is None or Path(path).is_relative_to(only)

    def found() -> bool:
        results = (message.result for message in messages if isinstance(message, FileParsed))
        return any(dag.dag_id == dag_id and not dag.imported_from_module for result in results for dag in result.dags)

    with store.read() as tx:
        stored = lookups.stored_files(tx)
        likely = partial(_likely_defines, dag_id, lookups.dag_file_path(tx, dag_id or ""))
    try:
        async with _offline_jobs(store, settings) as jobs, asyncio.TaskGroup() as group:
            processor = DagProcessor(jobs, group, collect, stored)
            await processor.scan(only=lambda path: allowed(path) and likely(path))
            await processor.wait_for_parses(until=found)
            if not found():
                for path in processor.files:
                    if allowed(path) and not likely(path):
                        processor.parse(path)
                await processor.wait_for_parses(until=found)
            processor.close()
    except* WindwardError as errors:
        raise errors.exceptions[0] from None
    return messages


async def inspect_plugins(store: Store, settings: Settings) -> dict[PluginSource, PluginReport]:
    """Load each source of plugins in a runner of its own, without a server."""
    from windward.dag_processor.discovery import find_plugin_sources

    async with _offline_jobs(store, settings) as jobs:
        return {source: await jobs.inspect_plugins(source.location) for source in find_plugin_sources(settings)}


async def check_xcom_backend(store: Store, settings: Settings) -> Failure | None:
    """Import the XCom backend in a runner, without a server, and return why it cannot be used."""
    async with _offline_jobs(store, settings) as jobs:
        return await jobs.check_xcom_backend()


class OfflineLink:
    """Answers the requests of runners that a command has started without a server."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings

    async def ask(self, message: Query | WriteRequest | Report) -> Reply:
        if isinstance(message, Query):
            return answer(self._store, message)
        assert isinstance(message, SetVariable), "a file that is only being parsed has no launch"
        try:
            return Reply.of(send(self._store, self._settings, message))
        except WindwardError as error:
            return Reply(error=str(error))

    def tell(self, report: Report) -> None:
        raise AssertionError("a file that is only being parsed has no launch")


def timetable_intervals(store: Store, settings: Settings, dag: Dag, start: datetime, end: datetime) -> list[Interval]:
    """Return the intervals of a custom timetable from `start` to `end`."""
    return _evaluate_timetable(store, settings, dag, last=None, span=(start, end)).span


def due_runs(store: Store, settings: Settings, dag: Dag, wanted: CountDue) -> DueRuns:
    """Return the runs that a custom timetable has due."""
    return _evaluate_timetable(store, settings, dag, last=dag.last_interval, due=wanted).due or DueRuns()


def upcoming_intervals(store: Store, settings: Settings, dag: Dag, count: int) -> list[Interval]:
    """Return the intervals of a DAG's next `count` scheduled runs."""
    if isinstance(dag.spec.timing.schedule, Custom) and run_creation.allows_run_type(dag, RunType.SCHEDULED):
        return _evaluate_timetable(store, settings, dag, last=dag.last_interval, ahead=count).ahead
    return list(islice(plans.upcoming_intervals(dag, datetime.now(UTC)), count))


def wake_leader(home: Path) -> None:
    """Tell a leader that uses this home to read its inbox now."""
    with contextlib.suppress(OSError):
        descriptor = os.open(home / WAKEUP_PIPE, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b".")
        finally:
            os.close(descriptor)


class _ReplyWaiter:
    """Waits for the reply to a command in the inbox, for as long as the scheduler keeps working on it."""

    def __init__(self, store: Store, settings: Settings, message: InboxMessage, on_progress: OnProgress) -> None:
        self._store, self._settings, self._message, self._on_progress = store, settings, message, on_progress
        self._progress: bulk_commands.Progress | None = None
        self._progressed_at = time.monotonic()

    def wait(self) -> tuple[bytes | None, list[bytes] | None]:
        """Return the encoded reply and a bulk command's results. There is no reply if the wait times out."""
        row = self._message.row
        while time.monotonic() - self._progressed_at < COMMAND_TIMEOUT.total_seconds():
            self._report_progress()  # Outside the `try`, since the callback may raise any error to end the wait.
            try:
                with self._store.read() as tx:
                    if not inbox.is_unanswered(tx, row):
                        return inbox.replies(tx, [row]).get(row), bulk_commands.results(tx, row)
                    progress = bulk_commands.progress(tx, row)
                self._record_progress(progress)
                # On a shared database, two senders would otherwise keep taking the leadership from each other.
                if not self._progress or time.monotonic() - self._progressed_at > TAKE_OVER_SECONDS:
                    apply_if_no_server(self._store, self._settings, [self._message], self._read_progress)
                time.sleep(BULK_POLL_SECONDS if self._progress else POLL_SECONDS)
            except DamagedRowError:
                raise
            except StoreUnavailableError:
                time.sleep(RETRY_SECONDS)
        return None, None

    def _read_progress(self) -> None:
        with self._store.read() as tx:
            progress = bulk_commands.progress(tx, self._message.row)
        self._record_progress(progress)
        self._report_progress()

    def _record_progress(self, progress: bulk_commands.Progress | None) -> None:
        if progress != self._progress:
            self._progress, self._progressed_at = progress, time.monotonic()

    def _report_progress(self) -> None:
        if self._progress:
            self._on_progress(self._progress.fraction)


def _submit_inbox(store: Store, scheduler: Scheduler) -> None:
    """Submit the waiting commands of other processes. Workers' messages are left for a server."""
    with store.read() as tx:
        waiting = inbox.unanswered_commands(tx)
    for row, body, actor in waiting:
        message = InboxMessage.decode(row, body, actor)
        if isinstance(message.command, Command):
            scheduler.submit(message)


def _likely_defines(dag_id: str | None, last_path: str | None, path: str) -> bool:
    """Guess whether a file defines a DAG: it did so last time, or the DAG is new and the file mentions its id."""
    if dag_id is None:
        return True
    if last_path:
        return path == last_path
    try:
        return dag_id.encode(errors="replace") in Path(path).read_bytes()
    except OSError:
        return False


@contextlib.asynccontextmanager
async def _offline_jobs(store: Store, settings: Settings) -> AsyncIterator[ShortJobs]:
    supervisor = Supervisor(settings, owner="a command")
    with contextlib.closing(supervisor.fork_servers):
        yield ShortJobs(settings, supervisor.masker, supervisor.run_short_job, OfflineLink(store, settings))


def _evaluate_timetable(store: Store, settings: Settings, dag: Dag, **arguments: Any) -> TimetableResult:
    """Evaluate a DAG's custom timetable in a runner that this process starts."""
    job = EvaluateTimetable(code=DagCode(path=dag.path), dag_id=dag.dag_id, dialect=dag.spec.dialect, **arguments)

    async def evaluate() -> TimetableResult:
        async with _offline_jobs(store, settings) as jobs:
            return await jobs.evaluate_timetable(job)

    result = asyncio.run(evaluate())
    if error := result.error:
        raise WindwardError(f"The timetable of DAG {dag.dag_id!r} fails. {error.location}: {error}")
    return result
