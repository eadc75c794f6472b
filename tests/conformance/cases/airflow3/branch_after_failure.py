"""A task that a branch or a short circuit leaves out is skipped, even if another parent failed first."""

from datetime import datetime

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task


@task
def fail():
    raise ValueError("asked to fail")


@task.branch(trigger_rule="all_done")
def pick():
    return "chosen"


@task.short_circuit(trigger_rule="all_done")
def gate():
    return False


with DAG("a3_branch_after_failure", start_date=datetime(2024, 1, 1), schedule="@once"):
    failed, picked, gated = fail(), pick(), gate()
    failed >> [picked, gated]
    picked >> EmptyOperator(task_id="chosen")
    [failed, picked] >> EmptyOperator(task_id="dropped")
    [failed, gated] >> EmptyOperator(task_id="gated")
