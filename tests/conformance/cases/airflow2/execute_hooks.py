"""The order of pre_execute, execute, post_execute and on_kill, and what raising in the hooks does."""

import time
from datetime import datetime, timedelta

import probe
from airflow import DAG
from airflow.exceptions import AirflowSkipException
from airflow.models import BaseOperator
from airflow.operators.empty import EmptyOperator


class Traced(BaseOperator):
    template_fields = ("day",)

    def __init__(self, *, nap=0, day="{{ ds }}", **kwargs):
        super().__init__(**kwargs)
        self.nap, self.day = nap, day

    def execute(self, context):
        probe.record(self.task_id, "execute")
        time.sleep(self.nap)
        return "result"

    def on_kill(self):
        probe.record(self.task_id, "on_kill")


class Overriding(Traced):
    def pre_execute(self, context):
        probe.record(self.task_id, ["pre method", self.day])

    def post_execute(self, context, result=None):
        probe.record(self.task_id, ["post method", result, context["ti"].xcom_pull(task_ids=self.task_id)])


def note(event):
    return lambda context, *result: probe.record(context["ti"].task_id, [event, *result])


def raises(error):
    def hook(*args):
        raise error("from a hook")

    return hook


CALLBACKS = {f"on_{event}_callback": note(event) for event in ("execute", "success", "failure", "skipped")}

with DAG("a2_execute_hooks", start_date=datetime(2024, 1, 1), schedule="@once", default_args=CALLBACKS):
    Overriding(task_id="methods")
    Traced(task_id="arguments", pre_execute=note("pre"), post_execute=note("post"))
    Traced(task_id="pre_skips", pre_execute=raises(AirflowSkipException), on_success_callback=None)
    Traced(task_id="pre_fails", pre_execute=raises(ValueError))
    Traced(task_id="post_fails", post_execute=raises(ValueError))
    Traced(task_id="bad_template", day="{{ nope }}")
    Overriding(task_id="times_out", nap=120, execution_timeout=timedelta(seconds=5))
    EmptyOperator(task_id="empty_with_callbacks")
