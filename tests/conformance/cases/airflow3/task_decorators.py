"""run_if and skip_if, @task.bash returning nothing, and a task function called directly or wrapped."""

import functools
from datetime import datetime

import probe
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def first_day(context):
    return context["ds"] == "2024-01-01"


def body(ti=None):
    probe.record(ti.task_id, "ran")


with DAG("a3_task_decorators", start_date=datetime(2024, 1, 1), schedule="@once"):
    task.run_if(first_day)(task(body, task_id="run_if_true"))()
    task.run_if(lambda context: False)(task(body, task_id="run_if_false"))() >> EmptyOperator(task_id="after")
    task.skip_if(first_day)(task(body, task_id="skip_if_true"))()
    task.run_if(first_day)(task.skip_if(first_day)(task(body, task_id="both")))()

    @task.bash
    def no_command():
        return None

    @task
    @doubled
    def wrapped(word, ds_nodash=None):
        """Repeats itself."""
        return word + ds_nodash

    no_command()
    result = wrapped("a")
    task(lambda value: probe.record("wrapped", value), task_id="read")(result)
    probe.parsed("direct", [wrapped.function("b", "c"), result.operator.doc_md])
