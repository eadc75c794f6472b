"""Teardowns after a skipped setup, skipped work, a short circuit and a branch."""

from datetime import datetime

from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.python import BranchPythonOperator, ShortCircuitOperator
from airflow.sdk import DAG, TaskGroup


def step(name, code=0, **kwargs):
    return BashOperator(task_id=name, bash_command=f"exit {code}", **kwargs)


with DAG("a3_teardown_skips", start_date=datetime(2024, 1, 1), schedule="@once"):
    for name, (setup_code, work_code) in {"setup_skips": (99, 0), "work_skips": (0, 99)}.items():
        with TaskGroup(name):
            create = step("create", setup_code)
            create >> step("work", work_code) >> step("remove").as_teardown(setups=create)
    middles = {
        "gate_inside": lambda: ShortCircuitOperator(task_id="gate", python_callable=lambda: False),
        "branch_inside": lambda: BranchPythonOperator(task_id="pick", python_callable=lambda: None),
    }
    for name, middle in middles.items():
        with TaskGroup(name):
            create, decide = step("create"), middle()
            create >> decide
            decide >> [step("work"), step("remove").as_teardown(setups=create)]
    with TaskGroup("gate_before"):
        create = step("create")
        gate = ShortCircuitOperator(task_id="gate", python_callable=lambda: False)
        gate >> create >> step("work") >> step("remove").as_teardown(setups=create)
