"""A retry takes up the job of the attempt before, unless that job failed or the operator is not durable."""

from datetime import datetime, timedelta

import probe
from airflow.sdk import DAG, BaseOperator, ResumableJobMixin


class Remote(ResumableJobMixin, BaseOperator):
    def __init__(self, *, status, **kwargs):
        super().__init__(**kwargs)
        self.status = status

    def execute(self, context):
        probe.record(self.task_id, ["returned", self.execute_resumable(context)])

    def submit_job(self, context):
        probe.record(self.task_id, "submit")
        return f"job-{context['ti'].try_number}"

    def get_job_status(self, external_id, context):
        probe.record(self.task_id, ["status", external_id])
        return self.status

    def is_job_active(self, status):
        return status == "busy"

    def is_job_succeeded(self, status):
        return status == "done"

    def poll_until_complete(self, external_id, context):
        probe.record(self.task_id, ["poll", external_id])
        if context["ti"].try_number == 1:
            raise ConnectionError("on purpose")

    def get_job_result(self, external_id, context):
        return f"result of {external_id}"


defaults = {"retries": 1, "retry_delay": timedelta(0)}
with DAG("a3_resumable", start_date=datetime(2024, 1, 1), schedule="@once", default_args=defaults):
    for status in ("busy", "done", "broken"):
        Remote(task_id=status, status=status)
    Remote(task_id="not_durable", status="busy", durable=False)
