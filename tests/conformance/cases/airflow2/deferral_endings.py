"""A trigger that raises, says nothing, outlasts a timeout or ends the task itself."""

from datetime import datetime, timedelta

import probe
from a2_ending_triggers import EndingTrigger
from airflow import DAG
from airflow.decorators import task
from airflow.models import BaseOperator
from airflow.operators.empty import EmptyOperator


class Waits(BaseOperator):
    def __init__(self, *, ending, patience=None, **kwargs):
        super().__init__(**kwargs)
        self.ending, self.patience = ending, patience

    def execute(self, context):
        probe.record(self.task_id, ["execute", context["ti"].try_number])
        self.defer(trigger=EndingTrigger(self.ending), method_name="resume", timeout=self.patience)

    def resume(self, context, event):
        probe.record(self.task_id, ["resume", event])


RETRY = {"retries": 1, "retry_delay": timedelta(seconds=5)}

with DAG("a2_deferral_endings", start_date=datetime(2024, 1, 1), schedule="@once"):
    Waits(task_id="raises", ending="raise", **RETRY)
    Waits(task_id="silent", ending="silent")
    Waits(task_id="two_events", ending="two")
    Waits(task_id="defer_timeout", ending="late", patience=timedelta(seconds=2), **RETRY)
    Waits(task_id="execution_timeout", ending="late", execution_timeout=timedelta(seconds=15))
    Waits(task_id="ends_failed", ending="failed")
    Waits(task_id="ends_skipped", ending="skipped") >> EmptyOperator(task_id="after_skipped")

    @task
    def read(ti=None):
        probe.record("xcom from the trigger", ti.xcom_pull("ends_success", key="rows"))

    Waits(task_id="ends_success", ending="success") >> read()
