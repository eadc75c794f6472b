"""A BaseBranchOperator subclass, @task.branch with and without do_xcom_push, and a choice of the wrong type."""

from datetime import datetime

from airflow.providers.standard.operators.branch import BaseBranchOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task


class Choose(BaseBranchOperator):
    def choose_branch(self, context):
        return ["a"] if context["ds"] == "2024-01-01" else "b"


with DAG("a3_branch_kinds", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task.branch
    def pick(choice):
        return choice

    branches = [
        Choose(task_id="subclass"),
        pick.override(task_id="decorated")("c"),
        pick.override(task_id="no_push", do_xcom_push=False)("e"),
        pick.override(task_id="number")(3),
    ]
    for branch, names in zip(branches, ("ab", "cd", "ef", "g"), strict=True):
        branch >> [EmptyOperator(task_id=name) for name in names]
