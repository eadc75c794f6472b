"""ExternalTaskSensor on groups, several tasks, several dates, skipped and failed states, and deferred."""

from datetime import datetime, timedelta

from airflow import DAG
from airflow.operators.bash import BashOperator
from airflow.operators.empty import EmptyOperator
from airflow.sensors.external_task import ExternalTaskSensor
from airflow.utils.task_group import TaskGroup


def step(name, code=0, **kwargs):
    return BashOperator(task_id=name, bash_command=f"exit {code}", **kwargs)


def sensor(name, **kwargs):
    return ExternalTaskSensor(
        task_id=name, **{"external_dag_id": "a2_variants_source", "poke_interval": 2, "timeout": 900} | kwargs
    )


def both_days(logical_date):
    return [logical_date, logical_date + timedelta(days=1)]


with DAG(
    "a2_variants_source",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 2),
    schedule="@daily",
    catchup=True,
):
    with TaskGroup("group"):
        EmptyOperator(task_id="a") >> EmptyOperator(task_id="b")
    step("skips", 99)
    step("fails", "{{ 1 if ds == '2024-01-01' else 0 }}") >> EmptyOperator(task_id="end", trigger_rule="all_done")

with DAG(
    "a2_variants_waiter",
    start_date=datetime(2024, 1, 1),
    end_date=datetime(2024, 1, 1),
    schedule="@daily",
    catchup=True,
):
    sensor("both_runs", execution_date_fn=both_days) >> [
        sensor("group", external_task_group_id="group"),
        sensor("several", external_task_ids=["group.a", "end"]),
        sensor("several_one_short", external_task_ids=["group.a", "skips"], timeout=0),
        sensor("several_one_failed", external_task_ids=["group.a", "fails"], failed_states=["failed"]),
        sensor("skipped_states", external_task_id="skips", skipped_states=["skipped"]),
        sensor("failed_softly", external_task_id="fails", failed_states=["failed"], soft_fail=True),
        sensor("next_day", external_task_id="fails", execution_date_fn=lambda day, **context: day + timedelta(days=1)),
        sensor("deferred", external_task_id="end", deferrable=True),
        sensor("no_such_task", external_task_id="nope", check_existence=True),
        sensor("no_such_dag", external_dag_id="a2_variants_nope", check_existence=True),
    ]
