import shutil
import signal
import subprocess

import pytest
import sqlalchemy as sa

from windward.model.errors import WindwardError
from windward.model.states import RunState
from windward.settings import load_settings
from windward.store import auth
from windward.store.backup import back_up
from windward.store.db import maintenance, schema
from windward.store.db.backends import Sqlite
from windward.store.db.database import Store

from support import databases
from support.databases import MYSQL, POSTGRES, URL_VARIABLE
from support.instance import WindwardInstance
from support.sample_rows import FAR_FUTURE, add, sample

on_servers = pytest.mark.parametrize("kind", [POSTGRES, MYSQL])

DAG = """
with DAG("적재"):
    @task
    def make():
        print("made 🚚")
        return "가" * 500_000

    @task
    def use(value):
        note("used", f"{len(value)} {Variable.get('api_key')}")

    use(make())
"""


@pytest.fixture
def full(empty_home):
    """A SQLite database with something in every column of every table."""
    with Store.open(load_settings(), Sqlite(empty_home / "full.db")) as store:
        with store.write() as tx:
            for table in schema.metadata.sorted_tables:
                ended = {"state": RunState.SUCCESS} if table is schema.run else {}
                tx.execute(table.delete())
                add(tx, table, **{column.name: sample(column) for column in table.c} | ended)
            add(tx, schema.audit, id=5000)
        yield store


@pytest.fixture
def windward(tmp_path):
    with WindwardInstance(tmp_path, **{URL_VARIABLE: ""}) as instance:
        yield instance


def contents(store):
    with store.read() as tx:
        tables = schema.metadata.sorted_tables
        return {each.name: tx.execute(sa.select(each).order_by(*each.primary_key)).all() for each in tables}


def test_every_value_arrives_and_audit_ids_go_on(full, store):
    assert maintenance.copy_database(full, store) == len(schema.metadata.tables) + 1

    assert contents(store) == contents(full)
    with store.write() as tx:
        auth.add_audit_entry(tx, FAR_FUTURE, "someone", "event")
        assert tx.scalar(sa.select(schema.audit.c.id).where(schema.audit.c.actor == "someone")) > 5000


def test_a_backup_of_any_database_is_a_sqlite_file(full, store, tmp_path):
    with full.write() as tx:  # They refer to files, which test_backup.py is about.
        for table in (schema.blob, schema.blob_piece, schema.log_object):
            tx.execute(table.delete())
    maintenance.copy_database(full, store)

    back_up(store, load_settings(), tmp_path / "backup.db", exclude=["logs", "scratch"])

    assert [path.name for path in tmp_path.glob("*backup*")] == ["backup.db"]
    with Store.open(load_settings(), Sqlite(tmp_path / "backup.db")) as backup:
        assert contents(backup) == contents(full)


def test_a_target_with_data_is_rejected(full, store):
    with store.write() as tx:
        add(tx, schema.variable, key="theirs")
    before = contents(store)

    with pytest.raises(WindwardError, match="already has data, in 'variable'"):
        maintenance.copy_database(full, store)

    assert contents(store) == before


def test_a_value_that_changes_on_the_way_undoes_the_copy(full, store, monkeypatch):
    before, load = contents(store), store.backend.bulk_insert

    def garble(tx, table, rows):
        load(tx, table, [["other"]] if table.name == "role" else rows)

    monkeypatch.setattr(store.backend, "bulk_insert", garble)
    with pytest.raises(WindwardError, match=r"copy of 'role' in .* differs from the original"):
        maintenance.copy_database(full, store)

    assert contents(store) == before


@on_servers
def test_a_row_that_the_target_cannot_hold_is_reported(full, store):
    with full.write() as tx:
        add(tx, schema.rendering, map_index=2**40)

    with pytest.raises(WindwardError, match=r"rejects a row of 'rendering': .*range"):
        maintenance.copy_database(full, store)


@on_servers
def test_a_home_moves_whole_and_its_old_file_is_then_refused(windward, kind):
    url, file = databases.fresh(kind), windward.home / "windward.db"
    windward.write_dag("d.py", DAG)
    windward.run("variables", "set", "api_key", "swordfish")
    windward.start().run("dags", "trigger", "적재", "--run-id", "first")
    windward.wait_for_runs("적재")
    assert "Stop it first" in windward.error_of("db", "copy", url)
    windward.__exit__()
    before = file.read_bytes()

    done = windward.run("db", "copy", "--to", url)

    assert file.read_bytes() == before
    assert "s3cr" not in done.stdout + done.stderr
    assert "already has data" in windward.error_of("db", "copy", **{URL_VARIABLE: url})
    with WindwardInstance(windward.root, **{URL_VARIABLE: url}) as moved:
        shutil.rmtree(windward.home / "xcoms")
        moved.start().run("tasks", "clear", "적재", "--task-regex", "use", "--yes")
        moved.wait(lambda: len(moved.notes("used")) == 2)
        assert moved.notes("used") == ["500000 swordfish"] * 2
        assert "made 🚚" in moved.log("적재", "make")
    for words in (["variables", "list"], ["db", "copy", databases.fresh(kind)]):
        assert "s3cr" not in (line := windward.error_of(*words))
        assert sa.make_url(url).database in line


@on_servers
def test_a_copy_that_was_killed_can_be_run_again(windward, kind):
    url = databases.fresh(kind)
    with Store.open(windward.settings) as source, source.write() as tx:
        add(tx, schema.account)
        tx.execute(schema.audit.insert(), [{"at": FAR_FUTURE, "actor": "a", "event": "e", "detail": "{}"}] * 30_000)
    command = [*windward.command, "db", "copy", url]
    with subprocess.Popen(command, env=windward.environment, stdout=subprocess.PIPE) as copy:
        assert b"account" in copy.stdout.readline()
        copy.kill()
    assert copy.returncode == -signal.SIGKILL

    assert "Copied 30,002 rows" in windward.run("db", "copy", **{URL_VARIABLE: url}).stdout


def test_a_copy_needs_a_target_and_a_source(windward):
    assert "Give a target" in windward.error_of("db", "copy")
    assert "does not exist" in windward.error_of("db", "copy", "postgresql://127.0.0.1/windward")
    assert not windward.home.exists()


def test_a_command_without_the_servers_url_makes_no_database(windward):
    with WindwardInstance(windward.root, **{URL_VARIABLE: "sqlite:///other.db"}) as serving:
        serving.start()

    assert f"last used {windward.home}/other.db" in windward.error_of("variables", "set", "a", "b")
    assert not (windward.home / "windward.db").exists()

    (windward.home / "database").unlink()
    assert windward.rows("variables", "list") == []
