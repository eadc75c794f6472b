"""How a loop ends when its limit is reached, or when a task in it fails, retries or is skipped."""

from datetime import datetime, timedelta

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task, task_group
from airflow.sdk.exceptions import AirflowSkipException


@task
def step(error=None, *, loop):
    if error and loop.index == 2:
        raise {"fail": ValueError, "skip": AirflowSkipException}[error]("second iteration")


@task_group
def body(error=None):
    step(error)


def followed(group):
    rules = ("all_success", "one_success", "one_failed", "all_done", "none_failed")
    group >> [EmptyOperator(task_id=f"{group.group_id}_{rule}", trigger_rule=rule) for rule in rules]


with DAG("a3_loop_endings", start_date=datetime(2024, 1, 1), schedule="@once"):
    followed(body.override(group_id="limit").loop(max_iterations=2, until=lambda: False))
    followed(body.override(group_id="fails").partial(error="fail").loop(max_iterations=3))
    followed(body.override(group_id="skips").partial(error="skip").loop(max_iterations=3))
    followed(body.override(group_id="truthy").loop(max_iterations=3, until=lambda: 1))

with DAG(
    "a3_loop_retries",
    start_date=datetime(2024, 1, 1),
    schedule="@once",
    default_args={"retries": 1, "retry_delay": timedelta(0)},
):

    def on_success(context):
        probe.record("callback", [context["loop"].index, context["ti"].map_index], once=True)

    @task(on_success_callback=on_success)
    def flaky(*, loop, ti):
        probe.record("tries", [loop.index, ti.try_number, loop.previous])
        if ti.try_number == 1:
            raise ValueError("first try")
        return loop.index

    def never(loop, ti):
        probe.record("gate tries", [loop.index, ti.try_number])
        if loop.index == 1 and ti.try_number == 1:
            raise ValueError("first try")
        return False

    @task_group
    def retried():
        flaky()

    retried.loop(max_iterations=2, until=never)
