"""The state that all requests share, and the context of one request."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

from windward import client
from windward.auth import Logins, UserManager
from windward.model.access import User
from windward.model.connections import ConnectionSpec
from windward.model.errors import ForbiddenError, WindwardError
from windward.model.i18n import Phrase
from windward.model.records import Dag, Run, TaskInstance
from windward.protocol.commands import BackfillRequest
from windward.protocol.jobs import TryConnection
from windward.protocol.reports import RenderResult
from windward.protocol.task_api import Request
from windward.queries import backfills, log_reader, task_api
from windward.queries.listings import Op, Search
from windward.queries.reader import Reader
from windward.server.server import Server
from windward.settings import Settings
from windward.store.db.database import Store, StoreUnavailableError
from windward.worker.supervisor.short_jobs import ShortJobs

T = TypeVar("T")

#: In a path, stands for every DAG, run or task.
ANY = "~"
#: The scheduler is stalled after this long without a heartbeat. Even an idle one sends one every few seconds.
STALLED_SECONDS = 30
#: How many seconds a request waits for a part of a log in object storage.
LOG_TIMEOUT = 15

_user_code_slots = threading.BoundedSemaphore(2)


class AppState:
    """What all requests to one server share."""

    def __init__(self, settings: Settings, store: Store, server: Server) -> None:
        self.settings, self.store, self.server = settings, store, server
        self.logins = Logins(store, timedelta(seconds=settings.api_auth.jwt_expiration_time))
        self.open_log = log_reader.log_opener(store, settings, min(settings.storage.timeout, LOG_TIMEOUT))
        #: Set when the server stops, to end open streams.
        self.closing = threading.Event()
        self.started_at = datetime.now(UTC)

    @property
    def heartbeat_age(self) -> timedelta:
        """The time since the scheduler's last heartbeat."""
        return timedelta(seconds=time.monotonic() - self.server.heartbeat)

    @property
    def is_scheduling(self) -> bool:
        """Whether the scheduler has a recent heartbeat and no error."""
        return not self.server.scheduler_error and self.heartbeat_age.total_seconds() < STALLED_SECONDS


class RequestContext(Reader):
    """One request by a user who is logged in. It reads as a `Reader`, sends commands and runs user code."""

    def __init__(self, app: AppState, user: User, token: str) -> None:
        super().__init__(app.store, app.settings, app.server.masker, user)
        self.app, self.token = app, token

    def narrow_to_dag(self, search: Search, dag_id: str) -> Search:
        """Return the search, narrowed to one DAG unless `dag_id` is `ANY`."""
        return search if dag_id == ANY else search.where("dag_id", Op.EQUAL, self.dag(dag_id).dag_id)

    def send(self, command: Request[T]) -> T:
        """Send a command to the scheduler as this user, and return its reply. Later reads see its effect."""
        self.close()
        return client.send(self._store, self.settings, command, self.user.username, self._check_not_closing)

    def _check_not_closing(self, _: float | None) -> None:
        """End the wait for a bulk command if the server stops, since the request would hold up its shutdown."""
        if self.app.closing.is_set():
            raise StoreUnavailableError(
                Phrase("The server is stopping. The change has been accepted, and the next server finishes it.")
            )

    @contextlib.contextmanager
    def user_manager(self) -> Iterator[UserManager]:
        """Open a write transaction for changes to users, roles and tokens."""
        self.close()
        with self._store.write() as tx:
            yield UserManager(tx, self.user.username, self.now)

    def backfill_request(self, dag: Dag, **options: Any) -> BackfillRequest:
        """Return a backfill request. The options are those of `backfills.build_request`."""
        ask_timetable = partial(client.timetable_intervals, self._store, self.settings)
        return backfills.build_request(self.tx, dag, ask_timetable, **options)

    def preview_unpause(self, dag: Dag, catch_up: backfills.CatchUp, max_runs: int) -> backfills.UnpausePreview:
        """Return what unpausing a DAG would start."""
        count_due = partial(client.due_runs, self._store, self.settings)
        return backfills.preview_unpause(self.tx, dag, count_due, catch_up, self.now, max_runs)

    def render_templates(self, run: Run, instance: TaskInstance) -> RenderResult:
        """Render the templates of a task instance that has not run, with the current code. The result is masked."""
        job = task_api.render_job(self.tx, self.dag(run.dag_id), run, instance)
        return self._run_user_code(lambda jobs: jobs.render_templates(job))

    def test_connection(self, connection: ConnectionSpec) -> tuple[bool, str]:
        """Return whether a connection works, and its hook's message, masked."""
        if self.settings.core.test_connection.lower() != "enabled":
            message = Phrase(
                "Testing connections is disabled, since it contacts other hosts. Set [core] test_connection to Enabled."
            )
            raise ForbiddenError(message)
        result = self._run_user_code(lambda jobs: jobs.try_connection(TryConnection(connection)))
        return result.works, result.message

    def _run_user_code(self, job: Callable[[ShortJobs], Awaitable[T]]) -> T:
        """Run a job in a supervised runner that can only read. User code never runs in the server."""
        server = self.app.server
        if not server.loop or server.loop.is_closed():
            raise WindwardError(Phrase("the server is not running"))
        if not _user_code_slots.acquire(timeout=1):
            raise WindwardError(Phrase("Two such requests are already running. Try again in a moment."))
        # The supervisor ends a job that is too slow. This limit is for a scheduler that has stalled.
        seconds = round(3 * self.settings.core.dagbag_import_timeout)
        future = asyncio.run_coroutine_threadsafe(server.run_read_only(job), server.loop)
        try:
            return future.result(seconds)
        except (TimeoutError, concurrent.futures.CancelledError):
            future.cancel()
            raise WindwardError(Phrase("The runner did not answer within {seconds} s.", seconds=seconds)) from None
        finally:
            _user_code_slots.release()
