"""Mapped groups over expand_kwargs, a product, an empty list and a failed source."""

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


@task_group
def pair(a, b="default"):
    show([a, b])


@task_group
def steps(n):
    give(n) >> EmptyOperator(task_id="no_arguments")


with DAG("a3_mapping_group_sources", start_date=datetime(2024, 1, 1), schedule="@once"):
    pair.override(group_id="kwargs").expand_kwargs([{"a": 1, "b": 2}, {"a": 3, "b": "{{ ds }}"}])
    pair.override(group_id="product").expand(b=["x", "y"], a=give.override(task_id="numbers")([1, 2]))
    steps.override(group_id="empty").expand(n=give.override(task_id="nothing")([])) >> EmptyOperator(
        task_id="after_empty", trigger_rule="none_failed"
    )
    steps.override(group_id="blocked").expand(n=act("fail")) >> EmptyOperator(task_id="after_blocked")
