"""map that skips or raises for one item, chained maps, zip with fillvalue, and concat."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.decorators import task
from airflow.exceptions import AirflowSkipException


@task
def give(value):
    return value


@task
def show(value, ti=None):
    probe.record(ti.task_id if ti.map_index < 0 else f"{ti.task_id}[{ti.map_index}]", value)


def as_text(n):
    return str(n)


def picky(n):
    if n == 2:
        raise AirflowSkipException("not two")
    return 10 // (3 - n)


with DAG("a2_mapping_map_zip_concat", start_date=datetime(2024, 1, 1), schedule="@once"):
    numbers, letters = give.override(task_id="numbers")([1, 2, 3]), give.override(task_id="letters")(["a"])
    show.override(task_id="picky").expand(value=numbers.map(picky))
    show.override(task_id="filled").expand(value=letters.zip(numbers, fillvalue=None))
    show.override(task_id="joined").expand(value=letters.concat(numbers.map(as_text)).map(lambda text: text * 2))
    show.override(task_id="as_kwargs").expand_kwargs(letters.map(lambda letter: {"value": letter}))
    task(lambda pairs: probe.record("unmapped zip", list(pairs)), task_id="unmapped")(numbers.zip(letters))
