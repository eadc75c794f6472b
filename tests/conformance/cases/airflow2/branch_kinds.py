"""A BaseBranchOperator subclass, @task.branch with and without do_xcom_push, and a choice of the wrong type."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.operators.branch import BaseBranchOperator
from airflow.operators.empty import EmptyOperator


class Choose(BaseBranchOperator):
    def choose_branch(self, context):
        return ["a"] if context["ds"] == "2024-01-01" else "b"


with DAG("a2_branch_kinds", start_date=datetime(2024, 1, 1), schedule="@once") as graph:

    @task.branch
    def pick(choice):
        return choice

    @task(trigger_rule="all_done")
    def report(ti=None):
        for name in ("subclass", "decorated", "no_push"):
            probe.record(name, ti.xcom_pull(task_ids=name))

    branches = [
        Choose(task_id="subclass"),
        pick.override(task_id="decorated")("c"),
        pick.override(task_id="no_push", do_xcom_push=False)("e"),
        pick.override(task_id="number")(3),
    ]
    for branch, names in zip(branches, ("ab", "cd", "ef", "g"), strict=True):
        branch >> [EmptyOperator(task_id=name) for name in names]
    [graph.get_task(name) for name in "aceg"] >> report()
