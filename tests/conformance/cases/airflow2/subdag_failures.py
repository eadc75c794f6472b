"""A failed SubDAG fails its task, and a retry of that task reruns only what failed in the SubDAG."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.operators.empty import EmptyOperator
from airflow.operators.python import PythonOperator
from airflow.operators.subdag import SubDagOperator

START = datetime(2024, 1, 1)


def work(ti, failures):
    name = f"{ti.dag_id} {ti.task_id}"
    probe.record(name, ti.try_number)
    if probe.count(name) <= failures:
        raise ValueError("no data")


def child(dag_id, failures):
    with DAG(dag_id, schedule="@once", start_date=START) as dag:
        first, flaky, last = (
            PythonOperator(task_id=name, python_callable=work, op_kwargs={"failures": count})
            for name, count in [("first", 0), ("flaky", failures), ("last", 0)]
        )
        first >> flaky >> last
    return dag


with DAG("subdag_failures", schedule="@once", start_date=START, default_args={"poke_interval": 2, "retry_delay": 1}):
    for name, failures, arguments in [
        ("fails", 9, {}),
        ("recovers", 1, {"retries": 1}),
        ("soft", 9, {"soft_fail": True}),
    ]:
        subdag = child(f"subdag_failures.{name}", failures)
        SubDagOperator(task_id=name, subdag=subdag, **arguments) >> EmptyOperator(task_id=f"after_{name}")
