"""The server's side of the API for workers, and the index of the DAG files that they copy.

A node can act only on its own launches, and only while they run.
"""

import asyncio
import contextlib
import logging
import os
import stat
import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec
from msgspec.structs import replace

from windward.async_utils import wait_for_event
from windward.client import wake_leader
from windward.dag_processor import discovery
from windward.model.connections import parse_connection
from windward.model.errors import ForbiddenError, WindwardError
from windward.model.ids import digest
from windward.model.nodes import Node
from windward.protocol import wire, worker_api
from windward.protocol.reports import STALE_LAUNCH, CallbacksDone, Finished, NotStarted, Rendered
from windward.protocol.task_api import GetConnection, GetVariable, IncompatibleSenderError, Query, Reply, VariableRow
from windward.scheduler import launches
from windward.scheduler.messages import WorkerMessage
from windward.secrets.masking import Masker
from windward.server.log_storage import LogWriter
from windward.server.xcom_storage import XComStorage
from windward.settings import Settings, worker_environment
from windward.store import cluster, inbox
from windward.store.db.backends import UPGRADE_BACKUP_FOLDER
from windward.store.db.database import Store, StoreUnavailableError
from windward.worker.supervisor.process import ProcessOutput

_INVALID_TOKEN = (
    "The launch's token was not made with this server's key. Unless the key has just been rotated, "
    "the task belongs to another installation: check [api] base_url and [celery] broker_url."
)
#: How long a standby waits for the leader's reply to a forwarded message, and how long that message stays valid.
REPLY_TIMEOUT = timedelta(seconds=60)
MESSAGE_TTL = 10 * REPLY_TIMEOUT
#: Replies are polled for often at first, and then less and less often.
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.004, 0.25

MAX_SYNC_BYTES, MAX_SYNC_FILES = 256 << 20, 50_000
#: How often all files are scanned. A launch's DAG file, and the files that it reads when parsed, are always checked.
RESCAN_SECONDS = 1.0
#: Folders beside a folder named `dags` that are sent too.
_PROJECT_FOLDERS = ("config", "include")
#: Files and folders of the home that are never sent.
_PRIVATE_NAMES = (
    *("fernet.key", "windward.cfg", "windward.db"),
    *("logs", "xcoms", "scratch", "cache", "nodes", UPGRADE_BACKUP_FOLDER),
)


class WorkerApi:
    """Handles the requests of nodes that run tasks under leases, on the leader or on a standby.

    `claim` and `post` must always run on the same event loop. The other methods block, and may run in any thread.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store,
        masker: Masker,
        xcom_storage: XComStorage,
        log_writer: LogWriter,
        submit: Callable[[worker_api.Claim | worker_api.TaskMessage], Awaitable[Reply]],
    ) -> None:
        self._settings, self._store, self._xcom_storage, self._submit = settings, store, xcom_storage, submit
        self._log_writer, self._output = log_writer, ProcessOutput(masker, None, ())
        self._file_index, self._environment = FileIndex(settings), worker_environment(settings)
        #: The URLs of the live servers, which `Server` keeps up to date.
        self.servers: list[str] = []

    async def claim(self, holder: str, request: worker_api.Claim) -> worker_api.ClaimResponse | None:
        """Give a node the lease on an offered launch and return its job, or None if it is no longer on offer."""
        if not launches.is_valid_offer_token(self._store.cipher, request.token, request.launch):
            raise ForbiddenError(_INVALID_TOKEN)
        reply = await self._submit(worker_api.Claim(request.launch, holder))
        granted = reply.unwrap(worker_api.Claim.reply_type)
        if not granted:
            return None
        job, required = granted
        return worker_api.ClaimResponse(
            job=job,
            lease_seconds=self._settings.scheduler.launch_lease_timeout,
            dags_folder=str(self._settings.dags_folder),
            plugins_folder=str(self._settings.plugins_folder),
            config_folder=str(self._settings.config_folder),
            files=await asyncio.to_thread(self._file_index.digest_for, required),
            environment=self._environment,
            servers=self.servers,
        )

    def renew(self, holder: str, node: Node) -> worker_api.HeartbeatResponse:
        """Record a node's heartbeat, which renews its leases, and return the launches that it still holds."""
        with self._store.read() as tx:
            held = cluster.leases_of(tx, holder)
            if not held and not cluster.node_exists(tx, holder):
                return worker_api.HeartbeatResponse({})
        if held:
            with self._store.write_unlocked() as tx:
                if not cluster.renew_leases(tx, holder):
                    cluster.put_node(tx, replace(node, id=holder))
        return worker_api.HeartbeatResponse(held, self.servers)

    def sync_files(self, holder: str, request: worker_api.SyncRequest) -> worker_api.SyncResponse:
        """Return the code files for all of a worker's launches, as it deletes any others. Call `authorize` first."""
        with self._store.read() as tx:
            required = cluster.required_files(tx, holder)
        return self._file_index.sync(request.have, required)

    def authorize(self, holder: str, launch: str) -> str:
        """Return the name of a launch's log, or raise ForbiddenError if the node does not hold the launch."""
        with self._store.read_statements() as tx:
            if log := cluster.lease_log(tx, launch, holder):
                return log
        raise ForbiddenError(STALE_LAUNCH)

    async def post(self, holder: str, log: str, message: worker_api.TaskMessage) -> Reply:
        """Store a launch's log lines and progress, and answer its request. `log` comes from `authorize`."""
        launch, request = message.launch, message.request
        if any(getattr(part, "launch", launch) != launch for part in (*message.progress, request)):
            raise ForbiddenError("The request names a task attempt that this worker does not hold.")
        if message.log:
            await self._log_writer.append(log, message.log, f"{launch}:{message.serial}")
        if isinstance(request, Query):
            return _from_environment(request) or await self._xcom_storage.answer(request)
        if not (message.progress or request):
            return Reply()
        progress = [self._mask(report) for report in message.progress]

        def commit(final: Any) -> Awaitable[Reply]:
            masked = worker_api.TaskMessage(
                launch=launch, serial=message.serial, progress=progress, request=final, holder=holder
            )
            return self._submit(masked)

        return await self._xcom_storage.deliver(self._mask(request), commit)

    def _mask(self, report: Any) -> Any:
        """Mask the server's secrets in a report. A worker knows only the secrets that its tasks have asked for."""
        if isinstance(report, Rendered):
            return Rendered(report.launch, self._output.masked_rendering(report.content))
        if isinstance(report, Finished | NotStarted | CallbacksDone) and report.failure:
            return replace(report, failure=self._output.masked(report.failure))
        return report


class LeaderProxy:
    """Forwards workers' messages from a standby server to the leader, through the inbox table."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: The futures that wait for a reply, by inbox row.
        self._waiting: dict[str, asyncio.Future[Reply]] = {}
        #: The small messages that the next insert will write, by inbox row, and that insert.
        self._unsent: dict[str, bytes] = {}
        self._next_insert: asyncio.Task[None] | None = None
        self._sent = asyncio.Event()
        self._logged_problem = ""

    async def send(self, message: WorkerMessage) -> Reply:
        """Return the leader's reply. After an error the message may still be applied, so it must be safe to repeat."""
        row = uuid.uuid4().hex
        self._waiting[row] = asyncio.get_running_loop().create_future()
        try:
            await self._insert_soon(row, wire.encode(message))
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

    async def _insert_soon(self, row: str, body: bytes) -> None:
        """Insert a message together with others that are sent at the same time, so that they share a step."""
        if len(body) > inbox.SMALL_COMMAND_BYTES:  # The database may reject it, which must not affect the others.
            await asyncio.to_thread(self._insert, {row: body})
            return
        self._unsent[row] = body
        self._next_insert = self._next_insert or asyncio.create_task(self._insert_unsent())
        await asyncio.shield(self._next_insert)

    async def _insert_unsent(self) -> None:
        bodies, self._unsent, self._next_insert = self._unsent, {}, None
        await asyncio.to_thread(self._insert, bodies)

    def _resolve(self, row: str, reply: bytes) -> None:
        future = self._waiting.get(row)
        if future is None or future.done():
            return
        if not reply:
            future.set_exception(StoreUnavailableError("The leader has a different [core] fernet_key."))
            return
        decoded = msgspec.msgpack.decode(reply, type=Reply)
        if not decoded.is_error(IncompatibleSenderError):
            future.set_result(decoded)
            return
        # The worker must keep its message, and send it to another server or to this one after the upgrade.
        problem = f"The leader rejects the messages that this server forwards: {decoded.error}."
        if problem != self._logged_problem:
            self._logged_problem = problem
            logging.getLogger(__name__).warning("%s", problem)
        future.set_exception(StoreUnavailableError(problem))

    def _insert(self, bodies: dict[str, bytes]) -> None:
        with self._store.write_unlocked() as tx:
            inbox.add_forwarded(tx, bodies, MESSAGE_TTL)
        wake_leader(self._store.home)

    def _read_replies(self, rows: list[str]) -> dict[str, bytes]:
        with self._store.read_statements() as tx:
            return inbox.replies(tx, rows)

    def _delete(self, rows: list[str]) -> None:
        with self._store.write_unlocked() as tx:
            inbox.delete_commands(tx, rows)


class _Entry(NamedTuple):
    fingerprint: object
    digest: str
    executable: bool


class FileIndex:
    """The files that workers copy from this server, with a digest of each. It is thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._project = settings.dags_folder.parent if settings.dags_folder.name == "dags" else settings.dags_folder
        #: Files and folders that DAGs use, which may be outside the DAG folder.
        self._extra_paths: set[str] = set()
        self._entries: dict[str, _Entry] = {}
        self._digest = self._error = ""
        self._scanned_at = -RESCAN_SECONDS
        self._lock = threading.Lock()

    def digest_for(self, required: worker_api.RequiredFiles) -> str:
        """Return the digest of all files. It is empty if there are too many, so that the worker asks and learns why."""
        files = set(filter(os.path.isfile, self._allowed_paths(required.files)))
        folders = set(self._allowed_paths(required.folders))
        with self._lock:
            is_stale = time.monotonic() - self._scanned_at > RESCAN_SECONDS or not folders <= self._extra_paths
            if is_stale or any(map(self._has_changed, files)):
                self._extra_paths |= files | folders
                self._scan()
                self._scanned_at = time.monotonic()
            return self._digest

    def sync(self, worker_digests: dict[str, str], required: worker_api.RequiredFiles) -> worker_api.SyncResponse:
        """List all files, with the content of those that the worker lacks or has in another version."""
        self.digest_for(required)
        with self._lock:
            index_digest, entries, error = self._digest, self._entries, self._error
        if error:
            raise WindwardError(error)
        files = {}
        for path, entry in entries.items():
            if worker_digests.get(path) == entry.digest:
                files[path] = worker_api.SyncedFile(entry.digest, entry.executable, None)
                continue
            with contextlib.suppress(OSError):  # The file was deleted after the scan.
                content = Path(path).read_bytes()
                files[path] = worker_api.SyncedFile(_digest(content, entry.executable), entry.executable, content)
        return worker_api.SyncResponse(index_digest, files)

    def _allowed_paths(self, paths: Iterable[str]) -> Iterator[str]:
        """Yield the paths under the DAG folder's parent, except hidden ones: it may be a home with credentials."""
        parent = os.path.join(self._settings.dags_folder.parent, "")
        for path in map(os.path.normpath, paths):
            if path.startswith(parent) and "/." not in path[len(parent) - 1 :]:
                yield path

    def _has_changed(self, path: str) -> bool:
        return path not in self._entries or self._entries[path].fingerprint != discovery.fingerprint(path)

    def _scan(self) -> None:
        found, size = {}, 0
        for path, status in self._walk():
            found[path] = status
            size += status.st_size
            if size > MAX_SYNC_BYTES or len(found) > MAX_SYNC_FILES:
                self._digest = ""
                self._error = (
                    f"{self._project} has over {MAX_SYNC_BYTES >> 20} MiB or {MAX_SYNC_FILES:,} files "
                    f"for workers to fetch, counting {path}. Move data out of the DAG folder"
                )
                return
        self._entries = {path: entry for path, status in found.items() if (entry := self._make_entry(path, status))}
        self._digest = digest(repr(sorted((path, entry.digest) for path, entry in self._entries.items())))
        self._error = ""

    def _make_entry(self, path: str, status: os.stat_result) -> _Entry | None:
        """Return a file's index entry, or None if it is unreadable or its path is not UTF-8."""
        fingerprint = discovery.stat_fingerprint(status)
        if (known := self._entries.get(path)) and known.fingerprint == fingerprint:
            return known
        executable = bool(status.st_mode & stat.S_IXUSR)
        with contextlib.suppress(OSError, UnicodeError):
            path.encode()
            return _Entry(fingerprint, _digest(Path(path).read_bytes(), executable), executable)
        return None

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield every file to send. Symbolic links are followed, except in a cycle or to the home's private files."""
        settings = self._settings
        private = {os.path.realpath(settings.home / name) for name in _PRIVATE_NAMES}
        private.add(os.path.realpath(settings.log_folder))
        roots = [settings.dags_folder, settings.plugins_folder, settings.config_folder]
        roots += [self._project / name for name in _PROJECT_FOLDERS]
        pending: list[tuple[str, tuple[str, ...]]] = [(str(root), ()) for root in (*roots, *self._extra_paths)]
        visited = set()
        while pending:
            path, ancestors = pending.pop()
            with contextlib.suppress(OSError):
                if not ancestors or os.path.islink(path):
                    real = os.path.realpath(path)
                else:
                    real = os.path.join(ancestors[-1], os.path.basename(path))
                if path in visited or real in ancestors or real.removesuffix("-wal").removesuffix("-shm") in private:
                    continue
                visited.add(path)
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    yield path, status
                elif stat.S_ISDIR(status.st_mode) and not (ancestors and _is_excluded(path)):
                    pending += [(os.path.join(path, name), (*ancestors, real)) for name in os.listdir(path)]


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


def _is_excluded(folder: str) -> bool:
    name = os.path.basename(folder)
    return name.startswith(".") or name in ("__pycache__", "node_modules") or os.path.exists(f"{folder}/pyvenv.cfg")


def _digest(content: bytes, executable: bool) -> str:
    return digest(content) + ("x" if executable else "")
