"""Mapped tasks and mapped groups on the dropped side of a branch or a short circuit, and the joins after them."""

from datetime import datetime

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.python import BranchPythonOperator, ShortCircuitOperator
from airflow.sdk import DAG, task, task_group


@task
def give(value):
    return value


@task_group
def each(n):
    give.override(task_id="second")(give.override(task_id="first")(n))


with DAG("a3_mapping_after_branch", start_date=datetime(2024, 1, 1), schedule="@once"):
    source = give.override(task_id="source")([1, 2])
    pick = BranchPythonOperator(task_id="pick", python_callable=lambda: "chosen")
    sides = [
        give.override(task_id="chosen").expand(value=source),
        give.override(task_id="dropped_dynamic").expand(value=source),
        each.expand(n=source),
    ]
    join = EmptyOperator(task_id="join", trigger_rule="none_failed_min_one_success")
    source >> pick
    sides.append(give.override(task_id="dropped_literal").expand(value=[1, 2]))
    for side in sides:
        pick >> side >> join
    gate = ShortCircuitOperator(task_id="gate", python_callable=lambda: False)
    gate >> give.override(task_id="gated").expand(value=[1, 2]) >> EmptyOperator(task_id="end", trigger_rule="all_done")
