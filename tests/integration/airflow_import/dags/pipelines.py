"""What the recorded homes ran. Nothing here marks the file as Airflow 2's or Airflow 3's."""

import os
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pendulum
from airflow import DAG
from airflow.decorators import task
from airflow.models import Variable
from airflow.operators.empty import EmptyOperator

try:
    from airflow.sdk import Asset
except ImportError:
    from airflow.datasets import Dataset as Asset

START = datetime(2024, 1, 1, tzinfo=UTC)
ORDERS, RATES = Asset("s3://shop/orders"), Asset("s3://shop/rates")


def witness(*words):
    with open(Path(os.environ["SIGNALS"], "ran.notes"), "a", encoding="utf-8") as file:
        print(*words, file=file)


with DAG(
    "ledger",
    schedule="@daily",
    start_date=START,
    end_date=START + timedelta(days=4),
    catchup=True,
    max_active_runs=1,
):

    @task(depends_on_past=True)
    def extract(ds=None):
        witness("extract", ds)
        return ds

    @task(retries=1, retry_delay=timedelta(seconds=int(Variable.get("retry_seconds"))))
    def load(day):
        if day >= Variable.get("closed_from"):
            raise RuntimeError("the books are closed")
        witness("load", day)

    load(extract())

with DAG("showcase", schedule=None, start_date=START):

    @task
    def numbers(ti=None):
        witness("numbers")
        moment = pendulum.datetime(2024, 5, 6, 7, 8, 9, tz="Asia/Seoul")
        typed = {"day": date(2024, 5, 6), "span": timedelta(hours=1.5), "price": Decimal("1.25"), "set": {7}}
        for key, value in {**typed, "moment": moment, "pair": (1, "둘"), "digits": "123", "count": 5}.items():
            ti.xcom_push(key, value)
        return [1, 2]

    @task
    def double(number):
        witness("double", number)
        return 2 * number

    @task.branch
    def choose():
        witness("choose")
        return "left"

    @task(retries=1, retry_delay=timedelta(0))
    def broken():
        raise RuntimeError("it always fails")

    double.expand(number=numbers())
    choose() >> [EmptyOperator(task_id="left"), EmptyOperator(task_id="right")]
    broken() >> EmptyOperator(task_id="after")

with DAG("slow", schedule=None, start_date=START):

    @task
    def wait(dag_run=None):
        witness("wait", dag_run.conf["region"])
        while not Path(os.environ["SIGNALS"], "slow.open").exists():
            time.sleep(0.2)

    EmptyOperator(task_id="begin") >> wait()

with DAG("producer", schedule="@once", start_date=START):

    @task(outlets=[ORDERS])
    def publish():
        witness("publish")

    publish()

for dag_id, arguments in {
    "consumer": {"schedule": [ORDERS]},
    "both": {"schedule": [ORDERS, RATES]},
    "latest": {"schedule": "0 3 1 * *", "catchup": False},
    "delta": {"schedule": timedelta(days=400), "catchup": True},
    "seoul": {"schedule": "30 9 1 1 *", "catchup": True, "start_date": pendulum.datetime(2023, 1, 1, tz="Asia/Seoul")},
    "plain": {"schedule": "@yearly"},
    "refilled": {"schedule": "@daily", "catchup": True, "end_date": START + timedelta(days=5)},
    "dormant": {"schedule": "@daily", "catchup": True},
}.items():
    with DAG(dag_id, **{"start_date": START, **arguments}):
        EmptyOperator(task_id="only")
