"""Mapped tasks and mapped groups in a loop expand again in each iteration."""

from datetime import datetime

import probe
from airflow.sdk import DAG, task, task_group

with DAG("a3_loop_mapped_task", start_date=datetime(2024, 1, 1), schedule="@once") as dag:

    @task
    def choose(*, loop):
        probe.record("previous", loop.previous and list(loop.previous))
        return list(range(loop.index))

    @task
    def scale(item, *, loop, ti):
        return [loop.index, ti.map_index, item]

    @task
    def relay(row):
        return row

    def is_wide(loop, ti):
        probe.record("result", list(loop.result))
        probe.record("pull", ti.xcom_pull("widen.scale"))
        probe.record("pull index 1", ti.xcom_pull("widen.scale", map_indexes=1))
        return len(loop.result) == 3

    @task_group
    def widen():
        relay.expand(row=scale.expand(item=choose()))

    @task
    def after(rows):
        probe.record("after", list(rows))

    widen.loop(max_iterations=4, until=is_wide)
    after(dag.get_task("widen.relay").output)

with DAG("a3_loop_mapped_group", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def letters():
        return ["a", "b"]

    @task
    def repeat(letter, *, loop):
        return letter * loop.index

    @task
    def shout(text):
        return text.upper()

    @task
    def add(number, *, loop):
        return number + loop.index

    @task
    def join(texts, numbers):
        probe.record("joined", [list(texts), list(numbers)])

    @task_group
    def each(letter):
        return shout(repeat(letter))

    @task_group
    def body(given):
        join(each.expand(letter=given), add.expand(number=[10, 20]))

    body.partial(given=letters()).loop(max_iterations=2)

with DAG("a3_loop_mapped_empty", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def remaining(*, loop):
        return [1] if loop.index == 1 else []

    @task_group
    def drain():
        relay.expand(row=remaining())

    drain.loop(max_iterations=3) >> letters()
