"""Which of op_args, op_kwargs, defaults and the context fill a callable's parameters."""

import functools
from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.operators.python import PythonOperator


def defaults(ds="default", other="default"):
    probe.record("defaults", [ds, other])


def keyword_only(first, *rest, ds, extra="default"):
    probe.record("keyword_only", [first, rest, ds, extra])


def clash(ds):
    probe.record("clash", ds)


def override(ds, **kwargs):
    probe.record("override", [ds, kwargs["mine"], "ti" in kwargs])


def surplus(wanted):
    probe.record("surplus", wanted)


def labelled(label, ds):
    probe.record(label, ds)


class Job:
    def __call__(self, run_id):
        probe.record("object", run_id)


with DAG("a2_callable_arguments", start_date=datetime(2024, 1, 1), schedule="@once"):
    PythonOperator(task_id="defaults", python_callable=defaults)
    PythonOperator(task_id="keyword_only", python_callable=keyword_only, op_args=["{{ ds_nodash }}", 2])
    PythonOperator(task_id="positional_clash", python_callable=clash, op_args=["mine"])
    PythonOperator(task_id="override", python_callable=override, op_kwargs={"ds": "mine", "mine": 1})
    PythonOperator(task_id="surplus", python_callable=surplus, op_kwargs={"wanted": 1, "unwanted": 2})
    PythonOperator(task_id="missing", python_callable=surplus)
    PythonOperator(task_id="partial", python_callable=functools.partial(labelled, "partial"))
    PythonOperator(task_id="object", python_callable=Job())
    task(labelled, task_id="taskflow_no_default")("taskflow_no_default")
    task(labelled, task_id="taskflow_given")("taskflow_given", ds="mine")
