"""Disks that run low or fill up. Each is a small tmpfs."""

import os
import sqlite3

import pytest

from windward.model.reasons import ReasonCode

from support import databases, servers
from support.instance import WindwardInstance
from support.resource_limits import SmallDisk
from support.web_client import WebClient, create_user

pytestmark = pytest.mark.drill

DAGS = """
with DAG("quick"):
    task(lambda run_id: note(run_id, "ran"), task_id="work")()

with DAG("held"):
    @task
    def first(run_id, ti):
        print("before")
        note(run_id, "began")
        pass_gate(run_id + "-write")
        for number in range(3000):
            print(number, "x" * 1000)
        ti.xcom_push("wrote", True)  # Once this is stored, all but the last lines have reached the server.
        note(run_id, "wrote")
        pass_gate(run_id + "-end")
        print("after")
        return os.urandom(30_000).hex()

    @task
    def second(value, run_id):
        note(run_id, len(value))

    second(first())

with DAG("alarmed", on_success_callback=lambda context: note("alarmed", "told")):
    @task
    def work():
        note("alarmed", "began")
        pass_gate("alarmed")

    work() >> EmptyOperator(task_id="end")
"""


def serve(windward):
    windward.write_dag("dags.py", DAGS)
    windward.start().wait(lambda: windward.dag("alarmed"))
    return WebClient(windward, create_user(windward, "root", "Admin"))


def unhealthy(admin):
    answer = admin.send("GET", "/health")
    parts = {name for name, part in answer.json().items() if part["status"] != "healthy"}
    assert answer.status_code == (503 if parts else 200)
    return parts


def trigger(admin, dag_id, run_id, **more):
    return admin.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": run_id}, **more)


def wait_until_held(windward, dag_id, task_id, run_id):
    def is_held():
        task = windward.tasks(dag_id, run_id).get(task_id)
        return task and task.reason and task.reason.code is ReasonCode.LOW_DISK

    windward.wait(is_held, "for the disk to hold the task back")


def wait_for_success(windward, admin, dag_id, run_id):
    windward.wait(lambda: admin.get(f"dags/{dag_id}/dagRuns/{run_id}")["end_date"] and not unhealthy(admin))
    assert {(task.state, task.try_number) for task in windward.tasks(dag_id, run_id).values()} == {("success", 1)}


@pytest.fixture(scope="module", params=["sqlite", databases.POSTGRES])
def logs_apart(request, tmp_path_factory):
    """On a shared database, lines reach their file by the way that a worker's do."""
    root, url = tmp_path_factory.mktemp("logs"), databases.fresh(request.param)
    settings = {"WINDWARD__LOGGING__BASE_LOG_FOLDER": str(root / "logs"), databases.URL_VARIABLE: url}
    with SmallDisk(root / "logs", 272) as disk, WindwardInstance(root, **settings) as windward:
        yield windward, serve(windward), disk


on_sqlite = pytest.mark.parametrize(
    "logs_apart", [pytest.param("sqlite", marks=pytest.mark.xdist_group("log_disk"))], indirect=True
)


@on_sqlite
def test_no_task_starts_with_under_256_mib_free_and_why_says_so(logs_apart):
    windward, admin, disk = logs_apart
    with disk.filled(leaving=257 << 20):
        trigger(admin, "quick", "above")
        wait_for_success(windward, admin, "quick", "above")

    with disk.filled(leaving=255 << 20):
        windward.wait(lambda: unhealthy(admin) == {"disk"})
        trigger(admin, "quick", "below")
        wait_until_held(windward, "quick", "work", "below")
        said = " ".join(windward.run("why", "quick", "work", "below").stdout.split())

        assert f"the disk of {disk.path} has under 256 MiB free; make room, or lower [storage] min_free_mib" in said
        assert windward.notes("below") == []

    wait_for_success(windward, admin, "quick", "below")
    assert windward.notes("below") == ["ran"]


@on_sqlite
def test_a_disk_with_no_inode_left_holds_tasks_back_and_loses_no_callback(logs_apart):
    windward, admin, disk = logs_apart
    trigger(admin, "alarmed", "one")
    windward.wait(lambda: windward.notes("alarmed"))

    with disk.out_of_inodes():
        windward.wait(lambda: unhealthy(admin) == {"disk"})
        windward.open_gate("alarmed")
        windward.wait(lambda: "told" in windward.notes("alarmed"))

    windward.wait(lambda: not unhealthy(admin))
    assert windward.notes("alarmed") == ["began", "told"]


@pytest.mark.xdist_group("log_disk")
def test_a_full_log_disk_fails_no_task_and_the_log_says_what_is_missing(logs_apart):
    windward, admin, disk = logs_apart
    trigger(admin, "held", "full")
    windward.wait(lambda: windward.notes("full") and "before" in windward.log("held", "first"))

    with disk.filled():
        windward.wait(lambda: unhealthy(admin) == {"disk"})
        windward.open_gate("full-write")
        windward.wait(lambda: "wrote" in windward.notes("full"))
    windward.open_gate("full-end")

    wait_for_success(windward, admin, "held", "full")
    lines = [line.partition(" ")[2] for line in windward.log("held", "first").splitlines()]
    assert windward.notes("full") == ["began", "wrote", "60000"]
    assert {"before", "after"} <= set(lines)
    assert sum(line.endswith("bytes left out: the disk was full]") for line in lines) == 1
    assert {len(line.partition(" ")[2]) for line in lines if line.endswith("x")} <= {1000}, "a line is torn"


@pytest.mark.xdist_group("log_disk")
def test_a_full_disk_under_sqlite_acknowledges_nothing_and_work_resumes(tmp_path):
    settings = {"WINDWARD__STORAGE__MIN_FREE_MIB": "4", databases.URL_VARIABLE: ""}
    with SmallDisk(tmp_path / "home", 24) as disk, WindwardInstance(tmp_path, **settings) as windward:
        admin = serve(windward)
        trigger(admin, "held", "full")
        windward.open_gate("full-write")
        windward.wait(lambda: "wrote" in windward.notes("full") and windward.tasks("held")["first"].started_at)
        # A write-ahead log that has been long has room of its own.
        with sqlite3.connect(windward.home / "windward.db", timeout=60) as database:
            windward.wait(lambda: database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 0)
        database.close()

        with disk.filled():
            windward.open_gate("full-end")
            windward.wait(lambda: {"disk", "metadatabase", "scheduler"} <= unhealthy(admin))

            assert "disk is full" in trigger(admin, "quick", "refused", status=503)["detail"]
            assert "disk is full" in windward.error_of("variables", "set", "refused", "1")
            assert admin.get("dags/held/dagRuns/full/taskInstances/first")["state"] == "running"
            assert windward.notes("full") == ["began", "wrote"]

        wait_for_success(windward, admin, "held", "full")
        assert windward.notes("full") == ["began", "wrote", "60000"]
        assert (windward.runs("quick"), admin.get("variables")["variables"]) == ([], [])
        assert "Traceback" not in windward.output


@pytest.mark.xdist_group("postgres")
def test_a_full_disk_under_postgres_acknowledges_nothing_and_work_resumes(tmp_path):
    with servers.server_folder() as folder, SmallDisk(folder / "tables", 24, inodes=5000) as disk:
        os.chown(disk.path, folder.stat().st_uid, folder.stat().st_gid)
        databases.execute("postgres", f"CREATE TABLESPACE small LOCATION '{disk.path}'")
        url = databases.fresh("postgres", "TABLESPACE small")
        try:
            with WindwardInstance(tmp_path, **{databases.URL_VARIABLE: url}) as windward:
                admin = serve(windward)
                trigger(admin, "held", "full")
                windward.open_gate("full-write")
                windward.wait(lambda: "wrote" in windward.notes("full") and windward.tasks("held")["first"].started_at)

                with disk.filled():
                    windward.open_gate("full-end")
                    windward.wait(lambda: "scheduler" in unhealthy(admin))
                    refused = {"key": "refused", "value": os.urandom(100_000).hex()}

                    assert "No space left" in admin.post("variables", refused, status=503)["detail"]
                    assert windward.tasks("held")["first"].state == "running"

                wait_for_success(windward, admin, "held", "full")
                assert windward.notes("full") == ["began", "wrote", "60000"]
                assert admin.get("variables")["variables"] == []
        finally:  # The server is shared, and would stop at a checkpoint that cannot find these files.
            databases.execute("postgres", f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")
            databases.execute("postgres", "DROP TABLESPACE small")


@pytest.mark.xdist_group("log_disk")
def test_a_result_that_finds_no_server_and_no_room_on_the_disk_waits_in_memory(tmp_path):
    settings = {"WINDWARD__STORAGE__MIN_FREE_MIB": "4", databases.URL_VARIABLE: ""}
    with SmallDisk(tmp_path / "home", 24) as disk, WindwardInstance(tmp_path, **settings) as windward:
        trigger(serve(windward), "held", "full")
        windward.open_gate("full-write")
        windward.wait(lambda: "wrote" in windward.notes("full"))
        windward.stop()

        with disk.filled():
            windward.open_gate("full-end")
            windward.wait(lambda: list(windward.home.glob("nodes/*/outbox/*")), "for the write that fails")

        assert windward.start().wait_for_runs("held")[0].state == "success"
        assert windward.notes("full") == ["began", "wrote", "60000"]


@pytest.mark.xdist_group("log_disk")
@pytest.mark.parametrize("lacks", ["bytes", "inodes"])
def test_a_worker_that_dies_on_a_full_disk_is_replaced_once_there_is_room(tmp_path, lacks):
    settings = {"WINDWARD__STORAGE__MIN_FREE_MIB": "4", databases.URL_VARIABLE: ""}
    with SmallDisk(tmp_path / "home", 24) as disk, WindwardInstance(tmp_path, **settings) as windward:
        admin = serve(windward)
        trigger(admin, "held", "lost")
        windward.wait(lambda: windward.notes("lost"))

        with disk.filled() if lacks == "bytes" else disk.out_of_inodes():
            windward.local_workers()[0].kill()
            windward.wait_for_output("folder cannot be made")
        trigger(admin, "quick", "after")

        wait_for_success(windward, admin, "quick", "after")
        assert windward.wait_for_runs("held")[0].state == "failed"
        assert windward.notes("lost") == ["began"]
        assert len(list(windward.home.glob("nodes/local-*"))) == 1
        assert "Traceback" not in windward.output
