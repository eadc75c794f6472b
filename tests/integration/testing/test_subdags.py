"""SubDAGs in `dag.test()` and in the test kit."""

from datetime import datetime

import pytest
from airflow.exceptions import AirflowException
from airflow.operators.subdag import SubDagOperator

from windward import DAG, task
from windward.testing import Fail, Kit

FILE = """
from airflow import DAG
from airflow.operators.bash import BashOperator
from airflow.operators.subdag import SubDagOperator

def section(parent):
    dag = DAG(f"{parent}.section", schedule=None)
    BashOperator(task_id="load", bash_command="echo {{ ds }} {{ dag_run.conf.size }}", dag=dag)
    return dag

with DAG("orders", schedule=None):
    SubDagOperator(task_id="section", subdag=section("orders"))
"""


def test_dag_test_runs_nested_subdags(airflow2):
    seen = []
    with DAG("p.outer.inner", schedule=None) as inner:
        task(lambda ds: seen.append(ds), task_id="work")()
    with DAG("p.outer", schedule=None) as outer:
        SubDagOperator(task_id="inner", subdag=inner)
    with DAG("p", schedule=None) as dag:
        SubDagOperator(task_id="outer", subdag=outer)

    assert dag.test(datetime(2024, 3, 1)).state == "success"
    assert seen == ["2024-03-01"]


def test_the_kit_runs_a_subdag_anew_each_time_and_replaces_its_tasks(tmp_path):
    file = tmp_path / "orders.py"
    file.write_text(FILE)
    with Kit() as kit:
        passed = kit.run(file, logical_date="2024-03-01", conf={"size": 2})
        failed = kit.run(file, logical_date="2024-03-01", conf={"size": 2}, replace={"orders.section:load": Fail()})
        replaced = kit.run(file, logical_date="2024-03-01", replace={"section": None})

    assert (passed.state, passed.triggered[0]["load"].result) == ("success", "2024-03-01 2")
    assert "Its failed tasks are: load." in str(failed["section"].error)
    assert (replaced.state, replaced.triggered) == ("success", [])


def test_a_wrong_subdag_is_rejected_with_the_fix(airflow2):
    with DAG("p", schedule=None):
        with pytest.raises(AirflowException, match=r"has the SubDAG 'section'\. Give that the id 'p\.a'"):
            SubDagOperator(task_id="a", subdag=DAG("section", schedule=None))
        with pytest.raises(AirflowException, match="If a function builds the DAG, return it"):
            SubDagOperator(task_id="b", subdag=None)
