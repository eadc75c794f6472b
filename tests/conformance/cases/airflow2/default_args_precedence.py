"""Task beats inner group beats outer group beats DAG, and subclass constructors draw on default_args too."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task, task_group
from airflow.models import BaseOperator
from airflow.utils.task_group import TaskGroup


class Base(BaseOperator):
    def __init__(self, *, region="own default", **kwargs):
        super().__init__(**kwargs)
        self.region = region

    def execute(self, context):
        pass


class Child(Base):
    def __init__(self, *, table, **kwargs):
        super().__init__(**kwargs)
        self.table = table


class Fixed(Base):
    def __init__(self, **kwargs):
        kwargs.setdefault("retries", 9)
        super().__init__(**kwargs)


class Named(Base):
    def __init__(self, retries=7, **kwargs):
        super().__init__(retries=retries, **kwargs)


DEFAULTS = {
    "start_date": datetime(2024, 1, 3),
    "owner": "dag",
    "retries": 1,
    "retry_delay": 30,
    "region": "dag",
    "table": "dag",
    "nobody_takes_this": 1,
    "params": {"from_defaults": 1},
}

with DAG("a2_default_args", schedule=None, default_args=DEFAULTS, params={"from_dag": 2}) as graph:
    Child(task_id="plain")
    Child(task_id="explicit", region=None, table="task", retries=0)
    Child(task_id="own_defaults", default_args={"table": "task defaults", "retries": 5})
    Fixed(task_id="setdefault")
    Named(task_id="named")
    with TaskGroup("outer", default_args={"retries": 2, "region": "outer"}):
        Child(task_id="task")
        with TaskGroup("inner", default_args={"retries": 3, "table": "inner"}):
            Child(task_id="task", params={"from_task": 3})

    @task_group(default_args={"owner": "decorated group"})
    def decorated():
        task(lambda: None, task_id="task", retries=4)()

    decorated()
    added_late = TaskGroup("passed", default_args={"retries": 6})
    Child(task_id="task", task_group=added_late)

graph.add_task(Base(task_id="added_later"))
for t in graph.tasks:
    probe.parsed(
        t.task_id, {name: getattr(t, name, "absent") for name in ("owner", "retries", "retry_delay", "region", "table")}
    )
probe.parsed("start dates", [graph.start_date, graph.get_task("plain").start_date])
probe.parsed("params", [sorted(graph.params), sorted(graph.get_task("outer.inner.task").params)])
