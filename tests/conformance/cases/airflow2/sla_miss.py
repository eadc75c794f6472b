"""sla_miss_callback fires while the late task is still unfinished."""

from datetime import datetime, timedelta

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.operators.empty import EmptyOperator


def on_miss(dag, task_list, blocking_task_list, slas, blocking_tis):
    probe.record("missed", [dag.dag_id, sorted({sla.task_id for sla in slas})], once=True)
    probe.count("missed")


with DAG(
    "a2_sla_miss",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 2),
    schedule="@daily",
    catchup=True,
    max_active_runs=1,
    sla_miss_callback=on_miss,
):

    @task(sla=timedelta(seconds=1))
    def late(ds=None):
        if ds == "2024-01-02":
            probe.wait_for("missed")

    late() >> EmptyOperator(task_id="no_sla")
