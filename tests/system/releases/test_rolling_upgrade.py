"""Upgrades to the next release under running tasks, and servers of two releases on one database."""

import signal
import time

import pytest

from windward.model.version import VERSION
from windward.protocol.commands import TriggerDagRun
from windward.store.db import schema
from windward.store.db.backends import backend_from_settings

from support import databases, servers
from support.celery_workers import CeleryWorker, celery_settings
from support.databases import MYSQL, POSTGRES, URL_VARIABLE
from support.installations import NEXT_REVISION, NEXT_VERSION, Installation, next_release, next_wheel, this_wheel
from support.instance import WAIT_TIMEOUT, WindwardInstance
from support.web_client import WebClient, create_user

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("installations")]

LEASE_SECONDS = 25
PAYMENT = """
import windward

with DAG("payment"):
    @task(retries=0, outlets=[Asset("ledger")], on_success_callback=lambda _: note("payment", "callback"))
    def pay():
        note("payment", f"began on {windward.__version__}")
        number = 0
        while not Path(os.environ["SIGNALS"], "upgraded.open").exists():
            print(f"line {number}.")
            number += 1
            time.sleep(0.05)
        from airflow.sdk import ObjectStoragePath
        note("payment", f"ended on {windward.__version__} in {Variable.get('currency')}")
        return number

    @task
    def book(lines):
        note("payment", f"booked on {windward.__version__}")
        note("lines", lines)

    book(pay())
"""


def revision(windward):
    engine = backend_from_settings(windward.settings).engine()
    with engine.connect() as connection:
        found = schema.revision_of(connection)
    engine.dispose()
    return found


def start_payment(windward):
    """Start the long task, and return a client of the API, since this release cannot read the migrated database."""
    windward.run("variables", "set", "currency", "won")
    windward.run("dags", "trigger", "payment", "--run-id", "one")
    windward.wait(lambda: windward.notes("payment"))
    return WebClient(windward, create_user(windward, "root", "Admin"))


def finish_payment(windward, admin, booked_on):
    windward.open_gate("upgraded")
    run = "dags/payment/dagRuns/one"
    windward.wait(lambda: admin.get(run)["end_date"])

    assert admin.get(run)["state"] == "success", windward.run("why", "payment").stdout
    windward.wait(lambda: "callback" in windward.notes("payment"))
    expected = [f"began on {VERSION}", f"booked on {booked_on}", "callback", f"ended on {VERSION} in won"]
    assert sorted(windward.notes("payment")) == expected
    assert [(attempt["try_number"]) for attempt in admin.get(f"{run}/taskInstances/pay/tries")["task_instances"]] == [1]
    assert admin.get("assets/events")["total_entries"] == 1
    [count] = windward.notes("lines")
    printed = [
        line.rpartition(" ")[2]
        for line in windward.run("tasks", "logs", "payment", "pay").stdout.split("\n")
        if " line " in line
    ]
    assert printed == [f"{number}." for number in range(int(count))]


def restart_with_slow_migration(windward, admin, seconds):
    """Restart the server on its port, and hold its migration for that long."""
    port, gate = windward.port, windward.root / "migration.closed"
    gate.touch()
    assert windward.stop() == 0
    windward.spawn(port)
    windward.wait(lambda: windward.notes("migration"))
    assert admin.get("version")["windward_version"] == NEXT_VERSION
    assert "being migrated" in admin.send("GET", "/health").text
    time.sleep(seconds)
    gate.unlink()
    windward.wait_for_output("/health")


@pytest.mark.parametrize("kind", ["sqlite", POSTGRES])
def test_a_local_task_runs_once_through_an_upgrade(tmp_path, kind):
    installed = Installation(tmp_path / "venv", this_wheel())
    settings = {URL_VARIABLE: databases.fresh(kind), "WINDWARD__SCHEDULER__LAUNCH_LEASE_TIMEOUT": str(LEASE_SECONDS)}
    with WindwardInstance(tmp_path, command=installed.command, **settings) as windward:
        windward.write_dag("payment.py", PAYMENT)
        admin = start_payment(windward.start())

        installed.upgrade(next_wheel())
        assert "an older server is using it" in windward.error_of("dags", "pause", "payment")
        assert revision(windward) == schema.REVISION
        restart_with_slow_migration(windward, admin, 1 if kind == "sqlite" else LEASE_SECONDS)

        assert revision(windward) == NEXT_REVISION
        assert ("has been backed up to" in windward.output) == (kind == "sqlite")
        finish_payment(windward, admin, booked_on=NEXT_VERSION)


def test_a_celery_task_runs_once_through_a_migration_that_outlasts_its_lease(tmp_path):
    installed = Installation(tmp_path / "venv", this_wheel())
    settings = {
        URL_VARIABLE: databases.fresh("postgres"),
        "WINDWARD__SCHEDULER__LAUNCH_LEASE_TIMEOUT": str(LEASE_SECONDS),
    }
    with (
        servers.redis() as broker,
        WindwardInstance(tmp_path, command=installed.command, **settings, **celery_settings(broker)) as windward,
    ):
        windward.write_dag("payment.py", PAYMENT)
        with CeleryWorker(windward.start(), "old") as worker:
            admin = start_payment(windward)

            installed.upgrade(next_wheel())
            assert "Upgrade every server first" in windward.error_of(
                "celery", "worker", WINDWARD__API__BASE_URL=admin.base
            )
            restart_with_slow_migration(windward, admin, LEASE_SECONDS)

            finish_payment(windward, admin, booked_on=VERSION)
            assert worker.stop() == 0
        with CeleryWorker(windward, "new"):
            windward.run("dags", "trigger", "payment")
            windward.wait(lambda: f"booked on {NEXT_VERSION}" in windward.notes("payment"))


@pytest.fixture
def server_on(tmp_path):
    """Return a function that makes another server for the same database and DAG folder."""
    made = []

    def make(first, name, **options):
        (tmp_path / name).mkdir()
        shared = {name: text for name, text in first.environment.items() if name.startswith(("WINDWARD__", "SIGNALS"))}
        made.append(WindwardInstance(tmp_path / name, folder=first.folder, **options, **shared))
        return made[-1]

    yield make
    for instance in made:
        instance.__exit__()


def first_server(tmp_path, kind, **settings):
    key = "JYlT9aBpXxCkVhU0m3m1n8Zb7YQnVQ5o0b1H3k2r9vE="
    return WindwardInstance(
        tmp_path, WINDWARD__CORE__FERNET_KEY=key, **{URL_VARIABLE: databases.fresh(kind)}, **settings
    )


@pytest.mark.parametrize("kind", [POSTGRES, MYSQL])
def test_newer_servers_wait_for_the_older_ones_and_a_frozen_one_never_leads_again(tmp_path, kind, server_on):
    with first_server(tmp_path, kind) as leader:
        leader.start(command="server")
        standby = server_on(leader, "standby").start(command="server")
        newer = [server_on(leader, name, command=next_release()) for name in ("new1", "new2")]
        for server in newer:
            server.spawn(command="server")
            server.wait_for_output("is a standby until these older servers stop")

        leader.stop()
        standby.wait_for_output("is now the leader")
        assert revision(leader) == schema.REVISION
        standby.server.send_signal(signal.SIGSTOP)
        try:
            for server in newer:
                server.wait_for_output("/health")
                server.stop()
        finally:
            standby.server.send_signal(signal.SIGCONT)

        assert (revision(leader), leader.notes("migration")) == (NEXT_REVISION, ["began"])
        assert standby.server.wait(WAIT_TIMEOUT) == 1
        assert "Error: " in standby.output.splitlines()[-1]
        assert "written by a newer Windward" in standby.output.splitlines()[-1]
        assert "written by a newer Windward" in leader.error_of("server", "--port", 0)


def test_without_a_migration_a_newer_standby_loses_no_message_of_a_worker(tmp_path, server_on):
    with servers.redis() as broker, first_server(tmp_path, "postgres", **celery_settings(broker)) as leader:
        leader.write_dag("payment.py", PAYMENT)
        leader.start(servers.free_port(), "server")
        newer = server_on(leader, "newer", command=next_release(has_migration=False)).start(command="server")
        assert "Restart that server on the new version" in newer.error_of("dags", "pause", "payment")
        assert not leader.dag("payment").paused

        with CeleryWorker(leader, "old", server=f"http://127.0.0.1:{newer.port}"):
            leader.run("variables", "set", "currency", "won")
            leader.send(TriggerDagRun(dag_id="payment", run_id="one"))
            newer.wait_for_output("The leader rejects the messages that this server forwards.*Upgrade every server")
            leader.stop()
            leader.wait(lambda: leader.notes("payment"))

            finish_payment(leader, WebClient(newer, create_user(leader, "root", "Admin")), booked_on=VERSION)
