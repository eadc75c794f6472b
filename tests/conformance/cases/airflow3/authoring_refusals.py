"""Which doubtful definitions raise while the file is imported, and which are let through."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.providers.standard.sensors.python import PythonSensor
from airflow.sdk import DAG, TaskGroup, chain, task, task_group, teardown


def nothing(value=None):
    pass


def context_default(ds="2024-01-01"):
    pass


def empty(name="a", **kwargs):
    return EmptyOperator(task_id=name, **kwargs)


def scratch(**kwargs):
    return DAG(
        "a3_refusals_scratch", auto_register=False, **{"start_date": datetime(2024, 1, 1), "schedule": None} | kwargs
    )


ATTEMPTS = {
    "space in a task id": lambda: empty("a b"),
    "Korean task id": lambda: empty("적재"),
    "task id of 251 characters": lambda: empty("a" * 251),
    "dot in a group id": lambda: TaskGroup("a.b"),
    "group id used twice": lambda: (TaskGroup("g"), TaskGroup("g")),
    "group id of a task": lambda: (empty("g"), TaskGroup("g")),
    "unknown trigger rule": lambda: empty(trigger_rule="sometimes"),
    "trigger rule dummy": lambda: empty(trigger_rule="dummy"),
    "retries as text": lambda: empty(retries="3"),
    "execution_timeout as a number": lambda: empty(execution_timeout=30),
    "no pool slots": lambda: empty(pool_slots=0),
    "task_concurrency": lambda: empty(task_concurrency=1),
    "provide_context": lambda: PythonOperator(task_id="a", python_callable=nothing, provide_context=True),
    "callable that is not one": lambda: PythonOperator(task_id="a", python_callable="nothing"),
    "positional task id": lambda: EmptyOperator("a"),
    "missing bash_command": lambda: BashOperator(task_id="a"),
    "chain of unequal lists": lambda: chain([empty("a"), empty("b")], [empty("c"), empty("d"), empty("e")]),
    "edge to a function": lambda: empty() >> task(nothing),
    "edge across DAGs": lambda: (
        empty()
        >> empty("b", dag=DAG("a3_refusals_other", start_date=datetime(2024, 1, 1), schedule=None, auto_register=False))
    ),
    "too many arguments for a task": lambda: task(nothing)(1, 2),
    "context name with a default": lambda: task(context_default)(),
    "iterating an XComArg": lambda: iter(task(nothing)()),
    "integer key of an XComArg": lambda: task(nothing)()[0],
    "expand over text": lambda: task(nothing).expand(value="abc"),
    "expand over nothing": lambda: task(nothing).expand(),
    "expand an unknown name": lambda: task(nothing).expand(other=[1]),
    "expand and partial one name": lambda: task(nothing).partial(value=1).expand(value=[1]),
    "expand task_id": lambda: BashOperator.partial(task_id="a", bash_command="true").expand(task_id=["b"]),
    "expand inside a mapped group": lambda: task_group(lambda n: task(nothing).expand(value=[1]), group_id="g").expand(
        n=[1]
    ),
    "teardown with a trigger rule": lambda: teardown(task(nothing, trigger_rule="all_done"))(),
    "unknown sensor mode": lambda: PythonSensor(task_id="a", python_callable=nothing, mode="wait"),
    "negative poke_interval": lambda: PythonSensor(task_id="a", python_callable=nothing, poke_interval=-1),
    "schedule without start_date": lambda: scratch(schedule="@daily", start_date=None, catchup=False),
    "catchup without start_date": lambda: scratch(schedule="@daily", start_date=None, catchup=True),
    "schedule of plain strings": lambda: scratch(schedule=["s3://bucket/key"]),
    "tag of 101 characters": lambda: scratch(tags=["t" * 101]),
    "concurrency": lambda: scratch(concurrency=2),
    "continuous with many runs": lambda: scratch(schedule="@continuous", max_active_runs=2),
}

for name, attempt in ATTEMPTS.items():
    with scratch():
        try:
            attempt()
        except Exception:
            probe.parsed(name, "raises")
        else:
            probe.parsed(name, "accepted")

with DAG("a3_refusals", schedule=None):
    empty()
