"""The SubDAG of a manual run gets that run's id and conf."""
# trigger: subdag_triggered --exec-date 2024-03-01T06:00:00+00:00 --run-id by_hand --conf '{"size": 3}'

from datetime import datetime

import probe
from airflow import DAG
from airflow.operators.python import PythonOperator
from airflow.operators.subdag import SubDagOperator

START = datetime(2024, 1, 1)


def report(dag, dag_run, data_interval_start, data_interval_end):
    interval = [data_interval_start, data_interval_end]
    probe.record(dag.dag_id, [dag_run.run_id, str(dag_run.run_type), dag_run.conf["size"], interval])


with DAG("subdag_triggered", schedule=None, start_date=START):
    for name, conf in [("plain", None), ("own_conf", {"size": 2, "kind": "own"})]:
        subdag = DAG(f"subdag_triggered.{name}", schedule=None, start_date=START)
        PythonOperator(task_id="report", python_callable=report, dag=subdag)
        SubDagOperator(task_id=name, subdag=subdag, conf=conf, poke_interval=2)
