"""What any server does for a holder of leases. A node's secret opens only its own launches, while they live."""

import asyncio
import contextlib
import os
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from windward.model.connections import parse_connection
from windward.model.errors import ForbiddenError, WindwardError
from windward.model.nodes import Node, NodeKind
from windward.protocol.reports import STALE_LAUNCH, CallbacksDone, Finished, NotStarted, Rendered
from windward.protocol.task_api import GetConnection, GetVariable, Query, Reply, VariableRow
from windward.protocol.worker_api import (
    Claim,
    ClaimRequest,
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
from windward.store import cluster
from windward.store.db.database import Store, StoreUnavailableError
from windward.worker.lease_holder import HEARTBEAT_TIMEOUT
from windward.worker.supervisor.process import ProcessOutput

_NOT_OUR_TOKEN = (
    "Its token was not made with this server's key. Unless the key has just been rotated, "
    "the task is of another installation: check [api] base_url and [celery] broker_url."
)
_LOGS_REMEMBERED = 10_000


class WorkerApi:
    """`claim` and `post` belong to the server's loop. The rest block, and may be called from any thread."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        masker: Masker,
        transfers: XComStorage,
        log_writer: LogWriter,
        submit: Callable[[WorkerMessage], Awaitable[Reply]],
    ) -> None:
        self._settings, self._store, self._transfers, self._submit = settings, store, transfers, submit
        self._log_writer, self._output = log_writer, ProcessOutput(masker, None, ())
        self._catalogue, self._environment = FileIndex(settings), worker_environment(settings)
        #: The address of each that is alive. Its server keeps this up to date.
        self.servers: list[str] = []
        #: The serial of the last post whose lines were written, by launch and log.
        self._logged: OrderedDict[tuple[str, str], int] = OrderedDict()

    async def claim(self, holder: str, bid: ClaimRequest) -> ClaimResponse | None:
        if not launches.is_valid_offer_token(self._store.cipher, bid.token, bid.launch):
            raise ForbiddenError(_NOT_OUR_TOKEN)
        if not (granted := (await self._submit(Claim(bid.launch, holder))).unwrap(Claim.reply_type)):
            return None
        job, needs = granted
        return ClaimResponse(
            job=job,
            lease_seconds=self._settings.scheduler.launch_lease_timeout,
            dags_folder=str(self._settings.dags_folder),
            plugins_folder=str(self._settings.plugins_folder),
            config_folder=str(self._settings.config_folder),
            files=await asyncio.to_thread(self._catalogue.digest_for, needs),
            environment=self._environment,
            servers=self.servers,
        )

    def renew(self, holder: str, about: Node) -> HeartbeatResponse:
        with self._store.read() as tx:
            held = cluster.leases_of(tx, holder)
            if not held and not cluster.node_exists(tx, holder):
                return HeartbeatResponse({})
        if held:
            with self._store.write_unlocked() as tx:
                if not cluster.renew_leases(tx, holder) and about.kind is not NodeKind.SERVER:
                    cluster.put_node(tx, replace(about, id=holder))
        return HeartbeatResponse(held, self.servers)

    def files(self, holder: str, wanted: SyncRequest) -> SyncResponse:
        """Only after `log_of`. The worker removes what is left out, so this is for all of its launches."""
        with self._store.read() as tx:
            needs = cluster.required_files(tx, holder)
        return self._catalogue.shipment(wanted.have, needs)

    def log_of(self, holder: str, launch: str) -> str:
        """Raises unless that node holds the launch."""
        with self._store.read() as tx:
            if log := cluster.lease_log(tx, launch, holder):
                return log
        raise ForbiddenError(STALE_LAUNCH)

    async def post(self, holder: str, log: str, post: TaskMessage) -> Reply:
        """`log` is from `log_of`."""
        if any(getattr(each, "launch", post.launch) != post.launch for each in (*post.progress, post.request)):
            raise ForbiddenError("A launch may speak only for itself.")
        if post.log and post.serial != self._logged.get((post.launch, log)):
            await self._log_writer.append(log, post.log, f"{post.launch}:{post.serial}")
            self._logged[post.launch, log] = post.serial
            if len(self._logged) > _LOGS_REMEMBERED:
                self._logged.popitem(last=False)
        if isinstance(post.request, Query):
            return _from_environment(post.request) or await self._transfers.answer(post.request)
        if not (post.progress or post.request):
            return Reply()
        told = [self._masked(each) for each in post.progress]

        def commit(asked: Any) -> Awaitable[Reply]:
            return self._submit(
                TaskMessage(launch=post.launch, serial=post.serial, progress=told, request=asked, holder=holder)
            )

        return await self._transfers.deliver(self._masked(post.request), commit)

    def _masked(self, report: Any) -> Any:
        """A worker knows only the secrets that its tasks have asked for."""
        if isinstance(report, Rendered):
            return Rendered(report.launch, self._output.masked_rendering(report.content))
        if isinstance(report, Finished | NotStarted | CallbacksDone) and report.failure:
            return replace(report, failure=self._output.masked(report.failure))
        return report


class InProcessClient:
    """The gateway as the server's own crew uses it."""

    def __init__(self, gateway: WorkerApi, node: Node) -> None:
        self._gateway, self._node = gateway, node

    async def post(self, post: TaskMessage) -> Reply:
        while True:
            try:
                log = self._gateway.log_of(self._node.id, post.launch)
                return await self._gateway.post(self._node.id, log, post)
            except StoreUnavailableError:
                await asyncio.sleep(1)
            except WindwardError as error:
                return Reply.from_error(error)

    async def renew(self) -> HeartbeatResponse | None:
        with contextlib.suppress(StoreUnavailableError, TimeoutError):
            async with asyncio.timeout(HEARTBEAT_TIMEOUT):
                return await asyncio.to_thread(self._gateway.renew, self._node.id, self._node)
        return None


def _from_environment(query: Query) -> Reply | None:
    """What a task beside the server would find in its own."""
    match query:
        case GetVariable(key) if (text := os.environ.get(f"AIRFLOW_VAR_{key.upper()}")) is not None:
            return Reply.of(VariableRow(text))
        case GetConnection(conn_id) if text := os.environ.get(f"AIRFLOW_CONN_{conn_id.upper()}"):
            try:
                return Reply.of(parse_connection(conn_id, text))
            except WindwardError as error:
                return Reply.from_error(error)
    return None
