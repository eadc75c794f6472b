"""With depends_on_past, every index waits for all indexes of the previous run, however many there were."""

import time
from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task

with DAG(
    "a2_mapping_depends_on_past",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 2),
    schedule="@daily",
    catchup=True,
):

    @task
    def sizes(ds=None):
        if ds == "2024-01-02":
            probe.count("second run began")
            return [0, 1, 2]
        return [0, 1]

    @task(depends_on_past=True)
    def work(n, ds=None):
        if (ds, n) == ("2024-01-01", 1):
            probe.wait_for("second run began")
            time.sleep(8)
        probe.record("order", ds)

    work.expand(n=sizes())
