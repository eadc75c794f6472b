"""Awkward text, on each database and in the C locale."""

import pytest

from support import databases
from support.databases import MYSQL, POSTGRES, URL_VARIABLE
from support.instance import WindwardInstance
from support.web_client import WebClient, create_user

pytestmark = pytest.mark.drill

DAGS = r"""
VALUE = {"nan": float("nan"), "nul": "a\0b", "emoji": "🚚", "\0🚚": [float("-inf"), "\ud800"]}

with DAG("일별_매출"):
    @task(task_id="집계")
    def make():
        os.write(1, "안녕 ".encode() + b"\xff\xfe\0 end\n")
        return VALUE

    task(lambda value: note("same", ascii(value) == ascii(VALUE)), task_id="use")(make())

for name in ("Load", "load"):
    with DAG(name):
        for task_id in ("Load", "load"):
            task(lambda ti: f"{ti.dag_id}.{ti.task_id}", task_id=task_id)()
"""
SAVED = "{head}from airflow.sdk import DAG, task\r\nwith DAG({name!r}):\r\n    task(lambda: '매출', task_id='a')()\r\n"
ENCODINGS = {"utf-8-sig": "", "cp949": "# coding: cp949\r\n"}

SQLITE = pytest.param("sqlite", marks=pytest.mark.xdist_group("text"))


@pytest.fixture(scope="module", params=[SQLITE, POSTGRES, MYSQL])
def windward(request, tmp_path_factory):
    settings = {"LANG": "C", "LC_ALL": "C", URL_VARIABLE: databases.fresh(request.param)}
    with WindwardInstance(tmp_path_factory.mktemp("text"), **settings) as instance:
        instance.write_dag("매출.py", DAGS)
        for name, head in ENCODINGS.items():
            instance.write(f"{name}.py", SAVED.format(head=head, name=name).encode(name))
        instance.start()
        yield instance


@pytest.fixture(scope="module")
def admin(windward):
    admin, dag_ids = (
        WebClient(windward, create_user(windward, "root", "Admin")),
        ["일별_매출", "Load", "load", *ENCODINGS],
    )
    for dag_id in dag_ids:
        windward.wait(lambda dag_id=dag_id: windward.dag(dag_id))
        admin.post(f"dags/{dag_id}/dagRuns", {"dag_run_id": "하나"})
    assert [windward.wait_for_runs(dag_id)[0].state for dag_id in dag_ids] == ["success"] * len(dag_ids)
    return admin


def result(admin, dag_id, task_id):
    return admin.get(f"dags/{dag_id}/dagRuns/하나/taskInstances/{task_id}/xcomEntries/return_value")["value"]


def test_nan_nul_and_an_emoji_reach_the_next_task_as_they_were(windward, admin):
    shown = result(admin, "일별_매출", "집계")

    assert windward.notes("same") == ["True"]
    assert shown == {"nan": "nan", "nul": "a\0b", "emoji": "🚚", "\0🚚": ["-inf", "\\ud800"]}


def test_ids_that_differ_only_in_case_stay_apart(admin):
    pairs = [(dag_id, task_id) for dag_id in ("Load", "load") for task_id in ("Load", "load")]

    assert [result(admin, *pair) for pair in pairs] == [".".join(pair) for pair in pairs]


def test_korean_ids_work_in_addresses_logs_and_metrics_and_bad_bytes_are_replaced(admin):
    log = admin.get("dags/일별_매출/dagRuns/하나/taskInstances/집계/logs/1")["content"]

    assert "안녕 \ufffd\ufffd\0 end" in [line["event"] for line in log]
    assert "안녕" in admin.send("GET", "/dags/일별_매출/grid?run=하나&task=집계&tab=logs").text
    assert 'windward_dag_paused{dag_id="일별_매출"} 0' in admin.send("GET", "/metrics").text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_with_a_bom_or_a_coding_line_runs_and_is_shown(admin, encoding):
    assert result(admin, encoding, "a") == "매출"
    assert "lambda: '매출'" in admin.get(f"dagSources/{encoding}")["content"]
    assert "매출" in admin.send("GET", f"/dags/{encoding}/code").text
