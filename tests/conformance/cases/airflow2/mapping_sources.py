"""Mapping over dicts and tuples, and what happens when the source is None, text, a number or too long."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task


@task
def give(value):
    return value


@task
def show(value, ti=None):
    probe.record(ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]", value)


with DAG("a2_mapping_sources", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def make(kind):
        return {"dict": {"a": 2, "b": 1}, "tuple": (1, 2), "none": None, "text": "ab", "number": 2, "long": [0] * 1025}[
            kind
        ]

    for kind in ("dict", "tuple", "none", "text", "number", "long"):
        show.override(task_id=f"over_{kind}").expand(value=make.override(task_id=kind)(kind))
    show.override(task_id="literal_dict").expand(value={"b": 1, "a": 2})
    show.override(task_id="list_of_xcomargs").expand(value=[give(["from a task"]), "{{ ds }}"])
