"""Branches, short circuits, setups and teardowns in and around a loop."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task, task_group


@task
def visit(name, *, loop):
    probe.record(name, loop.index)


with DAG("a3_loop_branches", start_date=datetime(2024, 1, 1), schedule="@once") as dag:

    @task_group
    def alternate():
        @task.branch
        def pick(*, loop):
            return "alternate.odd" if loop.index % 2 else "alternate.even"

        sides = [visit.override(task_id=name)(name) for name in ("odd", "even")]
        pick() >> sides >> EmptyOperator(task_id="join", trigger_rule="none_failed_min_one_success")

    alternate.loop(max_iterations=3)

    @task_group
    def cut():
        @task.short_circuit
        def go_on(*, loop):
            return loop.index < 2

        go_on() >> visit("before the cut")

    cut.loop(max_iterations=3) >> EmptyOperator(task_id="after_cut", trigger_rule="all_done")

    @task.branch
    def outside():
        return "partly.chosen"

    @task_group
    def partly(branch):
        sides = [visit.override(task_id=name)(name) for name in ("chosen", "unchosen")]
        branch >> sides >> EmptyOperator(task_id="join", trigger_rule="none_failed")

    partly.partial(branch=outside()).loop(max_iterations=2)
    probe.edges(dag)

with DAG("a3_loop_teardown", start_date=datetime(2024, 1, 1), schedule="@once") as with_teardown:

    @task
    def create(*, loop):
        return f"resource {loop.index}"

    @task
    def delete(resource, *, loop):
        probe.record(f"deleted in {loop.index}", resource)

    @task_group
    def work():
        resource = create()
        resource >> visit("work") >> delete(resource).as_teardown(setups=resource)

    start, stop = EmptyOperator(task_id="start"), EmptyOperator(task_id="stop")
    start >> work.loop(max_iterations=2) >> stop.as_teardown(setups=start)
    probe.edges(with_teardown)
