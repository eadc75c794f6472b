"""Airflow 2 DAGs: three finished runs, and a backfill that is paused halfway."""

from datetime import datetime, timedelta

from airflow import DAG
from airflow.decorators import task, task_group
from airflow.operators.bash import BashOperator
from airflow.operators.empty import EmptyOperator
from shared import wait_until_open

with DAG(
    "orders",
    schedule_interval="@daily",
    start_date=datetime(2024, 3, 1),
    end_date=datetime(2024, 3, 3),
    catchup=True,
    tags=["sales", "주문"],
):

    @task(retries=1, retry_delay=timedelta(0))
    def extract(ti=None, ds=None):
        if ds == "2024-03-01" and ti.try_number == 1:
            raise ConnectionError("the shop is away")
        print("주문 2건")
        return [3, 4]

    @task_group
    def transform(amounts):
        @task(pool="warehouse")
        def double(amount):
            return amount * 2

        return double.expand(amount=amounts)

    @task
    def total(amounts, ds=None):
        if ds == "2024-03-02":
            raise KeyError("total")
        return sum(amounts)

    @task.branch
    def choose():
        return "report"

    report = BashOperator(task_id="report", bash_command="echo report of {{ ds }}")
    total(transform(extract())) >> choose() >> [report, EmptyOperator(task_id="archive")]

with DAG("ledger", schedule_interval="@daily", start_date=datetime(2024, 3, 1), is_paused_upon_creation=True):

    @task
    def book(ds=None, dag_run=None):
        if ds == "2024-03-02":
            wait_until_open("second_date")
        return f"{ds} {dag_run.conf['book']}"

    book()
