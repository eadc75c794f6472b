"""Its file is deleted once it has run."""

from datetime import UTC, datetime

from airflow import DAG
from airflow.operators.empty import EmptyOperator

with DAG("retired", schedule="@once", start_date=datetime(2024, 1, 1, tzinfo=UTC)):
    EmptyOperator(task_id="first") >> EmptyOperator(task_id="second")
