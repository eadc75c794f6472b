"""A strategy of one's own, as an instance or a path, decides which ready task goes first."""

# trigger: a3_priority_strategy --run-id once --logical-date 2024-02-01T00:00:00+00:00
import probe
from a3_strategies import ByName
from airflow.sdk import DAG
from airflow.sdk import task

with DAG("a3_priority_strategy", max_active_tasks=1):

    @task
    def note(ti=None):
        probe.record("order", ti.task_id)

    note.override(task_id="low", weight_rule=ByName())()
    note.override(task_id="plain", priority_weight=10)()
    note.override(task_id="middle", weight_rule="a3_strategies.ByName")()
    note.override(task_id="high", weight_rule=ByName())()
