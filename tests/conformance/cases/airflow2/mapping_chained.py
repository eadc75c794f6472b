"""Mapping over a mapped task leaves out indexes that gave nothing; maps of one; reading the collected sequence."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.exceptions import AirflowSkipException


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


with DAG("a2_mapping_chained", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def inspect(values):
        probe.record("sequence", [len(values), values[0], values[-1], list(values[1:]), "b" in values, bool(values)])
        return values

    whole = give.override(task_id="whole").expand(value=["a", "b"])
    show.override(task_id="over_whole").expand(value=whole)
    show.override(task_id="forwarded")(inspect(whole))
    single = give.override(task_id="single").expand(value=[["only"]])
    show.override(task_id="collect_single")(single)
    show.override(task_id="over_single").expand(value=single)
    gaps = act.expand(what=["skip", "a", None, "b"])
    show.override(task_id="collect_gaps", trigger_rule="none_failed")(gaps)
    show.override(task_id="over_gaps", trigger_rule="none_failed").expand(value=gaps)
    show.override(task_id="collect_nones")(give.override(task_id="nones").expand(value=[None]))
