"""sys.exit inside a task, a process that dies, an unstorable result, and a timeout that except Exception misses."""

import os
import sys
import time
from datetime import datetime, timedelta

import probe
from airflow import DAG
from airflow.decorators import task

with DAG(
    "a2_task_exits",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    default_args={"retries": 1, "retry_delay": timedelta(seconds=5)},
):

    @task
    def leave(code, ti=None):
        probe.record(ti.task_id, ti.try_number)
        sys.exit(code)

    @task
    def dies(ti=None):
        probe.record("dies", ti.try_number)
        if ti.try_number == 1:
            os._exit(3)

    @task(retries=0)
    def unstorable():
        return object()

    @task(retries=0, execution_timeout=timedelta(seconds=3))
    def catches():
        try:
            time.sleep(120)
        except Exception:
            probe.record("caught the timeout")

    for code in (0, None, 1, "message"):
        leave.override(task_id=f"exit_{code}")(code)
    dies(), unstorable(), catches()
