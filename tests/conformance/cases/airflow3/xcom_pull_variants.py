"""xcom_pull with lists, defaults and falsy values, a key pushed twice, and task ids inside a group."""

import functools
from datetime import datetime

import probe
from airflow.sdk import DAG, TaskGroup, task


def seen(action):
    try:
        return action()
    except Exception:
        return "raises"


with DAG("a3_xcom_pull_variants", start_date=datetime(2024, 1, 1), schedule="@once"):

    @task
    def first(ti=None):
        ti.xcom_push("twice", 1)
        probe.record("second push", seen(lambda: ti.xcom_push("twice", 2)))
        ti.xcom_push("none", None)
        ti.xcom_push("a key/with a slash", "odd")
        probe.record("own key", ti.xcom_pull(key="twice"))
        return 0

    @task(do_xcom_push=False)
    def quiet(ti=None):
        ti.xcom_push("manual", "still pushed")
        return "dropped"

    @task
    def pull(ti=None):
        pulls = {
            "falsy": {"task_ids": "first", "default": "default"},
            "pushed twice": {"task_ids": "first", "key": "twice"},
            "pushed None": {"task_ids": "first", "key": "none", "default": "default"},
            "odd key": {"task_ids": "first", "key": "a key/with a slash"},
            "list of one": {"task_ids": ["first"]},
            "tuple": {"task_ids": ("group.inner", "first")},
            "list with a gap": {"task_ids": ["quiet", "first"], "default": "default"},
            "list of nothing found": {"task_ids": ["quiet"]},
            "manual": {"task_ids": "quiet", "key": "manual"},
            "without the group": {"task_ids": "inner"},
            "index -1": {"task_ids": "first", "map_indexes": -1},
            "index 0": {"task_ids": "first", "map_indexes": 0, "default": "default"},
        }
        for name, arguments in pulls.items():
            probe.record(name, seen(functools.partial(ti.xcom_pull, **arguments)))

    with TaskGroup("group"):
        inner = task(lambda: "inside", task_id="inner")()
    [first(), quiet(), inner] >> pull()
