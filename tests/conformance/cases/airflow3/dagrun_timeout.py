"""A run past dagrun_timeout fails, its waiting sensor is skipped, and the DAG's failure callback says why."""

from datetime import datetime, timedelta

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.sdk import DAG


def on_failure(context):
    probe.record("reason", context["reason"])


with DAG(
    "a3_dagrun_timeout",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    dagrun_timeout=timedelta(seconds=20),
    on_failure_callback=on_failure,
):
    waits = PythonSensor(task_id="waits", python_callable=lambda: False, mode="reschedule", poke_interval=600)
    held = EmptyOperator(task_id="never_ready")
    waits >> held >> EmptyOperator(task_id="clean_up", trigger_rule="all_done")
