"""The server's side of the API for workers. A node can act only on its own launches, and only while they run."""

import asyncio
import contextlib
import os
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from windward.async_utils import wait_for_event
from windward.client import wake_leader
from windward.model.connections import parse_connection
from windward.model.errors import ForbiddenError, WindwardError
from windward.model.nodes import Node, NodeKind
from windward.protocol import wire
from windward.protocol.reports import STALE_LAUNCH, CallbacksDone, Finished, NotStarted, Rendered
from windward.protocol.task_api import GetConnection, GetVariable, Query, Reply, VariableRow
from windward.protocol.worker_api import (
    Claim,
    ClaimResponse,
    HeartbeatResponse,
    SyncRequest,
    SyncResponse,
    TaskMessage,
)
from windward.scheduler import launches
from windward.scheduler.messages import WorkerMessage
from windward.secrets.masking import Masker
from windward.server.code_sync import FileIndex
from windward.server.log_storage import LogWriter
from windward.server.xcom_storage import XComStorage
from windward.settings import Settings, worker_environment
from windward.store import cluster, inbox
from windward.store.db.database import Store, StoreUnavailableError
from windward.worker.lease_holder import HEARTBEAT_TIMEOUT
from windward.worker.supervisor.process import ProcessOutput

_INVALID_TOKEN = (
    "The launch's token was not made with this server's key. Unless the key has just been rotated, "
    "the task belongs to another installation: check [api] base_url and [celery] broker_url."
)
_MAX_TRACKED_LOGS = 10_000
#: How long a standby waits for the leader's reply to a forwarded message, and how long that message stays valid.
REPLY_TIMEOUT = timedelta(seconds=60)
MESSAGE_TTL = 10 * REPLY_TIMEOUT
#: Replies are polled for often at first, and then less and less often.
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.004, 0.25


class WorkerApi:
    """Handles the requests of nodes that run tasks under leases, on the leader or on a standby.

    `claim` and `post` run on the server's event loop. The other methods block, and may be called from any thread.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store,
        masker: Masker,
        xcom_storage: XComStorage,
        log_writer: LogWriter,
        submit: Callable[[WorkerMessage], Awaitable[Reply]],
    ) -> None:
        self._settings, self._store, self._xcom_storage, self._submit = settings, store, xcom_storage, submit
        self._log_writer, self._output = log_writer, ProcessOutput(masker, None, ())
        self._file_index, self._environment = FileIndex(settings), worker_environment(settings)
        #: The URLs of the live servers, which `Server` keeps up to date.
        self.servers: list[str] = []
        #: By launch and log: the serial of the last message whose lines were written, so that a repeat is not.
        self._last_serials: OrderedDict[tuple[str, str], int] = OrderedDict()

    async def claim(self, holder: str, request: Claim) -> ClaimResponse | None:
        """Give a node the lease on an offered launch and return its job, or None if it is no longer on offer."""
        if not launches.is_valid_offer_token(self._store.cipher, request.token, request.launch):
            raise ForbiddenError(_INVALID_TOKEN)
        if not (granted := (await self._submit(Claim(request.launch, holder))).unwrap(Claim.reply_type)):
            return None
        job, required = granted
        return ClaimResponse(
            job=job,
            lease_seconds=self._settings.scheduler.launch_lease_timeout,
            dags_folder=str(self._settings.dags_folder),
            plugins_folder=str(self._settings.plugins_folder),
            config_folder=str(self._settings.config_folder),
            files=await asyncio.to_thread(self._file_index.digest_for, required),
            environment=self._environment,
            servers=self.servers,
        )

    def renew(self, holder: str, node: Node) -> HeartbeatResponse:
        """Record a node's heartbeat, which renews its leases, and return the launches that it still holds."""
        with self._store.read() as tx:
            held = cluster.leases_of(tx, holder)
            if not held and not cluster.node_exists(tx, holder):
                return HeartbeatResponse({})
        if held:
            with self._store.write_unlocked() as tx:
                if not cluster.renew_leases(tx, holder) and node.kind is not NodeKind.SERVER:
                    cluster.put_node(tx, replace(node, id=holder))
        return HeartbeatResponse(held, self.servers)

    def sync_files(self, holder: str, request: SyncRequest) -> SyncResponse:
        """Return the files for all of a node's launches, since it deletes the rest. Call `authorize` first."""
        with self._store.read() as tx:
            required = cluster.required_files(tx, holder)
        return self._file_index.sync(request.have, required)

    def authorize(self, holder: str, launch: str) -> str:
        """Return the name of a launch's log, or raise ForbiddenError if the node does not hold the launch."""
        with self._store.read() as tx:
            if log := cluster.lease_log(tx, launch, holder):
                return log
        raise ForbiddenError(STALE_LAUNCH)

    async def post(self, holder: str, log: str, message: TaskMessage) -> Reply:
        """Store a launch's log lines and progress, and answer its request. `log` comes from `authorize`."""
        launch, request = message.launch, message.request
        if any(getattr(part, "launch", launch) != launch for part in (*message.progress, request)):
            raise ForbiddenError("The request names a task attempt that this worker does not hold.")
        if message.log and message.serial != self._last_serials.get((launch, log)):
            await self._log_writer.append(log, message.log, f"{launch}:{message.serial}")
            self._last_serials[launch, log] = message.serial
            if len(self._last_serials) > _MAX_TRACKED_LOGS:
                self._last_serials.popitem(last=False)
        if isinstance(request, Query):
            return _from_environment(request) or await self._xcom_storage.answer(request)
        if not (message.progress or request):
            return Reply()
        progress = [self._mask(report) for report in message.progress]

        def commit(final: Any) -> Awaitable[Reply]:
            return self._submit(
                TaskMessage(launch=launch, serial=message.serial, progress=progress, request=final, holder=holder)
            )

        return await self._xcom_storage.deliver(self._mask(request), commit)

    def _mask(self, report: Any) -> Any:
        """Mask the server's secrets in a report. A worker knows only the secrets that its tasks have asked for."""
        if isinstance(report, Rendered):
            return Rendered(report.launch, self._output.masked_rendering(report.content))
        if isinstance(report, Finished | NotStarted | CallbacksDone) and report.failure:
            return replace(report, failure=self._output.masked(report.failure))
        return report


class InProcessClient:
    """Calls the worker API directly, for the tasks that a server runs itself."""

    def __init__(self, api: WorkerApi, node: Node) -> None:
        self._api, self._node = api, node

    async def post(self, message: TaskMessage) -> Reply:
        while True:
            try:
                log = self._api.authorize(self._node.id, message.launch)
                return await self._api.post(self._node.id, log, message)
            except StoreUnavailableError:
                await asyncio.sleep(1)
            except WindwardError as error:
                return Reply.from_error(error)

    async def heartbeat(self) -> HeartbeatResponse | None:
        with contextlib.suppress(StoreUnavailableError, TimeoutError):
            async with asyncio.timeout(HEARTBEAT_TIMEOUT):
                return await asyncio.to_thread(self._api.renew, self._node.id, self._node)
        return None


class LeaderProxy:
    """Forwards workers' messages from a standby server to the leader, through the inbox table."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: The futures that wait for a reply, by inbox row.
        self._waiting: dict[str, asyncio.Future[Reply]] = {}
        self._sent = asyncio.Event()

    async def send(self, message: WorkerMessage) -> Reply:
        """Return the leader's reply. After an error the message may still be applied, so it must be safe to repeat."""
        row = uuid.uuid4().hex
        self._waiting[row] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.to_thread(self._insert, row, message)
            self._sent.set()
            async with asyncio.timeout(REPLY_TIMEOUT.total_seconds()):
                return await self._waiting[row]
        except TimeoutError:
            raise StoreUnavailableError("No server is the leader.") from None
        finally:
            del self._waiting[row]

    async def poll_replies(self) -> NoReturn:
        """Hand the leader's replies to the callers of `send`, until cancelled."""
        interval = MIN_POLL_SECONDS
        while True:
            await wait_for_event(self._sent, interval if self._waiting else None)
            interval = MIN_POLL_SECONDS if self._sent.is_set() else min(interval * 1.2, MAX_POLL_SECONDS)
            self._sent.clear()
            with contextlib.suppress(StoreUnavailableError):
                if replies := await asyncio.to_thread(self._read_replies, list(self._waiting)):
                    for row, reply in replies.items():
                        self._resolve(row, reply)
                    await asyncio.to_thread(self._delete, list(replies))

    def _resolve(self, row: str, reply: bytes) -> None:
        future = self._waiting.get(row)
        if future is None or future.done():
            return
        if reply:
            future.set_result(msgspec.msgpack.decode(reply, type=Reply))
        else:
            future.set_exception(StoreUnavailableError("The leader has another [core] fernet_key."))

    def _insert(self, row: str, message: WorkerMessage) -> None:
        with self._store.write_unlocked() as tx:
            now = inbox.database_time(tx)
            inbox.add_command(tx, row, wire.encode(message), "", now, now + MESSAGE_TTL)
        wake_leader(self._store.home)

    def _read_replies(self, rows: list[str]) -> dict[str, bytes]:
        with self._store.read() as tx:
            return inbox.replies(tx, rows)

    def _delete(self, rows: list[str]) -> None:
        with self._store.write_unlocked() as tx:
            inbox.delete_commands(tx, rows)


def _from_environment(query: Query) -> Reply | None:
    """Answer a query for a Variable or connection from the server's environment, where a local task would find it."""
    match query:
        case GetVariable(key) if (text := os.environ.get(f"AIRFLOW_VAR_{key.upper()}")) is not None:
            return Reply.of(VariableRow(text))
        case GetConnection(conn_id) if text := os.environ.get(f"AIRFLOW_CONN_{conn_id.upper()}"):
            try:
                return Reply.of(parse_connection(conn_id, text))
            except WindwardError as error:
                return Reply.from_error(error)
    return None
