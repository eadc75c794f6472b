"""Decide when an existing database may be migrated: only under the leader lock, and on SQLite after a backup.

On a shared database, the lock is the write lock at a time when no server is running. Standbys count too, since they
write to the database and could become the leader.
"""

import contextlib
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from windward.model.errors import WindwardError
from windward.model.nodes import NodeKind
from windward.model.version import VERSION
from windward.settings import Settings
from windward.store import cluster, leader_lock, migrations
from windward.store.db import schema
from windward.store.db.backends import UPGRADE_BACKUP_FOLDER, Sqlite
from windward.store.db.database import SCHEMA_CHECK_SECONDS, Store, Transaction
from windward.store.objects import object_storage

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


class _NotEmptyError(Exception):
    """A database that was empty has got an older schema."""


class OlderServerError(WindwardError):
    """The database needs a migration, and a server of an older version is using it."""

    def __init__(self, store: Store, servers: list[str]) -> None:
        super().__init__(
            f"Windward {VERSION} must migrate {store.backend}, but an older server is using it ({'; '.join(servers)}). "
            "Nothing was changed. Restart every server on this version, or run this command with their version."
        )


def create(store: Store) -> None:
    """Create the tables of an empty database. If an older version has just done so, leave them to be migrated."""
    with contextlib.suppress(_NotEmptyError):
        migrations.upgrade(store, _reject_migration)


def migrate_if_no_server(store: Store, settings: Settings, *, back_up: bool = True) -> None:
    """Take the leader lock and migrate the database, or wait for the process that does. This is for commands."""
    while not store.is_up_to_date():
        if servers := older_servers(store, settings):
            raise OlderServerError(store, servers)
        with leader_lock.try_leader_lock(store, settings) as held:
            if held:
                migrate(store, settings, back_up=back_up)
                return
        time.sleep(POLL_SECONDS)


def older_servers(store: Store, settings: Settings) -> list[str]:
    """Return the names of the running servers that keep the database from being migrated."""
    if not store.backend.is_shared:
        server = leader_lock.older_server(store)
        return [server] if server else []
    timeout = settings.scheduler.lease_timeout
    # After an outage of the database, no server has a recent heartbeat. Give them the time to send one.
    deadline = time.monotonic() + timeout
    while True:
        with store.read() as tx:
            if store.check_schema(tx) == schema.REVISION or not cluster.list_nodes(tx, NodeKind.SERVER):
                return []
            servers = _live_server_names(tx, settings)
        if servers or time.monotonic() > deadline:
            return servers
        time.sleep(POLL_SECONDS)


def migrate(
    store: Store, settings: Settings, *, back_up: bool = True, on_start: Callable[[Transaction], None] = lambda _: None
) -> None:
    """Migrate the database, unless another process has done so. On SQLite, the caller must hold the leader lock.

    `on_start` is called once no other process can lead, with a transaction on the old schema.
    """

    def prepare(tx: Transaction, revision: str) -> None:
        if store.backend.is_shared and cluster.list_nodes(tx, NodeKind.SERVER):
            if servers := _live_server_names(tx, settings):
                raise OlderServerError(store, servers)
            cluster.take_leadership(tx, None, settings.scheduler.lease_timeout)  # The last leader may only be frozen.
        on_start(tx)
        if back_up and isinstance(store.backend, Sqlite):
            path = _back_up(store.backend.path, revision, settings)
            log.warning("The database has been backed up to %s. Delete that file once the upgrade works.", path)
        log.warning("Migrating %s from schema %s to %s.", store.backend, revision, schema.REVISION)
        time.sleep(SCHEMA_CHECK_SECONDS)  # Now any older process checks the schema before its next write.

    migrations.upgrade(store, prepare)


def _reject_migration(tx: Transaction, revision: str) -> None:
    raise _NotEmptyError


def _live_server_names(tx: Transaction, settings: Settings) -> list[str]:
    return [server.node.name for server in cluster.live_servers(tx, settings.scheduler.lease_timeout)]


def _back_up(database: Path, revision: str, settings: Settings) -> Path:
    """Copy a SQLite database into the folder beside it, and return the copy's path. It appears once it is complete."""
    folder = database.parent / UPGRADE_BACKUP_FOLDER
    path, draft = folder / f"{database.stem}-{revision}.db", folder / f"{database.stem}.partial"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        _delete_draft(draft)  # A process that was killed may have left one.
        with contextlib.closing(sqlite3.connect(database)) as source:
            [size] = source.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()
            needed, free = size + (settings.storage.min_free_mib << 20), shutil.disk_usage(folder).free
            if free < needed:
                raise OSError(f"it needs {needed / 2**20:,.1f} MiB of free space, and has {free / 2**20:,.1f} MiB")
            os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
            with contextlib.closing(sqlite3.connect(draft)) as target:
                source.backup(target)
        draft.replace(path)
        object_storage.sync_folder(folder)
    except (OSError, sqlite3.Error) as error:
        with contextlib.suppress(OSError):
            _delete_draft(draft)
        raise WindwardError(
            f"{database} was not migrated, since it cannot be backed up to {folder}: "
            f"{getattr(error, 'strerror', None) or error}. Make room there, or make that folder a link to another "
            "disk. If you have a backup of your own, run `windward db migrate --no-backup`."
        ) from None
    return path


def _delete_draft(draft: Path) -> None:
    for suffix in ("", "-journal", "-wal", "-shm"):
        Path(f"{draft}{suffix}").unlink(missing_ok=True)
