"""Migrate the database as a server starts, after waiting for the servers of an older version to stop."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from functools import partial
from pathlib import Path

from windward.async_utils import start_daemon_thread, to_daemon_thread
from windward.protocol import wire
from windward.protocol.local_worker import Attach, FromWorker, Heartbeat
from windward.protocol.worker_api import HeartbeatResponse
from windward.settings import Settings
from windward.store import cluster, upgrade
from windward.store.db.database import Store, StoreUnavailableError, Transaction
from windward.web.upgrade_responder import UpgradeResponder
from windward.worker.connection import Connection, UnavailableError
from windward.worker.node_dir import LocalWorkerDir

log = logging.getLogger(__name__)


def upgrade_database(store: Store, settings: Settings, listener: socket.socket) -> None:
    """Return once the database has this version's schema. On SQLite, the caller must hold the leader lock."""
    responder, has_ended = UpgradeResponder(listener), threading.Event()

    def renew_leases(tx: Transaction) -> None:
        # The next leader times every lease from its own start, so these renewals need not be stored.
        holders = {lease.holder for lease in cluster.held_leases(tx)}
        leases = responder.leases = {holder: cluster.leases_of(tx, holder) for holder in holders}
        if store.backend.is_shared:  # On SQLite, a local worker's leases do not expire.
            start_daemon_thread(lambda: asyncio.run(_answer_local_workers(settings.home, leases, has_ended)))

    with responder.running(), contextlib.ExitStack() as stack:
        stack.callback(has_ended.set)
        while True:
            if store.backend.is_shared:
                responder.status = "this server waits for the servers of the older version to stop"
                _wait_for_older_servers(store, settings)
            responder.status = "the database is being migrated"
            with contextlib.suppress(upgrade.OlderServerError):  # One has started meanwhile.
                upgrade.migrate(store, settings, on_start=renew_leases)
                return


async def _answer_local_workers(home: Path, leases: dict[str, dict[str, str | None]], until: threading.Event) -> None:
    """Renew the leases of this home's local workers. Their relays cannot, if the migration locks those tables."""

    async def answer(holder: str, _: Connection, message: FromWorker) -> HeartbeatResponse:
        if isinstance(message, Heartbeat):
            return HeartbeatResponse(leases.get(holder, {}))
        raise UnavailableError("the database is being migrated")

    with contextlib.ExitStack() as stack:
        for folder in LocalWorkerDir.all_in(home):
            if stream := folder.connect():
                connection = Connection(stream, wire.decoder(FromWorker), partial(answer, folder.info.node_id))
                stack.callback(connection.close)
                connection.notify(Attach())
        await to_daemon_thread(until.wait)


def _wait_for_older_servers(store: Store, settings: Settings) -> None:
    logged: list[str] = []
    while True:
        with contextlib.suppress(StoreUnavailableError):
            servers = upgrade.older_servers(store, settings)
            if not servers:
                return
            if servers != logged:
                logged = servers
                message = "This server is a standby until these older servers stop, and then migrates the database: %s."
                log.info(message, ", ".join(servers))
        time.sleep(upgrade.POLL_SECONDS)
