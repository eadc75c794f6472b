"""Migrate the database as a server starts, after waiting for the servers of an older version to stop."""

import contextlib
import logging
import socket
import time

from windward.settings import Settings
from windward.store import cluster, upgrade
from windward.store.db.database import Store, StoreUnavailableError, Transaction
from windward.web.upgrade_responder import UpgradeResponder

log = logging.getLogger(__name__)


def upgrade_database(store: Store, settings: Settings, listener: socket.socket) -> None:
    """Return once the database has this version's schema. On SQLite, the caller must hold the leader lock."""
    responder = UpgradeResponder(listener)

    def renew_leases(tx: Transaction) -> None:
        # The next leader times every lease from its own start, so these renewals need not be stored.
        holders = {lease.holder for lease in cluster.held_leases(tx)}
        responder.leases = {holder: cluster.leases_of(tx, holder) for holder in holders}

    with responder.running():
        while True:
            if store.backend.is_shared:
                responder.status = "this server waits for the servers of the older version to stop"
                _wait_for_older_servers(store, settings)
            responder.status = "the database is being migrated"
            with contextlib.suppress(upgrade.OlderServerError):  # One has started meanwhile.
                upgrade.migrate(store, settings, on_start=renew_leases)
                return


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
