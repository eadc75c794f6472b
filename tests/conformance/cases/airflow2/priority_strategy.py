"""A strategy of one's own, as an instance or a path, decides which ready task goes first."""

from datetime import datetime

import probe
from a2_strategies import ByName
from airflow import DAG
from airflow.decorators import task

with DAG("a2_priority_strategy", start_date=datetime(2024, 1, 1), schedule="@once", max_active_tasks=1):

    @task
    def note(ti=None):
        probe.record("order", ti.task_id)

    note.override(task_id="low", weight_rule=ByName())()
    note.override(task_id="plain", priority_weight=10)()
    note.override(task_id="middle", weight_rule="a2_strategies.ByName")()
    note.override(task_id="high", weight_rule=ByName())()
