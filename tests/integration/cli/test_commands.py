"""The verbs, with no server running."""

import contextlib
import fcntl
import os
import pty
import re
import socket
import struct
import subprocess
import termios

import pytest
import yaml

from windward.model.version import VERSION

from support.instance import WindwardInstance


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    root = tmp_path_factory.mktemp("commands")
    with WindwardInstance(root, WINDWARD__CORE__DAGS_ARE_PAUSED_AT_CREATION="True") as instance:
        instance.write_dag(
            "sales.py",
            """
            with DAG("sales", schedule="0 6 * * *", start_date=datetime(2024, 1, 1), tags=["money"]):
                first, last = EmptyOperator(task_id="extract"), EmptyOperator(task_id="load")
                first >> [EmptyOperator(task_id="left"), EmptyOperator(task_id="right")] >> last

            for name in ("report_a", "report_b", "by_hand", "dated", "narrow"):
                with DAG(name, params={"limit": Param(1, type="integer", maximum=9)}):
                    BashOperator(task_id="work", bash_command="true")
            """,
        )
        yield instance


def test_version_prints_only_the_version(windward):
    assert windward.run("version").stdout == windward.run("--version").stdout == f"{VERSION}\n"


def test_dags_are_found_in_the_folder_and_start_paused(windward):
    sales = next(row for row in windward.rows("dags", "list") if row["dag_id"] == "sales")
    assert sales["fileloc"] == str(windward.folder / "sales.py")
    assert (sales["is_paused"], sales["schedule"], sales["tags"], sales["dialect"]) == (True, "0 6 * * *", ["money"], 3)


def test_columns_narrow_a_list(windward):
    listed = yaml.safe_load(windward.run("dags", "list", "--columns", "dag_id,schedule", "-o", "yaml").stdout)
    assert {"dag_id": "sales", "schedule": "0 6 * * *"} in listed


def test_tasks_are_listed_by_id_or_as_a_tree(windward):
    assert windward.run("tasks", "list", "sales").stdout.split() == ["extract", "left", "load", "right"]
    tree = windward.run("tasks", "list", "sales", "--tree").stdout
    assert tree.splitlines() == ["extract", "    left", "        load", "    right", "        load"]


def test_a_triggered_run_says_what_it_waits_for_and_its_id_is_taken(windward):
    done = windward.run("dags", "trigger", "by_hand", "--run-id", "first", "--conf", '{"limit": 2}')
    assert "windward dags unpause by_hand" in done.stderr
    assert "No server is running" in done.stderr

    [run] = windward.rows("dags", "list-runs", "-d", "by_hand")
    assert (run["run_id"], run["state"], run["reason"]) == ("first", "queued", "the DAG is paused")
    assert "'first'" in windward.error_of("dags", "trigger", "by_hand", "-r", "first")


def test_a_date_without_an_offset_is_in_the_default_time_zone(windward):
    seoul = {"WINDWARD__CORE__DEFAULT_TIMEZONE": "Asia/Seoul"}
    [run] = windward.rows("dags", "trigger", "dated", "--exec-date", "2024년 5월 6일", **seoul)
    assert run["logical_date"] == "2024-05-05T15:00:00+00:00"

    [task] = windward.rows("tasks", "states-for-dag-run", "dated", "2024-05-06T00:00+09:00")
    assert (task["run_id"], task["task_id"], task["state"]) == (run["run_id"], "work", None)


def test_a_pattern_unpauses_every_dag_that_matches(windward):
    windward.run("dags", "unpause", "--treat-dag-id-as-regex", "^report_", "--yes")
    windward.run("dags", "pause", "report_b")
    assert [windward.dag(name).paused for name in ("report_a", "report_b", "sales")] == [False, True, True]


def test_variables_and_connections_are_kept_but_never_written_in_the_clear(windward):
    windward.dag("sales")  # An open reader keeps the write-ahead log in place, as a server does.
    windward.run("variables", "set", "greeting", "안녕 from a Variable")
    windward.run("connections", "add", "db", "--conn-uri", "postgres://me:open-sesame@db/shop")

    assert windward.run("variables", "get", "greeting").stdout == "안녕 from a Variable\n"
    assert [(row["conn_id"], row["password"]) for row in windward.rows("connections", "list")] == [("db", "***")]
    # By another process, since closing these files here would drop this one's locks on them.
    windward.run("-r", "-l", "-e", "open-sesame", "-e", "from a Variable", windward.home, command=["grep"], status=1)


def test_a_narrow_terminal_gets_whole_ids_and_each_reason_below_its_row(windward):
    run_id = "a_long_run_id_" + "x" * 50
    windward.run("dags", "trigger", "narrow", "-r", run_id, "-l", "2024-05-06")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = windward.environment | {"TERM": "xterm", "COLUMNS": "80"}
    command = [*windward.command, "dags", "list-runs", "narrow"]
    subprocess.run(command, env=environment, stdin=theirs, stdout=theirs, check=True)
    shown = b""
    os.set_blocking(ours, False)
    with contextlib.suppress(BlockingIOError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    os.close(theirs)

    lines = re.sub(r"\x1b\[[\d;]*m", "", shown.decode()).splitlines()
    assert lines[1:] == [f"{run_id}  queued", "    the DAG is paused"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["dags", "trigger", "slaes"], "Did you mean 'sales'?"),
        (["dags", "list-runs", "nothing"], "There is no DAG 'nothing'"),
        (["dags", "unpause", "nothing"], "There is no DAG 'nothing'"),
        (["tasks", "logs", "sales", "load"], "has no runs yet"),
        (["dags", "trigger", "sales", "-c", "{limit: 1}"], "it is not JSON"),
        (["dags", "trigger", "report_b", "-c", '{"limit": 10}'], "maximum of 9"),
        (["dags", "trigger", "sales", "-l", "05/06/2024"], "could be 06 May or 05 June"),
        (["dags", "test", "absent.py"], "absent.py does not exist"),
        (["dags", "test", "dags/sales.py"], "has several DAGs"),
        (["variables", "set", "name", os.fsdecode(b"caf\xe9")], "not UTF-8"),
        (["standalone", "absent"], "absent does not exist"),
        (["standalone", "dags/sales.py"], "is a file"),
    ],
    ids=lambda value: "" if isinstance(value, list) else value,
)
def test_a_user_error_prints_one_line(windward, words, says):
    assert says in windward.error_of(*words)


def test_a_busy_port_gives_one_line(windward):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} is in use" in windward.error_of("standalone", "dags", "--port", port)


def test_a_bad_setting_is_named(windward):
    assert "WINDWARD__CORE__PARALLELISM" in windward.error_of("dags", "list", WINDWARD__CORE__PARALLELISM="many")
