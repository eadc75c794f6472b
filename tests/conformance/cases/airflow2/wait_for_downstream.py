"""wait_for_downstream waits for the previous run's direct children, but not for its grandchildren."""

import time
from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task

with DAG(
    "a2_wait_for_downstream",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 2),
    schedule="@daily",
    catchup=True,
):

    @task(wait_for_downstream=True)
    def head(ds=None):
        probe.record("order", f"head {ds}")
        probe.count("heads")

    @task
    def child(ds=None):
        if ds == "2024-01-01":
            time.sleep(8)
        probe.record("order", f"child {ds}")

    @task
    def grandchild():
        probe.wait_for("heads", 2)

    head() >> child() >> grandchild()
