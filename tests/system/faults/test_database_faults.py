"""A database that is busy, drops its link, is upgraded or holds a bad row."""

import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa

from windward.store import migrations
from windward.store.db import schema
from windward.store.db.backends import backend_from_settings
from windward.store.db.database import Store

from support import databases
from support.databases import MYSQL, POSTGRES, URL_VARIABLE
from support.instance import WindwardInstance
from support.sample_rows import add
from support.tcp_proxy import AFTER, BEFORE, TcpProxy
from support.web_client import WebClient, create_user

pytestmark = pytest.mark.drill


def execute(windward, statement):
    """As another program would."""
    engine = backend_from_settings(windward.settings).engine()
    try:
        with engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None
    finally:
        engine.dispose()


def serve(windward, dags, last):
    windward.write_dag("dags.py", dags)
    windward.start().wait(lambda: windward.dag(last))
    return WebClient(windward, create_user(windward, "root", "Admin"))


BUSY = """
with DAG("busy", max_active_tasks=32):
    @task
    def work(number, ti):
        note("began", number)
        pass_gate("all")
        for turn in range(8):
            ti.xcom_push(f"turn{turn}", turn)
            Variable.set(f"of{number}", str(turn))

    work.expand(number=list(range(32)))
"""


def test_sqlite_serves_32_busy_tasks_commands_and_pages_together(tmp_path):
    with WindwardInstance(tmp_path, **{URL_VARIABLE: ""}) as windward, ThreadPoolExecutor(4) as threads:
        admin = serve(windward, BUSY, "busy")
        admin.post("dags/busy/dagRuns", {"dag_run_id": "one"})

        def is_over():
            return bool(windward.runs("busy")[0].ended_at)

        def command():
            while not is_over():
                windward.run("variables", "set", "of_a_command", "1")
                windward.open_gate("all")

        def browse(name):
            caller = WebClient(windward, admin.token)
            while not is_over():
                caller.post("pools", {"name": name, "slots": 1})
                assert caller.send("GET", "/dags/busy/grid").status_code == 200
                caller.call("DELETE", f"pools/{name}")

        windward.wait(lambda: len(windward.notes("began")) == 32)
        for each in [threads.submit(command), threads.submit(browse, "one"), threads.submit(browse, "two")]:
            each.result()

        assert windward.runs("busy")[0].state == "success"
        assert len(windward.notes("began")) == 32
        assert execute(windward, "SELECT count(*) FROM xcom") == [(32 * 8,)]
        assert "locked" not in windward.output


CHAIN = """
with DAG("chain"):
    @task(outlets=[Asset("made")])
    def make(run_id):
        note(run_id, "make")
        return 7

    task(lambda value, run_id: note(run_id, value), task_id="use")(make())
"""


def at_the_commit_of(statement, when, sprung):
    """A trap for the first transaction with that statement."""

    def trap(notes, data):
        notes[trap] = notes.get(trap) or statement in data
        if notes[trap] and b"COMMIT" in data and not sprung:
            sprung.append(statement)
            return when
        return None

    return trap


@pytest.mark.parametrize("kind", [POSTGRES, MYSQL])
def test_a_write_whose_connection_drops_during_its_commit_applies_once(tmp_path, kind):
    url = sa.make_url(databases.fresh(kind))
    # The trap reads statements, so they must be neither encrypted nor known by a number.
    plain = {"sslmode": "disable"} if kind == "postgres" else {"ssl_disabled": "true"}
    with TcpProxy(url.port) as link:
        through = url.set(port=link.port, query=plain).render_as_string(hide_password=False)
        with WindwardInstance(tmp_path, **{URL_VARIABLE: through}) as windward:
            admin, made = serve(windward, CHAIN, "chain"), 0
            for statement, when in [
                (b"INSERT INTO run ", BEFORE),
                (b"INSERT INTO xcom ", AFTER),
                (b"INSERT INTO inbox ", AFTER),
                (b"DELETE FROM inbox WHERE inbox.id", AFTER),
            ]:
                link.trap = at_the_commit_of(statement, when, sprung := [])
                run_id = admin.post("dags/chain/dagRuns", {})["dag_run_id"]
                ended = windward.wait_for_runs("chain", made := made + 1)

                assert sprung == [statement]
                assert (ended[-1].state, windward.notes(run_id)) == ("success", ["make", "7"])

            link.trap = at_the_commit_of(b"INSERT INTO inbox ", BEFORE, [])
            admin.post("dags/chain/dagRuns", {}, status=503)
            link.trap = lambda _, data: b"FROM pool" in data and BEFORE
            admin.get("pools", status=503)

            assert len(windward.runs("chain")) == admin.get("assets/events")["total_entries"] == made
            assert "Traceback" not in windward.output


#: A later Windward, whose migrations are in the folder that it is given.
LATER = """
import sys
from windward.cli import main
import windward.store.db.schema as schema
from windward.store import migrations
migrations.__file__, schema.REVISION = sys.argv[1] + "/__init__.py", "later"
main(sys.argv[2:])
"""
MIGRATION = """
import os, signal
import sqlalchemy as sa
from alembic import op

revision, down_revision = "later", "LATEST"

def upgrade():
    tx = op.get_bind()
    if "colour" not in [each["name"] for each in sa.inspect(tx).get_columns("run")]:
        op.add_column("run", sa.Column("colour", sa.String(9)))
    for old, new in (("by_hand", "manual"), ("by_clock", "scheduled")):
        tx.execute(sa.text("UPDATE run SET run_type = :new WHERE run_type = :old"), {"old": old, "new": new})
        if os.environ.get("DIE"):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("kind", ["sqlite", POSTGRES, MYSQL])
def test_an_upgrade_that_is_killed_can_be_run_again_and_sets_aside_what_it_cannot_convert(tmp_path, kind):
    folder = shutil.copytree(Path(migrations.__file__).parent, tmp_path / "migrations")
    (folder / "versions" / "later.py").write_text(MIGRATION.replace("LATEST", schema.REVISION))
    later = [sys.executable, "-c", LATER, folder]
    with WindwardInstance(tmp_path, **{URL_VARIABLE: databases.fresh(kind)}) as windward:
        with Store.open(windward.settings) as store, store.write() as tx:
            add(tx, schema.dag)
            for key, old in enumerate(["by_hand", "by_clock", "by_magic"]):
                add(tx, schema.run, id=key, run_id=old)
                tx.exec_driver_sql(f"UPDATE run SET run_type = '{old}' WHERE id = {key}")

        windward.run("db", "migrate", command=later, status=-signal.SIGKILL, DIE="1")
        assert execute(windward, "SELECT version_num FROM windward_version") == [(schema.REVISION,)]
        done = windward.run("db", "migrate", command=later)

        assert "run.run_type of row 2 cannot be read" in done.stderr
        assert execute(windward, "SELECT version_num FROM windward_version") == [("later",)]
        assert execute(windward, "SELECT run_type, state FROM run ORDER BY id") == [
            ("manual", "queued"),
            ("scheduled", "queued"),
            ("manual", "failed"),
        ]
        [(kept,)] = execute(windward, "SELECT content FROM set_aside")
        assert json.loads(kept)["run_type"] == "by_magic"


WAITING = """
with DAG("waiting"):
    task(lambda run_id: note(run_id, "ran"), task_id="work", pool="later")()
"""
DAMAGE = {
    "state": "UPDATE task_instance SET state = 'dancing' WHERE run = {run}",
    "list": "UPDATE task_instance SET ruled_out = '[1' WHERE run = {run}",
    "conf": "UPDATE run SET conf = 'nonsense' WHERE id = {run}",
    "date": "UPDATE run SET queued_at = 'yesterday' WHERE id = {run}",
}


def test_a_row_that_cannot_be_read_is_reported_and_set_aside_and_harms_only_its_run(tmp_path):
    with WindwardInstance(tmp_path, **{URL_VARIABLE: ""}) as windward:
        admin = serve(windward, WAITING, "waiting")
        for run_id in [*DAMAGE, "sound"]:
            admin.post("dags/waiting/dagRuns", {"dag_run_id": run_id})
        keys = {run.run_id: run.id for run in windward.runs("waiting")}
        windward.stop()
        for run_id, statement in DAMAGE.items():
            execute(windward, statement.format(run=keys[run_id]))
        columns = "id, run, of_dag, task_id, map_index, try_number, event, log, late"
        execute(windward, f"INSERT INTO callback ({columns}) VALUES ('c', {keys['sound']}, 1, '', 0, 0, '?', '', '[]')")

        admin = WebClient(windward.start(), admin.token)
        admin.post("pools", {"name": "later", "slots": 8})
        ended = {run.run_id: run for run in windward.wait_for_runs("waiting", len(keys))}

        assert {run_id: windward.notes(run_id) for run_id in keys if windward.notes(run_id)} == {"sound": ["ran"]}
        assert [run_id for run_id, run in ended.items() if "was set aside" in str(run.reason)] == list(DAMAGE)
        assert windward.output.count("It has been moved to the table set_aside") == len(DAMAGE) + 1
        assert "Traceback" not in windward.output

        execute(windward, f"UPDATE attempt SET state = 'dancing' WHERE run = {keys['sound']}")
        tries = "dags/waiting/dagRuns/sound/taskInstances/work/tries"
        assert "windward db repair" in admin.get(tries, status=503)["detail"]
        assert "Replaced 1 value" in windward.run("db", "repair", "--yes").stdout
        assert admin.get(tries)["total_entries"] == 1
        assert admin.get("dags/waiting/dagRuns/sound")["state"] == "success"
