"""Each instance of a mapped branch decides for that index of a mapped child, even one that expands later."""

from datetime import datetime

from airflow import DAG
from airflow.decorators import task


@task
def give(value):
    return value


@task.branch
def pick(n):
    return "odd" if n % 2 else None


with DAG("a2_mapping_branch_by_index", start_date=datetime(2024, 1, 1), schedule="@once"):
    numbers = give([1, 2])
    pick.expand(n=numbers) >> give.override(task_id="odd").expand(value=numbers)
