"""What the pages say is wrong, and where."""

import re

import pytest

from support.html_pages import page_text
from support.web_client import WebClient

FILES = {
    "troubles.py": """
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.providers.standard.sensors.python import PythonSensor

ONCE = {"schedule": "@once", "start_date": datetime(2024, 1, 1)}

with DAG("failing", **ONCE):
    task(lambda: Variable.get("api_url"), task_id="no_variable")()
    task(lambda: BaseHook.get_connection("crm"), task_id="no_connection")()
    PythonSensor(task_id="poke", python_callable=lambda: False, poke_interval=600)

with DAG("blocked", **ONCE):
    BashOperator(task_id="bad", bash_command="false")
    BashOperator(task_id="query", bash_command="true", pool="nowhere")

with DAG("resting", schedule="@daily", start_date=datetime(2024, 1, 1), catchup=True, is_paused_upon_creation=True):
    EmptyOperator(task_id="load")

with DAG("watcher", **ONCE):
    ExternalTaskSensor(task_id="loaded", external_dag_id="resting", external_task_id="load", mode="reschedule")

with DAG("flaky", params={"fail": False}):
    @task
    def work(params, ti):
        if params["fail"] and ti.try_number == 1:
            raise KeyError("total")
    work()

with DAG("slow"):
    task(lambda: pass_gate("slow"), task_id="hold")()

with DAG("joining"):
    busy = task(lambda: pass_gate("joining"), task_id="busy")()
    [busy, BashOperator(task_id="query", bash_command="true", pool="nowhere")] >> EmptyOperator(task_id="join")

with DAG("narrow", max_active_tasks=1):
    task(lambda: pass_gate("narrow"), task_id="hold", priority_weight=9)()
    BashOperator(task_id="behind", bash_command="true")
"""
}


@pytest.fixture
def shows(windward, admin):
    """The text of a page, once it has these words."""

    def wait(path, words, **options):
        return windward.wait(lambda: words in (text := page_text(admin.send("GET", path, **options))) and text, words)

    return wait


@pytest.mark.parametrize("path", ["/", "/runs?state=running"])
def test_an_active_run_shows_its_failures_and_what_blocks_it(shows, path):
    assert re.search(r"so far. no_\w+: \w+", shows(path, "2 tasks failed so far"))
    assert shows(path, "bad failed; query: pool nowhere does not exist")
    assert shows(path, "loaded: resting is paused")


def test_the_chain_says_that_a_dag_is_paused_in_the_readers_language_and_zone(shows):
    path = "/dags/watcher/grid?task=loaded"
    english = shows(path, "resting is paused", cookies={"windward_zone": "Asia/Seoul"})
    korean = shows(path, "일시 중지됨", cookies={"windward_language": "ko"})

    assert "waits for resting.load of 2024-01-01 09:00:00 to reach success" in english
    assert "resting : it has no run for 2024-01-01 09:00:00" in english
    assert "Next check As soon as" in english
    assert ("resting.load 상태가 성공일 때까지 대기" in korean, "Bytes" in korean) == (True, False)


def test_a_poking_sensor_shows_its_last_and_next_check(windward, shows):
    assert re.search("pokes every 10m .* Next check", shows("/dags/failing/grid?task=poke", "Last check"))
    reason = windward.tasks("failing")["poke"].reason
    assert (reason.until - reason.since).total_seconds() == 600


@pytest.mark.parametrize(
    ("section", "words"), [("variables", "api_url failing.no_variable"), ("connections", "crm failing.no_connection")]
)
def test_admin_lists_the_names_that_tasks_failed_for_lack_of(shows, section, words):
    assert "Used by DAGs, but not defined" in shows(f"/admin/{section}", words)


def test_a_failure_that_comes_and_goes_is_dated_from_its_first_run(windward, admin, finish, shows):
    for run_id, fail in (("one", True), ("two", False), ("three", True), ("four", False), ("five", True)):
        finish("flaky", run_id, fail=fail)
    assert "This is the first run" in page_text(admin.send("GET", "/dags/flaky/grid?task=work&run=one"))
    for run_id in ("one", "two"):
        admin.post("dags/flaky/clearTaskInstances", {"dag_run_id": run_id, "only_failed": False, "dry_run": False})
    windward.wait(lambda: [run.state for run in windward.runs("flaky")][:2] == ["success", "success"])

    page = admin.send("GET", "/dags/flaky/grid?task=work").text

    assert re.search(r'in 3 runs since <a href="[^"]*run=one.*\.</span>\s+The code is the same', page)
    assert re.findall(r'retried" href="[^"]*run=(\w+)', page) == ["one"]  # `two` ran again, but never failed.


def test_a_try_that_was_cleared_is_not_shown_as_a_failure(windward, admin, shows):
    admin.post("dags/slow/dagRuns", {"dag_run_id": "one"})
    windward.wait(lambda: windward.tasks("slow")["hold"].state == "running")
    admin.post("dags/slow/clearTaskInstances", {"dag_run_id": "one", "only_failed": False, "dry_run": False})

    assert "this way" not in shows("/dags/slow/grid?task=hold&try=1", "Stopped: it was cleared")


def test_a_pool_lists_as_waiting_only_what_waits_for_its_slots(windward, admin, shows):
    admin.post("dags/narrow/dagRuns", {})
    shows("/dags/narrow/grid?task=behind", "max_active_tasks=1")
    admin.post("pools", {"name": "warehose", "slots": 0})
    admin.post("dags/stuck/dagRuns", {})

    assert "narrow.behind" not in shows("/admin/pools", "stuck.query")


def test_the_cell_of_a_mapped_task_has_its_count(admin, finish):
    finish("etl", "counted")

    assert re.search(r'aria-label="load, [^>]*><b>2</b>', admin.send("GET", "/dags/etl/grid").text)


def test_a_missing_page_keeps_the_navigation_for_a_user(windward, admin):
    for path in ("/nowhere", "/dags/etl/grid?task=nothing"):
        answer = admin.send("GET", path)
        assert (answer.status_code, 'href="/backfills"' in answer.text) == (404, True)
    assert WebClient(windward).send("GET", "/nowhere").status_code == 303


def test_the_api_names_the_upstream_task_that_is_stuck_and_not_the_running_one(windward, admin):
    admin.post("dags/joining/dagRuns", {"dag_run_id": "one"})
    path = "dags/joining/dagRuns/one/taskInstances"
    windward.wait(lambda: admin.get(f"{path}/busy")["state"] == "running")

    listed = {task["task_id"]: task["reason"] for task in admin.get(path)["task_instances"]}

    assert listed["join"] == admin.get(f"{path}/join")["reason"] == "waits for upstream task query"
