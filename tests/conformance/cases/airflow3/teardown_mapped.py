"""Mapped setups and teardowns, alone and inside a mapped group, where one setup index fails."""

from datetime import datetime

from airflow.sdk import DAG, task, task_group
from airflow.sdk.exceptions import AirflowSkipException


@task
def act(what):
    if what == "skip":
        raise AirflowSkipException("asked to skip")
    if what == "fail":
        raise ValueError("asked to fail")
    return what


@task
def give(value):
    return value


with DAG("a3_teardown_mapped", start_date=datetime(2024, 1, 1), schedule="@once"):
    create = act.override(task_id="create").expand(what=["ok", "fail"])
    remove = give.override(task_id="remove").expand(value=[1, 2])
    create >> give.override(task_id="work")(1) >> remove.as_teardown(setups=create)

    @task_group
    def each(what):
        create = act.override(task_id="create")(what)
        create >> give.override(task_id="work")(1) >> give.override(task_id="remove")(1).as_teardown(setups=create)

    each.expand(what=["ok", "fail", "skip"])
