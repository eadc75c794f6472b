"""A branch can name a task group, needs full ids inside one, and skips through nested branches and joins."""

from datetime import datetime

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.python import BranchPythonOperator
from airflow.sdk import DAG, TaskGroup


def branch(name, choice, **kwargs):
    return BranchPythonOperator(task_id=name, python_callable=lambda: choice, **kwargs)


def empty(name, rule="all_success"):
    return EmptyOperator(task_id=name, trigger_rule=rule)


with DAG("a3_branch_to_group", start_date=datetime(2024, 1, 1), schedule="@once"):
    with TaskGroup("chosen") as chosen:
        [empty("a"), empty("b")] >> empty("c")
    with TaskGroup("other") as other:
        empty("a") >> empty("b")
    branch("pick", "chosen") >> [chosen, other] >> empty("join", "none_failed_min_one_success")
    with TaskGroup("inside"):
        branch("short_id", "a") >> empty("a")
        branch("full_id", "inside.b") >> [empty("b"), empty("c")]

with DAG("a3_branch_nested", start_date=datetime(2024, 1, 1), schedule="@once"):
    taken, dropped = branch("taken", ("a",)), branch("dropped", "c")
    branch("outer", "taken") >> [taken, dropped, empty("tolerant_child", "all_done")]
    taken >> [empty("a"), empty("b")] >> empty("taken_join", "none_failed_min_one_success")
    ends = dropped >> [empty("c"), empty("d")]
    ends >> empty("skipped_join", "none_failed_min_one_success")
    ends >> empty("tolerant_join", "none_failed")
    branch("to_grandchild", "grandchild") >> empty("child") >> empty("grandchild")
    branch("empty_list", []) >> empty("unchosen")
