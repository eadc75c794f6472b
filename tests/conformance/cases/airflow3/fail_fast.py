"""The first failure fails running tasks and skips those not started, but a teardown still runs."""

import time
from datetime import datetime

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task

with DAG("a3_fail_fast", start_date=datetime(2024, 1, 1), schedule="@once", fail_fast=True):

    @task
    def slow():
        probe.count("slow began")
        time.sleep(400)
        probe.record("slow finished")

    @task(priority_weight=100)  # must get a slot while slow is still asleep
    def breaks():
        probe.wait_for("slow began")
        raise ValueError("on purpose")

    create, running = BashOperator(task_id="create", bash_command="true"), slow()
    create >> [running, breaks()]
    (
        running
        >> EmptyOperator(task_id="not_started")
        >> BashOperator(task_id="remove", bash_command="true").as_teardown(setups=create)
    )
