"""A SubDAG's id must be its parent's id, a dot and its task's id."""

from datetime import datetime

from airflow import DAG
from airflow.operators.subdag import SubDagOperator

with DAG("subdag_wrong_id", schedule=None, start_date=datetime(2024, 1, 1)):
    SubDagOperator(task_id="section", subdag=DAG("subdag_wrong_id_section", schedule=None))
