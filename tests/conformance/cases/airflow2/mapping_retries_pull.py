"""Only the failed index is retried, and xcom_pull of a mapped task by index, by list and as a whole."""

import functools
from datetime import datetime, timedelta

import probe
from airflow import DAG
from airflow.decorators import task


def seen(action):
    try:
        return action()
    except Exception:
        return "raises"


def on_retry(context):
    probe.record("retried", context["ti"].map_index)


with DAG("a2_mapping_retries_pull", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task(retries=1, retry_delay=timedelta(seconds=5), on_retry_callback=on_retry)
    def work(n, ti=None):
        if n == 20 and ti.try_number == 1:
            raise ValueError("once")
        if n != 10:
            ti.xcom_push("extra", n)
        return [n, ti.try_number]

    @task
    def pull(ti=None):
        pulls = {
            "whole": {},
            "index": {"map_indexes": 1},
            "indexes": {"map_indexes": [2, 0]},
            "range": {"map_indexes": range(2)},
            "past the end": {"map_indexes": 7, "default": "default"},
            "key with a gap": {"key": "extra"},
            "unknown key": {"key": "nope"},
        }
        for name, arguments in pulls.items():
            probe.record(name, seen(functools.partial(ti.xcom_pull, task_ids="work", **arguments)))
        probe.record("list of ids", seen(lambda: ti.xcom_pull(task_ids=["work"])))

    work.expand(n=[10, 20, 30]) >> pull()
