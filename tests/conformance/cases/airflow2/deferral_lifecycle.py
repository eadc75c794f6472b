"""Deferring twice, failing after resuming, XComs and rendered fields across a deferral, and a time trigger."""

from datetime import datetime, timedelta

import probe
from a2_lifecycle_triggers import PayloadTrigger
from airflow import DAG
from airflow.decorators import task
from airflow.models import BaseOperator
from airflow.triggers.temporal import TimeDeltaTrigger


class Waits(BaseOperator):
    template_fields = ("day",)

    def __init__(self, *, rounds=1, fail_once=False, day="{{ ds }}", **kwargs):
        super().__init__(**kwargs)
        self.rounds, self.fail_once, self.day = rounds, fail_once, day

    def execute(self, context):
        context["ti"].xcom_push("before", "kept")
        probe.record(self.task_id, ["execute", context["ti"].try_number])
        self.defer(trigger=PayloadTrigger(1), method_name="resume", kwargs={"when": timedelta(hours=1)})

    def resume(self, context, event, when=None):
        ti = context["ti"]
        probe.record(
            self.task_id, ["resume", ti.try_number, event, when, self.day, ti.xcom_pull(self.task_id, key="before")]
        )
        if event < self.rounds:
            self.defer(trigger=PayloadTrigger(event + 1), method_name="resume")
        if self.fail_once and ti.try_number == 1:
            raise ValueError("once")
        return "done"


class Sleeps(BaseOperator):
    def execute(self, context):
        self.defer(trigger=TimeDeltaTrigger(timedelta(seconds=10)), method_name="resume")

    def resume(self, context, event):
        probe.record("time event is a datetime", isinstance(event, datetime))


def note(event):
    return lambda context: probe.record("twice", event)


with DAG("a2_deferral_lifecycle", start_date=datetime(2024, 1, 1), schedule="@once"):
    twice = Waits(task_id="twice", rounds=2, on_execute_callback=note("on_execute"), pre_execute=note("pre_execute"))
    Waits(task_id="retried", fail_once=True, retries=1, retry_delay=timedelta(seconds=5))
    Sleeps(task_id="sleeps")
    task(lambda value: probe.record("result", value), task_id="read")(twice.output)
