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
