"""A DAG scheduled on its own outlet starts itself again until the outlet task skips."""

from datetime import datetime

import probe
from airflow import DAG
from airflow.datasets import Dataset
from airflow.decorators import task
from airflow.exceptions import AirflowSkipException
from airflow.operators.bash import BashOperator

LOOP = Dataset("s3://a2-self-loop/state")

with DAG("a2_self_loop_seed", start_date=datetime(2024, 1, 1), schedule="@once"):
    BashOperator(task_id="seed", bash_command="true", outlets=[LOOP])

with DAG("a2_self_loop", start_date=datetime(2024, 1, 1), schedule=[LOOP]):

    @task(outlets=[LOOP])
    def again(triggering_dataset_events=None):
        probe.record("sources", [e.source_dag_id for events in triggering_dataset_events.values() for e in events])
        if probe.count("laps") == 2:
            raise AirflowSkipException("enough")

    again()
