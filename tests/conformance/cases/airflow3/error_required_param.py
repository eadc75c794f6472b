"""A scheduled DAG with a Param that has no default is an import error."""

from datetime import datetime

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Param

with DAG(
    "a3_error_required_param", start_date=datetime(2024, 1, 1), schedule="@once", params={"name": Param(type="string")}
):
    EmptyOperator(task_id="a")
