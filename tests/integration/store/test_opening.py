"""First starts, and databases that Windward must refuse."""

import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import sqlalchemy as sa
from alembic import op
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from windward.cli.commands.server import serve
from windward.model.errors import WindwardError
from windward.settings import load_settings
from windward.store import auth, cluster
from windward.store.backup import back_up
from windward.store.db import schema
from windward.store.db.backends import backend_from_settings
from windward.store.db.database import Store

from support import databases, servers
from support.databases import MYSQL, POSTGRES, URL_VARIABLE
from support.instance import WindwardInstance

on_servers = pytest.mark.parametrize("kind", [POSTGRES, MYSQL])


def refusal(url=None):
    settings = load_settings()
    with pytest.raises(WindwardError) as caught:
        Store.open(load_settings(environ={"WINDWARD_HOME": str(settings.home), URL_VARIABLE: url}) if url else settings)
    line = str(caught.value)
    assert "\n" not in line
    assert "s3cr" not in line
    assert "w:rd" not in line
    return line


def as_another_program(*statements):
    (settings := load_settings()).make_home()
    with (engine := backend_from_settings(settings).engine()).begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)
    engine.dispose()


def test_the_migrations_add_up_to_the_schema(url, kind):
    databases.create_schema(load_settings(), "head")
    with Store.open(load_settings()) as store, store.read() as tx:
        context = MigrationContext.configure(tx, opts={"version_table": schema.VERSION_TABLE})
        differences = compare_metadata(context, schema.metadata)
        # Alembic cannot tell that an index with NULLS FIRST is the one that was asked for.
        special = [each.name for each in schema.task_instance.indexes if each.dialect_options["postgresql"]["ops"]]

        assert [each for each in differences if kind != "postgres" or getattr(each[1], "name", "") not in special] == []
        assert context.get_current_revision() == schema.REVISION


def test_a_new_sqlite_database_needs_no_alembic_and_is_like_a_migrated_one(tmp_path):
    def describe(home):
        settings = load_settings(environ={"WINDWARD_HOME": str(home)})
        with Store.open(settings, migrate=False) as store, store.read() as tx:
            inspector, found = sa.inspect(tx), {}
            for name in inspector.get_table_names():
                columns = {column["name"]: repr(column) for column in inspector.get_columns(name)}
                constraints = [*inspector.get_foreign_keys(name), *inspector.get_check_constraints(name)]
                constraints += [*inspector.get_unique_constraints(name), *inspector.get_indexes(name)]
                constraints.append(inspector.get_pk_constraint(name))
                rows = tx.exec_driver_sql(f'SELECT * FROM "{name}"').mappings().all()
                found[name] = columns, sorted(map(repr, constraints)), rows
            return found

    databases.create_schema(load_settings(environ={"WINDWARD_HOME": str(tmp_path / "migrated")}), "head")
    script = f"""
import sys
from windward.settings import load_settings
from windward.store.db.database import Store
Store.open(load_settings(environ={{"WINDWARD_HOME": {str(tmp_path / "new")!r}}})).close()
assert "alembic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)

    assert describe(tmp_path / "new") == describe(tmp_path / "migrated")


def test_several_first_starts_at_once_all_succeed(url, tmp_path):
    def start(number):
        return WindwardInstance(tmp_path / str(number), **{URL_VARIABLE: url}).run(
            "db", "migrate", WINDWARD_HOME=home(number)
        )

    def home(number):
        return str(tmp_path / ("home" if url.startswith("sqlite") else f"home{number}"))

    with ThreadPoolExecutor(3) as threads:
        assert all("is up to date" in done.stdout for done in threads.map(start, range(3)))


def test_a_first_start_that_was_cut_short_can_be_run_again(url, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(op, "bulk_insert", interrupt)
        patch.setattr(sa.Table, "insert", interrupt)  # A new SQLite database is created without migrations.
        with pytest.raises(KeyboardInterrupt):
            Store.open(load_settings())

    with Store.open(load_settings()) as store, store.read() as tx:
        assert cluster.read_counters(tx).sequence == 0


def test_tables_with_data_and_no_version_are_left_alone(url):
    with Store.open(load_settings()) as store, store.write() as tx:
        auth.add_role(tx, "precious")
    as_another_program("DELETE FROM windward_version")

    assert "has data, but windward_version is empty" in refusal()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE dag_run (id INT)", "holds Airflow's tables"),
        ("CREATE TABLE account (id INT)", "another program's table 'account'"),
        ("CREATE TABLE windward_version (version_num TEXT); INSERT INTO windward_version VALUES ('9')", "a newer"),
    ],
)
def test_a_foreign_or_newer_database_is_rejected(url, script, message):
    as_another_program(*script.split(";"))

    assert message in refusal()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("user:s3cr@host/db", "is not a URL"),
        ("postgresql://user:s3cr@127.0.0.1:port/db", "is not a URL"),
        ("postgresql://user:s3cr@127.0.0.1", "names no database"),
        ("postgresql://user:t@s3cr@127.0.0.1/db", "as %40"),
        ("mysql://user:t@t/s3cr@127.0.0.1/db", "as %40"),
        ("mysql://user:s3cr@127.0.0.1:99999/db", "from 1 to 65535"),
        ("mysql://user:s3cr@127.0.0.1:{port}/db?ssl_mode=REQUIRED", "ssl_mode"),
        ("mysql://user:s3cr@127.0.0.1:{port}/db?connect_timeout=soon", "option"),
        ("mysql://user:s3cr@127.0.0.1:{port}/db?ssl_ca=/no/such/file", "option"),
        ("postgresql://user:s3cr@127.0.0.1:{port}/db?colour=red", "colour"),
        ("mssql://user:s3cr@127.0.0.1/db", "is for mssql"),
        ("postgresql://user:s3cr@127.0.0.1:{port}/db", "refused"),
        ("mysql://user:s3cr@127.0.0.1:{port}/db", "refused"),
        ("sqlite:////no/such/folder/a.db", "cannot be created"),
    ],
)
def test_a_wrong_url_is_rejected_in_a_line_without_its_password(empty_home, given, message):
    assert message in refusal(given.format(port=servers.free_port()))


@pytest.mark.parametrize(("scheme", "extra"), [("postgresql", "postgres"), ("mysql", "mysql")])
def test_a_missing_driver_is_named_by_its_extra(empty_home, monkeypatch, scheme, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)

    assert f"windward[{extra}]" in refusal(f"{scheme}://user:s3cr@127.0.0.1/db")


def mount(monkeypatch, *mounts):
    table = [SimpleNamespace(mountpoint=str(place), fstype=kind) for place, kind in [("/", "ext4"), *mounts]]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)


@pytest.mark.parametrize("file_system", ["nfs", "nfs4", "cifs", "fuse.sshfs"])
def test_sqlite_is_not_made_on_a_network_file_system(empty_home, tmp_path, monkeypatch, file_system):
    (share := tmp_path / "share").mkdir()
    empty_home.symlink_to(share)
    mount(monkeypatch, (share, "autofs"), (share, file_system))

    line = refusal()

    assert f"network file system ({file_system} at {share})" in line
    assert "Set WINDWARD_HOME" in line
    assert not (share / "windward.db").exists()


def test_only_the_disk_of_the_sqlite_file_itself_must_be_local(empty_home, tmp_path, monkeypatch):
    (local := tmp_path / "local").mkdir()
    mount(monkeypatch, (tmp_path, "nfs4"), (local, "xfs"), (tmp_path / "local" / "wind", "nfs4"))
    monkeypatch.setenv(URL_VARIABLE, f"sqlite:///{local}/windward.db")

    Store.open(load_settings()).close()

    assert (local / "windward.db").exists()


@pytest.mark.parametrize("alone", [True, False])
def test_no_server_starts_on_a_network_file_system_but_a_backup_can_be_made(empty_home, tmp_path, monkeypatch, alone):
    Store.open(load_settings()).close()
    mount(monkeypatch, (tmp_path, "nfs4"))

    with pytest.raises(WindwardError, match="network file system"):
        serve(None, 0, is_standalone=alone)
    with Store.open(load_settings()) as store:
        back_up(store, load_settings(), tmp_path / "backup.db")

    assert (tmp_path / "backup.db").exists()


@on_servers
def test_a_wrong_password_or_database_is_named(kind, empty_home):
    right = sa.make_url(databases.server(kind).url(kind))
    password, name = (
        refusal(wrong.render_as_string(hide_password=False))
        for wrong in (right.set(password="s3cr"), right.set(database="absent"))
    )

    assert "used: password authentication failed" in password or "used: Access denied" in password
    assert 'used: database "absent" does not exist' in name or "used: Unknown database 'absent'" in name


@on_servers
def test_airflows_spellings_of_a_driver_work(store, kind, monkeypatch):
    spellings = {
        "postgres": ["postgres", "postgresql+psycopg2", "postgresql+psycopg", "postgresql+asyncpg"],
        "mysql": ["mysql+mysqldb", "mysql+mysqlconnector", "mysql+pymysql", "mysql+aiomysql"],
    }
    with store.write() as tx:
        auth.add_role(tx, "적재🚚")
    for scheme in spellings[kind]:
        given = store.backend.url.set(drivername=scheme, query={"charset": "utf8"} if kind == "mysql" else {})
        monkeypatch.setenv(URL_VARIABLE, given.render_as_string(hide_password=False))

        with Store.open(load_settings()) as same, same.read() as tx:
            assert auth.custom_roles(tx) == ["적재🚚"]


@pytest.mark.parametrize("kind", [POSTGRES])
@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_postgres_must_be_in_utf8(kind, empty_home, encoding):
    assert f"has the encoding {encoding}" in refusal(databases.fresh(kind, f"TEMPLATE template0 ENCODING '{encoding}'"))
