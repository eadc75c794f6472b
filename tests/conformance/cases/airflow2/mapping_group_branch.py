"""A branch or a short circuit inside a mapped group decides for its own index only."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task, task_group


@task
def give(value):
    return value


with DAG("a2_mapping_group_branch", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task.branch
    def pick(n):
        return "branched.odd" if n % 2 else "branched.even"

    @task.short_circuit
    def gate(n):
        return n % 2

    @task_group
    def branched(n):
        sides = [give.override(task_id=name)(n) for name in ("odd", "even")]
        pick(n) >> sides >> give.override(task_id="join", trigger_rule="none_failed_min_one_success")(n)

    @task_group
    def gated(n):
        gate(n) >> give.override(task_id="first")(n) >> give.override(task_id="second")(n)

    branched.expand(n=[1, 2])
    gated.expand(n=[1, 2])
