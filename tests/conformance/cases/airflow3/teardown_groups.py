"""Edges from a group bypass its teardown, context managers wire the scope, and on_failure_fail_dagrun counts it."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, TaskGroup, setup, teardown


def step(name, code=0, **kwargs):
    return BashOperator(task_id=name, bash_command=f"exit {code}", **kwargs)


with DAG("a3_teardown_in_group", start_date=datetime(2024, 1, 1), schedule="@once") as grouped:
    with TaskGroup("group") as group:
        create = step("create")
        create >> step("work") >> step("remove", 1).as_teardown(setups=create)
    group >> step("after")

with DAG("a3_teardown_fails_run", start_date=datetime(2024, 1, 1), schedule="@once") as decorated:

    @setup
    def open_cluster():
        return "cluster-1"

    @teardown(on_failure_fail_dagrun=True)
    def close_cluster(name):
        probe.record("closing", name)
        raise ValueError("stuck")

    with close_cluster(open_cluster()):
        EmptyOperator(task_id="first") >> EmptyOperator(task_id="second")
        EmptyOperator(task_id="loose")

with DAG("a3_teardown_nested", schedule=None) as nested:
    earlier = step("earlier")
    with step("outer_down").as_teardown(setups=step("outer_up")) as scope:
        scope.add_task(earlier)
        with step("inner_down").as_teardown(setups=step("inner_up")):
            step("work")

for graph in (grouped, decorated, nested):
    probe.edges(graph)
probe.parsed("roles", {t.task_id: [t.is_setup, t.is_teardown, t.trigger_rule] for t in decorated.tasks})
