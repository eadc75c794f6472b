"""DAGs that wait for and trigger each other, on a real server that has no dataset."""

import html
import re
from urllib.parse import unquote

import pytest

from support.instance import WindwardInstance
from support.web_client import WebClient, create_user

TWO = """
from datetime import datetime
from airflow import DAG
from airflow.operators.empty import EmptyOperator
from airflow.operators.python import PythonOperator
from airflow.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sensors.external_task import ExternalTaskSensor
from signals import pass_gate
from windward import WaitFor

DAY = {"start_date": datetime(2024, 1, 1), "end_date": datetime(2024, 1, 1, 23), "catchup": True}

with DAG("hourly", schedule_interval="@hourly", **DAY):
    EmptyOperator(task_id="load") >> EmptyOperator(task_id="tidy")

with DAG("slow", schedule_interval="0 */12 * * *", **DAY):
    PythonOperator(task_id="load", python_callable=lambda logical_date: logical_date.hour and pass_gate("noon"))

with DAG("daily", schedule_interval="@daily", **DAY):
    [
        WaitFor(task_id="hours", external_dag_id="hourly", external_task_id="load"),
        WaitFor(task_id="halves", external_dag_id="slow", external_task_id="load"),
    ] >> TriggerDagRunOperator(task_id="send", trigger_dag_id="mail")

with DAG("mail", schedule_interval=None):
    EmptyOperator(task_id="write")

with DAG("askew", schedule_interval="30 6 * * *", **DAY):
    ExternalTaskSensor(task_id="sensor", external_dag_id="hourly", external_task_id="tidy")

with DAG("payroll", schedule_interval=None, access_control={"finance": {"can_read"}}):
    WaitFor(task_id="hours", external_dag_id="hourly") >> TriggerDagRunOperator(task_id="send", trigger_dag_id="mail")

with DAG("audit", schedule_interval=None):
    WaitFor(task_id="paid", external_dag_id="payroll")
"""
THREE = """
from windward import WaitFor

with DAG("modern", schedule="@daily", start_date=datetime(2024, 1, 2), end_date=datetime(2024, 1, 3), catchup=True):
    WaitFor(task_id="hours", external_dag_id="hourly", external_task_id="load")
"""
SHIFTED = """
from windward import WaitFor

with DAG("early", schedule="0 2 * * *", start_date=datetime.now() - timedelta(days=3), catchup=True):
    EmptyOperator(task_id="load")

with DAG("late", schedule="0 6 * * *", start_date=datetime(2024, 1, 1), end_date=datetime(2024, 1, 1)):
    WaitFor(task_id="wait", external_dag_id="early", execution_delta=timedelta(hours=4))
"""


@pytest.fixture(scope="module")
def windward(tmp_path_factory):
    with WindwardInstance(tmp_path_factory.mktemp("ties")) as instance:
        instance.write("two.py", TWO)
        instance.write_dag("three.py", THREE)
        instance.start().wait(lambda: instance.dag("audit") and instance.dag("modern"))
        yield instance


def text_of(caller, path):
    answer = caller.send("GET", path)
    assert answer.ok, answer.text
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", answer.text.partition("<main")[2])).split())


def boxes(caller, path):
    found = re.findall(r'<a id="([^"]+)" class="box dag', caller.send("GET", path).text)
    return set(map(unquote, found))


def test_a_wait_says_how_far_it_is_and_ends_with_the_last_run(windward, admin):
    progress = "1 of 2, waiting for slow.load of 2024-01-01 12:00:00"
    windward.wait(lambda: (task := windward.tasks("daily").get("halves")) and progress in str(task.reason))
    assert progress in windward.run("why", "daily", "halves").stdout
    assert progress in text_of(admin, "/dags/daily/grid?task=halves")

    windward.open_gate("noon")

    assert windward.wait_for_runs("daily")[0].state == "success"
    assert "24 of 24 are done" in windward.log("daily", "hours")
    assert windward.dag("daily").spec.dialect == 2


def test_an_airflow_3_run_waits_for_the_day_before_it_and_fails_for_one_that_never_comes(windward):
    first, second = windward.wait_for_runs("modern", 2)

    assert (first.state, second.state) == ("success", "failed")
    failure = windward.attempts("modern", "hours", second.run_id)[-1].failure
    assert "no run for 2024-01-02T00:00:00+00:00: that is after the end of its schedule" in failure.message


def test_a_sensor_whose_dates_never_match_is_blocked_and_told_the_delta(windward, admin):
    windward.wait(lambda: [task.state for task in windward.tasks("askew").values()] == ["deferred"])
    advice = "execution_delta=timedelta(minutes=30) would fit"

    assert advice in windward.run("why", "askew").stdout
    assert advice in text_of(admin, "/?show=blocked")
    assert advice in text_of(admin, "/dags/askew/grid?task=sensor")


def test_dependencies_show_at_both_ends_even_without_an_asset(admin):
    assert boxes(admin, "/dags/hourly/graph") == {"after:daily", "after:askew", "after:modern", "after:payroll"}
    assert boxes(admin, "/dags/daily/graph") == {"before:hourly", "before:slow", "after:mail"}
    assert boxes(admin, "/dags/mail/graph") == {"before:daily", "before:payroll"}
    assert len(boxes(admin, "/datasets")) == 8
    assert boxes(admin, "/datasets?q=slow") == {"dag:slow", "dag:daily", "dag:mail"}


def test_a_hidden_dag_is_at_neither_end(windward):
    viewer = WebClient(windward, create_user(windward, "kim", "Viewer"))

    assert boxes(viewer, "/dags/mail/graph") == {"before:daily"}
    for path in ("/dags/hourly/graph", "/dags/mail/graph", "/dags/audit/graph", "/datasets"):
        assert "payroll" not in text_of(viewer, path)


def test_a_manual_run_with_no_date_waits_for_the_last_whole_period_less_its_delta(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("d.py", SHIFTED)
        windward.start().wait_for_runs("early")

        windward.run("dags", "trigger", "late")

        manual = windward.wait_for_runs("late")[-1]
        assert (manual.logical_date, manual.state) == (None, "success")


NEIGHBOURS = """
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.sdk import TaskGroup
from windward import WaitFor

FINANCE, DAY = {"finance": {"can_read"}}, datetime(2024, 1, 1)

with DAG("wages", access_control=FINANCE, is_paused_upon_creation=True, params={"n": Param(1, maximum=31337)}):
    with TaskGroup("pay"):
        EmptyOperator(task_id="bonus")

for dag_id, grants in (("public", None), ("private", FINANCE)):
    with DAG(dag_id, access_control=grants):
        sensor = {"external_dag_id": "wages", "timeout": 0}
        WaitFor(task_id="count", **sensor)
        WaitFor(task_id="problem", external_task_id="pay.bonu", **sensor)
        ExternalTaskSensor(task_id="group", external_task_group_id="pay", **sensor)
        ExternalTaskSensor(task_id="typo", external_task_id="pay.bonu", check_existence=True, **sensor)
        TriggerDagRunOperator(task_id="taken", trigger_dag_id="wages", logical_date=DAY)
        TriggerDagRunOperator(task_id="invalid", trigger_dag_id="wages", conf={"n": 99999})
        TriggerDagRunOperator(task_id="unknown", trigger_dag_id="wage")
"""
#: What each task's log says about `wages`, if all who read the log may see that DAG.
DETAILS = {
    "count": "0 of 1 are done",
    "problem": "pay.bonus",
    "group": "pay.bonus",
    "typo": "pay.bonus",
    "taken": "layoffs",
    "invalid": "31337",
}


def test_a_log_describes_another_dag_only_if_all_its_readers_may_see_that(tmp_path):
    with WindwardInstance(tmp_path) as windward:
        windward.write_dag("d.py", NEIGHBOURS)
        windward.start().wait(lambda: windward.dag("private"))
        windward.run("dags", "trigger", "wages", "-r", "layoffs", "--logical-date", "2024-01-01")
        told = {}
        for dag_id in ("public", "private"):
            windward.run("dags", "trigger", dag_id)
            windward.wait_for_runs(dag_id)
            told[dag_id] = {task_id for task_id, text in DETAILS.items() if text in windward.log(dag_id, task_id)}

        assert told == {"public": set(), "private": set(DETAILS)}
        assert ["is paused" in windward.log(dag_id, "taken") for dag_id in told] == [False, True]
        assert "wages" not in windward.log("public", "unknown")
