"""A DAG written for Airflow 1.10: old import paths, provide_context, apply_defaults and old trigger rule names."""

from datetime import datetime, timedelta

import probe
from airflow import DAG
from airflow.contrib.sensors.python_sensor import PythonSensor
from airflow.hooks.base_hook import BaseHook
from airflow.operators.bash_operator import BashOperator
from airflow.operators.dummy_operator import DummyOperator
from airflow.operators.python_operator import BranchPythonOperator, PythonOperator
from airflow.sensors.base_sensor_operator import BaseSensorOperator
from airflow.utils.dates import days_ago
from airflow.utils.decorators import apply_defaults
from airflow.utils.helpers import chain


class Ready(BaseSensorOperator):
    @apply_defaults
    def __init__(self, label, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.word = label

    def poke(self, context):
        probe.record("sensor", self.word)
        return True


def report(execution_date, next_ds, prev_ds, tomorrow_ds_nodash, **kwargs):
    probe.record("dates", [execution_date.isoformat(), str(next_ds), str(prev_ds), str(tomorrow_ds_nodash)])


graph = DAG(
    "a2_legacy_imports",
    schedule_interval=timedelta(days=2),
    concurrency=2,
    default_args={
        "start_date": datetime(2024, 1, 1),
        "end_date": datetime(2024, 1, 1),
        "label": "old",
        "provide_context": True,
    },
)
chain(
    BranchPythonOperator(task_id="pick", python_callable=lambda: "a", dag=graph),
    [
        BashOperator(task_id="a", bash_command="true", task_concurrency=1, dag=graph),
        DummyOperator(task_id="b", dag=graph),
    ],
    Ready(task_id="ready", trigger_rule="none_failed_or_skipped", dag=graph),
    PythonSensor(task_id="sensor", python_callable=lambda: True, dag=graph),
    PythonOperator(task_id="report", python_callable=report, provide_context=True, dag=graph),
)
probe.parsed(
    "days_ago", [days_ago(1) - days_ago(3, hour=6), days_ago(1).utcoffset(), callable(BaseHook.get_connection)]
)
