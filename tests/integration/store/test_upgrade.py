"""When a database with an older schema is migrated, and what an older process may still do."""

import contextlib
import fcntl
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.nodes import Node, NodeKind
from windward.settings import load_settings
from windward.store import auth, cluster, leader_lock, upgrade
from windward.store.db import schema
from windward.store.db.database import SCHEMA_CHECK_SECONDS, Store, StoreUnavailableError

from support import databases
from support.databases import MYSQL, POSTGRES
from support.instance import WindwardInstance

on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])
on_servers = pytest.mark.parametrize("kind", [POSTGRES, MYSQL])

SERVER = Node(id="old", kind=NodeKind.SERVER, name="host:7", started_at=datetime(2026, 1, 1, tzinfo=UTC))


@pytest.fixture
def old(url):
    """A store with the first release's schema, and one role."""
    databases.create_schema(load_settings(), "0001")
    with Store.open(load_settings(), migrate=False) as store:
        with store.write() as tx:
            auth.add_role(tx, "precious")
        yield store


def revision(store):
    with store.read() as tx:
        return schema.revision_of(tx)


def migrate():
    Store.open(load_settings()).close()


@on_sqlite
def test_sqlite_is_backed_up_first_to_a_file_that_can_replace_it(old, empty_home, caplog):
    folder = empty_home / "upgrade-backups"
    folder.mkdir()
    (folder / "windward.partial").write_text("What a killed backup left.")

    migrate()

    [backup] = folder.iterdir()
    assert revision(old) == schema.REVISION
    assert f"backed up to {backup}" in caplog.text
    assert backup.stat().st_mode & 0o777 == 0o600
    with contextlib.closing(sqlite3.connect(backup)) as copy:
        assert copy.execute("SELECT version_num, name FROM windward_version, role").fetchall() == [("0001", "precious")]
        assert copy.execute("PRAGMA journal_mode").fetchone() == ("wal",)


@on_sqlite
def test_without_room_for_a_backup_nothing_is_migrated_unless_it_is_waived(old, empty_home, url):
    windward = WindwardInstance(
        empty_home.parent, WINDWARD__STORAGE__MIN_FREE_MIB=str(1 << 30), **{databases.URL_VARIABLE: url}
    )

    line = windward.error_of("pools", "list")

    assert "MiB of free space" in line
    assert "db migrate --no-backup" in line
    assert revision(old) == "0001"
    windward.run("db", "migrate", "--no-backup")
    assert revision(old) == schema.REVISION
    assert not list(empty_home.glob("upgrade-backups/*"))


@on_sqlite
def test_an_empty_home_needs_no_backup(url, empty_home, caplog):
    migrate()

    assert caplog.text == ""
    assert not (empty_home / "upgrade-backups").exists()


@on_sqlite
def test_nothing_is_migrated_under_an_older_server_on_sqlite(old, empty_home):
    with (empty_home / "scheduler.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print("process 7, for /srv/dags", end="", file=lock, flush=True)  # As 0.1.0 writes it.

        with pytest.raises(WindwardError, match=r"older server is using it \(process 7, for /srv/dags\).*Restart"):
            migrate()

        assert revision(old) == "0001"
        assert not (empty_home / "upgrade-backups").exists()
    migrate()
    assert revision(old) == schema.REVISION


@on_sqlite
def test_a_command_waits_for_a_server_of_its_own_version_to_migrate(old):
    with ThreadPoolExecutor() as threads, leader_lock.hold_leader_lock(old, "a test"):
        command = threads.submit(migrate)
        with pytest.raises(TimeoutError):
            command.result(1.5)
        assert revision(old) == "0001"

        upgrade.migrate(old, load_settings())

        command.result()


@on_servers
def test_nothing_is_migrated_under_an_older_standby(old):
    with old.write() as tx:
        cluster.put_node(tx, SERVER)
        tx.execute(schema.node.update().values(seen_at=datetime.now(UTC) + timedelta(hours=1)))

    for attempt in (migrate, lambda: upgrade.migrate(old, load_settings())):
        with pytest.raises(WindwardError, match=r"older server is using it \(host:7\)"):
            attempt()

    assert revision(old) == "0001"


@on_servers
def test_servers_get_time_for_a_heartbeat_after_an_outage(old, monkeypatch):
    def send_heartbeat(_):
        with old.write() as tx:
            cluster.put_node(tx, SERVER)

    with old.write() as tx:
        cluster.put_node(tx, SERVER)
        tx.execute(schema.node.update().values(seen_at=SERVER.started_at))
    monkeypatch.setattr(time, "sleep", send_heartbeat)

    assert upgrade.older_servers(old, load_settings()) == ["host:7"]


@on_servers
def test_a_migration_ends_the_leadership_of_a_frozen_server(old):
    with old.write() as tx:
        cluster.put_node(tx, SERVER)
        epoch = cluster.take_leadership(tx, SERVER.id, 5)
        tx.execute(schema.node.update().values(seen_at=SERVER.started_at))

    migrate()

    with old.read() as tx, pytest.raises(cluster.LeadershipLostError):
        cluster.last_commit(tx, epoch)


@pytest.mark.parametrize("begin", [Store.write, Store.write_unlocked])
def test_a_process_writes_nothing_once_a_newer_version_has_migrated(url, begin):
    with Store.open(load_settings()) as store:
        with begin(store) as tx:
            tx.execute(sa.text("UPDATE windward_version SET version_num = '9999'"))
            time.sleep(SCHEMA_CHECK_SECONDS)  # As every migration does.

        with pytest.raises(StoreUnavailableError, match="newer Windward: it has schema 9999"), begin(store) as tx:
            auth.add_role(tx, "late")

        with store.read() as tx:
            assert auth.custom_roles(tx) == []
