"""A teardown needs one successful setup or none at all, and work needs its indirect setups whatever its rule."""

from datetime import datetime

from airflow import DAG
from airflow.operators.bash import BashOperator
from airflow.utils.task_group import TaskGroup


def step(name, code=0, **kwargs):
    return BashOperator(task_id=name, bash_command=f"exit {code}", **kwargs)


with DAG("a2_teardown_setups", start_date=datetime(2024, 1, 1), schedule="@once"):
    with TaskGroup("two"):
        setups = [step("good"), step("bad", 1)]
        setups >> step("work") >> step("remove").as_teardown(setups=setups)
    with TaskGroup("none"):
        step("work", 1) >> step("remove").as_teardown()
    for name, code in (("indirect_failed", 1), ("indirect_skipped", 99)):
        with TaskGroup(name):
            create = step("create", code)
            (
                create
                >> step("work")
                >> step("tolerant", trigger_rule="all_done")
                >> step("remove").as_teardown(setups=create)
                >> step("beyond", trigger_rule="all_done")
            )
