"""A SubDAG runs once for each run of its parent, with the parent's dates, and never on its own schedule."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.operators.empty import EmptyOperator
from airflow.operators.python import PythonOperator
from airflow.operators.subdag import SubDagOperator
from airflow.utils.task_group import TaskGroup

START = datetime(2024, 1, 1)


def report(dag, dag_run, ds, data_interval_start, data_interval_end, params, next_ds):
    probe.record(
        f"{dag.dag_id} {ds}",
        {
            "run_id": dag_run.run_id,
            "run_type": str(dag_run.run_type),
            "interval": [data_interval_start, data_interval_end],
            "external_trigger": dag_run.external_trigger,
            "next_ds": next_ds,
            "conf": dag_run.conf,
            "params": dict(params),
            "is_subdag": dag.is_subdag,
            "parent": dag.parent_dag and dag.parent_dag.dag_id,
            "subdags": [subdag.dag_id for subdag in dag.subdags],
        },
    )


def child(dag_id, schedule, start=START):
    dag = DAG(dag_id, schedule=schedule, start_date=start, params={"size": 1})
    EmptyOperator(task_id="first", dag=dag) >> PythonOperator(task_id="report", python_callable=report, dag=dag)
    return dag


with DAG("subdag_runs", schedule="@daily", start_date=START, end_date=START):
    outer = child("subdag_runs.outer", "@hourly")
    SubDagOperator(task_id="inner", subdag=child("subdag_runs.outer.inner", None), dag=outer, poke_interval=2)
    before = EmptyOperator(task_id="before")
    after = PythonOperator(task_id="report", python_callable=report)
    (
        before
        >> SubDagOperator(task_id="outer", subdag=outer, conf={"size": 2, "day": "{{ ds }}"}, poke_interval=2)
        >> after
    )
    grouped = child("subdag_runs.grouped", "@daily")
    with TaskGroup("group"):
        before >> SubDagOperator(task_id="grouped", subdag=grouped, mode="reschedule", poke_interval=2)
    late = child("subdag_runs.late", "@daily", datetime(2024, 1, 2))
    SubDagOperator(task_id="late", subdag=late, poke_interval=2)
