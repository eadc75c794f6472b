"""A DAG scheduled on its own outlet starts itself again until the outlet task skips."""

from datetime import datetime

import probe
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, Asset, task
from airflow.sdk.exceptions import AirflowSkipException

LOOP = Asset("s3://a3-self-loop/state")

with DAG("a3_self_loop_seed", start_date=datetime(2024, 1, 1), schedule="@once"):
    BashOperator(task_id="seed", bash_command="true", outlets=[LOOP])

with DAG("a3_self_loop", start_date=datetime(2024, 1, 1), schedule=[LOOP]):

    @task(outlets=[LOOP])
    def again(triggering_asset_events=None):
        probe.record("sources", [e.source_dag_id for events in triggering_asset_events.values() for e in events])
        if probe.count("laps") == 2:
            raise AirflowSkipException("enough")

    again()
