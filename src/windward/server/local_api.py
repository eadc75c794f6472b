"""The server's side of the API for local workers. Their launches use `WorkerApi`, as those of remote workers do."""

import asyncio
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime

from msgspec.structs import replace

from windward.model.errors import WindwardError
from windward.model.nodes import Node, NodeKind
from windward.protocol import local_worker
from windward.protocol.commands import WriteRequest
from windward.protocol.local_worker import FromWorker
from windward.protocol.reports import TriggerFired
from windward.protocol.task_api import Query, Reply
from windward.protocol.worker_api import HeartbeatResponse, TaskMessage
from windward.scheduler.messages import WorkerMessage
from windward.secrets.masking import SharedMasker
from windward.server.log_storage import LogWriter
from windward.server.worker_api import WorkerApi
from windward.server.xcom_storage import XComStorage
from windward.settings import Settings
from windward.store import cluster
from windward.store.cluster import LeadershipLostError
from windward.store.db.database import Store, StoreUnavailableError
from windward.worker.connection import UnavailableError

log = logging.getLogger(__name__)


class LocalWorkerApi:
    """Answers the messages of local workers. They belong to the server's user, so they need no token."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        masker: SharedMasker,
        worker_api: WorkerApi,
        xcom_storage: XComStorage,
        log_writer: LogWriter,
        submit: Callable[[WorkerMessage], Awaitable[Reply]],
        commit_as_leader: Callable[[WriteRequest | TriggerFired], Awaitable[Reply]],
    ) -> None:
        self.settings, self.masker, self.cipher = settings, masker, store.cipher
        self.database_is_shared = store.backend.is_shared
        self._store, self._worker_api, self._xcom_storage = store, worker_api, xcom_storage
        self._log_writer, self._submit, self._commit_as_leader = log_writer, submit, commit_as_leader
        name = f"{socket.gethostname()}:{os.getpid()}"
        self._node = Node(id="", kind=NodeKind.LOCAL, name=name, started_at=datetime.now(UTC))

    async def handle(self, holder: str, message: FromWorker) -> object:
        try:
            return await self._dispatch(holder, message)
        except (StoreUnavailableError, LeadershipLostError) as error:
            raise UnavailableError(str(error)) from None
        except WindwardError as error:
            return Reply.from_error(error)

    async def leases_of(self, holder: str) -> Iterable[str]:
        try:
            return await asyncio.to_thread(self._read_leases, holder)
        except StoreUnavailableError as error:
            raise UnavailableError(str(error)) from None

    async def _dispatch(self, holder: str, message: FromWorker) -> object:
        match message:
            case TaskMessage():
                # The scheduler checks the lease of a write itself, and where logs are files the worker writes them.
                log_name = self._worker_api.authorize(holder, message.launch) if message.log else ""
                return await self._worker_api.post(holder, log_name, message)
            case local_worker.Heartbeat():
                return await asyncio.to_thread(self._renew, holder)
            case TriggerFired():
                return await self._submit(message)
            case local_worker.Ask(request):
                if isinstance(request, Query):
                    return await self._xcom_storage.answer(request)
                return await self._commit_as_leader(request)
            case local_worker.AppendLog(name, lines, source):
                await self._log_writer.append(name, lines, source)
            case local_worker.ShareSecrets(secrets):
                self.masker.add_recent(secrets)
            case local_worker.LogLine(level, text):
                log.log(level, "%s", self.masker.mask(text))
        return Reply()

    def _renew(self, holder: str) -> HeartbeatResponse:
        if not self.database_is_shared:  # The lease lasts for as long as the worker holds the lock on its folder.
            return HeartbeatResponse(self._read_leases(holder))
        response = self._worker_api.renew(holder, self._node)
        with self._store.read() as tx:
            return replace(response, leader_epoch=cluster.leader_epoch(tx, self.settings.scheduler.lease_timeout))

    def _read_leases(self, holder: str) -> dict[str, str | None]:
        with self._store.read() as tx:
            return cluster.leases_of(tx, holder)
