"""A server at work: what it says, how tasks fail, and what it keeps secret."""

import http.client
import json
import re
import shlex
import signal

import psutil
import pytest

from support.instance import WindwardInstance

ONCE = "schedule='@once', start_date=datetime(2024, 1, 1)"

FAILING = f"""
import ctypes, json, subprocess

def parse():
    json.loads("[")

with DAG("failing", {ONCE}, default_args=dict(on_failure_callback=lambda context: note("told", context["ti"].task_id))):

    @task
    def raises():
        parse()

    @task
    def segfaults():
        ctypes.string_at(0)

    @task
    def vanishes():
        os._exit(0)

    @task(execution_timeout=timedelta(seconds=3))
    def stuck_in_c():
        note("child", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        ctypes.PyDLL(None).sigblock(-1)
        ctypes.PyDLL(None).sleep(600)

    @task
    def rambles():
        raise ValueError("and so on\\n" * 500)

    @task(retries=1, retry_delay=timedelta(0))
    def flaky(ti=None):
        print("this is try", ti.try_number)
        assert ti.try_number > 1

    raises() >> EmptyOperator(task_id="blocked")
    segfaults(), vanishes(), stuck_in_c(), rambles(), flaky()
"""

SECRETIVE = f"""
with DAG("secretive", {ONCE}):

    @task
    def fetch():
        return BaseHook.get_connection("db").password

    @task
    def leak(password):
        note("password", password)
        print("the password is", password)
        raise RuntimeError(f"refused {{password}}")

    leak(fetch())
    BashOperator(task_id="echo", bash_command="echo the token is {{{{ var.value.api_token }}}}")
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    settings = {
        "LANG": "C",
        "LC_ALL": "C",
        "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
        "AIRFLOW__CORE__KILLED_TASK_CLEANUP_TIME": "1",
        "AIRFLOW_VAR_API_TOKEN": "token-of-gold",
    }
    with WindwardInstance(tmp_path_factory.mktemp("standalone"), **settings) as instance:
        instance.run("connections", "add", "db", "--conn-uri", "postgres://me:open-sesame@db/shop")
        instance.write_dag("failing.py", FAILING)
        instance.write_dag("secretive.py", SECRETIVE)
        instance.write_dag(
            "매출.py", f"with DAG('일별_매출', {ONCE}): BashOperator(task_id='집계', bash_command='echo 안녕')"
        )
        yield instance.start()


@pytest.fixture(scope="module")
def failed(windward):
    windward.wait_for_output(r"failed +failing  scheduled")
    return {row["task_id"]: row for row in windward.rows("tasks", "states-for-dag-run", "failing")}


def test_the_server_prints_its_startup_summary(windward):
    windward.wait_for_output("Ignored +AIRFLOW__CORE__EXECUTOR\n")
    assert f"Folder  {windward.folder} (" in windward.output
    assert f"Home    {windward.home}\n" in windward.output


def test_the_server_answers_health_checks(windward):
    connection = http.client.HTTPConnection("127.0.0.1", windward.port, timeout=120)
    connection.request("GET", "/health")
    assert json.load(connection.getresponse())["scheduler"]["status"] == "healthy"
    connection.close()


def test_a_second_server_for_the_same_home_is_rejected(windward):
    assert f"process {windward.server.pid}" in windward.error_of("standalone", "dags", "--port", 0)


def test_a_failure_is_printed_with_the_users_line_and_a_command_that_shows_the_log(windward, failed):
    told = re.search(r"failed +failing\.raises .*\n((?: {10}.*\n)+)", windward.output)[1].splitlines()
    assert "JSONDecodeError" in told[0]
    assert 'failing.py, line 5: json.loads("[")' in told[1]

    log = windward.run(command=["env", *shlex.split(told[-1])], WINDWARD_HOME="elsewhere").stdout
    assert re.findall(r'File ".*/(\w+)\.py"', log)[:2] == ["failing", "failing"]
    assert "decoder.py" in log


@pytest.mark.parametrize(
    ("task_id", "cause"),
    [("segfaults", "Segmentation fault"), ("vanishes", "exited with status 0"), ("stuck_in_c", "execution_timeout")],
)
def test_a_task_that_cannot_report_fails_with_its_cause_and_its_callback_runs(windward, failed, task_id, cause):
    assert failed[task_id]["state"] == "failed"
    assert cause in failed[task_id]["reason"]
    windward.wait(lambda: task_id in windward.notes("told"))


def test_a_timeout_ends_the_tasks_children_too(windward, failed):
    for pid in map(int, windward.notes("child")):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_blocked_task_names_what_blocked_it(windward, failed):
    assert failed["blocked"]["state"] == "upstream_failed"
    assert "raises" in failed["blocked"]["reason"]
    assert "has no log" in windward.error_of("tasks", "logs", "failing", "blocked")


def test_a_long_message_is_cut_on_the_console_and_whole_in_the_log(windward, failed):
    assert 0 < windward.output.count("and so on") < 20
    assert windward.log("failing", "rambles").count("and so on") >= 500


def test_each_attempt_has_its_own_log(windward, failed):
    assert (failed["flaky"]["state"], failed["flaky"]["try_number"]) == ("success", 2)
    assert re.search(r"retrying +failing\.flaky .* try 1", windward.output)
    assert "this is try 1" in windward.run("tasks", "logs", "failing", "flaky", "--try", 1).stdout
    assert "this is try 1" not in windward.log("failing", "flaky")


def test_secrets_reach_tasks_but_no_log_and_no_console(windward):
    windward.wait_for_output("failed +secretive  scheduled")

    assert windward.notes("password") == ["open-sesame"]
    assert "the password is ***" in windward.log("secretive", "leak")
    assert "the token is ***" in windward.log("secretive", "echo")
    shown = [windward.log("secretive", task_id) for task_id in ("fetch", "leak", "echo")]
    shown += [windward.output, windward.run("tasks", "states-for-dag-run", "secretive").stdout]
    assert not re.search("open-sesame|token-of-gold", "".join(shown))


def test_each_task_runs_its_file_again_though_its_libraries_stay_preloaded(windward):
    windward.write_dag(
        "fresh.py",
        f"""
        import random, requests
        AT_IMPORT = random.random()
        with DAG("fresh", {ONCE}):
            for number in range(4):
                task(lambda: note("drawn", AT_IMPORT), task_id=f"draw{{number}}")()
        """,
    )
    windward.wait_for_runs("fresh")
    assert len(set(windward.notes("drawn"))) == 4


def test_korean_ids_work_in_the_c_locale(windward):
    windward.wait_for_output("success +일별_매출")
    assert "안녕" in windward.run("tasks", "logs", "일별_매출", "집계").stdout


def test_a_new_user_is_told_how_to_start_a_paused_dag_and_ctrl_c_exits_cleanly(tmp_path):
    with WindwardInstance(
        tmp_path, folder=tmp_path / "flows", WINDWARD__CORE__DAGS_ARE_PAUSED_AT_CREATION=""
    ) as windward:
        windward.write("signals.py", "note = pass_gate = None")
        windward.write_dag("first.py", f"with DAG('first', {ONCE}): EmptyOperator(task_id='a')")
        windward.start()

        hint = windward.wait_for_output(r"(?:To start one:|start it with) (.* unpause first)")[1]
        assert windward.runs("first") == []
        windward.run(command=["env", *shlex.split(hint)], WINDWARD_HOME="elsewhere")
        windward.wait_for_output("success +first")

        assert windward.stop(signal.SIGINT) == 0
        assert "Traceback" not in windward.output
        windward.write_dag("second.py", "dag = DAG('second')")
        assert [row["dag_id"] for row in windward.rows("dags", "list")] == ["first", "second"], "it forgot the folder"
