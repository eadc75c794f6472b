"""One index of a mapped group runs to its end, through a nested plain group, while another has not finished a step."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task, task_group
from airflow.utils.task_group import TaskGroup


@task
def give(value):
    return value


@task
def show(value, ti=None):
    probe.record(ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]", value)


with DAG("a2_mapping_group_depth_first", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def first(n, shared):
        if n == 1:
            probe.wait_for("other index done")
        return f"{shared}{n}"

    @task
    def last(value, ti=None):
        probe.record("order", [ti.map_index, value])
        probe.record(f"pull[{ti.map_index}]", ti.xcom_pull(task_ids="each.first"))
        probe.count("other index done")
        return value.upper()

    outside = give.override(task_id="outside")("x")

    @task_group
    def each(n, shared):
        value = first(n, shared)
        with TaskGroup("plain"):
            return last(value)

    show(each.partial(shared=outside).expand(n=give([1, 2])))
