"""What a library needs that builds DAGs from a specification, as gusty and Cosmos do."""

import inspect
import runpy
from datetime import UTC, datetime

import pytest
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.http.operators.http import HttpOperator
from airflow.providers.standard.operators.python import PythonVirtualenvOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor

from windward import DAG


def accepted(cls, spec):
    """Return the part of a specification that the constructor's signature names."""
    return {name: value for name, value in spec.items() if name in inspect.signature(cls.__init__).parameters}


def test_a_dag_s_signature_names_the_arguments_of_airflow_2(airflow2):
    spec = {"dag_id": "d", "schedule_interval": "0 * * * *", "concurrency": 3, "fail_stop": True, "latest_only": True}

    dag = DAG(start_date=datetime(2024, 1, 1), **accepted(DAG, spec))

    assert (dag.schedule_interval, dag.max_active_tasks, dag.fail_fast) == ("0 * * * *", 3, True)


@pytest.mark.parametrize(
    ("operator", "spec"),
    [
        (SQLExecuteQueryOperator, {"sql": "select 1", "conn_id": "warehouse"}),
        (HttpOperator, {"http_conn_id": "site", "headers": {"a": "b"}}),
        (PythonVirtualenvOperator, {"python_callable": accepted, "op_kwargs": {"a": 1}}),
        (ExternalTaskSensor, {"external_dag_id": "other"}),
        (TimeDeltaSensor, {"deferrable": True}),
    ],
)
def test_an_operator_s_signature_names_the_arguments_that_airflow_s_does(operator, spec):
    assert accepted(operator, spec | {"retries": 1, "soft_fail": True}) == spec


def test_what_a_library_makes_is_located_at_the_line_that_called_it(airflow3, tmp_path):
    library = tmp_path / "site-packages/generator.py"
    library.parent.mkdir()
    library.write_text(
        "from windward import DAG, EmptyOperator\n"
        "def build(): return EmptyOperator(task_id='a', dag=DAG('d'))\n"
        "own = build()\n"
    )
    names = runpy.run_path(str(library))

    task, line = names["build"](), inspect.currentframe().f_lineno

    assert task.defined_at == task.dag.defined_at == (__file__, line)
    assert names["own"].defined_at == (str(library), 2)


def test_a_start_date_that_default_args_give_as_text_is_the_dag_s_too(airflow2):
    assert DAG("d", default_args={"start_date": "2025-07-14"}).start_date == datetime(2025, 7, 14, tzinfo=UTC)
    assert DAG("d", default_args={"start_date": datetime(2025, 7, 14)}).start_date is None
