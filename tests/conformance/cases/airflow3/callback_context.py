"""Callbacks see the task's state, rendered fields and XComs, and one that raises changes nothing."""

from datetime import datetime, timedelta

import probe
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowSkipException


def note(event):
    def callback(context):
        ti, error = context["ti"], context.get("exception")
        seen = {
            "event": event,
            "state": ti.state,
            "ended": ti.end_date is not None,
            "error": error and str(error),
            "rendered": context["task"].op_args[1],
            "xcom": ti.xcom_pull(task_ids=ti.task_id, key="mark"),
        }
        probe.record(ti.task_id, seen)

    return callback


def explode(context):
    raise RuntimeError("callback broke")


def on_dag(context):
    run = context["dag_run"]
    probe.record("dag", [run.state, context["reason"], context["ds"], context["params"]["p"], "exception" in context])


CALLBACKS = {f"on_{event}_callback": note(event) for event in ("execute", "success", "retry", "failure", "skipped")}

with DAG(
    "a3_callback_context",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    default_args=CALLBACKS,
    params={"p": 1},
    on_failure_callback=[explode, on_dag],
):

    @task
    def work(error, day, ti=None):
        ti.xcom_push("mark", ti.try_number)
        if error:
            raise {"skip": AirflowSkipException, "fail": ValueError}[error]("on purpose")

    work.override(task_id="succeeds")(None, "{{ ds }}")
    work.override(task_id="skips", on_success_callback=None)("skip", "{{ ds }}")
    failed = work.override(task_id="fails", retries=1, retry_delay=timedelta(seconds=10))("fail", "{{ ds }}")
    failed >> work.override(task_id="never_runs")(None, "{{ ds }}")
    work.override(
        task_id="broken_callbacks",
        on_execute_callback=explode,
        on_success_callback=[explode, note("after a broken one")],
    )(None, "{{ ds }}")
