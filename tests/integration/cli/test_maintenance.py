"""Looking at single things, and looking after the database."""

import shutil
import subprocess

from support.instance import WAIT_TIMEOUT, WindwardInstance

DAILY = """
from airflow.sdk import Label
with DAG("d", start_date=datetime(2024, 1, 1), schedule="@daily", catchup=True, is_paused_upon_creation=True):
    BashOperator(task_id="a", bash_command="echo {{ ds }}") >> Label('say "hi"') >> EmptyOperator(task_id="b")
"""


def test_single_facts_are_printed_bare_for_scripts(windward):
    windward.write_dag("d.py", DAILY)
    assert windward.run("dags", "next-execution", "d", "-n", "2").stdout.split() == [
        "2024-01-01T00:00:00+00:00",
        "2024-01-02T00:00:00+00:00",
    ]
    assert r'"a" -> "b" [label="say \"hi\""]' in windward.run("dags", "show", "d").stdout
    assert "echo 2024-05-06" in windward.run("tasks", "render", "d", "a", "2024-05-06").stdout

    windward.run("dags", "trigger", "d", "-r", "one")

    assert windward.run("dags", "state", "d", "one").stdout == "queued\n"
    assert windward.run("tasks", "state", "d", "a", "one").stdout == "None\n"


def test_a_log_is_followed_until_its_attempt_ends(windward):
    body = """
        with DAG("d", schedule="@once", start_date=datetime(2024, 1, 1)):
            task(lambda: [print("before", flush=True), pass_gate("go"), print("뒤")], task_id="t")()
        """
    windward.write_dag("d.py", body)
    windward.start().wait(lambda: "t" in (tasks := windward.tasks("d")) and tasks["t"].state == "running")

    command = [*windward.command, "tasks", "logs", "d", "t", "--follow"]
    with subprocess.Popen(command, env=windward.environment, stdout=subprocess.PIPE, encoding="utf-8") as follower:
        assert any("before" in line for line in follower.stdout)
        windward.open_gate("go")

        assert "뒤" in follower.stdout.read()
        assert follower.wait(WAIT_TIMEOUT) == 0


def test_cleaning_keeps_the_last_run_and_deleting_keeps_nothing(windward):
    windward.write_dag("d.py", DAILY)
    windward.run("dags", "backfill", "d", "-s", "2024-01-01", "-e", "2024-01-03")
    clean = ("db", "clean", "--before", "2999-01-01")

    assert "would delete 2 runs" in windward.run(*clean, "--dry-run").stdout
    assert "Add --yes" in windward.error_of(*clean)
    windward.run(*clean, "--yes")
    assert [run.logical_date.day for run in windward.runs("d")] == [3]
    assert len(list(windward.home.rglob("logs/*/*.log"))) == 1

    windward.run("dags", "delete", "d", "--yes")
    assert (windward.runs("d"), list(windward.home.rglob("logs/*/*.log"))) == ([], [])


def test_a_backup_of_a_running_server_is_restored_with_the_rotated_key(windward, tmp_path):
    windward.run("variables", "set", "api_key", "swordfish")
    old_key = (windward.home / "fernet.key").read_text().strip()
    windward.start().run("db", "rotate-key", "--yes")

    with WindwardInstance(tmp_path / "other") as other:
        other.home.mkdir()
        windward.run("db", "backup", other.home / "windward.db")
        shutil.copy(windward.home / "fernet.key", other.home)

        assert old_key not in (other.home / "fernet.key").read_text()
        assert other.run("variables", "get", "api_key").stdout == "swordfish\n"
        assert "File exists" in windward.error_of("db", "backup", other.home / "windward.db")


def test_a_missing_key_is_replaced_only_when_it_is_declared_lost(windward):
    windward.run("variables", "set", "api_key", "swordfish")
    assert "has a key" in windward.error_of("db", "rotate-key", "--without-key")
    key = windward.home / "fernet.key"
    key.unlink()

    for command in (("standalone", "--port", "0"), ("variables", "set", "other", "1")):
        assert f"{key} is missing" in windward.error_of(*command)
    assert not key.exists()

    windward.run("db", "rotate-key", "--without-key")
    assert "another key" in windward.error_of("variables", "get", "api_key")
    windward.start().run("variables", "set", "api_key", "marlin")
    assert windward.run("variables", "get", "api_key").stdout == "marlin\n"


def test_an_external_event_shows_its_delivery_status(windward):
    body = """
        orders = Asset(name="orders", uri="s3://shop/orders")
        with DAG("maker"): EmptyOperator(task_id="t", outlets=[orders])
        with DAG("eager", schedule=[orders]): EmptyOperator(task_id="t")
        with DAG("asleep", schedule=[orders], is_paused_upon_creation=True): EmptyOperator(task_id="t")
        """
    windward.write_dag("d.py", body)
    (listed,) = windward.rows("assets", "list")
    assert (listed["producers"], listed["consumers"]) == (["maker.t"], ["asleep", "eager"])

    windward.run("assets", "emit", "orders")
    (run,) = windward.start().wait_for_runs("eager")

    (event,) = windward.rows("assets", "events", "s3://shop/orders")
    assert event["consumers"] == ["asleep: consumer_paused", f"eager: triggered {run.run_id}"]
    assert event["reasons"] == ["asleep: ignored, since it was paused"]
    assert "Did you mean 'orders'" in windward.error_of("assets", "emit", "order")


def test_settings_are_listed_without_the_key(windward):
    given = {"AIRFLOW__CORE__PARALLELISM": "3", "WINDWARD__CORE__FERNET_KEY": "open-sesame"}

    listed = {row["key"]: row["value"] for row in windward.rows("config", "list", **given)}

    assert (listed["parallelism"], listed["fernet_key"]) == ("3", "***")
    assert windward.run("config", "get-value", "webserver", "web_server_port").stdout == "8080\n"
    assert "Did you mean 'parallelism'" in windward.error_of("config", "get-value", "core", "paralelism")
