"""A scheduled DAG with a Param that has no default is an import error."""

from datetime import datetime

from airflow import DAG
from airflow.models.param import Param
from airflow.operators.empty import EmptyOperator

with DAG(
    "a2_error_required_param", start_date=datetime(2024, 1, 1), schedule="@once", params={"name": Param(type="string")}
):
    EmptyOperator(task_id="a")
