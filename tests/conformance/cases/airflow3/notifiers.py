"""A BaseNotifier renders its template_fields with the DAG's macros, as a task callback and as a DAG callback."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, BaseNotifier, task


class Note(BaseNotifier):
    template_fields = ("message",)

    def __init__(self, key, message):
        super().__init__()
        self.key, self.message, self.raw = key, message, message

    def notify(self, context):
        probe.record(self.key, [self.message, self.raw])


with DAG(
    "a3_notifiers",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    user_defined_macros={"team": "data"},
    on_failure_callback=Note("dag", "{{ dag.dag_id }} {{ run_id }} {{ reason }}"),
):
    BashOperator(
        task_id="good",
        bash_command="true",
        on_success_callback=[Note("good", "{{ ti.task_id }} {{ ds }}"), Note("good", "{{ team }}")],
    )

    @task(on_failure_callback=Note("bad", "{{ task.task_id }}: {{ exception }}"))
    def bad():
        raise ValueError("on purpose")

    bad()
