"""@task.external_python gets rendered arguments but no globals, and can skip by exit code or branch."""

import sys
from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.operators.empty import EmptyOperator


@task
def show(value, ti=None):
    probe.record(ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]", value)


OUTSIDE = 1

with DAG(
    "a2_external_python", start_date=datetime(2024, 1, 1), schedule="@once", default_args={"expect_airflow": False}
):

    @task.external_python(python=sys.executable)
    def compute(n, day):
        import math

        return {"root": math.isqrt(n), "day": day, "sees globals": "OUTSIDE" in globals()}

    @task.external_python(python=sys.executable, skip_on_exit_code=7)
    def leave(code):
        raise SystemExit(code)

    @task.branch_external_python(python=sys.executable)
    def pick():
        return "left"

    show(compute(17, day="{{ ds }}"))
    leave.override(task_id="skips")(7)
    leave.override(task_id="fails")(8)
    pick() >> [EmptyOperator(task_id="left"), EmptyOperator(task_id="right")]
