"""Trigger rules inside a mapped group look at their own index, and those outside look at every index."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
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


@task
def show(value, ti=None):
    probe.record(ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]", value)


with DAG("a3_mapping_group_rules", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task_group
    def each(what):
        work = act(what)
        for rule in ("one_failed", "all_done", "none_failed"):
            work >> EmptyOperator(task_id=rule, trigger_rule=rule)
        return work

    work = each.expand(what=["ok", "fail", "skip", "fine"])
    work >> EmptyOperator(task_id="outside_watcher", trigger_rule="one_failed")
    show.override(task_id="outside_collector", trigger_rule="all_done")(work)

with DAG("a3_mapping_group_dynamic_rules", start_date=datetime(2024, 1, 1), schedule="@once"):
    each.expand(what=give(["ok", "fail"]))
